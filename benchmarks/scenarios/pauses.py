"""How long streams stand still when their worker is drained, killed or frozen."""

import asyncio
import signal
import sys
from dataclasses import replace

from benchmarks.answers import WRONG_USAGE, read_answer
from benchmarks.bench import STEP_MS, Bench
from benchmarks.measurement import Measurement, summarize
from benchmarks.meter import collector_paused, metered
from benchmarks.report import Section, Table, Target, median, number, spread
from benchmarks.systems import Deployment, Setup, System, running_requests
from benchmarks.workload import Load
from segue.local.process import Process
from segue_worker.settings import Settings

_PROMPT_TOKENS = 1000
_PREFILLS_MS = (0, 500)
_ROUNDS = 9
"""For the kill with no prefill, whose pause depends on where in a step it falls."""
_PEER_STREAM_TIMEOUT_S = 3
_SIGNAL_AFTER_S = 0.7
_ON_ITS_WAY_S = 0.15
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
    cases = [(blow, prefill_ms, 1) for blow in _ANSWER_TOKENS for prefill_ms in _PREFILLS_MS] + [(signal.SIGKILL, 0, 3)]
    pause: dict[tuple[signal.Signals, int, int, str], float] = {}
    for blow, prefill_ms, nodes in cases:
        load = Load(streams, prompt_tokens=_PROMPT_TOKENS, max_tokens=_ANSWER_TOKENS[blow])
        setup = Setup(streams, STEP_MS, prefill_ms * 1000 / _PROMPT_TOKENS, nats_nodes=nodes)
        rounds = _ROUNDS if (blow, prefill_ms) == (signal.SIGKILL, 0) and not bench.quick else 1
        for system in systems if nodes == 1 else systems[:1]:
            label = system.name + ", three NATS servers" * (nodes > 1)
            print(f"  {blow.name}, {prefill_ms} ms of prefill: {label}", file=sys.stderr)
            hits, miscounts, runs = zip(
                *[await _inflict(bench, system, setup, load, blow) for _ in range(rounds)], strict=True
            )
            counts = map(number, (max(hits), sum(run.failures for run in runs), max(miscounts)))
            table.rows.append([blow.name, number(prefill_ms), label, *counts, spread(runs, _longest)])
            section.measurements[f"{blow.name}, {prefill_ms} ms of prefill: {label}"] = list(runs)
            pause[blow, prefill_ms, nodes, system.name] = median(runs, _longest)
    ours = bench.segue.name
    section.targets.append(Target.at_most("SIGKILL on three NATS servers, ms", pause[signal.SIGKILL, 0, 3, ours], 200))
    section.targets.append(Target.at_most("SIGSTOP, ms", pause[signal.SIGSTOP, 0, 1, ours], 1200))
    section.targets.append(
        Target.at_most("A message to a dying worker, ms", await _stray_wait_ms(bench, streams), 1000)
    )
    for peer in systems[1:]:
        ratio = pause[signal.SIGKILL, 0, 1, ours] / pause[signal.SIGKILL, 0, 1, peer.name]
        section.targets.append(Target.at_most("SIGKILL: pause, Segue / Dynamo", ratio, 1))
    return section


async def _stray_wait_ms(bench: Bench, streams: int) -> float:
    """The longest wait for a first token, when half of the requests go to a worker that will never read them."""
    load = Load(streams, max_tokens=4)
    async with bench.segue.deploy(Setup(streams, STEP_MS)) as deployment:
        await bench.burst(bench.segue, deployment, load, seed="warm-up")
        victim = deployment.workers[0]
        victim.signal(signal.SIGSTOP)
        asyncio.get_running_loop().call_later(_ON_ITS_WAY_S, victim.signal, signal.SIGKILL)
        alive = replace(deployment, workers=deployment.workers[1:])
        return (await bench.burst(bench.segue, alive, load)).first_token_p99_ms


def _longest(run: Measurement) -> float:
    return run.longest_gap_ms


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
