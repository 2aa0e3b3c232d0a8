"""What server processes cost over a window of time."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import psutil

_MEMORY_PERIOD_S = 0.1


@dataclass
class Window:
    start: float
    end: float = 0.0
    cpu_s: dict[str, float] = field(default_factory=dict)
    """User and system time of all threads, for each server process."""
    client_cpu_s: float = 0.0
    peak_bytes: int = 0
    """The highest sum of the processes' resident memory."""


@asynccontextmanager
async def metered(pids: Mapping[str, int]) -> AsyncIterator[Window]:
    """The window's figures are filled in when the block ends."""
    processes = {name: psutil.Process(pid) for name, pid in pids.items()}
    before, client_before = {name: _cpu_s(process) for name, process in processes.items()}, time.process_time()
    window = Window(time.perf_counter())

    async def sample_memory() -> None:
        while True:
            window.peak_bytes = max(window.peak_bytes, sum(each.memory_info().rss for each in processes.values()))
            await asyncio.sleep(_MEMORY_PERIOD_S)

    async with asyncio.TaskGroup() as tasks:
        sampling = tasks.create_task(sample_memory(), name="sampling memory")
        yield window
        sampling.cancel()
    window.end = time.perf_counter()
    window.cpu_s = {name: _cpu_s(process) - before[name] for name, process in processes.items()}
    window.client_cpu_s = time.process_time() - client_before


@contextmanager
def collector_paused() -> Iterator[None]:
    """A garbage collection in the client would be taken for a server's pause."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system
