"""The soak: many streams under random faults, every one checked, with memory and journal size watched."""

import asyncio
import random
import signal
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import click
import psutil
from tokenizers import Tokenizer

from segue import Client
from segue.cli.options import run
from segue.local.fleet import DEFAULT_MODEL, LocalFleet
from segue.local.nats_cluster import diverged_streams, rejoin
from segue.local.process import Process
from segue.local.witness import Witness, random_prompt
from segue_worker.model import download

_CLIENTS = 96
_FAULTS = {"drain": 30, "kill": 30, "freeze": 25, "kill router": 9, "restart broker": 6}
_TIME_LIMIT_S = 3600
_STREAM_LIMIT_S = 120
_FLAT_MEMORY, _FLAT_JOURNAL = 1.1, 1.5
_BLOCK_MB = 8.4
"""NATS fills a file of this size before it frees any of it, so growth below that says nothing."""
_CANNOT_START = ("unavailable", "overloaded")


class Soak:
    def __init__(self, fleet: LocalFleet, client: Client, tokenizer: Tokenizer, rng: random.Random) -> None:
        self._fleet = fleet
        self._client = client
        self._tokenizer = tokenizer
        self._rng = rng
        self._over = False
        self.streams = self.moved = self.refused = 0
        self.harms: list[str] = []
        self.faults: Counter[str] = Counter()
        self.memory: list[float] = []
        self.journal: list[float] = []

    async def run(self, streams: int, faults: int, kinds: Sequence[str]) -> None:
        fleet = self._fleet
        routers = [await fleet.router() for _ in range(2)]
        steady, *victims = [await fleet.worker() for _ in range(3)]
        async with asyncio.timeout(_TIME_LIMIT_S), asyncio.TaskGroup() as tasks:
            for _ in range(_CLIENTS):
                tasks.create_task(self._keep_asking())
            while (self.streams < streams or self.faults.total() < faults) and not self.harms:
                await asyncio.sleep(self._rng.uniform(0.2, 1.0))
                await self._inflict(kinds, self._rng.choice(victims), self._rng.choice(routers))
                await self._measure(steady)
                if self.faults.total() % 20 == 0:
                    click.echo(f"{self.faults.total()} faults, {self.streams} streams")
            self._over = True
        if diverged := await diverged_streams(fleet.servers):
            self.harms.append(f"NATS's replicas end at different sequences: {diverged}")

    async def _keep_asking(self) -> None:
        while not self._over:
            tokens = self._rng.choice([1, 8, 32, 32, 64, 64, 128, 400])
            witness = Witness(random_prompt(self._rng.randint(1, 200)), tokens)
            try:
                async with asyncio.timeout(_STREAM_LIMIT_S):
                    await witness.follow(self._client, priority=self._rng.randint(-1, 1))
            except TimeoutError:
                witness.error = "it hung"
            if not witness.frames and (witness.error or "").startswith(_CANNOT_START):
                self.refused += 1
                await asyncio.sleep(0.5)
                continue
            self.streams += 1
            self.moved += witness.migrations > 0
            if harm := witness.harm(self._tokenizer):
                self.harms.append(harm)

    async def _inflict(self, kinds: Sequence[str], worker: Process, router: Process) -> None:
        [fault] = self._rng.choices(kinds, [_FAULTS[kind] for kind in kinds])
        self.faults[fault] += 1
        if fault == "freeze":
            worker.signal(signal.SIGSTOP)
            await asyncio.sleep(self._rng.uniform(0.1, 3.5))
            worker.signal(signal.SIGCONT)
            return
        victim = {"kill router": router, "restart broker": self._rng.choice(self._fleet.servers)}.get(fault, worker)
        victim.signal(signal.SIGTERM if fault == "drain" else signal.SIGKILL)
        await victim.exited()
        victim.start()
        await (rejoin(victim) if fault == "restart broker" else victim.ready())

    async def _measure(self, steady: Process) -> None:
        """The steady worker is never signalled. The journal counts as its files on disk."""
        self.memory.append(psutil.Process(steady.pid).memory_info().rss / 1e6)
        store = self._fleet.folder / self._fleet.servers[0].name
        with suppress(FileNotFoundError):  # The server removes files and folders as it goes. One sample is lost.
            self.journal.append(sum(file.stat().st_size for file in store.rglob("segue_journal/msgs/*.blk")) / 1e6)


def _growth(name: str, samples: list[float], limit: float, floor_mb: float = 0.0) -> bool:
    """Compares the last quarter of the run with the second, as the first is warm-up."""
    quarter = max(1, len(samples) // 4)
    early, late = statistics.median(samples[quarter : 2 * quarter] or samples), statistics.median(samples[-quarter:])
    click.echo(f"{name}: {early:.1f} MB in the second quarter, {late:.1f} MB in the last")
    return late <= max(early * limit, floor_mb)


@click.command()
@click.option("--streams", default=20_000, show_default=True, help="At least so many.")
@click.option("--faults", default=200, show_default=True, help="At least so many.")
@click.option("--cluster", is_flag=True, help="Use three NATS servers.")
@click.option("--only", multiple=True, type=click.Choice(list(_FAULTS)), help="Inflict only this. May be repeated.")
@click.option("--seed", default=0, show_default=True, help="Chooses the faults.")
def main(streams: int, faults: int, cluster: bool, only: tuple[str, ...], seed: int) -> None:
    """Exits 1 if a stream is harmed, if NATS's replicas diverge, or if memory or the journal grows."""
    folder = download(DEFAULT_MODEL, weights=False)
    env = {"SEGUE_MODEL": str(folder), "SEGUE_SERVED_MODEL_NAME": "soak", "SEGUE_ENGINE": "sim"}
    env |= {"SEGUE_SIM_STEP_MS": "10", "SEGUE_SIM_PREFILL_MS_PER_1K": "100", "SEGUE_MAX_CONCURRENCY": "40"}
    env["SEGUE_RETENTION"] = "45"  # Short enough for dead workers' journals to age out within the run.

    async def soak() -> Soak:
        with LocalFleet(env) as fleet:
            await fleet.start_nats(3 if cluster else 1)
            async with Client(fleet.url) as client:
                result = Soak(fleet, client, Tokenizer.from_file(str(folder / "tokenizer.json")), random.Random(seed))
                await result.run(streams, faults, only or list(_FAULTS))
            for process in fleet.processes if result.harms else ():
                click.echo(f"--- {process.name}\n{process.log.read_text()[-3000:] if process.log else ''}")
            return result

    began = time.monotonic()
    result = run(soak())
    click.echo(f"{time.monotonic() - began:.0f} s, {result.faults.total()} faults: {dict(result.faults)}")
    click.echo(f"{result.streams} streams, {result.moved} moved, {len(result.harms)} harmed {result.harms[:5] or ''}")
    click.echo(f"{result.refused} requests were refused at the door while NATS was away")
    flat = [
        _growth("worker memory", result.memory, _FLAT_MEMORY),
        _growth("journal", result.journal, _FLAT_JOURNAL, _BLOCK_MB),
    ]
    raise SystemExit(1 if result.harms or not all(flat) else 0)


if __name__ == "__main__":
    main()
