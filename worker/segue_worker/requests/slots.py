"""The table of what a worker holds. Drains, cancels and revokes reach a request through it, and in no other way."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator

from segue_fleet.driver import Driver, Performers
from segue_fleet.ownership.events import Serve
from segue_fleet.ownership.state import State
from segue_fleet.tasks import wait_for_event
from segue_fleet.work import Work
from segue_schemas.calls import Pass
from segue_schemas.envelope import Delivery
from segue_schemas.records import Hold
from segue_schemas.request import Request
from segue_schemas.subjects import LANES, Lane, lane_for
from segue_worker.model.prompts import Prepared
from segue_worker.requests.generation import Generation

_NO_REQUEST = Request()


class Slot(Driver):
    """One delivery with its ownership machine, from its arrival until the worker is done with it."""

    def __init__(
        self, number: int, delivery: Delivery, retention_s: float, performers: Performers, now: Callable[[], float]
    ) -> None:
        super().__init__(State("", retention_s, message=delivery.sequence, ack=delivery.ack), performers, now)
        self.number = number
        self.delivery = delivery
        self.borrowed = False
        """Taken beyond capacity, to displace something less urgent."""
        self.giver: str | None = None
        """Or to displace a request of this tenant, which is above its share."""
        self.protected = False
        """Taken out of turn so that its lane does not starve, and therefore not displaced by its own tenant."""
        self.passed: Pass | None = None
        self.placed = self.may_wait = False
        self.wait_until = self.began_at = self.first_token_at = 0.0
        self.request = _NO_REQUEST
        """All of it, once it is prepared. A queue message may have only its outline."""
        self.shared: object = None
        self.cache_salt: str | None = None
        self.prepared: Prepared | None = None
        self.generation: Generation | None = None
        """Set once the worker owns the request."""

    @property
    def work(self) -> Work:
        return self.state.aim(Serve).work

    @property
    def hold(self) -> Hold:
        return Hold(self.number, self.state.id, self.state.message, self.state.ack)

    @property
    def displaceable(self) -> bool:
        """A request that was displaced before gets some way first, so that it ends however often this happens."""
        state, generation = self.state, self.generation
        if generation is None or not state.movable or state.exit is not None:
            return False
        return generation.progressed or state.claim.cause != "preempted"


class Slots:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.owned: dict[str, Slot] = {}
        """By request id, from just before the claim is written."""
        self.freed = asyncio.Event()
        self.taken = 0
        self.by_lane = Counter[tuple[str, str]]()
        """By the tenant and the lane that they came from."""
        self.waiting: dict[Slot, asyncio.Event] = {}
        """Those that were passed here and have no slot yet. They get the next ones."""
        self._lent = 0
        self._slots: dict[int, Slot] = {}
        self._running: dict[Lane, dict[Slot, Generation]] = {lane: {} for lane in LANES}
        self._probation = asyncio.Lock()
        self._on_probation: Slot | None = None

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[Slot]:
        return iter(list(self._slots.values()))

    def __getitem__(self, number: int) -> Slot:
        return self._slots[number]

    @property
    def free(self) -> int:
        return self.capacity - len(self._slots) + len(self.waiting) - self._lent

    def running(self, below: Lane | None = None) -> Iterator[tuple[Slot, Generation]]:
        """A full worker asks for the lower lanes after each request, so that must not visit the others."""
        for lane in LANES[LANES.index(below) + 1 :] if below else LANES:
            yield from self._running[lane].items()

    def victims(self, tenant: str, below: Lane | None) -> Iterator[tuple[Slot, Generation]]:
        """Those that a more urgent request of their tenant may displace, or with no lane, another tenant's."""
        for slot, generation in self.running(below):
            if slot.delivery.tenant == tenant and slot.displaceable and not (below and slot.protected):
                yield slot, generation

    def displaceable(self) -> dict[str, int]:
        return dict(Counter(slot.delivery.tenant for slot, _ in self.running() if slot.displaceable))

    async def seat(self, slot: Slot, timeout_s: float) -> bool:
        return await wait_for_event(self.waiting[slot], timeout_s) or slot not in self.waiting

    def add(self, slot: Slot) -> None:
        if slot.may_wait and self.free <= 0:
            self.waiting[slot] = asyncio.Event()
        self.taken += 1
        self.by_lane[slot.delivery.tenant, slot.delivery.lane] += 1
        self._slots[slot.number] = slot

    def start(self, slot: Slot, generation: Generation) -> None:
        slot.generation = self._running[lane_for(slot.work.priority)][slot] = generation

    def remove(self, slot: Slot) -> None:
        if slot.generation:
            del self._running[lane_for(slot.work.priority)][slot]
        self.unregister(slot)
        self.end_probation(slot)
        del self._slots[slot.number]
        self.by_lane[slot.delivery.tenant, slot.delivery.lane] -= 1
        if self.waiting:
            self.waiting.pop(slot, None)
            self._seat_waiting()
        slot.generation = None  # It refers back to the slot, and both would otherwise wait for the cycle collector.
        if self.free <= 1:  # With more, every lane has a pull open already.
            self.freed.set()

    def register(self, slot: Slot) -> bool:
        """False while another delivery has the request."""
        return self.owned.setdefault(slot.state.id, slot) is slot

    def unregister(self, slot: Slot) -> None:
        if self.owned.get(slot.state.id) is slot:
            del self.owned[slot.state.id]

    def owner_of(self, request_id: str, epoch: int) -> Slot | None:
        slot = self.owned.get(request_id)
        return slot if slot and slot.state.epoch == epoch else None

    def lend(self, count: int) -> None:
        """Takes capacity out of use, or gives it back: a KV cache that awaits collection fills a slot's memory."""
        self._lent += count
        self._seat_waiting()
        self.freed.set()

    async def begin_probation(self, slot: Slot) -> None:
        if self._on_probation is not slot:
            await self._probation.acquire()
            self._on_probation = slot

    def end_probation(self, slot: Slot) -> None:
        if self._on_probation is slot:
            self._on_probation = None
            self._probation.release()

    def _seat_waiting(self) -> None:
        while self.waiting and self.free > 0:
            self.waiting.pop(next(iter(self.waiting))).set()
