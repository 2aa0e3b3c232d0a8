"""A request error ends one request. Anything else hands every request back and ends the worker."""

import asyncio
import signal
import subprocess
import sys

import psutil
import pytest

from segue_worker.engines.sim import FAULT_FATAL, FAULT_REQUEST, FAULT_STALL
from tests.fleet.load import Streams
from tests.harness import greedy_tokens, metric, until, until_metric

FAULTS = ("--sim-faults", "--stall-timeout", 3, "--sim-step-ms", 20)


async def test_a_request_error_ends_only_that_request(fleet, publisher, tokenizer):
    worker = await fleet.worker(*FAULTS)
    others = await Streams(4, 50).start(publisher.enqueue)
    heard = await (await publisher.enqueue(prompt=[FAULT_REQUEST], max_tokens=50, temperature=0)).end()
    assert (heard.error, heard.tokens) == ("engine_error", greedy_tokens([FAULT_REQUEST], 3))
    await others.end_whole(tokenizer)
    assert await metric(worker, "segue_requests_finished_total", reason="engine_error") == 1


@pytest.mark.parametrize(("fault", "cause"), [(FAULT_FATAL, "simulated fatal"), (FAULT_STALL, "engine stalled")])
async def test_a_fatal_error_hands_everything_back_and_exits_1(fleet, publisher, tokenizer, fault, cause):
    worker = await fleet.worker(*FAULTS, "--ack-wait", 600)
    others = await Streams(4, 2000).start(publisher.enqueue)
    culprit = await publisher.enqueue(prompt=[fault], max_tokens=50)
    assert await worker.exited() == 1
    assert cause in worker.log.read_text()
    successor = await fleet.worker("--sim-step-ms", 0)
    await others.end_whole(tokenizer)
    (await culprit.end()).check([fault], 50)
    assert others.repeats == 0
    assert await metric(successor, "segue_handoffs_total", cause="fatal") == 5


@pytest.mark.parametrize("fault", [FAULT_FATAL, FAULT_STALL])
async def test_poison_takes_three_workers_and_its_batch_mates_finish(fleet, publisher, tokenizer, fault):
    worker = await fleet.worker(*FAULTS)
    others = await Streams(6, 1000).start(publisher.enqueue)
    poison = await publisher.enqueue(prompt=[fault], max_tokens=50)
    for _ in range(2):
        assert await worker.exited() == 1
        worker = fleet.launch("worker", *FAULTS)
    assert await worker.exited() == 1
    assert (await poison.end()).error == "too_many_crashes"
    last = await fleet.worker("--sim-faults", "--sim-step-ms", 0)
    await others.end_whole(tokenizer)
    assert last.exit_status is None


async def test_progress_clears_a_requests_crashes(fleet, publisher, tokenizer):
    worker = await fleet.worker("--sim-step-ms", 10)
    streams = await Streams(2, 8000).start(publisher.enqueue)
    for _ in range(4):
        await streams.reach(len(streams.heard[0].tokens) + 60)
        worker.kill()
        worker = await fleet.worker("--sim-step-ms", 10)
    await fleet.worker("--sim-step-ms", 0)
    worker.signal(signal.SIGTERM)
    await streams.end_whole(tokenizer)


async def test_a_freeze_longer_than_the_stall_timeout_is_no_stall(fleet, publisher, tokenizer):
    """The worker is alone, so its engine still has the stream when it thaws."""
    worker = await fleet.worker("--stall-timeout", 1.5, "--ack-wait", 600, "--sim-step-ms", 10)
    streams = await Streams(1, 8000).start(publisher.enqueue)
    worker.signal(signal.SIGSTOP)
    await until(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED)
    await asyncio.sleep(2 * 1.5)  # The fault is the freeze's length.
    worker.signal(signal.SIGCONT)
    await streams.advance(50)
    await fleet.worker("--sim-step-ms", 0)
    worker.signal(signal.SIGTERM)
    await streams.end_whole(tokenizer)
    assert (await worker.exited(), streams.migrations) == (0, {1})


async def test_the_canary_runs_when_idle_and_stays_out_of_user_metrics(fleet):
    worker = await fleet.worker("--canary-interval", 0.05)

    async def ran_again():
        return await metric(worker, "segue_canaries_total", result="ok") >= 3

    await until(ran_again)
    for name in ("generation_tokens", "prompt_tokens", "requests_finished", "prefix_cache_queries"):
        assert await metric(worker, f"segue_{name}_total") == 0


def worker_with(fleet, sabotage, *flags):
    """A real worker whose sim engine has been tampered with."""
    script = f"import time\nfrom segue_worker.engines.sim import *\n{sabotage}\nfrom segue.cli import main\nmain()"
    return fleet.launch("worker", *flags, program=(sys.executable, "-c", script))


async def test_a_failing_canary_keeps_a_worker_unready_and_then_ends_it(fleet):
    refuse = "def refuse(self, job): raise RequestError('engine_error', 'no')\nSimEngine.submit = refuse"
    worker = worker_with(fleet, refuse, "--canary-interval", 0.1)
    assert await worker.exited() == 1
    assert "the canary failed 3 times" in worker.log.read_text()
    assert "is ready" not in worker.log.read_text()


async def test_a_watchdog_ends_a_worker_whose_event_loop_is_blocked(fleet, publisher):
    block = "submit = SimEngine.submit\n"
    block += "SimEngine.submit = lambda self, job: submit(self, job) if job.canary else time.sleep(1000)"
    worker = worker_with(fleet, block, "--stall-timeout", 2)
    await worker.ready()
    heard = await publisher.enqueue(prompt=[300], max_tokens=5)
    assert await worker.exited() == 1
    assert "event loop has been blocked" in worker.log.read_text()
    await fleet.worker()
    (await heard.end()).check([300], 5)


