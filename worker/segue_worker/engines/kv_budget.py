"""How many more jobs an engine's KV memory has room for. No I/O.

A GPU engine takes a thousand requests, and queues those that do not fit where no other worker can see them. So a
worker pulls only what will fit. It learns a request's size only after pulling it, and therefore expects the next ones
to be like those that it has, and takes a burst in growing steps.
"""

import math

from segue_worker.engines.base import EngineStats, Job

_TARGET_USAGE = 0.95
"""The rest is for the running jobs to grow into."""
_MIN_STEP = 32


class KvBudget:
    def __init__(self, max_jobs: int, context_length: int, capacity_tokens: int | None) -> None:
        self.capacity_tokens = capacity_tokens
        """The size of the KV memory, if the engine has told it."""
        self._max_jobs = max_jobs
        self._context_length = context_length
        self._usage = 0.0
        self._sizes: dict[Job, int] = {}
        self._total_tokens = 0
        self._waiting: set[Job] = set()
        """Those that have made no token."""
        self._unsampled: set[Job] = set()
        """Those, and any that have started since the last sample. The usage may not show them."""

    @property
    def free_tokens(self) -> float:
        if self.capacity_tokens is None:
            return math.inf
        usage = self._usage if self._sizes else 0.0  # An idle engine sends no samples.
        return self.capacity_tokens * (_TARGET_USAGE - usage) - sum(self._sizes[job] for job in self._unsampled)

    def add(self, job: Job, tokens: int) -> None:
        """`tokens` is the KV memory that it needs to start."""
        if not self._sizes:
            self._usage = 0.0
        self._sizes[job] = tokens
        self._total_tokens += tokens
        self._waiting.add(job)
        self._unsampled.add(job)

    def start(self, job: Job) -> None:
        self._waiting.discard(job)

    def remove(self, job: Job) -> None:
        self._total_tokens -= self._sizes.pop(job, 0)
        self._waiting.discard(job)
        self._unsampled.discard(job)

    def sample(self, usage: float) -> None:
        """`usage` is the share of the memory that started jobs hold or have reserved."""
        self._usage = usage
        self._unsampled &= self._waiting

    def fill_in(self, stats: EngineStats) -> None:
        stats.max_jobs = self._max_jobs
        if self.capacity_tokens is None:
            return
        jobs, waiting = len(self._sizes), len(self._waiting)
        if jobs:
            # Rounding up lets one more in while anything is free, as it may be small or share a prefix.
            more = math.ceil(self.free_tokens * jobs / self._total_tokens)
            stats.fitting_jobs = max(1, min(jobs + more, self._max_jobs))
        else:
            more, stats.fitting_jobs = max(1, self.capacity_tokens // self._context_length), None
        step = max(_MIN_STEP, jobs - waiting) - waiting
        stats.job_limit = max(1, min(jobs + min(more, step), self._max_jobs))
