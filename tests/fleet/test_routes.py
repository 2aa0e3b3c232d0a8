"""Several names for one pool, and one name for several pools."""

import asyncio
import json
import signal
from collections import Counter
from functools import partial

import pytest

from segue import Client
from tests.fleet.load import MOVES, Streams
from tests.fleet.proxy import Proxy
from tests.harness import command, greedy_tokens, metric, until, until_metric
from tests.http import batches
from tests.http.callers import greedy, texts

CHAT = "POST /v1/chat/completions HTTP/1.1"


def names(*given):
    return [word for name in given for word in ("--served-model-name", name)]


def queue(name):
    return f"segue.v1.queue.{name}.normal"


@pytest.fixture
def new_weights(fleet, model_folder):
    (folder := fleet.folder / "new").mkdir()
    for file in model_folder.glob("*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 7}))
    return "--model", folder


async def test_an_alias_works_at_every_door_and_needs_no_router(fleet, publisher, callers, tokenizer):
    worker = await fleet.worker(*names("smol", "org/big-1.5", "gpt"))
    for subject, fields in [("org_big-1_5", {}), ("gpt", {"model": "gpt"}), ("smol", {"model": "gpt"})]:
        heard = await (await publisher.enqueue(queue(subject), prompt=[300], max_tokens=3, **fields)).end()
        heard.check([300], 3)
        assert heard.last["pool"] == "smol"
    once = partial(publisher.enqueue, queue("gpt"), id="once", prompt=[300], max_tokens=20, temperature=1)
    first, again = await (await once()).end(), await (await once()).end()
    assert (len(first.tokens), again.tokens) == (20, first.tokens)
    assert (await (await once(prompt=[301])).end()).error == "id_conflict"
    assert (await (await once(id="bad", max_tokens=-1)).end()).error == "invalid_request"
    await publisher.cancel("early")
    assert (await (await once(id="early")).end()).last["finish_reason"] == "cancelled"
    await publisher.queue_empties()

    sdk = callers.sdk(router := await fleet.router())
    assert [(each.id, each.max_model_len) for each in (await sdk.models.list()).data] == [
        (name, 8192) for name in ("smol", "org/big-1.5", "gpt")
    ]
    assert (await sdk.completions.create(**greedy(3, model="gpt"))).model == "gpt"
    counted = await callers.post(router, {"model": "gpt", "prompt": "Hi"}, line="POST /tokenize HTTP/1.1")
    assert (await counted.json())["count"] == 1
    async with Client(fleet.url) as client:
        answer = await client.generate([300], model="org/big-1.5", max_tokens=3, temperature=0)
        assert (answer.token_ids, answer.pool) == (greedy_tokens([300], 3), "smol")
        assert (await client.generate([300], max_tokens=1)).pool == "smol"
    lines = [batches.line(index, body=greedy(4, [300 + index], model="gpt")) for index in range(3)]
    output, _ = await batches.results(sdk, await batches.reach(sdk, await batches.submit(sdk, lines)))
    batches.assert_right(output, tokenizer)
    assert len(output) == 3

    streams = await Streams(2, 4000).start(partial(publisher.generate, model="gpt"))
    await fleet.worker("--sim-step-ms", 0)
    worker.signal(signal.SIGTERM)
    await streams.end_whole(tokenizer)
    assert streams.migrations == {1}


async def test_a_canary_gets_its_share_of_conversations_and_shows_everywhere(fleet, publisher, callers, new_weights):
    router, old, new = await asyncio.gather(
        fleet.router("--access-log"), fleet.worker(), fleet.worker(*names("v2"), *new_weights, "--access-log")
    )
    assert "v2    25%" in await command(fleet, "route", "smol", "smol=75", "v2=25")
    await until_metric(router, "segue_route_share", 0.25, route="smol", model="v2")
    status = json.loads(await command(fleet, "status", "--json"))
    revisions = {each["model"]: each["revision"] for each in status["workers"]}
    assert (len(set(revisions.values())), status["routes"][0]["pools"]) == (2, {"smol": 0.75, "v2": 0.25})

    def turns(number, count):
        first = [{"role": "user", "content": f"Question {number}"}]
        return first + [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}] * count

    async def over_http(number, count, **headers):
        call = await callers.post(router, {"messages": turns(number, count), "max_tokens": 1}, headers, line=CHAT)
        body = await call.json()
        assert (body["model"], body["system_fingerprint"]) == ("smol", revisions[body["pool"]])
        assert call.headers["segue-pool"] == body["pool"]
        return body["pool"]

    async def over_nats(send, count, number):
        return (await (await send(messages=turns(number, count), max_tokens=1)).end()).last["pool"]

    pools = await asyncio.gather(*(over_http(number, 0) for number in range(60)))
    assert 8 <= Counter(pools)["v2"] <= 22
    assert await asyncio.gather(*(over_http(number, 1) for number in range(60))) == pools
    pools = await asyncio.gather(*map(partial(over_nats, publisher.generate, 0), range(60)))
    assert 8 <= Counter(pools)["v2"] <= 22
    assert await asyncio.gather(*map(partial(over_nats, publisher.enqueue, 1), range(60))) == pools

    await command(fleet, "route", "smol", "v2")
    await until_metric(router, "segue_route_share", 1, route="smol", model="v2")
    body, key = greedy(300, stream=True, stream_options={"include_usage": True}), {"Idempotency-Key": "k"}
    first = await callers.post(router, body, key)
    begun = await first.events(3)
    await command(fleet, "route", "smol", "--remove")
    await until_metric(router, "segue_route_share", None, route="smol")
    made = await metric(old, "segue_generation_tokens_total")
    retry = await callers.post(router, body, key)
    events = await retry.events()
    assert texts(events) == texts(begun + await first.events())
    assert (retry.headers["segue-pool"], await metric(old, "segue_generation_tokens_total")) == ("v2", made)
    assert [each.data.get("system_fingerprint") for each in events[-3:-1]] == [revisions["v2"]] * 2

    request_id, shown = retry.headers["x-request-id"], f"pool=v2 revision={revisions['v2']}"
    assert f"pool v2, revision {revisions['v2']}" in await command(fleet, "explain", request_id)
    for process in (router, new):
        await until(lambda log=process.log: any(request_id in e and shown in e for e in log.read_text().splitlines()))
    assert await metric(new, "segue_requests_finished_total", model="v2", revision=revisions["v2"]) > 16


