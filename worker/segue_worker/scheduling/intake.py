"""Pulls from the queue what the worker has slots for, most urgent lane first.

A lane that may have a backlog is asked without waiting, so lanes are served strictly in turn. An empty lane gets a
short waiting pull, because the broker shares a burst evenly among those. Waiting pulls on several lanes add up, so
what arrives without a free slot is NAKed. Pulls are never unsubscribed, which strands messages: they expire.

Each tenant has lanes of its own, and a fleet with no tenants has one such set. With several there are too many lanes to
ask in turn, so a count of the queue says which have a backlog, and `Fairness` whose turn it is.
"""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from segue_fleet.broker import Broker
from segue_fleet.stores.queue import Pull
from segue_fleet.tasks import persist, wait_for_event
from segue_schemas.envelope import Delivery
from segue_schemas.errors import Unavailable
from segue_schemas.records import WorkerInfo
from segue_schemas.subjects import LANES, ROLE_LANES, Lane, subject_token
from segue_worker.scheduling.fairness import Fairness
from segue_worker.scheduling.slots import Slots
from segue_worker.settings import Settings
from segue_worker.steps import Admission

_MAX_BATCH = 256
_PATIENCE = 8
"""A lane that was passed over for so many requests is served once out of turn."""
_GRACE_S = 0.5
_AFTER_FAILURE_S = 0.2


class Taker(Protocol):
    def admit(self, delivery: Delivery, admission: Admission) -> object: ...

    def turn_back(self, delivery: Delivery, *, refile: bool) -> None: ...


@dataclass(eq=False)
class _Lane:
    name: Lane
    tenant: str
    pull: Pull = field(init=False)
    credit: int = 0
    """How many more messages the open pull may bring; 0 if there is none."""
    expires_at: float = 0.0
    empty: bool = False
    passed_over: int = 0
    borrowing: int = 0
    giver: str | None = None
    out_of_turn: bool = False


