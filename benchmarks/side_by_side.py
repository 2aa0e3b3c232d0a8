"""Several fleets that are up at the same time, so that the machine's drift falls on all alike."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from itertools import starmap

from benchmarks.bench import STEP_MS, Bench, Rounds
from benchmarks.measurement import Measurement
from benchmarks.systems import Deployment, Segue, Setup


async def paced_on(bench: Bench, build: Segue, deployment: Deployment) -> Measurement:
    client = await bench.client(deployment, load := bench.paced_load)
    window = await bench.pace(client, deployment, Setup(load.streams, STEP_MS), load)
    return bench.judge(build, client, window)


async def side_by_side(
    bench: Bench, builds: Sequence[Segue], measure: Callable[[Segue, Deployment], Awaitable[Measurement]]
) -> Rounds:
    """Fresh fleets at a GPU's pace and at once, for a difference that is less than the machine's drift in seconds."""
    rounds: Rounds = {build.name: [] for build in builds}
    async for fleets in fresh_fleets(bench, builds, Setup(bench.paced_load.streams, STEP_MS)):
        for (build, _), run in zip(fleets, await asyncio.gather(*starmap(measure, fleets)), strict=True):
            rounds[build.name].append(run)
    return rounds


async def fresh_fleets(
    bench: Bench, builds: Sequence[Segue], setup: Setup
) -> AsyncIterator[list[tuple[Segue, Deployment]]]:
    """Two fleets of one build differ by some per cent for as long as they run."""
    for turn in range(bench.rounds + 1):
        async with AsyncExitStack() as stack:
            order = builds[::-1] if turn % 2 else builds
            yield [(build, await stack.enter_async_context(build.deploy(setup))) for build in order]
