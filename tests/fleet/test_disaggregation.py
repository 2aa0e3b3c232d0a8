"""Prefill and decode workers, with a cancel or a kill at each stage of a transfer."""

import signal

import pytest

from tests.fleet.load import Streams
from tests.fleet.proxy import Proxy
from tests.harness import metric, until_metric

PREFILL, DECODE = ("--role", "prefill"), ("--role", "decode")
REQUEST = {"id": "r", "prompt": [300] * 100, "max_tokens": 50}


async def idle(*workers):
    for worker in workers:
        for gauge in ("segue_kv_cache_usage_perc", "segue_num_requests_running", "segue_num_requests_waiting"):
            await until_metric(worker, gauge, 0)


async def test_the_prefill_worker_makes_one_token_and_the_decoder_the_rest(fleet, publisher, tokenizer):
    prefill, decode = await fleet.worker(*PREFILL, "--max-concurrency", 4), await fleet.worker(*DECODE)
    streams = await Streams(20, 30).start(publisher.enqueue)
    await streams.end_whole(tokenizer)
    assert (streams.migrations, streams.repeats) == ({0}, 0)
    assert await metric(prefill, "segue_generation_tokens_total") == 20
    assert await metric(decode, "segue_kv_transfers_total", result="ok") == 20
    assert await metric(decode, "segue_prefill_tokens_total") == 0
    (await (await publisher.enqueue(prompt=[300], max_tokens=1)).end()).check([300], 1)
    await idle(prefill, decode)


async def test_demand_tells_the_pools_apart(fleet, publisher):
    router = await fleet.router()
    await fleet.worker(*PREFILL, "--max-concurrency", 2)
    for _ in range(5):
        await publisher.enqueue(prompt=[300], max_tokens=5)
    await until_metric(router, "segue_lane_demand_requests", 2, pool="decode")
    await until_metric(router, "segue_lane_demand_requests", 3, pool="prefill")
    assert await metric(router, "segue_demand_requests", model="smol") == 5


async def test_100_cancels_between_prefill_and_decode_leave_nothing_behind(fleet, publisher):
    prefill = await fleet.worker(*PREFILL, "--max-concurrency", 4, "--transfer-timeout", 1000)
    decode = None
    for index in range(100):
        if index == 50:
            decode = await fleet.worker(*DECODE)
        heard = await (await publisher.enqueue(**REQUEST | {"id": f"r{index}", "max_tokens": 8000})).reach(1)
        await publisher.cancel(f"r{index}")
        assert (await heard.end()).last["finish_reason"] == "cancelled"
    await idle(prefill, decode)
    (await (await publisher.enqueue(**REQUEST)).end()).check(REQUEST["prompt"], 50)


@pytest.mark.parametrize("fault", ["prefill killed", "expiry"])
async def test_the_decoder_recomputes_a_cache_that_is_gone(fleet, publisher, fault):
    prefill = await fleet.worker(*PREFILL, "--transfer-timeout", 0.2 if fault == "expiry" else 1000)
    heard = await (await publisher.enqueue(**REQUEST)).reach(1)
    if fault == "expiry":
        await until_metric(prefill, "segue_kv_transfers_total", 1, result="expired")
        await idle(prefill)
    else:
        await until_metric(prefill, "segue_num_requests_running", 0)
        prefill.kill()
    decode = await fleet.worker(*DECODE)
    (await heard.end()).check(REQUEST["prompt"], 50)
    assert await metric(decode, "segue_kv_transfers_total", result="failed") == 1
    assert await metric(decode, "segue_prefill_tokens_total") == 101


@pytest.mark.parametrize("fault", ["cancel", "prefill killed", "decode killed", "timeout"])
async def test_a_fault_in_mid_transfer(fleet, publisher, fault):
    async with Proxy(fleet.url) as proxy:
        await fleet.router()
        prefill = await fleet.worker(*PREFILL, "--nats", proxy.url, "--transfer-timeout", 1000)
        heard = await (await publisher.enqueue(**REQUEST)).reach(1)
        await until_metric(prefill, "segue_num_requests_running", 0)
        proxy.withhold = b"ReadKv"
        decode = await fleet.worker(*DECODE)
        await proxy.withheld.wait()
        if fault == "cancel":
            await publisher.cancel("r")
        elif fault == "prefill killed":
            prefill.kill()
        elif fault == "decode killed":
            decode.kill()
            decode = await fleet.worker(*DECODE)
        await heard.end()
        if fault != "cancel":
            heard.check(REQUEST["prompt"], 50)
        proxy.passing.set()
        await idle(decode, *[prefill] * (fault != "prefill killed"))


async def test_a_prefill_worker_killed_while_prefilling_is_replaced(fleet, publisher):
    prefill = await fleet.worker(*PREFILL, "--sim-prefill-ms-per-1k", 10**6)
    await fleet.worker(*DECODE)
    heard = await publisher.enqueue(**REQUEST)
    await until_metric(prefill, "segue_num_requests_running", 1)
    prefill.kill()
    (await heard.end()).check(REQUEST["prompt"], 50)


async def test_a_draining_prefill_worker_waits_for_its_transfers(fleet, publisher):
    prefill = await fleet.worker(*PREFILL, "--drain-timeout", 1000)
    heard = await (await publisher.enqueue(**REQUEST)).reach(1)
    prefill.signal(signal.SIGTERM)
    decode = await fleet.worker(*DECODE)
    (await heard.end()).check(REQUEST["prompt"], 50)
    assert await metric(decode, "segue_kv_transfers_total", result="ok") == 1
    assert await prefill.exited() == 0


async def test_a_decoders_requests_move_like_any_others(fleet, publisher, tokenizer):
    await fleet.worker(*PREFILL)
    first = await fleet.worker(*DECODE, "--sim-step-ms", 20)
    streams = await Streams(8, 1000).start(publisher.enqueue)
    await fleet.worker(*DECODE, "--sim-step-ms", 0)
    first.signal(signal.SIGTERM)
    await streams.end_whole(tokenizer)
    assert (streams.migrations, streams.repeats) == ({1}, 0)
