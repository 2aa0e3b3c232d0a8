"""How Segue's CPU grows when one thing becomes ten times as large."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from benchmarks.answers import read_answer
from benchmarks.bench import STEP_MS, Bench
from benchmarks.measurement import Measurement, ratio, summarize
from benchmarks.meter import collector_paused, metered
from benchmarks.report import Section, Table, Target, number
from benchmarks.systems import Setup
from benchmarks.workload import Load

_FACTOR = 10
_NOISE = 1.2
"""Single runs differ by about this much, so growth counts as linear up to this many times `_FACTOR`."""


@dataclass(frozen=True)
class _Dimension:
    name: str
    load: str
    small: int
    measure: Callable[[int], Awaitable[Measurement]]


def _dimensions(bench: Bench) -> list[_Dimension]:
    segue, scaled = bench.segue, bench.scaled

    async def whole(setup: Setup, load: Load) -> Measurement:
        async with segue.deploy(setup) as deployment:
            await bench.burst(
                segue, deployment, Load(setup.slots, max_tokens=scaled(1 << 16) // setup.slots), "warm-up"
            )
            return await bench.burst(segue, deployment, load)

    async def streams(count: int) -> Measurement:
        return await bench.paced(segue, Setup(count, STEP_MS), Load(count, waves=2, max_tokens=128))

    async def workers(count: int) -> Measurement:
        load = Load(scaled(256), waves=2, max_tokens=128)
        return await bench.paced(segue, Setup(load.streams, STEP_MS, workers=count), load)

    async def prompt(tokens: int) -> Measurement:
        return await whole(Setup(16), Load(16, waves=scaled(8), prompt_tokens=tokens, max_tokens=16))

    async def output(tokens: int) -> Measurement:
        # Checkpoints go by time and by steps, so a zero-cost engine would end before the first.
        return await whole(Setup(32, step_ms=1), Load(32, max_tokens=tokens))

    async def stops(count: int) -> Measurement:
        return await whole(Setup(64), Load(64, waves=scaled(4), stop_strings=count))

    async def backlog(count: int) -> Measurement:
        return await whole(Setup(16), Load(count, max_tokens=16))

    return [
        _Dimension("Streams", "paced, over the same time", scaled(50), streams),
        _Dimension("Workers", f"{scaled(256)} paced streams, over the same time", 2, workers),
        _Dimension("Prompt tokens", "text, 16 tokens out", scaled(2000), prompt),
        _Dimension("Output tokens", "32 streams, 1 ms steps", scaled(1000), output),
        _Dimension("Stop strings", "64 streams, zero-cost engine", 6, stops),
        _Dimension("Queued requests", "sent at once to 32 slots, 16 tokens out", scaled(400), backlog),
    ]


async def growth(bench: Bench) -> Section:
    table = Table(["What grows", "Load", "From", "To", "CPU when small, s", "CPU when large, s", "Growth"], [])
    method = (
        "CPU of all servers. The small load runs before and after the large one, and its mean counts. "
        f"Growth of {_FACTOR} is linear; the target allows {_NOISE:g} times that for noise."
    )
    section = Section("Growth", method, [table])
    for dimension in _dimensions(bench):
        print(f"  {dimension.name}", file=sys.stderr)
        sizes = dimension.small, _FACTOR * dimension.small
        before, large, after = [await dimension.measure(size) for size in (*sizes, dimension.small)]
        small_cpu_s = (before.total_cpu_s + after.total_cpu_s) / 2
        factor = ratio(large.total_cpu_s, small_cpu_s)
        figures = (*sizes, small_cpu_s, large.total_cpu_s, factor)
        table.rows.append([dimension.name, dimension.load, *map(number, figures)])
        what = f"Growth: CPU for {_FACTOR} times the {dimension.name.lower()}"
        section.targets.append(Target.at_most(what, factor, _FACTOR * _NOISE))
        section.measurements[f"{dimension.name}: {sizes[0]}"] = [before, after]
        section.measurements[f"{dimension.name}: {sizes[1]}"] = [large]
    return section


async def long_prompt(bench: Bench) -> Section:
    """A worker that tokenized on its event loop would hold up its streams for the whole of the wait."""
    segue, load = bench.segue, Load(16)
    tokens = bench.scaled(50_000)
    async with segue.deploy(Setup(2 * load.streams, STEP_MS, workers=1)) as deployment:
        others = await bench.client(deployment, load)
        large = await bench.client(deployment, Load(1, waves=3, prompt_tokens=tokens, max_tokens=1), seed="long")
        with collector_paused():
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(others.run(), name="other streams")
                await asyncio.sleep(0.5)
                async with metered(deployment.pids) as calm:
                    await asyncio.sleep(1.0)
                async with metered(deployment.pids) as busy:
                    await large.run()
                    await asyncio.sleep(2 * STEP_MS / 1000)
    answers = bench.right_answers(segue, map(read_answer, others.exchanges))
    before, during = (summarize(answers, load.requests, window) for window in (calm, busy))
    long = bench.judge(segue, large, busy)
    rows = [
        ["Longest gap in the other streams beforehand, ms", number(before.longest_gap_ms)],
        ["Longest gap in the other streams meanwhile, ms", number(during.longest_gap_ms)],
        ["First token of a long prompt, median, ms", number(long.first_token_ms)],
    ]
    method = f"One worker runs {load.streams} streams at {STEP_MS:g} ms, and gets three texts of {tokens:,} tokens."
    measurements = {"Beforehand": [before], "Meanwhile": [during], "Long prompts": [long]}
    return Section("A long prompt", method, [Table(["", "Segue"], rows)], [], measurements)
