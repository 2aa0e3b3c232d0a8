"""Pulls from the queue what the worker has slots for, most urgent lane first.

A lane that may have a backlog is asked without waiting, so lanes are served strictly in turn. An empty lane gets a
short waiting pull, because the broker shares a burst evenly among those. Waiting pulls on several lanes add up, so
what arrives without a free slot is NAKed. Pulls are never unsubscribed, which strands messages: they expire.
"""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from segue_fleet.broker import Broker
from segue_fleet.stores.queue import Pull
from segue_fleet.tasks import wait_for_event
from segue_schemas.envelope import Delivery
from segue_schemas.records import WorkerInfo
from segue_schemas.subjects import ROLE_LANES, Lane, subject_token
from segue_worker.requests.dispatch import Dispatcher
from segue_worker.requests.slots import Slots
from segue_worker.settings import Settings

_MAX_BATCH = 256
_PATIENCE = 8
"""A lane that was passed over for so many requests is served once out of turn."""
_GRACE_S = 0.5
_AFTER_FAILURE_S = 0.2


@dataclass(eq=False)
class _Lane:
    name: Lane
    pull: Pull = field(init=False)
    credit: int = 0
    """How many more messages the open pull may bring; 0 if there is none."""
    expires_at: float = 0.0
    empty: bool = False
    passed_over: int = 0
    borrowing: bool = False
    out_of_turn: bool = False


class Intake:
    def __init__(
        self,
        info: WorkerInfo,
        broker: Broker,
        slots: Slots,
        dispatcher: Dispatcher,
        settings: Settings,
        on_failure: Callable[[], None],
    ) -> None:
        self._model = subject_token(info.model)
        self._broker = broker
        self._slots = slots
        self._dispatcher = dispatcher
        self._settings = settings
        self._on_failure = on_failure
        self._lanes = [_Lane(name) for name in ROLE_LANES[info.role]]
        self._wake = slots.freed
        self._failed = self._closed = False

    @property
    def pulling(self) -> bool:
        return any(self._is_open(lane) for lane in self._lanes)

    def close(self) -> None:
        """Makes no more pulls, and turns back what the open ones bring."""
        self._closed = True

    async def run(self) -> None:
        for lane in self._lanes:
            callbacks = partial(self._receive, lane), partial(self._pull_ended, lane)
            lane.pull = await self._broker.queue.puller(self._model, lane.name, *callbacks)
        while not self._closed:
            self._wake.clear()
            if self._failed or not self._broker.bus.connected:
                self._failed = False
                await asyncio.sleep(_AFTER_FAILURE_S)
            elif not await (self._fill() if self._slots.free > 0 else self._look_for_urgent_work()):
                await wait_for_event(self._wake, _GRACE_S if self._slots.free > 0 else self._settings.preempt_poll_s)

    async def _fill(self) -> bool:
        """Makes one pull. False if every lane has one open."""
        closed = [lane for lane in self._lanes if not self._is_open(lane)]
        if not closed:
            return False
        lane = next((each for each in closed if each.passed_over >= _PATIENCE), closed[0])
        batch = min(self._slots.free, _MAX_BATCH)
        lane.passed_over = 0
        if lane.empty:
            # The oldest pull gets a message. In lockstep, a worker that cannot read one would get it every time.
            self._open(lane, batch, self._settings.pull_s * random.uniform(0.75, 1))
            return True
        lane.out_of_turn = lane is not closed[0]
        taken = await self._fetch(lane, 1 if lane.out_of_turn else batch)
        lane.out_of_turn = False
        for lower in closed[closed.index(lane) + 1 :]:
            lower.passed_over += taken
        return True

    async def _look_for_urgent_work(self) -> bool:
        """Asks without waiting, so it finds only what no worker with a free slot has taken."""
        for lane in self._lanes:
            lane.empty = False
        for lane in self._lanes:
            eligible = lane.name in ("high", "normal") and self._slots.free == 0 and not self._is_open(lane)
            if eligible and any(slot.displaceable for slot, _ in self._slots.running(below=lane.name)):
                lane.borrowing = True
                taken = await self._fetch(lane, 1)
                lane.borrowing = False
                if taken:
                    return True
        self._wake.clear()
        return self._slots.free > 0

    async def _fetch(self, lane: _Lane, batch: int) -> int:
        before = self._slots.taken
        self._open(lane, batch, None)
        while self._is_open(lane):
            self._wake.clear()
            await wait_for_event(self._wake, _GRACE_S)
        return self._slots.taken - before

    def _open(self, lane: _Lane, batch: int, wait_s: float | None) -> None:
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
            self._dispatcher.turn_back(delivery)
            return
        slot = self._dispatcher.admit(delivery)
        slot.borrowed, slot.protected = self._slots.free < 0, lane.out_of_turn
        if self._slots.free <= 0:
            self._wake.set()

    def _pull_ended(self, lane: _Lane, empty: bool) -> None:
        lane.credit, lane.empty = 0, empty
        if not empty:
            self._failed = True
            self._on_failure()
        self._wake.set()
