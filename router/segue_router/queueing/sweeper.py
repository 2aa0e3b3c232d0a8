"""Looks after requests while they wait, since no worker does.

Once a backlog forms, it has each message read and indexed. A bad one gets its error, one with a deadline gets a timer,
one that a cancel came ahead of is ended, and one in the wrong lane is moved. Every router does this, and doing it twice
is harmless. It only saves time: a worker does the same when it takes the message.

It also removes the orphans that a crash of NATS leaves in the queue, which no worker is ever delivered.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice

from segue_fleet.broker import Broker
from segue_fleet.operations import Operations
from segue_fleet.ownership.goals import Review
from segue_fleet.stores.queue_index import MAX_IDS
from segue_fleet.tasks import Tasks, off_loop
from segue_fleet.work import Work, address_of
from segue_router.queueing.backlog import Backlog
from segue_router.queueing.catalog import Catalog
from segue_schemas.envelope import Delivery
from segue_schemas.errors import RequestError, Unavailable, UnknownFormat
from segue_schemas.subjects import Lane, subject_token

log = logging.getLogger(__name__)

_SWEEP_S = 0.5
_HEAD_START_S = 0.2
"""Workers usually get to a new message first."""
_AT_ONCE = 16
_LONGEST_ROUND_S = 900.0
_Chore = Callable[[str], Awaitable[None]]


class Sweeper:
    def __init__(
        self, broker: Broker, operations: Operations, catalog: Catalog, backlog: Backlog, tasks: Tasks
    ) -> None:
        self._broker = broker
        self._operations = operations
        self._index = operations.index
        self._catalog = catalog
        self._backlog = backlog
        self._tasks = tasks
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._urgent, self._routine = _Chores(), _Chores()
        self._index.on_read = self._note

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for chore in (self._count(), self._check_in_rounds(), self._urgent.run(), self._routine.run()):
                    group.create_task(chore)
        finally:
            for timer in self._timers.values():
                timer.cancel()

    def watch_deadline(self, request_id: str, deadline: float | None) -> None:
        """Past `MAX_IDS` timers, a deadline is enforced when a worker takes the request or a client attaches."""
        if deadline is not None:
            self._later(request_id, deadline - self._broker.now() + 0.01, self._expire)

    async def _count(self) -> None:
        reading: asyncio.Task[None] | None = None
        while True:
            self._backlog.keep_only(set(self._catalog.pools))
            waits = [await self._longest_wait_s(name) for name in list(self._catalog.pools)]
            if max(waits, default=0) >= _HEAD_START_S and (reading is None or reading.done()):
                reading = self._tasks.spawn(self._index.catch_up(), "reading the backlog")
            await asyncio.sleep(_SWEEP_S)

    async def _longest_wait_s(self, name: str) -> float:
        oldest: dict[Lane, float] = {}
        try:
            depths, workers = await self._backlog.count(name), await self._catalog.workers()
            for (tenant, lane), depth in depths.items():
                queue, pool = self._broker.queue, subject_token(name)
                if depth.waiting and (first := await queue.peek(pool, lane, depth.delivered, tenant)):
                    oldest[lane] = min(first.stored_at, oldest.get(lane, first.stored_at))
            self._backlog.note_oldest(name, oldest)
            if oldest:
                await self._backlog.size.recount()
            # A message that a full worker has turned back counts as taken.
            slots = sum(each.max_concurrency for each in workers if each.pool == name)
            if sum(depth.taken for depth in depths.values()) > slots:
                return _HEAD_START_S
        except Unavailable as error:
            log.debug("could not count the queue of %s: %s", name, error)
        # A message from the future shows that the clocks disagree, not that it is new.
        return max((abs(self._broker.now() - stored_at) for stored_at in oldest.values()), default=0.0)

    async def _check_in_rounds(self) -> None:
        while True:
            await asyncio.sleep(min(self._broker.claims.retention_s / 4, _LONGEST_ROUND_S))
            try:
                for name in list(self._catalog.pools):
                    await self._broker.queue.visit_orphans(subject_token(name), self._remove_orphan)
                await self._index.catch_up()
            except Unavailable as error:
                log.debug("could not read the queue: %s", error)
            self._routine.add_all(self._index.ids(), self._check_again)

    async def _remove_orphan(self, delivery: Delivery) -> None:
        """It would count as waiting for ever, and keep its claim from expiring. NATS's word alone is not enough."""
        request_id = (await off_loop(len(delivery.data), address_of, delivery)).id or delivery.default_id
        with suppress(UnknownFormat):
            stored = await self._broker.claims.read(request_id)
            if stored and (stored.claim.state == "finished" or stored.claim.message > delivery.sequence):
                await self._broker.queue.remove(delivery.sequence, request_id)

    def _note(self, request_id: str, delivery: Delivery, work: Work | Exception) -> None:
        if isinstance(work, RequestError):
            self._later(f"{delivery.sequence} {request_id}", _HEAD_START_S, self._refuse)
        elif isinstance(work, Work):
            self._backlog.note(self._catalog.pool_at(delivery.pool), delivery, work.envelope.caller)
            timeout_s, hand_off = work.request.timeout_s, work.envelope.hand_off
            if timeout_s and hand_off:
                self._urgent.add(request_id, self._expire)  # Only its claim knows when it was first queued.
            elif timeout_s:
                self.watch_deadline(request_id, delivery.stored_at + timeout_s)
            if work.misfiled:
                self._later(f"{delivery.sequence} {request_id}", 0, self._refile)
            elif delivery.format is None and work.request.id:
                self._routine.add(request_id, self._check)

    def _later(self, key: str, delay_s: float, chore: _Chore) -> None:
        def ring() -> None:
            del self._timers[key]
            self._urgent.add(key, chore)

        if key not in self._timers and len(self._timers) < MAX_IDS:
            self._timers[key] = asyncio.get_running_loop().call_later(delay_s, ring)

    async def _check(self, request_id: str) -> None:
        await self._operations.review(request_id, Review(register=False))

    async def _expire(self, request_id: str) -> None:
        claim = await self._operations.review(request_id, Review(register=True), 60.0)
        if claim and claim.state in ("queued", "released"):
            self.watch_deadline(claim.id, claim.deadline)

    async def _check_again(self, request_id: str) -> None:
        if await self._index.find_seen(request_id):
            await self._check(request_id)

    async def _refuse(self, key: str) -> None:
        if (delivery := await self._find(key)) and isinstance(error := await self._index.parse(delivery), RequestError):
            await self._operations.refuse(delivery, error)

    async def _refile(self, key: str) -> None:
        if (delivery := await self._find(key)) and (work := await self._index.work_in(delivery)):
            await self._operations.refile(work)
            await self._check(work.id)

    async def _find(self, key: str) -> Delivery | None:
        sequence, _, request_id = key.partition(" ")
        return await self._index.find(request_id, int(sequence))


class _Chores:
    """At most one for each request, done a few at a time. One that fails is left to the next round, or to a worker."""

    def __init__(self) -> None:
        self._due: dict[str, _Chore] = {}
        self._added = asyncio.Event()

    def add(self, key: str, chore: _Chore) -> None:
        self.add_all([key], chore)

    def add_all(self, keys: list[str], chore: _Chore) -> None:
        if len(self._due) < MAX_IDS:
            self._due.update(dict.fromkeys(keys, chore))
            self._added.set()

    async def run(self) -> None:
        while True:
            await self._added.wait()
            self._added.clear()
            due, self._due = iter(self._due.items()), {}
            while batch := list(islice(due, _AT_ONCE)):
                await asyncio.gather(*(self._attempt(key, chore) for key, chore in batch))

    async def _attempt(self, key: str, chore: _Chore) -> None:
        try:
            await chore(key)
        except Unavailable as error:
            log.debug("could not look after request %s: %s", key, error)
