"""Keeps a router's resident memory within `--max-memory-mib`."""

import asyncio
import ctypes
import platform

from segue_fleet.budget import Budget, LeasedThreads

LEAST_MEMORY_MIB = 256
OVERHEAD_MIB = 192
"""What is not in the budget: the interpreter, the buffers of NATS, and what the allocator has not given back yet."""
_THREADS = 8
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_OWN_MAPPING_BYTES = 512 << 10


def budget_within(max_memory_mib: int) -> Budget:
    """Sets up the process and its running event loop."""
    asyncio.get_running_loop().set_default_executor(LeasedThreads(_THREADS))
    if platform.libc_ver()[0] == "glibc":
        # Left alone, glibc keeps freed blocks of up to 32 MiB, in a heap for each thread.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
        libc.mallopt(_M_ARENA_MAX, 1)
    return Budget((max_memory_mib - OVERHEAD_MIB) << 20)
