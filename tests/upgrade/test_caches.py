"""A worker of the release moves no cache, and is asked for none."""

import signal

from tests.engines.harness import prompt_of
from tests.harness import metric

PREFILL = "--sim-prefill-ms-per-1k", 50


async def test_a_drain_between_builds_costs_a_prefill_and_nothing_else(builds, publisher):
    first, second = builds
    leaving = await first.worker(*PREFILL, "--sim-step-ms", 20)
    await (await publisher.enqueue(prompt=prompt_of(1000, 1), max_tokens=1)).end()
    heard = await (await publisher.enqueue(prompt=prompt_of(1000), max_tokens=2500)).reach(1)
    successor = await second.worker(*PREFILL, "--sim-step-ms", 0)
    leaving.signal(signal.SIGTERM)
    (await heard.end()).check(prompt_of(1000), 2500)
    assert (heard.last["migrations"], heard.repeats, await leaving.exited()) == (1, 0, 0)
    assert await metric(successor, "segue_kv_transfers_total") == 0
    assert "ignored a call" not in leaving.log.read_text() + successor.log.read_text()
