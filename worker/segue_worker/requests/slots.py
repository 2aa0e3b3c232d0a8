"""The table of what a worker holds. Drains, cancels and revokes reach a request through it, and in no other way."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from segue_schemas.envelope import Delivery
from segue_schemas.subjects import LANES, Lane, lane_for

if TYPE_CHECKING:
    from segue_worker.requests.owner import Run


@dataclass(eq=False, slots=True)
class Slot:
    """One delivery, from its arrival until the worker is done with it."""

    number: int
    delivery: Delivery
    message: int
    ack: str
    """Empty once the message is no longer this worker's to keep alive."""
    kept_at: float
    borrowed: bool = False
    """Taken beyond capacity, to displace something less urgent."""
    protected: bool = False
    """Taken out of turn so that its lane does not starve, and therefore never displaced."""
    id: str = ""
    task: asyncio.Task[None] | None = None

    position: int = 0
    """Trimming keeps the journal from here on."""
    pinned_count: int = 0
    pinned_at: float = 0.0

    epoch: int = 0
    """Set before the claim is written, as a revoke or a sync can arrive ahead of the write's answer."""
    revoked: bool = False
    stale: bool = False
    on_probation: bool = False
    run: "Run | None" = None


class Slots:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.owned: dict[str, Slot] = {}
        self.freed = asyncio.Event()
        self._lent = 0
        self._slots: dict[int, Slot] = {}
        self._runs: dict[Lane, dict[Run, None]] = {lane: {} for lane in LANES}
        self.taken = 0
        self._probation = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots.values())

    @property
    def free(self) -> int:
        return self.capacity - len(self._slots) - self._lent

    def runs(self) -> Iterator["Run"]:
        return (slot.run for slot in self.owned.values() if slot.run)

    def runs_below(self, lane: Lane) -> Iterator["Run"]:
        """Those of lower priority. A full worker asks after each request, so this must not visit the others."""
        return (run for lower in LANES[LANES.index(lane) + 1 :] for run in self._runs[lower])

    def add(self, delivery: Delivery, now: float) -> Slot:
        self.taken += 1
        slot = Slot(self.taken, delivery, delivery.sequence, delivery.ack, now)
        self._slots[slot.number] = slot
        return slot

    def start(self, run: "Run") -> None:
        run.slot.run = run
        self._runs[lane_for(run.work.priority)][run] = None

    def remove(self, slot: Slot) -> None:
        if slot.run:
            del self._runs[lane_for(slot.run.work.priority)][slot.run]
        self.disown(slot)
        self.end_probation(slot)
        del self._slots[slot.number]
        slot.run = slot.task = None  # They refer back to the slot, and would otherwise wait for the cycle collector.
        if self.free <= 1:  # With more, every lane has a pull open already.
            self.freed.set()

    def own(self, slot: Slot, epoch: int) -> bool:
        """Registers the claim that is about to be written. False while another delivery has the request."""
        if self.owned.setdefault(slot.id, slot) is not slot:
            return False
        if slot.epoch != epoch:
            slot.epoch, slot.revoked = epoch, False
        return True

    def disown(self, slot: Slot) -> None:
        if self.owned.get(slot.id) is slot:
            del self.owned[slot.id]
        slot.epoch = 0

    def owner_of(self, request_id: str, epoch: int) -> Slot | None:
        slot = self.owned.get(request_id)
        return slot if slot and slot.epoch == epoch else None

    def lend(self, count: int) -> None:
        """Takes capacity out of use, or gives it back: a KV cache that awaits collection fills a slot's memory."""
        self._lent += count
        self.freed.set()

    async def begin_probation(self, slot: Slot) -> None:
        await self._probation.acquire()
        slot.on_probation = True

    def end_probation(self, slot: Slot) -> None:
        if slot.on_probation:
            slot.on_probation = False
            self._probation.release()
