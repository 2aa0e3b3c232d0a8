"""The histograms of a request's sizes and times."""

import signal

import pytest

from tests.harness import metric, until_metric


async def test_a_request_that_moves_counts_once_and_whole(fleet, publisher):
    first = await fleet.worker("--sim-step-ms", 10, "--sim-prefill-ms-per-1k", 2000)
    second = await fleet.worker("--sim-step-ms", 10, "--role", "decode")
    heard = await (await publisher.enqueue(prompt=[300] * 150, max_tokens=101)).reach(5)
    first.signal(signal.SIGTERM)
    assert (await heard.end()).last["migrations"] == 1
    await until_metric(second, "segue_request_prompt_tokens_count", 1)

    async def total(name):
        assert await metric(second, f"segue_request_{name}_count") == 1
        return await metric(second, f"segue_request_{name}_sum")

    assert (await total("prompt_tokens"), await total("generation_tokens")) == (150, 101)
    prefill_s, decode_s = await total("prefill_time_seconds"), await total("decode_time_seconds")
    assert prefill_s >= 0.3 and decode_s >= 0.5
    assert prefill_s + decode_s <= await metric(second, "segue_e2e_request_latency_seconds_sum")
    assert await total("time_per_output_token_seconds") == pytest.approx(decode_s / 100)
