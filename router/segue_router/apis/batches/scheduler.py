"""Sees that each open batch has one runner among the routers.

A runner writes its batch's record twice a second. When that stops, another router takes over by a compare-and-set,
after which the first can store nothing. So a wrong suspicion does no harm.
"""

import asyncio
import logging
import random
import secrets
from collections import Counter
from contextlib import suppress

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.stores.batches import Opened, Revised
from segue_fleet.tasks import Tasks, wait_for_event
from segue_router.apis.batches.progress import Displaced
from segue_router.apis.batches.runner import SAVE_EVERY_S, Runner
from segue_router.apis.batches.serving import Doors
from segue_router.queueing.backlog import Backlog
from segue_router.queueing.catalog import Catalog
from segue_schemas.errors import Conflict, NoRoom, RequestError, Unavailable, UnknownFormat

log = logging.getLogger(__name__)

MAX_RUNNING = 16
"""For each caller. Later ones wait their turn."""
_SILENCE_S = 6 * SAVE_EVERY_S
_CREATION_S = 60.0
_IDLE_S = 5.0
_WAITING_A_LOOK = 64


class Scheduler:
    def __init__(self, broker: Broker, catalog: Catalog, backlog: Backlog, doors: Doors) -> None:
        self._broker = broker
        self._catalog = catalog
        self._backlog = backlog
        self._doors = doors
        self._batches = doors.batches
        self._name = secrets.token_hex(8)
        self._tasks = Tasks(lambda name, error: log.warning("%s stopped, and will be taken up again: %r", name, error))
        self._running: set[str] = set()
        self._seen: dict[Opened, tuple[int, float]] = {}
        """Each batch's revision, and since when it has had that."""
        self._tidied_at = 0.0
        self._changed = asyncio.Event()

    async def run(self) -> None:
        await self._broker.bus.subscribe(self._broker.subjects.batches, lambda _: self._changed.set())
        try:
            while True:
                self._changed.clear()
                try:
                    await self._look()
                except (Unavailable, RequestError) as error:
                    log.debug("could not look after the batches: %s", error)
                await wait_for_event(self._changed, SAVE_EVERY_S if self._seen else _IDLE_S)
        finally:
            await self._tasks.close()

    async def _look(self) -> None:
        opened, unsent, running = await self._batches.opened(), Counter[str](), Counter[str]()
        self._seen = {each: self._seen[each] for each in opened if each in self._seen}
        waiting = []
        for each in opened:
            running[each.caller] += 1
            if running[each.caller] > MAX_RUNNING:
                waiting.append(each)
            elif found := await self._tend(each):
                unsent[found.batch.model] += found.batch.unsent
        self._backlog.unsent = unsent
        if self._broker.clock() - self._tidied_at >= _IDLE_S:
            self._tidied_at = self._broker.clock()
            for each in random.sample(waiting, min(len(waiting), _WAITING_A_LOOK)):
                await self._tend(each, may_start=False)
            await self._batches.drop_stray_results()

    async def _tend(self, opened: Opened, *, may_start: bool = True) -> Revised | None:
        # Another router was first, it is for a later release's, or the store is full. The other batches go on.
        with suppress(Conflict, UnknownFormat, NoRoom):
            found, now = await self._batches.read(opened.caller, opened.id), self._broker.clock()
            revision = found.revision if found else 0
            if self._seen.get(opened, (None,))[0] != revision:
                self._seen[opened] = revision, now
            unchanged_s = now - self._seen[opened][1]
            if found and found.batch.open:
                await self._see_to(found, unchanged_s, may_start=may_start)
                return found
            if found or unchanged_s >= _CREATION_S:
                await self._batches.close(opened)
        return None

    async def _see_to(self, found: Revised, unchanged_s: float, *, may_start: bool) -> None:
        batch = found.batch
        if not (may_start or batch.runner):
            if batch.status == "cancelling" or self._broker.now() >= batch.expires_at:
                await self._batches.end_unstarted(found, "cancelled" if batch.status == "cancelling" else "expired")
        elif batch.id not in self._running and (not batch.runner or unchanged_s >= _SILENCE_S):
            tenant = self._doors.tenancy.owner_of(batch.caller).tenant if batch.tenant is None else batch.tenant
            mine = replace(batch, tenant=tenant, runner=self._name, epoch=batch.epoch + 1)
            self._tasks.spawn(self._run(await self._batches.write(mine, found.revision)), batch.id)
            self._running.add(batch.id)

    async def _run(self, stored: Revised) -> None:
        try:
            await Runner(self._broker, self._catalog, self._doors, stored).run()
        except* Displaced:
            log.warning("another router has taken over %s", stored.batch.id)
        finally:
            self._running.discard(stored.batch.id)
            self._changed.set()
