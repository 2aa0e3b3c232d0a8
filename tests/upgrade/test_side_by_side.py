"""A rolling upgrade, or a rollback, loses nothing."""

import asyncio
import json
import signal
import subprocess

import pytest

from tests.answers.samples import SAMPLES, TOOLS, WEATHER
from tests.fleet.load import MOVES, Followed, Streams
from tests.harness import greedy_tokens, until
from tests.http.callers import HELLO, greedy, greedy_text, read_text, texts
from tests.upgrade.conftest import PYTHON

CHAT = "POST /v1/chat/completions HTTP/1.1"


def test_the_old_build_is_not_this_one():
    found = subprocess.run([PYTHON, "-I", "-c", "import segue_schemas.ownership"], check=False)
    assert found.returncode == 0


@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_streams_move_between_builds_with_routers_of_both_up(builds, publisher, client, callers, tokenizer, move):
    first, second = builds
    *routers, leaving = await asyncio.gather(first.router(), second.router(), first.worker("--sim-step-ms", 20))
    direct = await Streams(4, 2500).start(publisher.enqueue)
    followed = await Followed(client, 4, 2500).flow()
    calls = [await callers.sdk(router).completions.create(**greedy(2500), stream=True) for router in routers]
    starts = [await read_text(call, 3) for call in calls]
    await second.worker("--sim-step-ms", 1)
    leaving.signal(MOVES[move])
    await direct.end_whole(tokenizer)
    await followed.end_whole(tokenizer)
    for start, call in zip(starts, calls, strict=True):
        assert start + await read_text(call) == greedy_text(tokenizer, 2500)
    assert (direct.migrations, followed.migrations) == ({1}, {1})
    assert move == "kill" or (direct.repeats, await leaving.exited()) == (0, 0)
    await publisher.queue_empties()


@pytest.mark.parametrize("order", ["oldest new", "old new", "new old"])
async def test_a_store_opens_whole_in_the_other_build(oldest, old, new, order, publisher, callers, tokenizer):
    """It holds a finished, a released, a crashed, a waiting and a cancelled request, with pages and a journal."""
    first, second = map({"oldest": oldest, "old": old, "new": new}.get, order.split())
    router, worker = await asyncio.gather(first.router(), first.worker("--sim-step-ms", 1, "--drain-timeout", 0))
    long = {"max_tokens": 8000, "temperature": 0}
    await (await publisher.generate(id="finished", prompt=[300], max_tokens=2100, temperature=0)).end()
    key = {"Idempotency-Key": "k"}
    call = await callers.post(router, greedy(8000, stream=True), key)
    before = await call.events(5)
    await (await publisher.generate(id="released", prompt=[301], **long)).reach(2100)
    worker.signal(signal.SIGTERM)
    await worker.exited()
    worker = await first.worker("--sim-step-ms", 20)
    await (await publisher.enqueue(id="crashed", prompt=[302], **long)).reach(5)
    worker.kill()
    await publisher.generate(id="waiting", prompt=[303], max_tokens=9, temperature=0)
    await publisher.cancel("cancelled")
    await until(lambda: publisher.stored("queue"))
    router.kill()

    router, _ = await asyncio.gather(second.router(), second.worker("--sim-step-ms", 0))
    assert [model.id async for model in callers.sdk(router).models.list()] == ["smol"]
    for name, token, count in [("finished", 300, 2100), ("released", 301, 8000), ("crashed", 302, 8000)]:
        assert (await (await publisher.attach(name)).end()).tokens == greedy_tokens([token], count), name
    assert (await (await publisher.attach("waiting")).end()).tokens == greedy_tokens([303], 9)
    assert (await (await publisher.enqueue(id="cancelled", prompt=[304])).end()).last["finish_reason"] == "cancelled"
    call = await callers.post(router, greedy(8000, stream=True), key | {"Last-Event-ID": before[-1].id})
    assert texts(before + await call.events()) == [greedy_text(tokenizer, 8000)]
    await publisher.queue_empties()


