"""Requests larger than a NATS message: stored once, referred to, and deleted whoever crashes."""

import asyncio
import json
import signal

import pytest

from benchmarks.workload import copy_model
from segue import RequestError
from segue.local.witness import random_prompt
from tests.fleet.load import MOVES, Streams
from tests.fleet.proxy import Proxy
from tests.harness import command, greedy_tokens, metric, until, until_metric
from tests.http.callers import ENDLESS, greedy, texts

WORD = " responsibilities"
"""One token of 17 bytes."""


@pytest.fixture
def roomy(fleet, model_folder):
    """The model, with a context of two million tokens."""
    folder = fleet.folder / "model"
    copy_model(model_folder, folder, 1 << 21)
    fleet.env["SEGUE_MODEL"] = str(folder)


async def bodies_empty(publisher):
    async def empty():
        return await publisher.stored("bodies") == 0

    await until(empty)


@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_a_prompt_of_3_mb_moves_on_a_stock_server_and_is_stored_once(
    fleet, roomy, publisher, callers, client, tokenizer, move
):
    router, first = await asyncio.gather(fleet.router(), fleet.worker("--sim-step-ms", 50))
    prompt, count = WORD * 180_000, 400
    call = await callers.post(router, greedy(count, prompt, stream=True, n=2))
    start, frames = await call.events(2), client.stream(prompt, max_tokens=count, temperature=0)
    tokens = (await anext(frames)).token_ids
    await fleet.worker("--sim-step-ms", 1)

    first.signal(MOVES[move])

    expected = greedy_tokens(tokenizer.encode(WORD).ids * 180_000, count)
    assert texts(start + await call.events()) == [tokenizer.decode(expected)] * 2
    rest = [frame async for frame in frames]
    assert (tokens + [token for frame in rest for token in frame.token_ids], rest[-1].migrations) == (expected, 1)
    await bodies_empty(publisher)
    assert (await publisher.nc.jetstream().stream_info("segue_bodies")).state.last_seq == 2 * (
        12 + 1
    ) + 3  # With their entries.


async def test_32_mib_pass_through_every_door_and_a_byte_more_is_named(fleet, publisher, callers, client, tokenizer):
    router, _ = await asyncio.gather(fleet.router(), fleet.worker())
    text, cut = (
        WORD * ((32 << 20) // len(WORD) - 20),
        {"max_tokens": 2, "truncate_prompt_tokens": 100, "temperature": 0},
    )
    expected = greedy_tokens(tokenizer.encode(WORD).ids * 100, 2)

    assert (await client.generate(text, **cut)).token_ids == expected
    answer = await (await callers.post(router, {"prompt": text, **cut})).json()
    assert answer["choices"][0]["text"] == tokenizer.decode(expected)
    (source := fleet.folder / "in.jsonl").write_text(
        json.dumps({"custom_id": "a", "url": "/v1/completions", "body": {"prompt": text, **cut}})
    )
    assert "1 lines answered" in await command(fleet, "batch", source, "-o", fleet.folder / "out.jsonl")
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 2, "model": "smol"}
    for route, body in (("messages", chat), ("responses", {"input": text})):
        refusal = await (await callers.post(router, body, line=f"POST /v1/{route} HTTP/1.1")).json()
        assert "context" in refusal["error"]["message"]  # Only a worker can tell.
    with pytest.raises(RequestError, match="the limit is 33554432"):
        await client.generate(text + WORD * 70_000)
    await bodies_empty(publisher)


async def test_a_large_text_is_tokenized_and_detokenized(fleet, publisher, callers, tokenizer):
    router, _ = await asyncio.gather(fleet.router(), fleet.worker())
    text = " a b" * 270_000
    counted = await (await callers.post(router, {"prompt": text}, line="POST /tokenize HTTP/1.1")).json()
    assert counted["tokens"] == tokenizer.encode(" a b").ids * 270_000
    back = await callers.post(router, {"tokens": counted["tokens"]}, line="POST /detokenize HTTP/1.1")
    assert await back.json() == {"prompt": text}
    assert await publisher.stored("bodies") == 0


