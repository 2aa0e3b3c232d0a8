"""Schedules in which requests are passed to a cache, moved to their tenant's lane, and displaced for another tenant.

The faults are those of `world.py`, and the journal has shards. Replay a seed with
`python -m tests.simulation.placing SEED`.
"""

import asyncio

from msgspec.structs import replace

from segue_schemas.calls import Pass, decode_call
from segue_schemas.subjects import SHARD_MARK
from segue_schemas.tenants import Tenant
from segue_worker.scheduling.prefixes import LEAST_TOKENS
from tests.simulation.promises import Story
from tests.simulation.world import MODEL, World, replay

TENANTS = Tenant(""), Tenant("a", weight=3, max_priority=0), Tenant("b", private_cache=False)
SHARDS = 2


class PlacingWorld(World):
    placement = "cache"
    prefill_ms_per_1k = 1000
    requests = 3, 6

    def __init__(self, seed, say=lambda _: None):
        super().__init__(seed, say)
        self.tenanted, self.late_pass = self.rng.random() < 0.5, seed % 20 == 0
        if self.late_pass:
            self.retention_s = 8.0

    async def _play(self):
        await (self._outlast_the_claims() if self.late_pass else super()._play())

    async def _set_up(self):
        await super()._set_up()
        broker = self.broker
        for shard in range(SHARDS):
            await broker.journals.ensure(1, shard)
        if self.tenanted:
            roster, revision = await broker.registry.roster()
            await broker.registry.set_roster(replace(roster, tenants=TENANTS), revision)
            await broker.read_tenants()
            await broker.ensure_pool(MODEL)

    def _worker_name(self):
        return super()._worker_name() + self.rng.choice(["", f"{SHARD_MARK}{SHARDS - 1}"])

    def _prompt(self, index):
        return [self.rng.choice([300, 300, 301])] * LEAST_TOKENS + super()._prompt(index)

    def _address(self):
        """A tenant may be named by the subject, or only in the request."""
        lane, _ = super()._address()
        tenant = self.rng.choice(["", "a", "a", "b"]) if self.tenanted else ""
        return self.rng.choice([(f"{lane}.{tenant}", {}), (lane, {"tenant": tenant})]) if tenant else (lane, {})

    async def _outlast_the_claims(self):
        """Each pass arrives only after its sender has served the request, and the claim has expired."""
        await self._set_up()
        for _ in range(3):
            self._start_worker("both")
        await asyncio.sleep(1)
        for worker, link in self.workers:
            subject = self.broker.subjects.worker(worker.info.id)
            link.subscriptions[subject] = self._delaying_passes(link.subscriptions[subject])
        for index in range(4):
            story = Story(f"r{index}", [300] * LEAST_TOKENS + [index], 6, self)
            self.stories.append(story)
            self._enqueue(story, "normal", {"id": story.id, "prompt": story.prompt, "max_tokens": story.max_tokens})
            await asyncio.sleep(1)
        self.history.append("blackout")
        await asyncio.sleep(2 * self.retention_s)
        await self._settle()

    def _delaying_passes(self, receive):
        def delay(message):
            if len(message.data) > LEAST_TOKENS and isinstance(decode_call(message.data), Pass):
                self.loop.call_later(1.5 * self.retention_s, receive, message)
            else:
                receive(message)

        return delay


if __name__ == "__main__":
    replay(PlacingWorld)
