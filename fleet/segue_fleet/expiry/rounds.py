"""One round of expiry: it writes again what is old and still needed, and only then purges what is old.

The cutoff is a sequence, fixed before anything is read, and a write always lands after it. So a round may stop at any
point, go on after any pause, or run beside another. It reads the requests in the queue, and no other finished claim.
"""

import asyncio
from itertools import cycle, islice

from segue_fleet.broker import Broker
from segue_fleet.expiry.needs import Needs, readers_for
from segue_fleet.nats.jetstream import Missing
from segue_fleet.operations import PATIENCE_S
from segue_fleet.stores.journals import MAX_SHARDS
from segue_fleet.stores.retention import Cutoff
from segue_fleet.tasks import persist
from segue_schemas.errors import Conflict, StoreFull, Unavailable
from segue_schemas.subjects import shard_of

_JOURNAL_RETENTIONS = 2
_PROBES_A_ROUND = 8
_PING_S = 1.0


class Rounds:
    def __init__(self, broker: Broker, needs: Needs) -> None:
        self._broker = broker
        self._needs = needs
        self._shards = {0}
        self._probes = cycle(range(MAX_SHARDS))
        """A fleet may not list the streams, so each round looks for a few shards that no listed worker writes to."""

    async def expire(self) -> None:
        claims = self._broker.claims
        cutoff = await claims.cutoff()
        idle = await self._idle_journals(cutoff.now - _JOURNAL_RETENTIONS * claims.retention_s)
        if cutoff.sequence <= cutoff.first and not idle:
            return
        keeping = _Keeping(self._broker, cutoff, idle)
        await self._needs.visit_queued(keeping.keep)
        unsaved = iter(await self._needs.unsaved())
        while group := list(islice(unsaved, readers_for(self._broker))):
            await asyncio.gather(*map(keeping.keep, group))
        await claims.expire(cutoff, keeping.oldest)
        for worker, end in idle.items():
            try:
                await self._broker.workers.ping(worker, _PING_S)
            except Unavailable:
                await self._broker.journals.trim(worker, end + 1)

    async def _idle_journals(self, since: float) -> dict[str, int]:
        """The last sequence of each journal that has no later record, by worker."""
        listed = map(shard_of, await self._broker.registry.worker_ids())
        idle: dict[str, int] = {}
        for shard in sorted({*self._shards, *listed, *islice(self._probes, _PROBES_A_ROUND)}):
            try:
                idle |= await self._broker.journals.idle(shard, since)
            except Missing:
                continue
            self._shards.add(shard)
        return idle


class _Keeping:
    """Takes what a request needs out of a round's reach."""

    def __init__(self, broker: Broker, cutoff: Cutoff, idle: dict[str, int]) -> None:
        self._claims = broker.claims
        self._cutoff = cutoff
        self._idle = idle
        self.oldest = cutoff.sequence
        """The purge must stop here, as a full store has refused to take this message again."""

    async def keep(self, request_id: str) -> None:
        await persist(lambda: self._keep(request_id), within_s=PATIENCE_S, on=(Conflict,))

    async def _keep(self, request_id: str) -> None:
        if (found := await self._claims.outline(request_id)) is None:
            return
        stored, outline = found
        if outline.state == "running":
            self._idle.pop(outline.owner, None)
        async for due in self._claims.due_for_renewal(stored, outline, self._cutoff):
            try:
                await self._claims.renew(due)
            except StoreFull:
                self.oldest = min(self.oldest, due.seq)
