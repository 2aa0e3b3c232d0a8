"""Makes the queue and its lanes again if NATS has lost them, and says when the queue has been out of reach for long.

Only an open pull hears that its consumer is gone, and a later one may get no answer at all. So each router and worker
watches the queue's number of consumers, and goes through the lanes when that changes.
"""

import asyncio
import itertools
import logging
from typing import TYPE_CHECKING

from segue_fleet.nats.jetstream import Missing
from segue_fleet.tasks import complain
from segue_schemas.errors import OverLimit, Unavailable
from segue_schemas.subjects import subject_token

if TYPE_CHECKING:
    from segue_fleet.broker import Broker

log = logging.getLogger(__name__)

_LOOK_S = 1.0
_LOOKS_BETWEEN_CHECKS = 60
"""The number stays the same if one consumer is made just as another is lost."""
_OUTAGE_S = 10.0
"""Longer than an election, through which calls wait."""


class QueueKeeper:
    def __init__(self, broker: "Broker") -> None:
        self._broker = broker
        self._consumers: int | None = None
        """The queue's number of consumers when no lane was missing."""
        self.own_pool: str | None = None
        """A worker keeps only the lanes of its pool. A router keeps those of every pool."""
        self._stores_lost = False
        """It stays set until all streams are back, of which the queue is only the first."""
        self._failing_since: float | None = None
        self.outage = ""

    async def run(self) -> None:
        self._broker.bus.on_reconnect.append(self._clear_outage)
        for look in itertools.count(1):
            await asyncio.sleep(_LOOK_S)
            if look % _LOOKS_BETWEEN_CHECKS == 0:
                self._consumers = None
            try:
                await self._look()
                self._clear_outage()
            except Unavailable as error:
                now = self._broker.clock()
                self._failing_since = self._failing_since or now
                if now - self._failing_since >= _OUTAGE_S:
                    self.outage = f"the queue cannot be used: {error}"

    def _clear_outage(self) -> None:
        self.outage, self._failing_since = "", None

    async def _look(self) -> None:
        broker, queue = self._broker, self._broker.queue
        try:
            info = await queue.info()
        except Missing:
            self._stores_lost = True
        if self._stores_lost:
            info = await broker.ensure_stores()
            self._stores_lost, self._consumers = False, None
        if not info.has_quorum:
            raise Unavailable("its NATS server is cut off from most of the cluster")
        if info.state.consumer_count != self._consumers:
            made, self._consumers = queue.lanes_made, None
            await self._ensure_lanes()
            if queue.lanes_made == made:
                self._consumers = info.state.consumer_count
            else:
                log.info("made %d lanes of the queue that were missing", queue.lanes_made - made)

    async def _ensure_lanes(self) -> None:
        """A limit on consumers that one pool or tenant has run into is no outage for the others."""
        broker, own = self._broker, self.own_pool
        pools = [own] if own else [subject_token(pool.name) for pool in await broker.registry.pools()]
        tenants, refusals = list(filter(None, broker.tenants)), []
        if tenants:
            await broker.queue.allow_tenants()
        for tenant, pool in itertools.product(["", *tenants], pools):
            try:
                await broker.queue.ensure_lanes(pool, broker.options.ack_wait_s, tenant)
            except OverLimit as error:
                complain(f"cannot make the lanes of {pool}: {error}")
                refusals.append(error)
                if not tenant and len(refusals) == len(pools):
                    raise
