"""Where a worker and the router spend their time, and how much of it goes on watching for cancel and shutdown."""

import asyncio
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from benchmarks.answers import read_answer
from benchmarks.bench import STEP_MS, Bench
from benchmarks.meter import collector_paused
from benchmarks.report import Section, Table, Target, number
from benchmarks.sampler import Function, Profile, sampled
from benchmarks.systems import Setup, running_requests
from benchmarks.workload import Load
from segue.local.process import Process
from segue_fleet.ownership.rules import verdict
from segue_worker.health.routers import Routers
from segue_worker.requests.rpc import Rpc
from segue_worker.worker import Worker

_TOP = 12
_COUNT_EVERY_S = 2.0
_WATCHING: tuple[Callable[..., object], ...] = (
    Rpc.receive,
    Routers.hear,
    Routers.watch,
    Worker.run,
    verdict,
)
"""Wherever a worker looks for a cancel, a lost router or a drain. They count in full, though they do more than that."""


@dataclass(frozen=True)
class _Sampled:
    worker: Profile
    router: Profile
    most_running: int


async def profile(bench: Bench) -> Section:
    crowd, slow, fast = Load(bench.scaled(4096)), bench.paced_load, replace(bench.saturated_load, waves=6)
    # With a zero-cost engine, early requests would end before the last had started.
    full = await _sample(bench, Setup(crowd.streams, STEP_MS, workers=1), crowd)
    paced = await _sample(bench, Setup(slow.streams, STEP_MS), slow, stagger_s=slow.max_tokens * STEP_MS / 1000)
    saturated = await _sample(bench, Setup(fast.streams), fast)
    watchers = ", ".join(f"`{each.__qualname__}`" for each in _WATCHING)
    method = (
        f"Sampled by py-spy. In the first load, one worker ran {full.most_running:,} requests at once with "
        f"{STEP_MS:g} ms steps. Watching is all time within {watchers}. A function's own time includes the C code "
        "that it calls: that of `Runner.run` is uvloop's."
    )
    tables = [
        _top_functions(f"{load}: {role}", each)
        for load, both in ((f"{crowd.streams:,} streams", full), ("Paced", paced), ("Saturated", saturated))
        for role, each in (("worker", both.worker), ("router", both.router))
    ]
    what = f"Watching for cancel and shutdown at {crowd.streams:,} streams, % of a worker"
    return Section("Profile", method, tables, [Target.at_most(what, full.worker.percent_within(_is_watching), 1)])


async def _sample(bench: Bench, setup: Setup, load: Load, stagger_s: float = 0.0) -> _Sampled:
    """A staggered load is sampled only while all its streams run."""
    print(f"  {load.streams} streams at {setup.step_ms:g} ms", file=sys.stderr)
    async with bench.segue.deploy(setup) as deployment:
        warm_up = Load(load.streams, max_tokens=16 if setup.step_ms else load.max_tokens)
        await bench.burst(bench.segue, deployment, warm_up, seed="warm-up")
        client, worker = await bench.client(deployment, load), deployment.workers[0]
        with collector_paused():
            async with asyncio.TaskGroup() as tasks:
                running = tasks.create_task(client.run(stagger_s), name="load")
                await asyncio.sleep(stagger_s)
                async with sampled(worker.pid) as in_worker, sampled(deployment.router.pid) as in_router:
                    most_running = await _most_running(worker, running, (load.waves - 1) * stagger_s or None)
    bench.right_answers(bench.segue, map(read_answer, client.exchanges))
    return _Sampled(in_worker, in_router, most_running)


async def _most_running(worker: Process, load: asyncio.Task[None], limit_s: float | None) -> int:
    most = 0
    with suppress(TimeoutError):
        async with asyncio.timeout(limit_s):
            while not (await asyncio.wait([load], timeout=_COUNT_EVERY_S))[0]:
                most = max(most, await running_requests(worker))
    return most


def _is_watching(function: Function) -> bool:
    """Which of its two names py-spy gives a method depends on the versions of py-spy and Python."""
    named = (each for each in _WATCHING if function.name in (each.__name__, each.__qualname__))
    return any(inspect.getfile(each).endswith(function.file) for each in named)


def _top_functions(title: str, samples: Profile) -> Table:
    rows = [
        [f"`{function.name}`", function.file, number(own), number(samples.percent_within(function.__eq__))]
        for function, own in samples.busiest(_TOP)
    ]
    return Table([f"{title}, {samples.samples:,} samples", "File", "Own time, %", "With its calls, %"], rows)