class Intake:
    def __init__(
        self,
        info: WorkerInfo,
        broker: Broker,
        slots: Slots,
        taker: Taker,
        fairness: Fairness,
        settings: Settings,
        on_failure: Callable[[], None],
    ) -> None:
        self._model = broker.keeper.own_pool = subject_token(info.pool)
        self._broker = broker
        self._slots = slots
        self._taker = taker
        self._settings = settings
        self._on_failure = on_failure
        self._fairness = fairness
        self._names = ROLE_LANES[info.role]
        self._by_tenant: dict[str, list[_Lane]] = {}
        self._lanes: list[_Lane] = []
        self._counted_at = self._pulls_end_at = 0.0
        self._wake = slots.freed
        self._failed = self._closed = False

    @property
    def pulling(self) -> bool:
        return any(self._is_open(lane) for lane in self._lanes)

    def close(self) -> None:
        """Makes no more pulls, and turns back what the open ones bring."""
        self._closed = True

    async def follow_tenants(self, changed: asyncio.Event) -> None:
        broker = self._broker
        while True:
            changed.clear()
            for tenant in ["", *broker.tenants]:
                if tenant not in self._by_tenant:
                    await persist(partial(broker.queue.ensure_lanes, self._model, broker.options.ack_wait_s, tenant))
                    self._by_tenant[tenant] = [await self._make_lane(name, tenant) for name in self._names]
                served = (lanes for name, lanes in self._by_tenant.items() if not name or name in broker.tenants)
                self._lanes = [lane for lanes in served for lane in lanes]
                self._wake.set()
            await changed.wait()

    async def run(self) -> None:
        while not self._closed:
            self._wake.clear()
            if self._failed or not self._broker.bus.connected:
                self._failed = False
                await asyncio.sleep(_AFTER_FAILURE_S)
            elif not await self._serve():
                await wait_for_event(self._wake, _GRACE_S if self._slots.free > 0 else self._settings.preempt_poll_s)

    async def _make_lane(self, name: Lane, tenant: str) -> _Lane:
        lane = _Lane(name, tenant)
        callbacks = partial(self._receive, lane), partial(self._pull_ended, lane)
        lane.pull = await self._broker.queue.puller(self._model, name, tenant, *callbacks)
        return lane

    async def _serve(self) -> bool:
        """Makes the pulls that are due. False if there is nothing to do for now."""
        surveyed = await self._survey()
        if self._closed:
            return True
        if self._slots.free <= 0:
            return surveyed and (await self._even_out() or await self._look_for_urgent_work())
        closed = [lane for lane in self._lanes if not self._is_open(lane)]
        if not (backed_up := [lane for lane in closed if not lane.empty]):
            for lane in closed:
                self._wait_on(lane)
            return False
        # Without a count, only a waiting pull shows that work has come to an empty lane that is more urgent.
        lanes, turns = backed_up if self._broker.tenants else closed, self._fairness.turns()
        first = min(lanes, key=lambda lane: (lane.name != "resume", turns.get(lane.tenant, (0.0, 0.0))))
        own = [lane for lane in lanes if lane.tenant == first.tenant]
        await self._fill(own, self._fairness.batch_for(first.tenant, {lane.tenant for lane in lanes}))
        return True

    async def _survey(self) -> bool:
        """Brings up to date which lanes may have a backlog, if that matters now. False if it has not."""
        full, now = self._slots.free <= 0, self._broker.clock()
        if not self._broker.tenants:
            for lane in self._lanes if full else ():
                lane.empty = False
            return full
        contested = full or not all(lane.empty or self._is_open(lane) for lane in self._lanes)
        if not contested or now < self._counted_at + 0.9 * self._settings.preempt_poll_s:
            return False
        self._counted_at = now
        with suppress(Unavailable):
            await self._fairness.count()
            for lane in self._lanes:
                lane.empty = not self._fairness.waiting[lane.tenant, lane.name]
        return True

    async def _fill(self, closed: list[_Lane], most: int) -> None:
        """Makes one pull on a tenant's lanes."""
        lane = next((each for each in closed if each.passed_over >= _PATIENCE), closed[0])
        lane.passed_over = 0
        if lane.empty:
            self._wait_on(lane)
            return
        lane.out_of_turn = lane is not closed[0]
        taken = await self._fetch(lane, 1 if lane.out_of_turn else min(most, _MAX_BATCH))
        lane.out_of_turn = False
        if not taken:  # A count includes what is on its way to others. On a slow link, each would send it here again.
            self._counted_at = self._broker.clock()
        for lower in closed[closed.index(lane) + 1 :]:
            lower.passed_over += taken

    def _wait_on(self, lane: _Lane) -> None:
        """A worker's pulls expire together, which takes one wake-up for all."""
        now, pull_s = self._broker.clock(), self._settings.pull_s
        if self._pulls_end_at < now + pull_s / 4:
            # The oldest pull gets a message. In lockstep, a worker that cannot read one would get it every time.
            self._pulls_end_at = now + pull_s * random.uniform(0.75, 1)
        self._open(lane, min(self._slots.free, _MAX_BATCH), self._pulls_end_at - now)

    async def _even_out(self) -> bool:
        """Takes requests of tenants that are below their share, to displace those of others."""
        if self._slots.free or not self._broker.tenants:
            return False
        taken = 0
        for (taker, giver), count in self._fairness.swaps().items():
            lanes = (lane for lane in self._by_tenant.get(taker, ()) if not (lane.empty or self._is_open(lane)))
            if lane := next(lanes, None):
                taken += await self._borrow(lane, count, giver)
        return taken > 0

    async def _look_for_urgent_work(self) -> bool:
        """Asks without waiting, so it finds only what no worker with a free slot has taken."""
        for lane in self._lanes:
            eligible = lane.name in LANES[1:-1] and self._slots.free == 0 and not (lane.empty or self._is_open(lane))
            if eligible and any(self._slots.victims(lane.tenant, lane.name)) and await self._borrow(lane, 1, None):
                self._counted_at = 0.0
                return True
        self._wake.clear()
        return self._slots.free > 0

    async def _borrow(self, lane: _Lane, count: int, giver: str | None) -> int:
        lane.borrowing, lane.giver = count - min(0, self._slots.free), giver
        taken = await self._fetch(lane, count)
        lane.borrowing, lane.giver = 0, None
        return taken

    async def _fetch(self, lane: _Lane, batch: int) -> int:
        before = self._slots.taken
        self._open(lane, batch, None)
        while self._is_open(lane):
            self._wake.clear()
            await wait_for_event(self._wake, _GRACE_S)
        return self._slots.taken - before

    def _open(self, lane: _Lane, batch: int, wait_s: float | None) -> None:
        batch = min(batch, self._broker.queue.max_batch)
        lane.credit, lane.empty = batch, False
        lane.expires_at = self._broker.clock() + (wait_s or 0) + _GRACE_S
        lane.pull(batch, wait_s)

    def _is_open(self, lane: _Lane) -> bool:
        return lane.credit > 0 and self._broker.clock() < lane.expires_at

    def _receive(self, lane: _Lane, delivery: Delivery) -> None:
        lane.credit = max(lane.credit - 1, 0)
        if not lane.credit:
            lane.empty = not delivery.pending
            self._wake.set()
        if self._closed or self._slots.free + lane.borrowing <= 0:
            may_be_misfiled = bool(self._broker.tenants) or delivery.pool in self._broker.routes.by_token
            self._taker.turn_back(delivery, refile=may_be_misfiled and not self._closed)
            return
        self._taker.admit(delivery, Admission(self._slots.free <= 0, lane.giver, lane.out_of_turn))
        if self._broker.tenants:
            self._fairness.served(lane.tenant)
        if self._slots.free <= 0:
            self._wake.set()

    def _pull_ended(self, lane: _Lane, empty: bool) -> None:
        lane.credit, lane.empty = 0, empty
        if not empty:
            self._failed = True
            self._on_failure()
        self._wake.set()
