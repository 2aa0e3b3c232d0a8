"""How long streams stand still when their worker is drained, killed or frozen."""

import asyncio
import signal
import sys
from dataclasses import replace

from benchmarks.answers import WRONG_USAGE, read_answer
from benchmarks.bench import STEP_MS, Bench
from benchmarks.measurement import Measurement, summarize
from benchmarks.meter import collector_paused, metered
from benchmarks.report import Section, Table, number
from benchmarks.systems import Deployment, Setup, System, running_requests
from benchmarks.workload import Load
from segue.local.process import Process
from segue_worker.settings import Settings

_PROMPT_TOKENS = 1000
_PREFILLS_MS = (0, 500)
_PEER_STREAM_TIMEOUT_S = 3
_SIGNAL_AFTER_S = 0.7
_TIME_LIMIT_S = 30.0
_ANSWER_TOKENS = {signal.SIGTERM: 336, signal.SIGKILL: 80, signal.SIGSTOP: 80}
"""A draining Dynamo worker goes on for 5 s, and answers must outlast that to be moved."""


async def pauses(bench: Bench) -> Section:
    streams, systems = bench.scaled(64), list[System]([bench.segue])
    if bench.peer:
        systems.append(replace(bench.peer, stream_timeout_s=_PEER_STREAM_TIMEOUT_S))
    table = Table(["Signal", "Prefill, ms", "System", "Streams hit", "Lost", "Wrong usage", "Longest pause, ms"], [])
    method = (
        f"{streams} streams at {STEP_MS:g} ms on two workers, with prompts of {_PROMPT_TOKENS:,} tokens. The busier "
        f"worker gets the signal. A pause includes one ordinary step. Segue gives up on a silent worker after "
        f"{Settings.hang_timeout_s:g} s, its default. Dynamo has migration on, and a stream timeout of "
        f"{_PEER_STREAM_TIMEOUT_S} s, without which it waits for ever: the SIGSTOP rows mostly show those two settings."
    )
    section = Section("Pauses", method, [table])
    for blow, max_tokens in _ANSWER_TOKENS.items():
        load = Load(streams, prompt_tokens=_PROMPT_TOKENS, max_tokens=max_tokens)
        for prefill_ms in _PREFILLS_MS:
            setup = Setup(streams, STEP_MS, prefill_ms_per_1k=prefill_ms * 1000 / _PROMPT_TOKENS)
            for system in systems:
                name = f"{blow.name}, {prefill_ms} ms of prefill: {system.name}"
                print(f"  {name}", file=sys.stderr)
                hit, miscounted, run = await _inflict(bench, system, setup, load, blow)
                figures = map(number, (hit, run.failures, miscounted, run.longest_gap_ms))
                table.rows.append([blow.name, number(prefill_ms), system.name, *figures])
                section.measurements[name] = [run]
    return section


async def _inflict(
    bench: Bench, system: System, setup: Setup, load: Load, blow: signal.Signals
) -> tuple[int, int, Measurement]:
    """The streams that the victim had, those with only their usage wrong, and what all saw from the signal on."""
    async with system.deploy(setup) as deployment:
        await bench.burst(system, deployment, Load(load.streams, prompt_tokens=8, max_tokens=16), seed="warm-up")
        client = await bench.client(deployment, load)
        with collector_paused():
            async with asyncio.TaskGroup() as tasks:
                running = tasks.create_task(client.run(time_limit_s=_TIME_LIMIT_S), name="load")
                await asyncio.sleep(setup.prefill_ms_per_1k * load.prompt_tokens / 1e6 + _SIGNAL_AFTER_S)
                hit, victim = await _busiest(deployment)
                async with metered({}) as window:
                    victim.signal(blow)
                    await running
    answers = [read_answer(exchange) for exchange in client.exchanges]
    faults = [bench.fault(system, each, bench.workload.sim_answer(each.question)) for each in answers]
    # Dynamo counts replayed tokens as part of the prompt. Such a stream has still survived.
    survivors = [answer for answer, found in zip(answers, faults, strict=True) if found in (None, WRONG_USAGE)]
    return hit, faults.count(WRONG_USAGE), summarize(survivors, load.requests, window)


async def _busiest(deployment: Deployment) -> tuple[int, Process]:
    counts = [(await running_requests(worker), worker) for worker in deployment.workers]
    return max(counts, key=lambda each: each[0])
