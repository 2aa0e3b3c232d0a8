"""Finds dead and hung workers, and frees their requests.

Workers form a ring by id, and each monitors the next two, so the cost for each does not grow with the fleet. A monitor
pings its worker. If an answer is late, or a router reports a late heartbeat, it begins an inquiry, which ends with an
answer or with the rescue of the worker's requests. A wrong verdict costs a pause and nothing else, because a revoke is
safe against a live owner.
"""

import asyncio
import logging
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message
from segue_fleet.operations import Operations
from segue_fleet.ownership import rules
from segue_fleet.stores.journals import Records
from segue_fleet.tasks import Tasks, off_loop, persist, wait_for_event
from segue_fleet.work import address_of
from segue_schemas.errors import NoResponders, Unavailable, UnknownFormat
from segue_schemas.records import Hold, Versioned, WorkerInfo
from segue_worker.metrics import WorkerMetrics
from segue_worker.settings import Settings

log = logging.getLogger(__name__)

_SECOND_IN_LINE_S = 0.5
"""A worker's second monitor pings it this often, and leaves the first this long to act."""
_PATIENCE = 0.25
"""A routine ping's answer is late after this share of the probe interval."""
_RELIST_S = 10.0
_DOUBT_S = 0.5
"""How long "no responders" is doubted of a worker that has never answered: it is often wrong after a subscription."""
_CLUSTER_DOUBT_S = 0.04
"""On a cluster it is also said of a worker that is changing servers."""
_LAST_PING = 1 / 16
"""The share of the hang timeout that is kept for one more ping, just before a rescue."""
_LEAST_PAUSE, _MOST_PAUSE = 0.03, 0.8
"""The pause between the pings of an inquiry grows from the first to the second, in probe intervals."""
_STRAYS_AFTER_S = 0.2
"""Reading the queue would slow down the streams that are resuming."""
_PROMOTE_AFTER_S = 1.0
_Held = list[tuple[Hold, Versioned | None]]


class _PingResult(Enum):
    ANSWER = auto()
    NOBODY = auto()
    SILENCE = auto()


