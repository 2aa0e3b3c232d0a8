"""Whole workers on the TensorRT-LLM adapter. The library is the stand-in in tests/standin, not the real one."""

import signal
from pathlib import Path

import pytest

from tests.fleet.load import MOVES, Streams
from tests.harness import metric, until_metric


@pytest.fixture(autouse=True)
def standin(bare_fleet):
    bare_fleet.env |= {"PYTHONPATH": str(Path(__file__).parents[1] / "standin"), "STANDIN_STEP_MS": "10"}
    del bare_fleet.env["SEGUE_ENGINE"]  # Where it is installed, it is the default.


@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_streams_outlive_their_worker(fleet, publisher, tokenizer, move):
    first = await fleet.worker()
    assert "on tensorrt-llm" in first.log.read_text()
    streams = await Streams(8, 1500).start(publisher.enqueue)
    fleet.env["STANDIN_STEP_MS"] = "1"
    await fleet.worker()
    first.signal(MOVES[move])
    await streams.end_whole(tokenizer)
    assert streams.migrations == {1}


async def test_a_dead_engine_that_will_not_shut_down_loses_nothing(fleet, publisher, tokenizer):
    fleet.env["STANDIN_SHUTDOWN_MS"] = "1000000"
    first = await fleet.worker()
    streams = await Streams(4, 1500).start(publisher.enqueue)
    assert (await (await publisher.enqueue(prompt=[11], max_tokens=50)).end()).error == "engine_error"
    await publisher.enqueue(prompt=[12], max_tokens=5)
    assert await first.exited() == 1
    fleet.env["STANDIN_STEP_MS"] = "1"
    await fleet.worker()
    await streams.end_whole(tokenizer)


async def test_a_seeded_request_finishes_in_place(fleet, publisher):
    first = await fleet.worker("--drain-timeout", 1000)
    heard = await (await publisher.enqueue(prompt=[300], max_tokens=500, seed=1)).reach(1)
    await fleet.worker()
    first.signal(signal.SIGTERM)
    (await heard.end()).check([300], 500)
    assert (heard.last["migrations"], await first.exited()) == (0, 0)


async def test_prefill_and_decode_repeat_no_token(fleet, publisher, tokenizer):
    prefill, decode = await fleet.worker("--role", "prefill"), await fleet.worker("--role", "decode")
    await (await Streams(4, 20).start(publisher.enqueue)).end_whole(tokenizer)
    assert await metric(decode, "segue_kv_transfers_total", result="ok") == 4
    await until_metric(prefill, "segue_kv_cache_usage_perc", 0)
