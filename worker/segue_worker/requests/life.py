"""A request's life on a worker. Each queue message gets a task, and `Lives._live` is all that the task does."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from segue_fleet.collector import Collector
from segue_fleet.isolation import FailingAlone
from segue_fleet.ownership import own, rules
from segue_fleet.ownership.acquire import Begin, Crowded, Invalid, Prepare, Rejected, Valid
from segue_fleet.ownership.events import CheckpointDue
from segue_fleet.ownership.goals import Refuse
from segue_fleet.tasks import off_loop
from segue_fleet.work import Work, address_of, read_work
from segue_schemas.calls import Pass
from segue_schemas.envelope import Delivery
from segue_schemas.errors import Conflict, RequestError, Unavailable, UnknownFormat
from segue_worker.requests.acquisition import Acquisition
from segue_worker.requests.generation import set_up
from segue_worker.requests.held import hold_of
from segue_worker.requests.ownership import Ownership
from segue_worker.requests.parts import Parts
from segue_worker.steps import Admission, Arrival, Prepared, Slot


class Lives:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._collector = Collector(parts.broker, parts.operations)
        self._tasks: dict[int, asyncio.Task[None]] = {}

    async def _live(self, acquisition: Acquisition) -> None:
        """Prepare, place, fetch, claim, generate. Whenever the claim turns out to have changed, it begins again."""
        if (arrival := await self._arrive(acquisition)) is None:
            await acquisition.run()
            return
        parts, prepared = self._parts, None
        while isinstance(step := await acquisition.next(), Prepare):
            try:
                prepared = await parts.preparer.prepare(arrival, step.claim, step.prefix, prepared)
                if elsewhere := await parts.placer.place(prepared, may_pass=not acquisition.machine.epoch):
                    acquisition.feed(elsewhere)
                elif postponed := await parts.adapters.hold(prepared):
                    acquisition.feed(postponed)
                else:
                    await parts.fetcher.before_claiming(prepared, acquisition.tally)
                    await acquisition.claim(prepared)
            except RequestError as error:
                acquisition.feed(Rejected(error))
            except (Conflict, Unavailable, UnknownFormat) as error:
                await acquisition.fail(error)
        if step and prepared:
            await self._generate(prepared, step, acquisition)
        self._collect_body(arrival)

    def admit(self, delivery: Delivery, admission: Admission) -> Slot:
        parts = self._parts
        slot = parts.slots.take(delivery, admission)
        parts.held.put(acquisition := Acquisition(slot, parts, self._interrupt))
        task = self._tasks[slot.number] = parts.tasks.spawn(self._live(acquisition), "serving a queue message")
        # A callback, as a task that is cancelled before it starts runs none of its own clean-up.
        task.add_done_callback(lambda _: self._vacate(slot))
        return slot

    def take_pass(self, call: Pass) -> bool:
        if (wait_s := self._parts.placer.wait_s(call)) is None:
            return False
        admission = Admission(passed=call, wait_until=self._parts.broker.clock() + wait_s)
        self._parts.placer.received(self.admit(rules.as_passed(call.delivery), admission), call)
        return True

    def turn_back(self, delivery: Delivery, *, refile: bool) -> None:
        """With `refile`, a publisher's message that belongs in another lane is moved there. That takes no slot."""
        if refile and delivery.format is None and not delivery.tenant:
            self._parts.tasks.spawn(self._refile(delivery), "moving a queue message")
        else:
            self._parts.broker.queue.nak(delivery.ack)

    def running(self) -> Iterator[Ownership]:
        return (each for each in self._parts.held if isinstance(each, Ownership))

    def checkpoint(self, number: int) -> None:
        holder = self._parts.held.by_slot[number]
        if holder.machine.epoch:
            holder.feed(CheckpointDue())
        else:
            self._parts.checkpoints.pin(hold_of(holder))

    async def _arrive(self, acquisition: Acquisition) -> Arrival | None:
        """Reads the message, and tells the machine what it holds."""
        try:
            event = await self._read(acquisition.slot)
        except Unavailable:
            event = Crowded()
        acquisition.feed(event)
        if not isinstance(event, Valid):
            return None
        if not acquisition.machine.done:  # A monitor finds a first delivery among the queue's newest messages.
            soon = event.work.delivery.count > 1 or event.work.envelope.hand_off is not None
            self._parts.checkpoints.pin(hold_of(acquisition), soon=soon)
        return Arrival(acquisition.slot, event.work)

    async def _read(self, slot: Slot) -> Valid | Invalid | Crowded:
        broker, delivery, passed = self._parts.broker, slot.delivery, slot.admission.passed
        if passed and passed.size > len(delivery.data):
            if not (data := await broker.queue.data_of(delivery, passed.size)):
                return Crowded()
            delivery = replace(delivery, data=data)
        try:
            return Valid(await off_loop(len(delivery.data), self._work_in, delivery))
        except RequestError as caught:
            error, too_new = caught, False
        except UnknownFormat:
            young = broker.now() - delivery.stored_at < rules.NEWER_FORMAT_S
            if young or any(rules.reads_message(each, delivery) for each in await broker.registry.workers()):
                return Crowded()
            error, too_new = rules.TOO_NEW, True
        address = await off_loop(len(delivery.data), address_of, delivery, broker.subjects)
        return Invalid(Refuse(delivery, address, error, too_new))

    def _work_in(self, delivery: Delivery) -> Work:
        broker = self._parts.broker
        with FailingAlone("reading a queue message"):
            return read_work(delivery, broker.subjects, broker.bus.max_payload, broker.tenants, broker.routes)

    async def _generate(self, prepared: Prepared, begin: Begin, acquisition: Acquisition) -> None:
        claim, revision = begin.stored
        generation = set_up(prepared, claim, self._parts)
        ownership = Ownership(generation, revision, self._parts, acquisition.reconnects, acquisition.tally)
        self._parts.held.put(ownership)
        try:
            ownership.feed(own.Start(begin.early))
            await ownership.run()
        finally:
            ownership.abandon()

    def _collect_body(self, arrival: Arrival) -> None:
        parts, rest = self._parts, arrival.work.envelope.rest
        if rest and parts.held.by_slot[arrival.slot.number].machine.stored.claim.ending:
            parts.tasks.spawn(self._collector.collect(rest.body.key), "deleting a stored body")

    async def _refile(self, delivery: Delivery) -> None:
        with suppress(RequestError, Unavailable):  # The worker that has a slot for it sees to that.
            work = await off_loop(len(delivery.data), self._work_in, replace(delivery, ack=""))
            if work.misfiled:
                await self._parts.operations.refile(work)
        self._parts.broker.queue.nak(delivery.ack)

    def _interrupt(self, slot: Slot) -> None:
        self._tasks[slot.number].cancel()

    def _vacate(self, slot: Slot) -> None:
        del self._tasks[slot.number]
        self._parts.held.remove(slot)
        self._parts.checkpoints.drop(slot.number)
        self._parts.adapters.release(slot)
        self._parts.slots.vacate(slot)
        self._parts.placer.vacated(slot)
