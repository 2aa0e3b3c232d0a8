"""Segue beside other builds of itself: the last release, and this one without its hand-written short cuts."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import repeat
from pathlib import Path

from benchmarks.bench import STEP_MS, Bench, Rounds
from benchmarks.report import CPU_FIGURES, Section, Target, comparison, median_ratio
from benchmarks.systems import Segue, Setup
from benchmarks.workload import Load
from segue_schemas.errors import SetupError

_ROOT = Path(__file__).parents[2]
_BURSTS_A_ROUND = 3


async def release(bench: Bench) -> Section:
    installer = await asyncio.create_subprocess_exec(_ROOT / ".ci/released", "--install")
    if await installer.wait():
        raise SetupError("the last release could not be installed")
    program = (str(_ROOT / ".venv-released/bin/python"), "-I", "-m", "segue")
    flags = (*bench.segue.engine_flags, "--no-fastokens")
    released = replace(bench.segue, engine_flags=flags, program=program, name="Released")
    return await _compare(bench, "Beside the last release", "Both tokenize with Hugging Face's library.", [released])


async def short_cuts(bench: Bench) -> Section:
    plain = (sys.executable, "-P", str(_ROOT / "benchmarks/baselines/plain.py"))
    names = {"nats": "Through nats-py's own calls", "socket": "Through asyncio's transport"}
    builds = [replace(bench.segue, program=(*plain, part), name=name) for part, name in names.items()]
    return await _compare(bench, "Short cuts", "Each other build lacks one piece of hand-written I/O.", builds)


async def placing(bench: Bench) -> Section:
    anywhere = replace(bench.segue, engine_flags=(*bench.segue.engine_flags, "--placement", "any"), name="`any`")
    rounds = await _side_by_side(bench, [bench.segue, anywhere])
    cost = median_ratio(rounds[bench.segue.name], rounds[anywhere.name], lambda run: run.us_per_token)
    method = "The paced load, which has nothing to reuse, beside `--placement any`. Both fleets run at the same time."
    target = Target.at_most("Paced: CPU a token, with placement / without", cost, 1.03)
    return Section("What placement costs", method, [comparison(rounds, CPU_FIGURES)], [target], rounds)


async def _side_by_side(bench: Bench, builds: Sequence[Segue]) -> Rounds:
    """The paced load on fresh fleets at once, for a difference that is smaller than the machine's drift in seconds."""
    load, rounds = bench.paced_load, Rounds({build.name: [] for build in builds})
    for turn in range(bench.rounds + 1):
        async with AsyncExitStack() as stack:
            order, setup = builds[::-1] if turn % 2 else builds, Setup(load.streams, STEP_MS)
            fleets = [(build, await stack.enter_async_context(build.deploy(setup))) for build in order]
            clients = [await bench.client(deployment, load) for _, deployment in fleets]
            windows = await asyncio.gather(
                *map(bench.pace, clients, (each for _, each in fleets), repeat(setup), repeat(load))
            )
        for build, client, window in zip(order, clients, windows, strict=True):
            rounds[build.name].append(bench.judge(build, client, window))
    return rounds


async def _compare(bench: Bench, title: str, method: str, others: Sequence[Segue]) -> Section:
    builds, slow, fast = [bench.segue, *others], bench.paced_load, bench.saturated_load
    paced = await bench.alternate(builds, lambda build: bench.paced(build, Setup(slow.streams, STEP_MS), slow))
    saturated = await _bursts(bench, builds, fast)
    section = Section(title, f"The paced and the saturated load. {method}", [])
    for load, rounds in (("Paced", paced), ("Saturated", saturated)):
        section.tables.append(comparison(rounds, CPU_FIGURES))
        section.tables[-1].head[0] = load
        section.measurements |= {f"{load}: {name}": runs for name, runs in rounds.items()}
    return section


async def _bursts(bench: Bench, builds: Sequence[Segue], load: Load) -> Rounds:
    """The builds differ by less than the machine drifts in a minute, so their fleets stay up and take short turns."""
    rounds: Rounds = {build.name: [] for build in builds}
    async with AsyncExitStack() as stack:
        fleets = [(build, await stack.enter_async_context(build.deploy(Setup(load.streams)))) for build in builds]
        for turn in range(1 + _BURSTS_A_ROUND * bench.rounds):
            for build, deployment in reversed(fleets) if turn % 2 else fleets:
                rounds[build.name].append(await bench.burst(build, deployment, load, f"turn {turn}"))
    return {name: runs[1:] for name, runs in rounds.items()}  # The first is a warm-up.
