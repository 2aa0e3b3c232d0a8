"""Brings frames to a router's HTTP calls. They share one subject, so each worker sends one message a step."""

import secrets
from collections.abc import Callable

from segue_fleet.broker import Broker
from segue_fleet.following import Healer
from segue_fleet.nats.connection import Message
from segue_fleet.operations import Ledger
from segue_fleet.tasks import Tasks, persist
from segue_router.queueing.admission import Admission
from segue_router.streaming.subscription import Leg
from segue_schemas.errors import RequestError
from segue_schemas.frames import Frame, decode_frames, decode_texts, error_frame
from segue_schemas.records import Listener
from segue_schemas.request import Request

_CANCEL_S = 600.0


class Relay:
    def __init__(self, broker: Broker, ledger: Ledger, admission: Admission, tasks: Tasks) -> None:
        self._broker = broker
        self._ledger = ledger
        self._admission = admission
        self._tasks = tasks
        self._subject = broker.subjects.router(secrets.token_hex(8))
        self._legs: dict[str, tuple[Leg, ...]] = {}
        self._unkeyed: dict[str, Leg] = {}
        """A quicker way to the legs that cannot share their id."""
        self.healer = Healer(broker.bus)

    async def open(self) -> None:
        await self._broker.bus.subscribe(self._subject, self._receive)

    def follow(
        self, request: Request, offset: int, deliver: Callable[[Frame], None], *, stream: bool, keyed: bool
    ) -> Leg:
        leg = Leg(self.healer, request, offset, deliver, self._attach, stream=stream, keyed=keyed)
        others = self._legs.get(leg.id, ())
        # Caught here, as a worker's refusal would reach the other calls too.
        if others and others[0].request != request:
            raise RequestError("id_conflict", "this Idempotency-Key is in use for a different request")
        self._legs[leg.id] = (*others, leg)
        if not keyed:
            self._unkeyed[leg.id] = leg
        self.healer.followers.add(leg)
        return leg

    async def submit(self, leg: Leg) -> None:
        leg.sent = True
        try:
            leg.queued = await self._admission.admit(leg.request, self._listener(leg), fresh=not leg.keyed)
        except RequestError:
            leg.sent = False
            raise
        leg.admitted = True

    def leave(self, leg: Leg) -> None:
        """Stops following. A request that nobody can come back for is cancelled."""
        self.healer.followers.discard(leg)
        self._unkeyed.pop(leg.id, None)
        if len(legs := self._legs.pop(leg.id)) > 1:
            self._legs[leg.id] = tuple(each for each in legs if each is not leg)
        if leg.sent and not (leg.done or leg.keyed):
            cancel = persist(lambda: self._ledger.cancel(leg.id, leg.queued), within_s=_CANCEL_S)
            self._tasks.spawn(cancel, f"cancelling {leg.id}")
        leg.done, leg.admitted = True, False
        del leg.deliver  # It refers to the call, which refers back.

    def _receive(self, message: Message) -> None:
        legs, unkeyed = self._legs, self._unkeyed
        if message.reply:  # A worker asks whether this router still lives.
            self._broker.bus.publish(message.reply, self._subject.encode())
        elif message.data.startswith(b"{"):
            for frame in decode_frames(message.data):
                for leg in legs.get(frame.id, ()):
                    leg.receive(frame)
        else:
            step = decode_texts(message.data)
            for request_id, offset, end, text in zip(step.ids, step.offsets, step.ends, step.texts, strict=True):
                if only := unkeyed.get(request_id):
                    only.receive_text(offset, end, text)
                    continue
                for leg in legs.get(request_id, ()):
                    leg.receive_text(offset, end, text)

    def _listener(self, leg: Leg) -> Listener:
        # A whole answer can begin in pieces, and one frame at offset 0 would then be dropped as a repeat.
        return Listener(self._subject, leg.stream or leg.count > 0, leg.count or None, leased=not leg.keyed)

    async def _attach(self, leg: Leg) -> None:
        if not leg.admitted:
            return

        async def found() -> bool:
            return await persist(lambda: self._ledger.attach(leg.id, self._listener(leg)), within_s=1.0)

        # With no claim, it should still be in the queue. It may also have passed from there to a claim just now.
        if not (await found() or (leg.queued and await self._broker.queue.read(leg.queued.message)) or await found()):
            leg.receive(error_frame(leg.id, RequestError("not_resumable", "the broker no longer has the request")))
