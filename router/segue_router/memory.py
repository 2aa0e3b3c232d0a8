"""Keeps a router's resident memory within `--max-memory-mib`."""

import asyncio

from segue_fleet.budget import Budget, LeasedThreads
from segue_fleet.process.garbage import limit_heaps

LEAST_MEMORY_MIB = 256
OVERHEAD_MIB = 192
"""What is not in the budget: the interpreter, the buffers of NATS, and what the allocator has not given back yet."""
_THREADS = 8
_HEAP_BLOCK_BYTES = 512 << 10


def budget_within(max_memory_mib: int) -> Budget:
    """Sets up the process and its running event loop."""
    asyncio.get_running_loop().set_default_executor(LeasedThreads(_THREADS))
    limit_heaps(_HEAP_BLOCK_BYTES, heaps=1)
    return Budget((max_memory_mib - OVERHEAD_MIB) << 20)
