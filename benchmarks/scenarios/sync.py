"""What it costs to have every write on the disk before it is acknowledged."""

import os
import statistics
import tempfile
import time
from itertools import product

from benchmarks.bench import STEP_MS, Bench, Rounds
from benchmarks.report import Figure, Section, comparison, number
from benchmarks.systems import Setup

_NODES = {"One server": 1, "Three servers": 3}
_SYNCS = {"`always`": True, "NATS's default": False}
_ROUNDS = 2
_FIGURES: dict[str, Figure] = {
    "Gap between events, p99, ms": lambda run: run.gap_p99_ms,
    "First token, median, ms": lambda run: run.first_token_ms,
    "CPU a token, µs": lambda run: run.us_per_token,
    "… in nats-server": lambda run: run.us_per_token_in("nats"),
    "Tokens an event": lambda run: run.tokens_per_event,
}


async def sync(bench: Bench) -> Section:
    load = bench.paced_load
    runs: dict[str, Rounds] = {servers: {name: [] for name in _SYNCS} for servers in _NODES}
    order = list(product(_NODES, _SYNCS))
    for _ in range(min(bench.rounds, _ROUNDS)):
        for servers, name in order:
            setup = Setup(load.streams, STEP_MS, nats_nodes=_NODES[servers], sync_each_write=_SYNCS[name])
            runs[servers][name].append(await bench.paced(bench.segue, setup, load))
        order.reverse()  # A drift in the machine's speed then falls on all alike.
    method = (
        f"The paced load, {load.streams} streams at {STEP_MS:g} ms a step, under each `sync_interval`. "
        f"All servers share one disk, where syncing 4 KB takes {number(_sync_ms())} ms."
    )
    section = Section("Syncing each write", method, [])
    for servers, rounds in runs.items():
        section.tables.append(comparison(rounds, _FIGURES))
        section.tables[-1].head[0] = servers
        section.measurements |= {f"{servers}: {name}": each for name, each in rounds.items()}
    return section


def _sync_ms() -> float:
    """Measures the folder in which the fleets have their stores."""
    times = []
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(100):
            start = time.perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
