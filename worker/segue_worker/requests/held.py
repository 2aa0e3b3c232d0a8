"""The table of the messages that a worker holds. Drains, cancels and revokes reach a request only through it."""

import asyncio
from collections.abc import Iterator, Set
from typing import Protocol

from segue_fleet.ownership import acquire, own, rules
from segue_fleet.ownership.events import Event, Revoked, Signal
from segue_fleet.stores.queue import Queue
from segue_schemas.records import Hold, Revoke
from segue_worker.steps import Slot


class Holder(Protocol):
    """The driver of a message's machine: first an `Acquisition`, and then perhaps an `Ownership`."""

    slot: Slot

    @property
    def machine(self) -> acquire.Acquire | own.Own: ...

    def feed(self, event: Event) -> None: ...


def hold_of(holder: Holder) -> Hold:
    return Hold(holder.slot.number, holder.machine.id, holder.machine.message, holder.machine.ack)


class Held:
    def __init__(self) -> None:
        self.by_slot: dict[int, Holder] = {}
        self._slot_of: dict[str, int] = {}

    def __iter__(self) -> Iterator[Holder]:
        return iter(list(self.by_slot.values()))

    def put(self, holder: Holder) -> None:
        self.by_slot[holder.slot.number] = holder

    def remove(self, slot: Slot) -> None:
        request_id = self.by_slot.pop(slot.number).machine.id
        if self._slot_of.get(request_id) == slot.number:
            del self._slot_of[request_id]

    def register(self, holder: Holder) -> bool:
        """Rule 8: call it just before the claim is written. False while another message has the request here."""
        if self.owner_of(holder.machine.id) not in (None, holder):
            return False
        self._slot_of[holder.machine.id] = holder.slot.number
        return True

    def owner_of(self, request_id: str, epoch: int | None = None) -> Holder | None:
        """It counts as the owner from the moment that it writes the claim, as signals can overtake the answer."""
        holder = self.by_slot.get(self._slot_of.get(request_id, 0))
        return holder if holder and holder.machine.epoch and epoch in (None, holder.machine.epoch) else None

    def signal(self, signal: Signal) -> None:
        for holder in self:
            holder.feed(signal)

    def revoke(self, revokes: Set[Revoke] | None) -> None:
        """None says that the revokes cannot be known."""
        owned = {Revoke(each.machine.id, each.machine.epoch): each for each in self if each.machine.epoch}
        revokes = rules.revoked_with_the_chain(owned) if revokes is None else revokes
        for revoke, holder in owned.items():
            if revoke in revokes:
                holder.feed(Revoked())

    async def keep_alive(self, queue: Queue, ack_wait_s: float) -> None:
        """Waits on nothing but the clock, as messages are redelivered if progress acks stop."""
        while True:
            slots = list(self.by_slot)
            await asyncio.sleep(ack_wait_s / 4)
            for holder in filter(None, map(self.by_slot.get, slots)):
                machine = holder.machine
                if machine.ack and not machine.done and not (isinstance(machine, own.Own) and machine.revoked):
                    queue.keep_alive(machine.ack)