@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_a_rollback_ends_no_stream_even_when_the_canarys_last_worker_goes(
    fleet, publisher, tokenizer, new_weights, move
):
    flags = (*names("v2"), *new_weights, "--max-concurrency", 4, "--drain-timeout", 0, "--ack-wait", 600)
    canary, _ = await asyncio.gather(fleet.worker(*flags, "--sim-step-ms", 20), fleet.worker("--sim-step-ms", 0))
    router = await fleet.router("--routes", json.dumps({"chat": {"smol": 0, "v2": 1}}))
    ask = partial(publisher.generate, model="chat")
    routed = await Streams(2, 4000).start(ask)
    direct = await Streams(2, 4000).start(partial(publisher.enqueue, queue("chat")))
    waiting = await ask(prompt=[300], max_tokens=3)
    own = await publisher.enqueue(queue("v2"), prompt=[300], max_tokens=3)
    await until_metric(router, "segue_demand_requests", 6, model="v2")
    assert await metric(router, "segue_demand_requests", model="smol") == 0

    await command(fleet, "route", "chat", "smol")
    await until_metric(router, "segue_route_share", 1, route="chat", model="smol")
    assert (await (await ask(prompt=[300], max_tokens=1)).end()).last["pool"] == "smol"
    await routed.advance(3)
    canary.signal(MOVES[move])

    for streams in (routed, direct):
        await streams.end_whole(tokenizer)
        assert {(each.last["pool"], each.last["revision_changed"]) for each in streams.heard} == {("smol", True)}
    (await waiting.end()).check([300], 3)
    await until_metric(router, "segue_demand_requests", 1, model="v2")
    assert not own.frames


async def test_an_answer_that_the_other_pool_cannot_continue_waits_for_its_own(
    fleet, publisher, tokenizer, new_weights
):
    flags = (*names("v2", "chat"), *new_weights, "--drain-timeout", 0, "--max-concurrency", 1)
    canary, _ = await asyncio.gather(fleet.worker(*flags), fleet.worker("--no-resume-across-revisions"))
    begun = await Streams(1, 4000).start(partial(publisher.enqueue, queue("chat")))
    canary.signal(signal.SIGTERM)
    await canary.exited()
    later = await publisher.enqueue(queue("v2"), model="chat", prompt=[300], max_tokens=3)

    await command(fleet, "route", "chat", "smol")

    assert (await later.end()).last["pool"] == "smol"
    assert "still has" in await command(fleet, "retire", "v2", status=1)
    await fleet.worker(*flags, "--sim-step-ms", 0)
    await begun.end_whole(tokenizer)
    assert begun.heard[0].last["pool"] == "v2"


async def test_a_router_shows_a_share_only_once_it_routes_by_it(fleet, callers):
    await asyncio.gather(fleet.worker(), fleet.worker(*names("v2")))
    async with Proxy(fleet.url) as link:
        router = await fleet.router("--nats", link.url, "--routes", json.dumps({"chat": {"smol": 1}}))
        link.latency_s = 0.05
        await command(fleet, "route", "chat", "v2")
        await until_metric(router, "segue_route_share", 1, route="chat", model="v2")
        assert (await (await callers.post(router, greedy(1, model="chat"))).json())["pool"] == "v2"
