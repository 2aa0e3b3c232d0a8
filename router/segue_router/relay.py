"""Brings frames to a router's HTTP calls. They share one subject, so each worker sends one message a step."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from segue_router.admission import Admission
from segue_router.following import Follower, Healer
from segue_schemas.broker import Broker
from segue_schemas.connection import Message
from segue_schemas.errors import RequestError
from segue_schemas.frames import Frame, decode_frames, error_frame
from segue_schemas.ledger import Ledger
from segue_schemas.records import Claim, Listener
from segue_schemas.request import Request
from segue_schemas.tasks import Tasks, persist

_CANCEL_S = 600.0


@dataclass(slots=True)
class _Leg:
    """One request of one HTTP call."""

    request: Request
    stream: bool
    keyed: bool
    queued: Claim | None = None
    admitted: bool = False
    sent: bool = False
    """The broker may have it, even if the router never heard back."""


class Relay:
    def __init__(self, broker: Broker, ledger: Ledger, admission: Admission, tasks: Tasks) -> None:
        self._broker = broker
        self._ledger = ledger
        self._admission = admission
        self._tasks = tasks
        self._subject = broker.subjects.router(secrets.token_hex(8))
        self._followers: dict[str, tuple[Follower, ...]] = {}
        self._legs: dict[Follower, _Leg] = {}
        self.healer = Healer(broker.bus)

    async def open(self) -> None:
        await self._broker.bus.subscribe(self._subject, self._receive)

    def follow(
        self, request: Request, offset: int, deliver: Callable[[Frame], None], *, stream: bool, keyed: bool
    ) -> Follower:
        follower = Follower(self.healer, request.id or "", offset, deliver, self._attach)
        others = self._followers.get(follower.id, ())
        # Caught here, as a worker's refusal would reach the other calls too.
        if others and self._legs[others[0]].request != request:
            raise RequestError("id_conflict", "this Idempotency-Key is in use for a different request")
        self._followers[follower.id] = (*others, follower)
        self._legs[follower] = _Leg(request, stream, keyed)
        self.healer.followers.add(follower)
        return follower

    async def submit(self, follower: Follower) -> None:
        leg = self._legs[follower]
        leg.sent = True
        try:
            leg.queued = await self._admission.admit(leg.request, self._listener(follower, leg), fresh=not leg.keyed)
        except RequestError:
            leg.sent = False
            raise
        leg.admitted = True

    def leave(self, follower: Follower) -> None:
        """Stops following. A request that nobody can come back for is cancelled."""
        leg = self._legs.pop(follower)
        self.healer.followers.discard(follower)
        if others := tuple(each for each in self._followers.pop(follower.id) if each is not follower):
            self._followers[follower.id] = others
        if leg.sent and not (follower.done or leg.keyed):
            cancel = persist(lambda: self._ledger.cancel(follower.id, leg.queued), within_s=_CANCEL_S)
            self._tasks.spawn(cancel, f"cancelling {follower.id}")
        follower.done = True
        del follower.deliver  # It refers to the call, which refers back.

    def _receive(self, message: Message) -> None:
        if message.reply:  # A worker asks whether this router still lives.
            self._broker.bus.publish(message.reply, self._subject.encode())
            return
        followers = self._followers
        for frame in decode_frames(message.data):
            for follower in followers.get(frame.id, ()):
                follower.receive(frame)

    def _listener(self, follower: Follower, leg: _Leg) -> Listener:
        # A whole answer can begin in pieces, and one frame at offset 0 would then be dropped as a repeat.
        stream = leg.stream or follower.count > 0
        return Listener(self._subject, stream, follower.count or None, leased=not leg.keyed)

    async def _attach(self, follower: Follower) -> None:
        leg = self._legs.get(follower)
        if leg is None or not leg.admitted:
            return

        async def found() -> bool:
            return await persist(lambda: self._ledger.attach(follower.id, self._listener(follower, leg)), within_s=1.0)

        # With no claim, it should still be in the queue. It may also have passed from there to a claim just now.
        if not (await found() or (leg.queued and await self._broker.queue.read(leg.queued.message)) or await found()):
            gone = RequestError("not_resumable", "the broker no longer has the request")
            follower.receive(error_frame(follower.id, gone))