class Peers:
    def __init__(
        self,
        info: WorkerInfo,
        broker: Broker,
        operations: Operations,
        settings: Settings,
        metrics: WorkerMetrics,
        tasks: Tasks,
        on_change: Callable[[], None],
    ) -> None:
        self._info = info
        self._broker = broker
        self._operations = operations
        self._settings = settings
        self._metrics = metrics
        self._tasks = tasks
        self._leaving = False
        self._changed = asyncio.Event()
        self._watches: dict[tuple[int, str], asyncio.Task[None]] = {}
        self._inquiries: dict[str, asyncio.Task[bool]] = {}
        self._answered: set[str] = set()
        self._next: set[str] = set()
        """The next worker in the ring, if there is one. Only its first monitor hears the alerts about it."""
        self._on_change = on_change
        """Called when the registry may have changed."""

    @property
    def _steady(self) -> bool:
        """Whether this worker's own connection has held for long enough to blame a silence on another."""
        return self._broker.steady_for(self._settings.calm_after_reconnect_s)

    def stay_unlisted(self) -> None:
        """For a worker that is about to take itself off the registry."""
        self._leaving = True

    async def run(self) -> None:
        await self._broker.bus.subscribe(self._broker.subjects.membership, lambda _: self._changed.set())
        while True:
            self._changed.clear()
            await persist(self._follow_membership)
            await wait_for_event(self._changed, _RELIST_S)

    async def investigate(self, worker: str) -> bool:
        """Whether a worker that has just failed to answer is dead or hung. If so, its requests have been freed."""
        return await asyncio.shield(self._inquiry(worker))

    async def _follow_membership(self) -> None:
        me, registry = self._info, self._broker.registry
        await self._broker.read_tenants()
        await registry.read_routes()
        self._on_change()
        others = await registry.worker_ids()
        if me.id in others:
            others.remove(me.id)
        elif not self._leaving:
            await registry.add_worker(me)  # At the start, and after a monitor took this worker for dead.
        at = bisect_right(others, me.id)
        wanted = list(enumerate((others[at:] + others[:at])[:2]))
        for key in [key for key in self._watches if key not in wanted]:
            self._watches.pop(key).cancel()
        for key in wanted:
            if key not in self._watches:
                self._watches[key] = self._tasks.spawn(self._watch(*key), f"watch-{key[1]}")
        self._answered.intersection_update(others)
        await self._hear_alerts({worker for _, worker in wanted[:1]})

    async def _hear_alerts(self, workers: set[str]) -> None:
        bus, subjects, before, self._next = self._broker.bus, self._broker.subjects, self._next, workers
        for worker in workers - before:
            await bus.subscribe(subjects.alerts(worker), partial(self._hear_alert, worker))
        for worker in before - workers:
            await bus.unsubscribe(subjects.alerts(worker))

    def _hear_alert(self, worker: str, _: Message) -> None:
        self._inquiry(worker)

    def _inquiry(self, worker: str) -> asyncio.Task[bool]:
        if worker not in self._inquiries:
            self._inquiries[worker] = self._tasks.spawn(self._inquire(worker), f"inquiry-{worker}")
        return self._inquiries[worker]

    async def _watch(self, rank: int, worker: str) -> None:
        """`rank` is 0 in the worker's first monitor, and 1 in its second."""
        interval_s = _SECOND_IN_LINE_S if rank else self._settings.probe_interval_s
        while True:
            if await self._ping(worker, _PATIENCE * interval_s) is not _PingResult.ANSWER:
                await asyncio.sleep(rank * _SECOND_IN_LINE_S)
                await self.investigate(worker)
            await asyncio.sleep(interval_s)

    async def _ping(self, worker: str, timeout_s: float) -> _PingResult:
        try:
            await self._broker.workers.ping(worker, timeout_s)
        except NoResponders:
            return _PingResult.NOBODY
        except Unavailable:
            return _PingResult.SILENCE
        self._answered.add(worker)
        return _PingResult.ANSWER

    async def _inquire(self, worker: str) -> bool:
        try:
            return await self._stays_silent(worker) and await persist(lambda: self._rescue(worker))
        except UnknownFormat as error:
            log.warning("leaving worker %s to a newer release: %s", worker, error)
            return False
        finally:
            del self._inquiries[worker]

    async def _stays_silent(self, worker: str) -> bool:
        """Pings overlap: a busy worker's answer comes late, and one sent to a dying process is never answered.

        Time is counted in this process's own sleeps, so that its pauses are not blamed on the other.
        """
        settings = self._settings
        doubt_s = _CLUSTER_DOUBT_S * self._broker.bus.clustered if worker in self._answered else _DOUBT_S
        pings: list[asyncio.Task[_PingResult]] = []
        pause_s, silent_s, absent_s = _LEAST_PAUSE * settings.probe_interval_s, 0.0, 0.0
        while silent_s + pause_s < (1 - _LAST_PING) * settings.hang_timeout_s and absent_s <= doubt_s:
            pings.append(self._tasks.spawn(self._ping(worker, settings.hang_timeout_s), f"ping-{worker}"))
            await (asyncio.sleep(pause_s) if doubt_s else asyncio.wait(pings[-1:], timeout=pause_s))
            results = [ping.result() for ping in pings if ping.done()]
            if _PingResult.ANSWER in results or not self._steady:
                return False
            silent_s += pause_s
            absent_s += pause_s * (_PingResult.NOBODY in results)
            pause_s = min(1.25 * pause_s, _MOST_PAUSE * settings.probe_interval_s)
        return True

    async def _rescue(self, worker: str) -> bool:
        broker = self._broker
        records = await broker.journals.read_needed(worker)
        noted = await self._with_claims(_open_holds(records))
        # Those reads may have waited out a broker fault, which would explain the silence as well.
        result = await self._ping(worker, _LAST_PING * self._settings.hang_timeout_s)
        if result is _PingResult.ANSWER or not self._steady:
            return False
        evicted = await self._evict(worker, noted, records)
        await asyncio.sleep(_STRAYS_AFTER_S * bool(evicted))
        evicted += await self._evict(worker, await self._strays(worker, {hold.message for hold, _ in noted}), {})
        if evicted:
            log.warning("worker %s is dead or hung: its %d requests will resume", worker, evicted)
            self._metrics.rescues.inc()
        await broker.registry.remove_worker(worker)
        if records:  # The rest stays until it ages out, for a claim whose hold never reached the journal.
            await broker.journals.trim(worker, min(records))
        return True

    async def _with_claims(self, holds: list[Hold]) -> _Held:
        return list(zip(holds, await asyncio.gather(*(self._broker.claims.read(h.id) for h in holds)), strict=True))

    async def _evict(self, worker: str, held: _Held, records: Records) -> int:
        """Gives the number of requests that were running."""
        running = list({each.claim.id: each for _, each in held if each and _runs_on(each, worker)}.values())
        await self._operations.evict(worker, running, "crash", records, held)
        if running:
            self._tasks.spawn(self._promote(running), f"promote-{worker}")
        return len(running)

    async def _strays(self, worker: str, noted: set[int]) -> _Held:
        """Messages that may have been on their way to the worker, or not in its journal yet."""
        holds = []
        for info in (each for each in await self._broker.registry.workers() if each.id == worker):
            for each in await self._broker.queue.latest_taken(info):
                if each.sequence not in noted:
                    address = await off_loop(len(each.data), address_of, each)
                    holds.append(Hold(0, address.id or each.default_id, each.sequence, each.ack))
        held = await self._with_claims(holds)
        return [(hold, each) for hold, each in held if rules.may_be_stray(each.claim if each else None, worker)]

    async def _promote(self, evicted: list[Versioned]) -> None:
        await asyncio.sleep(_PROMOTE_AFTER_S)
        for claim, _ in evicted:
            with suppress(Unavailable):  # It then stays at the head of its own lane.
                await self._operations.promote(claim)


def _runs_on(stored: Versioned, worker: str) -> bool:
    return stored.claim.state == "running" and stored.claim.owner == worker


def _open_holds(records: Records) -> list[Hold]:
    holds: dict[int, Hold] = {}
    for record in records.values():
        holds.update((hold.slot, hold) for hold in record.holds)
        for slot in record.drops:
            holds.pop(slot, None)
    return list(holds.values())
