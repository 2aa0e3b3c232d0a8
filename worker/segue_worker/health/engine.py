"""Checks that the engine still works.

Each check counts its own ticks rather than time, so that a process that was frozen and thawed is not taken for stalled.
"""

import asyncio
import logging
from collections.abc import Callable

from segue_fleet.tasks import wait_for_event
from segue_worker.engines.base import Inputs, Job, Sampling
from segue_worker.metrics import WorkerMetrics
from segue_worker.settings import Settings
from segue_worker.tokens.batch import Batch

log = logging.getLogger(__name__)

_TICKS = 10
_CANARY_PROMPT = [100, 101, 102, 103]
_CANARY_FAILURES = 3


class EngineFailure(Exception):
    """The engine no longer works, though it has raised nothing itself."""


class EngineChecks:
    def __init__(self, batch: Batch, settings: Settings, metrics: WorkerMetrics) -> None:
        self._batch = batch
        self._settings = settings
        self._metrics = metrics

    async def watch_for_stall(self) -> None:
        timeout_s, batch = self._settings.stall_timeout_s, self._batch
        progress, idle_ticks = -1, 0
        while idle_ticks < _TICKS:
            await asyncio.sleep(timeout_s / _TICKS)
            previous, progress = progress, batch.engine.stats().progress
            idle_ticks = idle_ticks + 1 if progress == previous and batch.busy else 0
        raise EngineFailure(f"the engine stalled: no progress for {timeout_s:g} s (--stall-timeout)")

    async def pass_canary(self) -> None:
        """Returns once a one-token request has succeeded."""
        for _ in range(_CANARY_FAILURES):
            failure = await self._canary()
            self._metrics.canaries.labels("failed" if failure else "ok").inc()
            if failure is None:
                return
            log.warning("the canary failed: %s", failure)
            await asyncio.sleep(min(1.0, self._settings.canary_interval_s))
        raise EngineFailure(f"the canary failed {_CANARY_FAILURES} times in a row: {failure}")

    async def keep_canary(self, draining: Callable[[], bool]) -> None:
        """Tests the engine whenever no tokens have flowed for a while."""
        while True:
            seen = self._batch.reports
            await asyncio.sleep(self._settings.canary_interval_s)
            if self._batch.reports == seen and not draining():
                await self.pass_canary()

    async def _canary(self) -> str | None:
        job = Job(Inputs(list(_CANARY_PROMPT)), Sampling(1, temperature=0), canary=True)
        with self._batch.trial(job) as done:
            for _ in range(_TICKS):
                if await wait_for_event(done, self._settings.stall_timeout_s / _TICKS):
                    return job.error.message if job.error else None if job.tokens or job.vectors else "no token"
        return "no answer"
