"""Brings deltas to a router's calls. They share one subject, so each worker sends one message a step."""

import secrets
from collections.abc import Callable

from segue_fleet.broker import Broker
from segue_fleet.following import Healer
from segue_fleet.nats.connection import Message
from segue_fleet.operations import Operations
from segue_fleet.tasks import Tasks
from segue_router.queueing.admission import Admission
from segue_router.streaming.subscription import Subscription
from segue_schemas.delta import Delta, error_delta
from segue_schemas.errors import RequestError
from segue_schemas.frames import decode_for_router
from segue_schemas.ownership.events import Attach
from segue_schemas.ownership.state import Outcome
from segue_schemas.ownership.steering import GONE
from segue_schemas.records import Listener
from segue_schemas.request import Request

_CANCEL_S = 600.0
_EXPIRED = RequestError("not_resumable", "the broker no longer has the request")


class Relay:
    def __init__(self, broker: Broker, operations: Operations, admission: Admission, tasks: Tasks) -> None:
        self._broker = broker
        self._operations = operations
        self._admission = admission
        self._tasks = tasks
        self._subject = broker.subjects.router(secrets.token_hex(8))
        self._subscriptions: dict[str, tuple[Subscription, ...]] = {}
        self._unkeyed: dict[str, Subscription] = {}
        """A quicker way to those that cannot share their id."""
        self.healer = Healer(broker.bus)

    async def open(self) -> None:
        await self._broker.bus.subscribe(self._subject, self._receive)

    def follow(
        self, request: Request, offset: int, deliver: Callable[[Delta], None], *, stream: bool, keyed: bool
    ) -> Subscription:
        new = Subscription(self.healer, request, offset, deliver, self._attach, stream=stream, keyed=keyed)
        others = self._subscriptions.get(new.id, ())
        # Caught here, as a worker's refusal would reach the other calls too.
        if others and others[0].request != request:
            raise RequestError("id_conflict", "this Idempotency-Key is in use for a different request")
        self._subscriptions[new.id] = (*others, new)
        if not keyed:
            self._unkeyed[new.id] = new
        self.healer.followers.add(new)
        return new

    async def submit(self, subscription: Subscription) -> None:
        subscription.sent = True
        try:
            await self._admission.admit(
                subscription.request, self._listener(subscription), fresh=not subscription.keyed
            )
        except RequestError:
            subscription.sent = False
            raise
        subscription.admitted = True

    def leave(self, subscription: Subscription) -> None:
        """Stops following. A request that nobody can come back for is cancelled."""
        request_id = subscription.id
        self.healer.followers.discard(subscription)
        self._unkeyed.pop(request_id, None)
        if len(together := self._subscriptions.pop(request_id)) > 1:
            self._subscriptions[request_id] = tuple(each for each in together if each is not subscription)
        if subscription.sent and not (subscription.done or subscription.keyed):
            self._tasks.spawn(self._operations.cancel(request_id, _CANCEL_S), f"cancelling {request_id}")
        subscription.done, subscription.admitted = True, False
        del subscription.deliver  # It refers to the call, which refers back.

    def _receive(self, message: Message) -> None:
        if message.reply:  # A worker asks whether this router still lives.
            self._broker.bus.publish(message.reply, self._subject.encode())
            return
        unkeyed = self._unkeyed
        for delta in decode_for_router(message.data):
            if only := unkeyed.get(delta.id):
                only.receive(delta)
                continue
            for subscription in self._subscriptions.get(delta.id, ()):
                subscription.receive(delta)

    def _listener(self, subscription: Subscription) -> Listener:
        # A whole answer can begin in pieces, and one frame at offset 0 would then be dropped as a repeat.
        count = subscription.count
        return Listener(self._subject, subscription.stream or count > 0, count or None, leased=not subscription.keyed)

    async def _attach(self, subscription: Subscription) -> None:
        if subscription.admitted:
            outcome = await self._operations.attach(subscription.id, Attach(self._listener(subscription)), 1.0)
            if outcome is not Outcome.KNOWN:
                subscription.receive(error_delta(subscription.id, GONE if outcome is Outcome.GONE else _EXPIRED))
