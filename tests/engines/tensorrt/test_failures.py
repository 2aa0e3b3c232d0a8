"""A failed request, a dead engine and an abort are three different things."""

import asyncio
import sys
import threading

import pytest

from segue_worker.engines.sim import FAULT_FATAL, FAULT_REQUEST
from segue_worker.engines.tensorrt import runner
from tests.engines.harness import greedy, prompt_of
from tests.engines.tensorrt.rig import PROMPT, Rig, StartRig

ENDLESS = greedy(90_000)


async def test_a_request_error_ends_only_its_job(rig: Rig) -> None:
    other = rig.driver.submit(PROMPT, greedy(30))
    error = await rig.error_of(ENDLESS, [FAULT_REQUEST, *PROMPT])
    assert error.code == "engine_error" and "simulated request error" in error.message
    assert len(await rig.driver.collect(other)) == 30


async def test_a_prompt_refused_at_the_call_ends_only_its_job(start: StartRig) -> None:
    rig = await start("enable_chunked_prefill: false\nmax_num_tokens: 80")
    assert "max_num_tokens" in (await rig.error_of(greedy(1), prompt_of(81))).message
    assert len(await rig.driver.generate(PROMPT, greedy(1))) == 1


@pytest.mark.parametrize("kind", [TypeError, NotImplementedError, ValueError])
async def test_whatever_a_healthy_engine_raises_at_the_call_ends_only_that_job(rig: Rig, kind: type) -> None:
    rig.executor.refusals.append(kind("not like this"))
    assert "not like this" in (await rig.error_of(greedy(1))).message
    assert len(await rig.driver.generate(PROMPT, greedy(1))) == 1


async def test_a_full_command_queue_is_waited_for_but_not_for_ever(rig: Rig) -> None:
    full = sys.modules["tensorrt_llm.executor.utils"].EngineUnavailableError("the queue is full")
    rig.executor.refusals += [full] * (runner.BUSY_TRIES + 3)
    assert "the queue is full" in (await rig.error_of(greedy(1))).message
    assert len(await rig.driver.generate(PROMPT, greedy(1))) == 1


async def test_a_job_sent_to_a_dead_engine_is_not_failed(start: StartRig, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(runner, "POLL_S", 3600)
    rig = await start()
    rig.executor.die(RuntimeError("killed"))
    job = rig.driver.submit(PROMPT, ENDLESS)
    with pytest.raises(runner.EngineUnhealthy):
        await rig.driver.collect(job)
    assert not job.done


async def test_a_dead_engine_is_fatal_and_fails_no_job(rig: Rig) -> None:
    jobs = [rig.driver.submit(prompt, ENDLESS) for prompt in (PROMPT, [FAULT_FATAL, *PROMPT])]
    with pytest.raises(Exception, match=r"simulated fatal engine error|unhealthy"):
        await rig.driver.task
    jobs.append(rig.driver.submit(PROMPT, greedy(1, json_schema="{}")))
    for job in jobs:
        rig.engine.abort(job)
    assert not any(job.done for job in jobs)


async def test_a_request_error_from_a_dead_engine_is_fatal(start: StartRig, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(runner, "POLL_S", 3600)
    rig = await start()
    monkeypatch.setattr(rig.llm, "_check_health", lambda: False)
    job = rig.driver.submit([FAULT_REQUEST, *PROMPT], ENDLESS)
    with pytest.raises(runner.EngineUnhealthy):
        await rig.driver.collect(job)
    assert not job.done


async def test_an_engine_that_dies_while_idle_is_noticed(rig: Rig) -> None:
    rig.executor.die(RuntimeError("killed"))
    with pytest.raises(runner.EngineUnhealthy):
        await rig.driver.task


async def test_output_that_the_engine_cuts_short_is_an_error(rig: Rig) -> None:
    rig.llm._model.max_seq_len = len(PROMPT) + 5
    error = await rig.error_of(greedy(6))
    assert error.code == "engine_error" and "75 tokens" in error.message


async def test_an_abort_reaches_the_engine_and_waits_for_no_answer(start: StartRig) -> None:
    rig = await start("max_batch_size: 1")
    jobs = [rig.driver.submit(PROMPT, ENDLESS) for _ in range(2)]
    await rig.driver.until(lambda: rig.executor.active and rig.executor.waiting)
    for job in reversed(jobs):
        rig.engine.abort(job)
    await rig.driver.until(lambda: not (rig.executor.active or rig.executor.waiting))
    await rig.driver.until(lambda: not rig.engine._runner._streams)
    assert not rig.engine._attempts


async def test_a_library_that_blocks_holds_up_neither_abort_nor_exit(rig: Rig) -> None:
    job = rig.driver.submit(PROMPT, ENDLESS)
    await rig.driver.until(lambda: rig.driver.output[job])
    stuck, released = threading.Event(), threading.Event()
    rig.executor.active[0].result.put(lambda: (stuck.set(), released.wait()))
    try:
        await rig.driver.until(stuck.is_set)
        rig.engine.abort(job)
        assert rig.engine.stats().kv_usage == 0
        rig.driver.task.cancel()
        await asyncio.wait([rig.driver.task])
    finally:
        released.set()


async def test_a_long_prefill_counts_as_progress(start: StartRig) -> None:
    rig = await start("max_num_tokens: 1\nkv_cache_config: {max_tokens: 160000}")
    job = rig.driver.submit(prompt_of(80_000), greedy(1))
    await rig.driver.until(lambda: rig.engine.stats().kv_usage == 0.5)
    before = rig.engine.stats().progress
    await rig.driver.until(lambda: rig.engine.stats().progress > before)
    assert not rig.driver.output[job]
