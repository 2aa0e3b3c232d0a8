"""Segue beside other builds of itself: the last release, and this one without its short cut past nats-py."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.bench import STEP_MS, Bench, Rounds
from benchmarks.report import CPU_FIGURES, Section, Target, comparison, median_ratio
from benchmarks.side_by_side import fresh_fleets, paced_on, side_by_side
from benchmarks.systems import Segue, Setup
from benchmarks.workload import Load
from segue_schemas.errors import SetupError

_ROOT = Path(__file__).parents[2]
_BURSTS_A_ROUND = 2
_SHORT_BURSTS_A_ROUND = 10
"""One of those is over in a second or two, and the machine's speed changes as quickly."""


async def release(bench: Bench) -> Section:
    installer = await asyncio.create_subprocess_exec(_ROOT / ".ci/released", "--install")
    if await installer.wait():
        raise SetupError("the last release could not be installed")
    program = (str(_ROOT / ".venv-released/bin/python"), "-I", "-m", "segue")
    flags = bench.segue.engine_flags
    released = replace(bench.segue, engine_flags=flags, program=program, name="Released")
    builds, slow, fast = [bench.segue, released], bench.paced_load, bench.saturated_load
    long_slow = Load(slow.streams, max_tokens=4 * slow.max_tokens)
    long_fast = Load(fast.streams, max_tokens=16 * fast.max_tokens)
    results = {
        "Paced": await side_by_side(bench, builds, partial(paced_on, bench)),
        f"Paced, {long_slow.max_tokens:,} tokens out": await side_by_side(
            bench, builds, lambda build, deployment: bench.burst(build, deployment, long_slow)
        ),
        "Saturated": await _bursts(bench, builds, fast, bench.scaled(_SHORT_BURSTS_A_ROUND)),
        f"Saturated, {long_fast.max_tokens:,} tokens out": await _bursts(bench, builds, long_fast),
    }
    method = "Both tokenize with Hugging Face's library. Long answers leave out most of what a request itself costs."
    return _section("Beside the last release", method, results)


async def short_cuts(bench: Bench) -> Section:
    plain = (sys.executable, "-P", str(_ROOT / "benchmarks/baselines/plain.py"))
    builds = [bench.segue, replace(bench.segue, program=plain, name="Through nats-py's own calls")]
    slow = bench.paced_load
    paced = await bench.alternate(builds, lambda build: bench.paced(build, Setup(slow.streams, STEP_MS), slow))
    results = {"Paced": paced, "Saturated": await _bursts(bench, builds, bench.saturated_load)}
    return _section("Short cuts", "The other build passes NATS messages through nats-py's queues.", results)


async def placing(bench: Bench) -> Section:
    anywhere = replace(bench.segue, engine_flags=(*bench.segue.engine_flags, "--placement", "any"), name="`any`")
    rounds = await side_by_side(bench, [bench.segue, anywhere], partial(paced_on, bench))
    cost = median_ratio(rounds[bench.segue.name], rounds[anywhere.name], lambda run: run.us_per_token)
    method = "The paced load, which has nothing to reuse, beside `--placement any`. Both fleets run at the same time."
    target = Target.at_most("Paced: CPU a token, with placement / without", cost, 1.03)
    return Section("What placement costs", method, [comparison(rounds, CPU_FIGURES)], [target], rounds)


async def _bursts(bench: Bench, builds: Sequence[Segue], load: Load, turns: int = _BURSTS_A_ROUND) -> Rounds:
    """Fleets at full speed would disturb each other, so they take short turns."""
    rounds: Rounds = {build.name: [] for build in builds}
    async for fleets in fresh_fleets(bench, builds, Setup(load.streams)):
        for build, deployment in fleets:
            await bench.burst(build, deployment, Load(load.streams), "warm-up")
        for turn in range(turns):
            for build, deployment in reversed(fleets) if turn % 2 else fleets:
                rounds[build.name].append(await bench.burst(build, deployment, load, f"turn {turn}"))
    return rounds


def _section(title: str, method: str, results: dict[str, Rounds]) -> Section:
    section = Section(title, f"The paced and the saturated load. {method}", [])
    for load, rounds in results.items():
        section.tables.append(comparison(rounds, CPU_FIGURES))
        section.tables[-1].head[0] = load
        section.measurements |= {f"{load}: {name}": runs for name, runs in rounds.items()}
    return section
