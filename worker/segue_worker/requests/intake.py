"""Pulls from the queue what the worker has slots for, most urgent lane first.

A lane that may have a backlog is asked without waiting, so lanes are served strictly in turn. An empty lane gets a
short waiting pull, because the broker shares a burst evenly among those. Waiting pulls on several lanes add up, so
what arrives without a free slot is NAKed. Pulls are never unsubscribed, which strands messages: they expire.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from segue_fleet.stores.queue import Pull
from segue_fleet.tasks import wait_for_event
from segue_schemas.envelope import Delivery
from segue_schemas.subjects import ROLE_LANES, Lane, subject_token
from segue_worker.context import Context
from segue_worker.requests.owner import Run
from segue_worker.requests.slots import Slot

_MAX_BATCH = 256
_PATIENCE = 8
"""A lane that was passed over for so many requests is served once out of turn."""
_GRACE_S = 0.5
_AFTER_FAILURE_S = 0.2


@dataclass(eq=False)
class _Tap:
    lane: Lane
    pull: Pull = field(init=False)
    credit: int = 0
    """How many more messages the open pull may bring; 0 if there is none."""
    expires_at: float = 0.0
    empty: bool = False
    passed_over: int = 0
    borrowing: bool = False
    out_of_turn: bool = False


class Intake:
    def __init__(self, context: Context, admit: Callable[[Slot], None], on_failure: Callable[[], None]) -> None:
        self._context = context
        self._slots = context.slots
        self._now = context.broker.now
        self._admit = admit
        self._on_failure = on_failure
        self._taps = [_Tap(lane) for lane in ROLE_LANES[context.info.role]]
        self._wake = context.slots.freed
        self._failed = False

    @property
    def pulling(self) -> bool:
        return any(self._is_open(tap) for tap in self._taps)

    async def run(self) -> None:
        context = self._context
        for tap in self._taps:
            callbacks = partial(self._receive, tap), partial(self._pull_ended, tap)
            tap.pull = await context.broker.queue.puller(subject_token(context.info.model), tap.lane, *callbacks)
        while not context.draining:
            self._wake.clear()
            if self._failed or not context.broker.bus.connected:
                self._failed = False
                await asyncio.sleep(_AFTER_FAILURE_S)
            elif not await (self._fill() if self._slots.free > 0 else self._look_for_urgent_work()):
                await wait_for_event(self._wake, _GRACE_S if self._slots.free > 0 else context.settings.preempt_poll_s)

    def make_room(self, run: Run) -> None:
        """Displaces one request for one that was taken beyond capacity, now that it is sure to run."""
        if run.slot.borrowed and self._slots.free < 0:
            victims = [each for each in self._slots.runs_below(run.work.delivery.lane) if each.displaceable]
            if victims:
                min(victims, key=lambda each: (each.work.priority, each.stream.sent)).stop("preempted")
                self._context.metrics.preemptions.inc()

    async def _fill(self) -> bool:
        """Makes one pull. False if every lane has one open."""
        closed = [tap for tap in self._taps if not self._is_open(tap)]
        if not closed:
            return False
        tap = next((each for each in closed if each.passed_over >= _PATIENCE), closed[0])
        batch = min(self._slots.free, _MAX_BATCH)
        tap.passed_over = 0
        if tap.empty:
            self._open(tap, batch, self._context.settings.pull_s)
            return True
        tap.out_of_turn = tap is not closed[0]
        taken = await self._fetch(tap, 1 if tap.out_of_turn else batch)
        tap.out_of_turn = False
        for lower in closed[closed.index(tap) + 1 :]:
            lower.passed_over += taken
        return True

    async def _look_for_urgent_work(self) -> bool:
        """Asks without waiting, so it finds only what no worker with a free slot has taken."""
        for tap in self._taps:
            tap.empty = False
        for tap in self._taps:
            eligible = tap.lane in ("high", "normal") and self._slots.free == 0 and not self._is_open(tap)
            if eligible and any(run.displaceable for run in self._slots.runs_below(tap.lane)):
                tap.borrowing = True
                taken = await self._fetch(tap, 1)
                tap.borrowing = False
                if taken:
                    return True
        self._wake.clear()
        return self._slots.free > 0

    async def _fetch(self, tap: _Tap, batch: int) -> int:
        before = self._slots.taken
        self._open(tap, batch, None)
        while self._is_open(tap):
            self._wake.clear()
            await wait_for_event(self._wake, _GRACE_S)
        return self._slots.taken - before

    def _open(self, tap: _Tap, batch: int, wait_s: float | None) -> None:
        tap.credit, tap.empty = batch, False
        tap.expires_at = self._now() + (wait_s or 0) + _GRACE_S
        tap.pull(batch, wait_s)

    def _is_open(self, tap: _Tap) -> bool:
        return tap.credit > 0 and self._now() < tap.expires_at

    def _receive(self, tap: _Tap, delivery: Delivery) -> None:
        tap.credit = max(tap.credit - 1, 0)
        if not tap.credit:
            tap.empty = not delivery.pending
            self._wake.set()
        if self._context.draining or self._slots.free + tap.borrowing <= 0:
            self._context.broker.queue.nak(delivery.ack)
            return
        slot = self._slots.add(delivery, self._now())
        slot.borrowed, slot.protected = self._slots.free < 0, tap.out_of_turn
        self._admit(slot)
        if self._slots.free <= 0:
            self._wake.set()

    def _pull_ended(self, tap: _Tap, empty: bool) -> None:
        tap.credit, tap.empty = 0, empty
        if not empty:
            self._failed = True
            self._on_failure()
        self._wake.set()