async def test_a_body_outlasts_the_retention_while_it_waits_and_goes_when_nobody_needs_it(fleet, publisher, callers):
    router = await fleet.router("--declare-model", "smol", "--retention", 4)
    body = greedy(2, WORD * 70_000, truncate_prompt_tokens=10)
    await publisher.nc.jetstream().publish(f"segue.v1.body.{'0' * 32}.0", b"its client died")
    waiting, cancelled = await callers.post(router, body), await callers.post(router, body)
    await until_metric(router, "segue_demand_requests", 2)
    cancelled.hang_up()

    async def one_is_left():
        return await publisher.stored("bodies") == 5 + 2

    await until(one_is_left)
    await fleet.worker()
    assert await waiting.head() == 200
    await bodies_empty(publisher)


async def test_a_body_that_was_changed_ends_only_its_own_request(fleet, publisher, callers):
    router = await fleet.router("--declare-model", "smol")
    call = await callers.post(router, greedy(2, WORD * 70_000))
    await until_metric(router, "segue_demand_requests", 1)
    js = publisher.nc.jetstream()
    subjects = (await js.stream_info("segue_bodies", "segue.v1.body.*.0")).state.subjects
    await js.publish(next(iter(subjects)), b"{}")
    await fleet.worker()
    assert await call.error() == (500, "not_resumable")
    assert await (await callers.post(router, greedy(2))).head() == 200


@pytest.mark.parametrize("door", ["generate", "enqueue"])
async def test_a_drain_over_a_slow_link_sends_no_prompt_twice(fleet, roomy, publisher, tokenizer, door):
    fleet.env["SEGUE_HANG_TIMEOUT"] = "5"  # The link stands still whenever this process is busy.
    async with Proxy(fleet.url) as link:
        _, leaving = await asyncio.gather(
            fleet.router(), fleet.worker("--nats", link.url, "--sim-step-ms", 100, "--drain-timeout", 100)
        )
        streams = await Streams(32, 600, 30_000).start(getattr(publisher, door))
        await fleet.worker("--sim-step-ms", 2)
        link.bytes_a_s, link.sent[0] = 2_000_000, 0

        leaving.signal(signal.SIGTERM)

        await streams.end_whole(tokenizer)
        assert (await leaving.exited(), streams.repeats, streams.migrations) == (0, 0, {1})
    prompts = sum(len(json.dumps(each, separators=",:")) for each in streams.prompts)
    assert link.sent[0] < (1.2 if door == "enqueue" else 0.2) * prompts


async def test_streams_flow_while_a_large_request_crosses_their_workers_link(fleet, publisher, client):
    async with Proxy(fleet.url) as link:
        await asyncio.gather(fleet.router(), fleet.worker("--nats", link.url, "--sim-step-ms", 20))
        flowing = await (await publisher.enqueue(prompt=[300], max_tokens=ENDLESS)).reach(1)
        link.bytes_a_s, link.sent[1], before = 1_000_000, 0, len(flowing.frames)

        await client.generate(WORD * 180_000, max_tokens=1, truncate_prompt_tokens=10)

        # Behind the pieces, an append would be answered once for each of the two groups that they are read in.
        assert len(flowing.frames) - before > 30
        assert link.sent[1] < 1.5 * 3_060_000  # A read comes in base64.


async def test_a_calls_choices_are_queued_together(fleet, publisher, callers):
    async with Proxy(fleet.url) as link:
        router = await fleet.router("--nats", link.url, "--declare-model", "smol")
        link.withhold = b'"stream":"segue_queue",'  # The first acknowledgement.
        link.latency_s = 0.01
        await callers.post(router, greedy(2, n=128))
        await link.withheld.wait()

        async def all_stored():
            return await publisher.stored("queue") == 128

        await until(all_stored, 4)


async def test_choices_share_one_body_and_keep_their_own_seeds(fleet, publisher, callers):
    router, worker = await asyncio.gather(fleet.router(), fleet.worker("--max-concurrency", 128))
    schema = {"type": "object", "properties": {f"field_{n}": {"type": "string"} for n in range(7000)}}
    unused = {"type": "text", "json_schema": {"schema": schema}}
    body = greedy(8, random_prompt(20), n=128, temperature=1, seed=5, stream=True)
    large = await (await callers.post(router, body | {"response_format": unused})).events()
    assert texts(large) == texts(await (await callers.post(router, body)).events())
    assert len(set(texts(large))) > 30
    await bodies_empty(publisher)
    assert (await publisher.nc.jetstream().stream_info("segue_bodies")).state.last_seq == 3
    assert await metric(worker, "segue_prompt_tokens_total") == 256 * 20
