"""A worker's capacity: which messages take it up, which wait for it, and which could be displaced."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Protocol

from segue_fleet.tasks import wait_for_event
from segue_schemas.envelope import Delivery
from segue_schemas.subjects import LANES, Lane, lane_for
from segue_worker.engines.base import EngineStats
from segue_worker.steps import Admission, Slot

_RESIZE_S = 0.02


class Running(Protocol):
    slot: Slot
    priority: int

    @property
    def sent(self) -> int: ...

    @property
    def displaceable(self) -> bool: ...

    def displace(self) -> None: ...


class Slots:
    def __init__(self, capacity: int, engine_stats: Callable[[], EngineStats] = EngineStats) -> None:
        self.capacity = capacity
        """How many requests the worker can run, which is fewer than it began with while KV memory is short."""
        self._most = self._limit = capacity
        self._engine_stats = engine_stats
        self.freed = asyncio.Event()
        self.taken = 0
        self.by_lane = Counter[tuple[str, str]]()
        """By the tenant and the lane that they came from."""
        self.waiting: dict[int, asyncio.Event] = {}
        """Those that were passed here and have no room yet. They get the next that comes free."""
        self._count = self._lent = self._on_probation = 0
        self._running: dict[Lane, dict[int, Running]] = {lane: {} for lane in LANES}
        self._probation = asyncio.Lock()

    def __len__(self) -> int:
        return self._count

    @property
    def free(self) -> int:
        return min(self._most - self._lent, self._limit) - self._count + len(self.waiting)

    async def follow_engine(self) -> None:
        """Keeps to what the engine's KV memory has room for, if the engine tells that."""
        while self._engine_stats().max_jobs:
            before = self.free
            self._resize()
            self._seat_waiting()
            if self.free > 0 >= before:
                self.freed.set()
            await asyncio.sleep(_RESIZE_S)

    def take(self, delivery: Delivery, admission: Admission) -> Slot:
        self.taken += 1
        if admission.passed and self.free <= 0:
            self.waiting[self.taken] = asyncio.Event()
        self._count += 1
        self.by_lane[delivery.tenant, delivery.lane] += 1
        return Slot(self.taken, delivery, admission)

    async def seat(self, slot: Slot, timeout_s: float) -> bool:
        return await wait_for_event(self.waiting[slot.number], timeout_s) or slot.number not in self.waiting

    def start(self, request: Running) -> None:
        self._running[lane_for(request.priority)][request.slot.number] = request

    def make_room(self, slot: Slot) -> None:
        """Displaces one request for one that was taken beyond capacity, now that it is sure to run."""
        if slot.admission.beyond_capacity and self.free < 0:
            giver = slot.admission.giver
            whose = (slot.delivery.tenant, slot.delivery.lane) if giver is None else (giver, None)
            if victim := min(self.victims(*whose), key=lambda each: (each.priority, each.sent), default=None):
                victim.displace()

    def vacate(self, slot: Slot) -> None:
        for running in self._running.values():
            running.pop(slot.number, None)
        self.end_probation(slot)
        self._count -= 1
        self.by_lane[slot.delivery.tenant, slot.delivery.lane] -= 1
        self.waiting.pop(slot.number, None)
        self._resize()
        self._seat_waiting()
        if self.free <= 1:  # With more, every lane has a pull open already.
            self.freed.set()

    def running(self, below: Lane | None = None) -> Iterator[Running]:
        """A full worker asks for the lower lanes after each request, so that must not visit the others."""
        for lane in LANES[LANES.index(below) + 1 :] if below else LANES:
            yield from self._running[lane].values()

    def victims(self, tenant: str, below: Lane | None) -> Iterator[Running]:
        """Those that a more urgent request of their tenant may displace, or with no lane, another tenant's."""
        for each in self.running(below):
            slot = each.slot
            if slot.delivery.tenant == tenant and each.displaceable and not (below and slot.admission.out_of_turn):
                yield each

    def displaceable(self) -> dict[str, int]:
        return dict(Counter(each.slot.delivery.tenant for each in self.running() if each.displaceable))

    def lend(self, count: int) -> None:
        """Takes capacity out of use, or gives it back: a KV cache that awaits collection fills a slot's memory."""
        self._lent += count
        self._seat_waiting()
        self.freed.set()

    async def begin_probation(self, slot: Slot) -> None:
        """Waits until no other request that may be poison runs here."""
        if self._on_probation != slot.number:
            await self._probation.acquire()
            self._on_probation = slot.number

    def end_probation(self, slot: Slot) -> None:
        if self._on_probation == slot.number:
            self._on_probation = 0
            self._probation.release()

    def _resize(self) -> None:
        stats = self._engine_stats()
        self.capacity = stats.fitting_jobs or self._most
        # It shrinks no further than to full, as only a request that will displace another may be beyond it.
        self._limit = max(stats.job_limit or self._most, min(self._limit, self._count - len(self.waiting)))

    def _seat_waiting(self) -> None:
        while self.waiting and self.free > 0:
            self.waiting.pop(next(iter(self.waiting))).set()