async def test_workers_that_are_only_paused_in_turn_end_no_stream(fleet, publisher, tokenizer):
    """No stream makes enough tokens on one worker to clear its record."""
    flags = ("--sim-step-ms", 400, "--hang-timeout", 0.9)
    workers = [await fleet.worker(*flags)]
    streams = await Streams(4, 200).start(publisher.enqueue, 1)
    for _ in range(3):
        workers.append(await fleet.worker(*flags))
        workers[-2].signal(signal.SIGSTOP)
        await until_metric(workers[-1], "segue_rescues_total", 1)
        if len(workers) < 4:
            await until(lambda: metric(workers[-1], "segue_handoffs_total", cause="crash"))
    await fleet.worker("--sim-step-ms", 0)
    for worker in workers[:3]:
        worker.signal(signal.SIGCONT)
    for worker in workers:
        worker.signal(signal.SIGTERM)
    await streams.end_whole(tokenizer)


HANGS = {
    "sleeps": "time.sleep(3)",
    "holds the interpreter": "hog()",
    "stops for good": "os.kill(os.getpid(), signal.SIGSTOP)",
}


@pytest.mark.parametrize("hang", HANGS)
async def test_a_request_that_hangs_its_workers_ends_after_three(fleet, publisher, hang):
    """A worker that comes back by itself gets time to say why it was silent, and the others do not."""
    sabotage = f"""
import functools, os, signal, sys
from segue_worker.settings import Settings
init, submit = Settings.__init__, SimEngine.submit
Settings.__init__ = functools.partialmethod(init, gone_after_s={1 if hang == "stops for good" else 30})
def hog():
    sys.setswitchinterval(100)
    start, cpu = time.monotonic(), time.process_time()
    while time.monotonic() < start + 3 or time.process_time() < cpu + 1: pass
    sys.setswitchinterval(0.005)
def hanging(self, job):
    if job.prompt == [666]:
        print("hanging", flush=True)
        {HANGS[hang]}
    submit(self, job)
SimEngine.submit = hanging"""
    workers = [worker_with(fleet, sabotage, "--hang-timeout", 0.9, "--sim-step-ms", 50) for _ in range(4)]
    for worker in workers:
        await worker.ready()
    assert (await (await publisher.enqueue(prompt=[666], max_tokens=500)).end()).error == "too_many_crashes"
    assert sum(worker.log.read_text().count("hanging") for worker in workers) == 3
    (await (await publisher.enqueue(prompt=[300], max_tokens=2)).end()).check([300], 2)


BREAKS = """
from segue_worker.model import prompts
from segue_worker.requests import generation, life, preparer
class Panic(BaseException): pass
def breaking(owner, name, word, kind):
    real = getattr(owner, name)
    def broken(*arguments, **named):
        if word in (said := repr(arguments)):
            raise kind(said)
        return real(*arguments, **named)
    setattr(owner, name, broken)
breaking(life, "read_work", "secret message", KeyError)
breaking(prompts.Chat, "show", "secret chat", TypeError)
breaking(prompts.Encoder, "encode", "secret text", Panic)
breaking(prompts, "grammar_for", "secret grammar", RecursionError)
breaking(preparer, "decode_body", "secret body", MemoryError)
breaking(generation, "stream_for", "secret answer", ValueError)
"""


async def test_an_unexpected_exception_over_one_prompt_fails_only_that_request(fleet, publisher, callers, tokenizer):
    worker, router = worker_with(fleet, BREAKS), await fleet.router()
    await worker.ready()
    others = await Streams(2, 300).start(publisher.enqueue)
    requests = [{"prompt": f"secret {word}"} for word in ("message", "text", "grammar", "answer")]
    for fields in [*requests, {"messages": [{"role": "user", "content": "secret chat"}]}]:
        heard = await (await publisher.enqueue(**fields, max_tokens=2)).end()
        assert heard.error == "engine_error" and "secret" not in str(heard.last), fields
    for body, path in [("secret body" * 200_000, "/v1/completions"), ("secret text", "/tokenize")]:
        call = await callers.post(router, {"prompt": body}, line=f"POST {path} HTTP/1.1")
        assert await call.error() == (500, "engine_error")
    await others.end_whole(tokenizer)
    assert (others.migrations, worker.exit_status) == ({0}, None)
    assert worker.log.read_text().count("which ends that request") == 7
    assert "secret" not in worker.log.read_text()


async def test_a_slow_load_is_alive_but_not_ready_and_can_be_stopped(fleet):
    worker = worker_with(fleet, "SimEngine.load = lambda self: time.sleep(1000)")
    await until(lambda: "loading" in worker.log.read_text())
    assert [await worker.get(path) for path in ("/healthz", "/readyz")] == [(200, "alive\n"), (503, "loading\n")]
    worker.signal(signal.SIGTERM)
    assert await worker.exited() == 0


async def test_an_engine_that_never_shuts_down_does_not_hold_the_exit(fleet):
    worker = worker_with(fleet, "SimEngine.close = lambda self: time.sleep(1000)")
    await worker.ready()
    worker.signal(signal.SIGTERM)
    assert await worker.exited() == 0


def test_a_missing_engine_says_what_to_install():
    command = [sys.executable, "-m", "segue", "worker", "--model", "m", "--engine", "tensorrt-llm"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "`tensorrt-llm` extra" in result.stderr
