"""What it costs to move a long request: the context that is computed again, and the pause."""

import asyncio
import signal
import sys
from dataclasses import replace

from benchmarks.answers import WRONG_USAGE, read_answer
from benchmarks.bench import STEP_MS, Bench
from benchmarks.measurement import Measurement, summarize
from benchmarks.meter import collector_paused, metered
from benchmarks.report import Section, Table, Target, median, number, spread
from benchmarks.systems import Prefills, Setup, System, running_requests
from benchmarks.workload import Load

_STREAMS, _PROMPT_TOKENS, _PREFILL_MS = 6, 7000, 900
_SETUP = Setup(_STREAMS, STEP_MS, _PREFILL_MS * 1000 / _PROMPT_TOKENS, workers=3, notice_s=4.0)
_SIGNAL_AFTER_S = 2.5
_ANSWER_TOKENS = {signal.SIGTERM: 300, signal.SIGKILL: 120}
"""They outlast the notice, so that every stream of a drained worker moves."""


async def moving(bench: Bench) -> Section:
    method = (
        f"{_STREAMS} streams on {_SETUP.workers} workers, with prompts of {_PROMPT_TOKENS:,} tokens that take "
        f"{_PREFILL_MS} ms to prefill. The busiest gets the signal. A drain has {_SETUP.notice_s:g} s of notice."
    )
    table = Table(["Signal", "System", "Lost", "Computed again, % of the moved prompts", "Longest pause, ms"], [])
    section, flags = Section("Moving long requests", method, [table]), bench.segue.engine_flags
    standby = replace(bench.segue, engine_flags=(*flags, "--standby-tokens", "4096"), name="Segue with a standby")
    pauses, cases = {}, [(signal.SIGTERM, bench.systems), (signal.SIGKILL, [standby, *bench.systems])]
    for blow, system in ((blow, system) for blow, systems in cases for system in systems):
        print(f"  {blow.name}: {system.name}", file=sys.stderr)
        rounds = bench.rounds if system is standby else 1
        shares, runs = zip(*[await _move(bench, system, blow) for _ in range(rounds)], strict=True)
        counts = map(number, (sum(run.failures for run in runs), 100 * max(shares)))
        table.rows.append([blow.name, system.name, *counts, spread(runs, _longest)])
        section.measurements[f"{blow.name}: {system.name}"] = list(runs)
        pauses[blow, system.name] = median(runs, _longest)
        if (blow, system) == (signal.SIGTERM, bench.segue):
            section.targets.append(Target.at_most("A drain: context computed again, %", 100 * max(shares), 5))
    ours = pauses[signal.SIGKILL, standby.name]
    section.targets.append(Target.at_most("SIGKILL with a standby: pause, ms", ours, 250))
    if bench.peer:
        ratio = ours / pauses[signal.SIGKILL, bench.peer.name]
        section.targets.append(Target.at_most("SIGKILL with a standby: pause, Segue / Dynamo", ratio, 1 / 3))
    return section


def _longest(run: Measurement) -> float:
    return run.longest_gap_ms


async def _move(bench: Bench, system: System, blow: signal.Signals) -> tuple[float, Measurement]:
    """What any worker computed from the signal on, as a share of the victim's prompts, and what the streams saw."""
    load = Load(_STREAMS, prompt_tokens=_PROMPT_TOKENS, max_tokens=_ANSWER_TOKENS[blow])
    async with system.deploy(_SETUP) as deployment:
        await bench.burst(system, deployment, Load(_STREAMS, prompt_tokens=8, max_tokens=4), seed="warm-up")
        client, prefills = await bench.client(deployment, load), Prefills(deployment)
        with collector_paused():
            async with asyncio.TaskGroup() as tasks:
                running = tasks.create_task(client.run(), name="load")
                await asyncio.sleep(_SIGNAL_AFTER_S)
                counts = [(await running_requests(worker), worker) for worker in deployment.workers]
                (hit, victim), before = max(counts, key=lambda each: each[0]), await prefills.total()
                async with metered({}) as window:
                    victim.signal(blow)
                    await prefills.follow(victim, _SETUP.notice_s)
                    await running
        again = await prefills.total() - before
    answers = [read_answer(exchange) for exchange in client.exchanges]
    faults = [bench.fault(system, each, bench.workload.sim_answer(each.question)) for each in answers]
    survivors = [answer for answer, found in zip(answers, faults, strict=True) if found in (None, WRONG_USAGE)]
    return again / (hit * _PROMPT_TOKENS), summarize(survivors, load.requests, window)
