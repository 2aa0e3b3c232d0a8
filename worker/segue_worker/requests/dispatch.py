"""Gives each delivery a slot, an ownership machine and a task, and passes the worker's signals on to those machines."""

import asyncio
from collections.abc import Set
from contextlib import suppress

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.collector import Collector
from segue_fleet.driver import Driver, Performers
from segue_fleet.isolation import FailingAlone
from segue_fleet.ownership import effects as fx
from segue_fleet.ownership import rules
from segue_fleet.ownership.events import CheckpointDue, Defer, Drain, Goal, Refuse, Revoked, Serve, Stop
from segue_fleet.ownership.state import Phase
from segue_fleet.tasks import Tasks, off_loop
from segue_fleet.work import address_of, read_work
from segue_schemas.calls import Pass
from segue_schemas.envelope import Delivery
from segue_schemas.errors import RequestError, Unavailable, UnknownFormat
from segue_schemas.records import Cause, Revoke, WorkerInfo
from segue_worker.requests.owner import Owner
from segue_worker.requests.placer import Placer
from segue_worker.requests.slots import Slot, Slots
from segue_worker.tokens.checkpoints import Checkpoints


class Dispatcher:
    def __init__(
        self,
        info: WorkerInfo,
        broker: Broker,
        slots: Slots,
        checkpoints: Checkpoints,
        owner: Owner,
        placer: Placer,
        collector: Collector,
        performers: Performers,
        tasks: Tasks,
    ) -> None:
        self._info = info
        self._broker = broker
        self._slots = slots
        self._checkpoints = checkpoints
        self._owner = owner
        self._placer = placer
        self._collector = collector
        self._performers: Performers = {**performers, fx.Ack: self._ack, fx.Interrupt: self._interrupt}
        self._tasks = tasks
        self._serving: dict[Driver, asyncio.Task[None]] = {}
        self._from_before: set[Driver] = set()
        """Those that were delivered on an earlier connection."""
        broker.bus.on_reconnect.append(lambda: self._from_before.update(self._serving))

    def admit(self, delivery: Delivery, passed: Pass | None = None, *, may_wait: bool = False) -> Slot:
        slot = self._slot_for(delivery, passed=passed is not None)
        slot.passed, slot.may_wait = passed, may_wait
        self._slots.add(slot)
        task = self._serving[slot] = self._tasks.spawn(self._serve(slot), "serving a queue message")
        # A callback, as a task that is cancelled before it starts runs none of its own clean-up.
        task.add_done_callback(lambda _: self._vacate(slot))
        return slot

    def take_pass(self, call: Pass) -> bool:
        if (wait_s := self._placer.wait_s(call)) is None:
            return False
        slot = self.admit(rules.as_passed(call.delivery), call, may_wait=True)
        slot.wait_until = self._broker.clock() + wait_s
        self._placer.received(slot, call)
        return True

    def turn_back(self, delivery: Delivery, *, refile: bool) -> None:
        """With `refile`, one that may name a tenant is looked at first. That takes no slot."""
        if refile and delivery.format is None and not delivery.tenant and b'"tenant"' in delivery.data:
            self.admit(delivery, may_wait=True).placed = True
        else:
            self._slot_for(delivery).feed(Drain())

    def drain(self) -> None:
        for slot in self._slots:
            slot.feed(Drain())

    def stop(self, cause: Cause) -> None:
        for slot in self._slots:
            slot.feed(Stop(cause))

    def revoke(self, revokes: Set[Revoke] | None) -> None:
        owned = {Revoke(request_id, slot.state.epoch): slot for request_id, slot in self._slots.owned.items()}
        revokes = rules.revoked_with_the_chain(owned) if revokes is None else revokes
        for revoke, slot in owned.items():
            if revoke in revokes:
                slot.feed(Revoked())

    def checkpoint(self, number: int) -> None:
        slot = self._slots[number]
        if slot.state.epoch:
            slot.feed(CheckpointDue())
        else:
            self._checkpoints.pin(slot.hold)

    async def keep_alive(self, ack_wait_s: float) -> None:
        """Waits on nothing but the clock, as messages are redelivered if progress acks stop."""
        while True:
            held = self._slots.taken
            await asyncio.sleep(ack_wait_s / 4)
            for slot in self._slots:
                if slot.number <= held and slot.state.ack and not slot.state.revoked:
                    self._broker.queue.keep_alive(slot.state.ack)

    def _slot_for(self, delivery: Delivery, *, passed: bool = False) -> Slot:
        broker = self._broker
        # Rule 16: a pass may come after its message has left the queue.
        memory_s = broker.claims.retention_s if passed else broker.claims.memory_s
        return Slot(self._slots.taken + 1, delivery, memory_s, self._performers, broker.now)

    async def _serve(self, slot: Slot) -> None:
        passed = slot.passed
        if passed and passed.size > len(slot.delivery.data) and not await self._fetch(slot, passed.size):
            slot.feed(Drain())
            return
        goal = await off_loop(len(slot.delivery.data), self._goal_for, slot.delivery, passed.sender if passed else "")
        slot.feed(goal)
        if isinstance(goal, Serve) and slot.state.phase is not Phase.DONE:
            # A watcher finds a first delivery among the queue's newest messages.
            self._checkpoints.pin(slot.hold, soon=slot.delivery.count > 1 or goal.work.envelope.hand_off is not None)
        await slot.run()

    async def _fetch(self, slot: Slot, size: int) -> bool:
        with suppress(Unavailable):
            if data := await self._broker.queue.data_of(slot.delivery, size):
                slot.delivery = replace(slot.delivery, data=data)
                return True
        return False

    def _goal_for(self, delivery: Delivery, passed_by: str) -> Goal:
        broker = self._broker
        try:
            with FailingAlone("reading a queue message"):
                work = read_work(delivery, broker.subjects, broker.bus.max_payload, broker.tenants)
            return Serve(work, self._info, passed_by)
        except RequestError as error:
            return Refuse(delivery, address_of(delivery, broker.subjects), error)
        except UnknownFormat:
            return Defer(delivery, address_of(delivery, broker.subjects))

    def _vacate(self, slot: Slot) -> None:
        if slot.generation and not slot.generation.closed.is_set():
            self._owner.abandon(slot.generation)
        del self._serving[slot]
        self._from_before.discard(slot)
        self._checkpoints.drop(slot.number)
        self._slots.remove(slot)
        self._placer.vacated(slot)
        goal, stored = slot.state.goal, slot.state.stored
        if isinstance(goal, Serve) and (rest := goal.work.envelope.rest) and stored and stored.claim.ending:
            self._tasks.spawn(self._collector.collect(rest.body.key), "deleting a stored body")

    def _interrupt(self, slot: Slot, _: fx.Interrupt) -> None:
        if task := self._serving.get(slot):
            task.cancel()

    def _ack(self, slot: Slot, effect: fx.Ack) -> None:
        if slot in self._from_before:
            self._tasks.spawn(self._ack_if_current(effect.ack), "acknowledging")
        else:
            self._broker.queue.ack(effect.ack)

    async def _ack_if_current(self, ack: str) -> None:
        with suppress(Unavailable):  # As if the acknowledgement were lost: the message comes again.
            await self._broker.queue.ack_if_current(ack)
