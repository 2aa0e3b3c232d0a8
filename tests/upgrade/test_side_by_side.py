"""A rolling upgrade, or a rollback, loses nothing."""

import asyncio
import signal
import subprocess

import pytest

from tests.fleet.load import MOVES, Followed, Streams
from tests.harness import greedy_tokens, metric, until, until_metric
from tests.http.callers import HELLO, greedy, greedy_text, read_text, texts
from tests.upgrade.conftest import PYTHON

NEWER = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}}
"""A request that format 1 cannot hold."""
CHAT = "POST /v1/chat/completions HTTP/1.1"


def test_the_old_build_is_not_this_one():
    found = subprocess.run([PYTHON, "-I", "-c", "import segue_schemas.ledger"], check=False)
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


async def test_a_store_opens_whole_in_the_other_build(builds, publisher, callers, tokenizer):
    """It holds a finished, a released, a crashed, a waiting and a cancelled request, with pages and a journal."""
    first, second = builds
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


async def test_a_newer_request_is_turned_away_until_the_last_old_worker_has_left(old, new, publisher, callers):
    router, leaving, _ = await asyncio.gather(new.router(), old.worker(), new.worker())
    body, route = {"max_tokens": 3, **NEWER}, {"line": CHAT}
    refused = await callers.post(router, body, **route)
    assert (await refused.error(), refused.headers["retry-after"]) == ((503, "unavailable"), "1")
    assert (await (await publisher.generate(id="r", **body)).end()).error == "unavailable"
    assert await publisher.stored("queue") == 0
    leaving.signal(signal.SIGTERM)
    await leaving.exited()

    async def served():
        return not (await (await publisher.generate(id="r", **body)).end()).error

    await until(served)
    assert await (await callers.post(router, body, **route)).head() == 200


async def test_a_plain_request_to_a_model_that_thinks_moves_between_builds_with_its_text_whole(
    fleet, builds, publisher, callers, tokenizer
):
    """The request is of format 1, although this build splits its answer."""
    fleet.env["SEGUE_REASONING_PARSER"] = "deepseek_r1"
    first, second = builds
    *routers, leaving = await asyncio.gather(first.router(), second.router(), first.worker("--sim-step-ms", 20))
    body = {"messages": HELLO, "max_tokens": 2500, "temperature": 0, "ignore_eos": True}
    heard = await (await publisher.enqueue(**body)).reach(3)
    calls = [await callers.post(router, body | {"stream": True}, line=CHAT) for router in routers]
    starts = [await call.events(3) for call in calls]
    await second.worker("--sim-step-ms", 1)
    leaving.signal(signal.SIGKILL)
    assert ((await heard.end()).text, heard.last["migrations"]) == (tokenizer.decode(heard.tokens), 1)
    for start, call in zip(starts, calls, strict=True):
        deltas = [event.data["choices"][0]["delta"] for event in start + (await call.events())[:-1]]
        said = "".join(each.get("reasoning", "") + each.get("content", "") for each in deltas)
        assert said.strip() == heard.text.strip()


async def test_an_answer_with_logprobs_outlives_an_old_worker_that_sees_its_owner_die(old, new, publisher):
    _, owner = await asyncio.gather(new.router(), new.worker("--sim-step-ms", 20))
    heard = await (await publisher.generate(prompt=[300], max_tokens=2000, temperature=0, logprobs=1)).reach(3)
    _, watcher = await asyncio.gather(old.router(), old.worker())
    owner.kill()
    await until(lambda: "to a newer release" in watcher.log.read_text())
    assert (await (await publisher.enqueue(prompt=[301], max_tokens=3)).end()).error is None
    watcher.signal(signal.SIGTERM)
    assert await watcher.exited() == 0
    await new.worker("--sim-step-ms", 0)
    assert ((await heard.end()).tokens, len(heard.logprobs)) == (greedy_tokens([300], 2000), 2000)


async def test_a_newer_request_outwaits_an_old_worker_and_an_old_router(old, new, publisher):
    router = await new.router("--declare-model", "smol")
    heard = await publisher.generate(max_tokens=3, **NEWER)
    await until(lambda: publisher.stored("queue"))
    _, leaving = await asyncio.gather(old.router(), old.worker())
    await until_metric(router, "segue_queued_requests", 0)
    leaving.signal(signal.SIGTERM)
    assert (await leaving.exited(), heard.last) == (0, None)
    await new.worker()
    assert (await heard.end()).last["finish_reason"] == "length"


async def test_a_newer_request_that_an_old_worker_gives_up_on_does_not_vanish(old, new, publisher, callers):
    """After a rollback, ten minutes on."""
    router, route = await new.router("--declare-model", "smol"), {"line": CHAT}
    heard = await publisher.generate(max_tokens=3, **NEWER)
    plain = await callers.post(router, NEWER, **route)
    keyed = await callers.post(router, NEWER, {"Idempotency-Key": "k"}, **route)
    await until_metric(router, "segue_demand_requests", 3)
    worker = await old.after("from segue_worker import take; take._NEWER_FORMAT_S = 0").worker()
    assert (await heard.end()).error == "not_resumable"
    assert await plain.error() == (500, "not_resumable")
    assert await keyed.error() == (503, "unavailable")
    assert await metric(worker, "segue_generation_tokens_total") == 0
