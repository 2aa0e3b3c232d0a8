"""Cancels and deadlines hold in every state."""

import signal

import pytest

from tests.fleet.load import Streams
from tests.harness import metric, until, until_metric

ENDLESS = {"prompt": [300], "max_tokens": 8000}


async def cancelled(publisher, heard, request_id="r"):
    assert await publisher.cancel(request_id) == {"id": request_id, "cancelled": True}
    last = (await heard.end()).last
    assert (last["finish_reason"], "error" in last) == ("cancelled", False)
    assert last["usage"]["completion_tokens"] == len(heard.tokens)


async def test_cancel_while_generating_disturbs_nobody_else(fleet, publisher, tokenizer):
    worker = await fleet.worker()
    others = await Streams(4, 300).start(publisher.enqueue)
    await cancelled(publisher, await (await publisher.enqueue(id="r", **ENDLESS)).reach(3))
    await others.end_whole(tokenizer)
    await until_metric(worker, "segue_kv_cache_usage_perc", 0)
    assert await metric(worker, "segue_cancels_total", state="running") == 1
    assert await metric(worker, "segue_stale_appends_total") == 0


async def test_cancel_while_prefilling_frees_the_slot(fleet, publisher):
    worker = await fleet.worker("--max-concurrency", 1, "--sim-prefill-ms-per-1k", 100_000)
    heard = await publisher.enqueue(id="r", prompt=[300] * 8000, max_tokens=5)
    await until_metric(worker, "segue_num_requests_running", 1)
    await cancelled(publisher, heard)
    (await (await publisher.enqueue(prompt=[301], max_tokens=2)).end()).check([301], 2)


@pytest.mark.parametrize("door", ["generate", "enqueue"])
async def test_cancel_while_queued_needs_no_worker(fleet, publisher, door):
    await fleet.router("--declare-model", "smol")
    heard = await getattr(publisher, door)(id="r", **ENDLESS)
    await until(lambda: publisher.stored("queue"))  # A router's write takes a moment, and a cancel may come first.
    await cancelled(publisher, heard)
    await publisher.queue_empties()


async def test_a_cancel_that_comes_first_applies_later(fleet, publisher):
    worker = await fleet.worker()
    await publisher.cancel("r")
    assert (await (await publisher.enqueue(id="r", **ENDLESS)).end()).last["finish_reason"] == "cancelled"
    assert await metric(worker, "segue_generation_tokens_total") == 0


async def test_a_cancel_that_races_its_request_gives_one_ending(fleet, publisher):
    await fleet.router()
    await fleet.worker()
    all_heard = []
    for index in range(100):
        await publisher.nc.publish("segue.v1.cancel", b'{"id": "r%d"}' % index)
        all_heard.append(await (await publisher.generate(id=f"r{index}", **ENDLESS)).end())
    await publisher.queue_empties()
    assert sum(heard.repeats for heard in all_heard) == 0


async def test_cancel_while_moving_frees_both_workers(fleet, publisher):
    first = await fleet.worker("--drain-timeout", 1000)
    heard = await (await publisher.enqueue(id="r", prompt=[300] * 1000, max_tokens=7000)).reach(1)
    second = await fleet.worker("--sim-prefill-ms-per-1k", 100_000)
    first.signal(signal.SIGTERM)
    await until_metric(second, "segue_num_requests_waiting", 1)
    await cancelled(publisher, heard)
    assert await first.exited() == 0
    await until_metric(second, "segue_num_requests_waiting", 0)
    await until_metric(second, "segue_kv_cache_usage_perc", 0)
    assert heard.repeats == 0


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP])
async def test_cancel_with_the_only_worker_gone(fleet, publisher, how):
    await fleet.router()
    worker = await fleet.worker("--drain-timeout", 0)
    heard = await (await publisher.generate(id="r", **ENDLESS)).reach(3)
    worker.signal(how)
    if how != signal.SIGSTOP:
        await worker.exited()
    await cancelled(publisher, heard)
    await publisher.queue_empties()


@pytest.mark.parametrize("door", ["generate", "enqueue"])
async def test_a_deadline_ends_a_request_queued_or_running(fleet, publisher, door):
    await fleet.router("--declare-model", "smol")
    send = getattr(publisher, door)
    assert (await (await send(timeout_s=0.3, **ENDLESS)).end()).error == "deadline_exceeded"
    await publisher.queue_empties()
    await fleet.worker()
    running = await (await send(timeout_s=3, **ENDLESS)).end()
    assert running.error == "deadline_exceeded"
    assert running.last["usage"]["completion_tokens"] == len(running.tokens) > 0


async def test_a_deadline_is_kept_across_a_move(fleet, publisher):
    first = await fleet.worker()
    heard = await (await publisher.enqueue(timeout_s=6, **ENDLESS)).reach(1)
    await fleet.worker()
    first.kill()
    await until(lambda: heard.last)
    assert heard.error == "deadline_exceeded"