async def test_a_thought_with_logprobs_moves_between_builds(fleet, builds, publisher, callers, tokenizer):
    fleet.env["SEGUE_REASONING_PARSER"] = "deepseek_r1"
    first, second = builds
    *routers, leaving = await asyncio.gather(first.router(), second.router(), first.worker("--sim-step-ms", 20))
    body = {"messages": HELLO, "max_tokens": 2500, "temperature": 0, "ignore_eos": True, "logprobs": True}
    heard = await (await publisher.enqueue(**body)).reach(3)
    calls = [await callers.post(router, body | {"stream": True}, line=CHAT) for router in routers]
    starts = [await call.events(3) for call in calls]
    await second.worker("--sim-step-ms", 1)
    leaving.signal(signal.SIGKILL)
    assert ((await heard.end()).text, heard.last["migrations"]) == (tokenizer.decode(heard.tokens), 1)
    assert len(heard.logprobs) == 2500
    for start, call in zip(starts, calls, strict=True):
        deltas = [event.data["choices"][0]["delta"] for event in start + (await call.events())[:-1]]
        said = "".join(each.get("reasoning", "") + each.get("content", "") for each in deltas)
        assert said.strip() == heard.text.strip()


@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_a_tenants_large_request_on_a_shard_moves_between_builds(fleet, builds, client, move):
    first, second = builds
    (file := fleet.folder / "tenants.yaml").write_text("tenants: [{name: a}]")
    await first.router("--tenants", file)
    workers = [await first.worker("--journal-shards", 2, "--sim-step-ms", 20) for _ in range(2)]
    other, leaving = sorted(workers, key=lambda each: "~1 is ready" in each.log.read_text())
    other.signal(signal.SIGTERM)
    await other.exited()
    frames = client.stream([300], max_tokens=2000, temperature=0, tenant="a", stop=[f"{n:>1024}" for n in range(64)])
    tokens = (await anext(frames)).token_ids
    await second.worker("--sim-step-ms", 1)
    leaving.signal(MOVES[move])
    rest = [frame async for frame in frames]
    tokens += [token for frame in rest for token in frame.token_ids]
    assert (tokens, rest[-1].migrations) == (greedy_tokens([300], 2000), 1)


@pytest.mark.parametrize("key", ["hermes", "qwen3_xml"])
async def test_an_answer_moves_between_builds_inside_a_call(builds, publisher, key):
    flags = "--reasoning-parser", "qwen3", "--tool-call-parser", key, "--sim-say", SAMPLES[key].text
    leaving = await builds[0].worker(*flags, "--sim-step-ms", 20)
    heard = await publisher.enqueue(messages=HELLO, tools=TOOLS)
    await until(lambda: "quoted" in heard.parts.get(("tool_call", 0), ""))
    leaving.signal(signal.SIGKILL)
    await builds[1].worker(*flags, "--sim-step-ms", 1)
    assert ((await heard.end()).last["finish_reason"], heard.last["migrations"]) == ("tool_calls", 1)
    assert json.loads(heard.parts["tool_call", 0]) == WEATHER


async def test_the_old_build_leaves_an_answer_in_a_new_format_to_the_new(old, new, publisher):
    flags = "--tool-call-parser", "minimax_m2", "--sim-say", SAMPLES["minimax_m2"].calls
    leaving = await new.worker(*flags, "--sim-step-ms", 40, "--drain-timeout", 0)
    heard = await publisher.enqueue(messages=HELLO, tools=TOOLS)
    await until(lambda: "city" in heard.parts.get(("tool_call", 0), ""))
    leaving.signal(signal.SIGTERM)
    await leaving.exited()
    await old.worker()
    (await (await publisher.enqueue(prompt=[300], max_tokens=3, temperature=0)).end()).check([300], 3)
    await new.worker(*flags, "--sim-step-ms", 1)
    assert ((await heard.end()).last["finish_reason"], heard.last["migrations"]) == ("tool_calls", 1)
    assert json.loads(heard.parts["tool_call", 0]) == WEATHER
