"""Gives back the memory that a process no longer uses.

Python collects cycles by their number, whatever their size, and one error's traceback can hold a prompt of 32 MiB.
And glibc keeps much of what is freed, in a heap for each thread. So resident memory says when to collect.
"""

import asyncio
import ctypes
import gc
import math
import platform
import time

import psutil

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_GROWTH = 1.15
_LOOK_EVERY_S = 1.0
_MOST_OF_THE_LOOP = 0.01
"""A collection holds the event loop, so one that took long is followed by a longer pause."""
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def limit_heaps(block_bytes: int, *, heaps: int = 0) -> None:
    """A larger block goes back to the kernel when it is freed. Left alone, glibc keeps those of up to 32 MiB."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, block_bytes)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * block_bytes)
        if heaps:
            _GLIBC.mallopt(_M_ARENA_MAX, heaps)


def collect_rarely() -> None:
    """With Python's own threshold, a fifth of the time that torch and an engine take to import goes on collections."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


async def collect_garbage() -> None:
    """Start it once the process has loaded, as what exists by then is taken to live for ever."""
    gc.freeze()
    collect_rarely()
    process = psutil.Process()
    level, again_s, due_at = process.memory_info().rss, math.inf, math.inf
    while True:
        await asyncio.sleep(_LOOK_EVERY_S)
        level = min(level, resident := process.memory_info().rss)
        if (grown := resident > level * _GROWTH) or time.monotonic() >= due_at:
            held_s = await _collect()
            # What made it grow may still be in use, so it tries again, ever more rarely.
            again_s = _LOOK_EVERY_S if grown else 2 * again_s
            level, due_at = process.memory_info().rss, time.monotonic() + again_s
            await asyncio.sleep(held_s / _MOST_OF_THE_LOOP)


async def _collect() -> float:
    """Gives the time for which it held the event loop."""
    began = time.thread_time()
    gc.collect()
    held_s = time.thread_time() - began
    if _GLIBC:
        await asyncio.to_thread(_GLIBC.malloc_trim, 0)
    return held_s
