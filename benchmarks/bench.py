"""The two ways to measure a load, and the record of every answer that was wrong."""

import asyncio
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.answers import Answer, read_answer
from benchmarks.client import HttpClient
from benchmarks.measurement import Measurement, summarize
from benchmarks.meter import Window, collector_paused, metered
from benchmarks.systems import Deployment, Dynamo, Segue, Setup, System
from benchmarks.workload import Load, Workload

STEP_MS = 20.0
SETTLE_S = 0.1
"""Work that follows a last token, such as acknowledging its request, belongs in the window."""

Rounds = dict[str, list[Measurement]]
"""Measurements by the name of their system."""


@dataclass
class Bench:
    workload: Workload
    segue: Segue
    peer: Dynamo | None
    quick: bool
    trace: Path | None = None
    checked: Counter[str] = field(default_factory=Counter)
    faults: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How often each system gave each kind of wrong answer."""

    @property
    def systems(self) -> list[System]:
        return [self.segue, self.peer] if self.peer else [self.segue]

    @property
    def rounds(self) -> int:
        return 1 if self.quick else 3

    def scaled(self, count: int) -> int:
        return max(1, count // 8) if self.quick else count

    @property
    def paced_load(self) -> Load:
        """The two waves after the warm-up take 10 s, which is one round of the workers' slowest chore, trimming."""
        return Load(32, waves=2, max_tokens=64) if self.quick else Load(256, waves=3)

    @property
    def saturated_load(self) -> Load:
        return Load(self.scaled(512), waves=3)

    async def alternate(self, systems: Sequence[System], measure: Callable[[System], Awaitable[Measurement]]) -> Rounds:
        """Takes turns, in changing order, so that a drift in the machine's speed falls on all alike."""
        results: Rounds = {system.name: [] for system in systems}
        for number in range(self.rounds):
            for system in reversed(systems) if number % 2 else systems:
                print(f"  round {number + 1}: {system.name}", file=sys.stderr)
                results[system.name].append(await measure(system))
        return results

    async def paced(self, system: System, setup: Setup, load: Load) -> Measurement:
        """Measures a fresh fleet while all streams run. They start over the time of one answer: the warm-up."""
        async with system.deploy(setup) as deployment:
            client = await self.client(deployment, load)
            window = await self.pace(client, deployment, setup, load)
        return self.judge(system, client, window)

    async def pace(self, client: HttpClient, deployment: Deployment, setup: Setup, load: Load) -> Window:
        answer_s = load.max_tokens * setup.step_ms / 1000
        with collector_paused():
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(client.run(stagger_s=answer_s), name="load")
                await asyncio.sleep(answer_s)
                async with metered(deployment.pids) as window:
                    await asyncio.sleep((load.waves - 1) * answer_s)
        return window

    async def saturated(self, system: System, setup: Setup, load: Load) -> Measurement:
        """Measures a fresh fleet after one wave as a warm-up."""
        async with system.deploy(setup) as deployment:
            await self.burst(system, deployment, replace(load, waves=1), seed="warm-up")
            return await self.burst(system, deployment, load)

    async def burst(self, system: System, deployment: Deployment, load: Load, seed: str = "load") -> Measurement:
        """Measures from idle to idle, so that no token is paid for inside the window and counted outside it."""
        client = await self.client(deployment, load, seed)
        with collector_paused():
            async with metered(deployment.pids) as window:
                await client.run()
                await asyncio.sleep(SETTLE_S)
        return replace(self.judge(system, client, window), seconds=window.end - window.start - SETTLE_S)

    async def client(self, deployment: Deployment, load: Load, seed: str = "load") -> HttpClient:
        client = HttpClient(deployment.router.port, self.workload.questions(load, seed))
        await client.connect(load.streams)
        return client

    def judge(self, system: System, client: HttpClient, window: Window) -> Measurement:
        return summarize(self.right_answers(system, map(read_answer, client.exchanges)), len(client.exchanges), window)

    def right_answers(self, system: System, answers: Iterable[Answer]) -> list[Answer]:
        return [each for each in answers if not self.fault(system, each, self.workload.sim_answer(each.question))]

    def fault(self, system: System, answer: Answer, expected: str | None) -> str | None:
        """Checks an answer, and keeps the outcome for the summary."""
        self.checked[system.name] += 1
        if fault := answer.fault(expected):
            self.faults[system.name, fault] += 1
        return fault
