"""Whole workers on the TensorRT-LLM adapter. The library is the stand-in in tests/standin, not the real one."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.fleet.load import MOVES, Streams
from tests.harness import metric, until_metric


@pytest.fixture(autouse=True)
def standin(bare_fleet):
    paths = [str(Path(__file__).parents[1] / "standin"), os.environ.get("PYTHONPATH")]
    bare_fleet.env |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "STANDIN_STEP_MS": "10"}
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


@pytest.mark.parametrize("roles", [["both"], ["prefill", "decode"]], ids=["one role", "two roles"])
async def test_a_seed_and_a_grammar_outlive_a_crash(fleet, publisher, roles):
    word = {"type": "string", "pattern": "^[a-z]{400}$"}
    shape = {"type": "json_schema", "json_schema": {"schema": word}}
    requests = [{"max_tokens": 400}, {"max_tokens": 410, "response_format": shape}]
    doomed = [await fleet.worker("--role", role) for role in roles]
    fleet.env["STANDIN_STEP_MS"] = "1"
    cut = [await publisher.enqueue(prompt=[300], seed=1, **fields) for fields in requests]
    for heard in cut:
        await heard.reach(20)
    for worker in doomed:
        worker.signal(signal.SIGKILL)
    for role in roles:
        await fleet.worker("--role", role)
    for heard, fields in zip(cut, requests, strict=True):
        whole = await (await publisher.enqueue(prompt=[300], seed=1, **fields)).end()
        assert ((await heard.end()).error, heard.tokens, heard.text) == (None, whole.tokens, whole.text)
        assert heard.last["migrations"] > whole.last["migrations"]
    assert len(json.loads(cut[1].text)) == 400 and cut[1].last["finish_reason"] == "stop"


async def test_prefill_and_decode_repeat_no_token(fleet, publisher, tokenizer):
    prefill, decode = await fleet.worker("--role", "prefill"), await fleet.worker("--role", "decode")
    await (await Streams(4, 20).start(publisher.enqueue)).end_whole(tokenizer)
    assert await metric(decode, "segue_kv_transfers_total", result="ok") == 4
    await until_metric(prefill, "segue_kv_cache_usage_perc", 0)
