"""Schedules in which caches move: with drained requests, from leaving workers, from busy ones and to standbys.

The faults are those of `world.py`, and some links are far too slow. Beside the promises, no worker may compute a
context that it was only to move, or keep a ticket. Replay a seed with `python -m tests.simulation.caching SEED`.
"""

import asyncio
import dataclasses

from segue_worker.engines.base import MOST_UNCACHED_TOKENS
from tests.simulation.placing import PlacingWorld
from tests.simulation.promises import Violation
from tests.simulation.world import SETTINGS, replay


class CachingWorld(PlacingWorld):
    def __init__(self, seed, say=lambda _: None):
        super().__init__(seed, say)
        self.late_pass, self.retention_s = False, PlacingWorld.retention_s
        self.faults.append("drain")

    def _prompt(self, index):
        return [self.rng.choice([300, 300, 301])] * 400 + [300 + index] * self.rng.choice([1, 200])

    def _configure(self, options, settings):
        rng = self.rng
        cache = {"sim_cache_tokens": rng.choice([None, None, 700, 0]), "sim_prefill_ms_per_1k": 1000}
        link = {"sim_transfer_ms_per_1k": rng.choice([None, None, 10, 1e6]), "transfer_timeout_s": 3}
        standby_tokens = rng.choice([None, 300])
        return dataclasses.replace(options, **cache, **link), dataclasses.replace(
            settings, standby_tokens=standby_tokens
        )

    def _start_worker(self, role):
        super()._start_worker(role)
        engine = self.workers[-1][0]._parts.batch.engine
        prefill = engine._prefill

        def watched(sequence):
            if sequence.job.cached_only and sequence.job.context_tokens - sequence.cached > MOST_UNCACHED_TOKENS:
                self.problems.append("a context was computed only to be moved")
            prefill(sequence)

        engine._prefill = watched

    async def _settle(self):
        await super()._settle()
        await asyncio.sleep(2 * SETTINGS["transfer_timeout_s"])
        for worker, link in self.workers:
            if link.connected and (worker._parts.lender.busy or worker._parts.batch.engine.stats().kv_usage):
                raise Violation(f"{worker.info.id} still holds a cache")


if __name__ == "__main__":
    replay(CachingWorld)
