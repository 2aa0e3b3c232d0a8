"""Brings deltas to a router's calls. They share one subject, so each worker sends one message a step."""

import secrets
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.following import TRIES_FOR_A_LOST_ID, Reattacher
from segue_fleet.nats.connection import Message
from segue_fleet.operations import Operations
from segue_fleet.ownership.events import Outcome
from segue_fleet.ownership.goals import Attach
from segue_fleet.ownership.steer import GONE
from segue_fleet.replay import FRAMES_A_TURN
from segue_fleet.tasks import Tasks, in_turns
from segue_router.queueing.admission import Admission
from segue_router.streaming.heartbeats import HeartbeatTimers
from segue_router.streaming.subscription import Subscription
from segue_schemas.delta import Delta, error_delta
from segue_schemas.envelope import Envelope
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.frames import StepMessage, decode_frames, decode_step, is_step
from segue_schemas.images import as_sent
from segue_schemas.parts import parts_in
from segue_schemas.records import Listener
from segue_schemas.request import Request

_CANCEL_S = 600.0
_encode_text = msgspec.json.Encoder().encode
_EXPIRED = RequestError("not_resumable", "the broker no longer has the request")


class Relay:
    def __init__(self, broker: Broker, operations: Operations, admission: Admission, tasks: Tasks) -> None:
        self._broker = broker
        self._operations = operations
        self._admission = admission
        self._tasks = tasks
        self._subject = broker.subjects.router(secrets.token_hex(8))
        self._subscriptions: dict[str, tuple[Subscription, ...]] = {}
        self._heartbeats = HeartbeatTimers(broker.bus)
        self.reattacher = Reattacher(broker.bus)

    async def open(self) -> None:
        await self._broker.bus.subscribe(self._subject, self._receive)

    def follow(
        self, envelope: Envelope, offset: int, deliver: Callable[[Delta], None], *, stream: bool, lasting: bool = True
    ) -> Subscription:
        """For a checked request, which `submit` then queues."""
        request, request_id = envelope.request, envelope.request.id or ""
        # Until the first has its claim, only a worker could tell, and its refusal would reach both calls.
        if any(
            each.envelope and _differ(each.envelope.request, request)
            for each in self._subscriptions.get(request_id, ())
        ):
            raise RequestError("id_conflict", "this Idempotency-Key is in use for a different request")
        new = Subscription(self.reattacher, request_id, offset, deliver, self._attach, stream=stream, lasting=lasting)
        new.envelope = envelope
        return self._add(new)

    def watch(
        self, request_id: str, deliver: Callable[[Delta], None], kept: list[Delta] | None, *, stream: bool = True
    ) -> Subscription:
        """For an answer from its start: the deltas that were `kept`, or else those of a request in the fleet."""
        attach = self._attach if kept is None else partial(_replay, kept)
        new = self._add(Subscription(self.reattacher, request_id, 0, deliver, attach, stream=stream))
        new.admitted = True
        self.reattacher.reattach(new)
        return new

    async def submit(
        self,
        subscriptions: Sequence[Subscription],
        size: int,
        *,
        may_wait: bool = False,
        resumes: bool = False,
        fetched: dict[str, str] | None = None,
    ) -> str:
        """Queues the requests of one call together, and gives their pool. `Admission.admit` explains the arguments."""

        def on_sending() -> None:
            for subscription in subscriptions:
                subscription.sent = True

        envelopes = [
            replace(each.envelope, listeners=(self._listener(each), *each.envelope.listeners))
            for each in subscriptions
            if each.envelope
        ]
        try:
            pool = await self._admission.admit(
                envelopes, size, may_wait=may_wait, resumes=resumes, fetched=fetched, on_sending=on_sending
            )
        except RequestError:
            subscriptions[0].sent &= len(subscriptions) > 1  # Of several, some may have been stored.
            raise
        for subscription in subscriptions:
            subscription.admitted, subscription.envelope = True, None
        return pool

    def leave(self, subscription: Subscription) -> None:
        """Stops following. A request that nobody can come back for is cancelled."""
        request_id = subscription.id
        self.reattacher.followers.discard(subscription)
        if len(together := self._subscriptions.pop(request_id)) > 1:
            self._subscriptions[request_id] = tuple(each for each in together if each is not subscription)
        if subscription.sent and not (subscription.done or subscription.lasting):
            self._tasks.spawn(self._operations.cancel(request_id, _CANCEL_S), f"cancelling {request_id}")
        subscription.done, subscription.admitted = True, False
        del subscription.deliver  # It refers to the call, which refers back.

    def _add(self, new: Subscription) -> Subscription:
        self._subscriptions[new.id] = (*self._subscriptions.get(new.id, ()), new)
        self.reattacher.followers.add(new)
        return new

    def _receive(self, message: Message) -> None:
        if message.reply:  # A worker asks whether this router still lives.
            self._broker.bus.publish(message.reply, self._subject.encode())
        elif is_step(message.data):
            self._receive_step(decode_step(message.data))
        else:
            for delta in decode_frames(message.data):
                for subscription in self._subscriptions.get(delta.id, ()):
                    subscription.receive(delta)

    def _receive_step(self, step: StepMessage) -> None:
        """Plain text in order goes straight into its event's template, which saves 11% of a paced token's CPU."""
        if step.heartbeat:
            self._heartbeats.hear(step.heartbeat)
        for request_id, offset, end, text, meaning, logprobs in step.rows():
            for each in self._subscriptions.get(request_id, ()):
                write = each.write if each.meaning == meaning and not logprobs else None
                if write and each.count == offset and not (each.paused or each.done):
                    each.count = end
                    if text:
                        write(_encode_text(text).join(each.template))
                else:
                    each.receive(Delta(request_id, offset, end, text, None, parts_in(meaning, text), logprobs))

    def _listener(self, subscription: Subscription) -> Listener:
        # A whole answer can begin in pieces, and one frame at offset 0 would then be dropped as a repeat.
        count = subscription.count
        leased = not subscription.lasting
        return Listener(self._subject, subscription.stream or count > 0, count or None, leased=leased)

    async def _attach(self, subscription: Subscription) -> None:
        if subscription.admitted:
            with subscription.lease.another():  # It reads all of the output so far.
                outcome = await self._operations.attach(subscription.id, Attach(self._listener(subscription)), 1.0)
            subscription.misses = subscription.misses + 1 if outcome is Outcome.UNKNOWN else 0
            if 0 < subscription.misses < TRIES_FOR_A_LOST_ID:
                raise Unavailable("the request was not found")
            if outcome is not Outcome.KNOWN:
                subscription.receive(error_delta(subscription.id, GONE if outcome is Outcome.GONE else _EXPIRED))


def _differ(one: Request, other: Request) -> bool:
    """A stored response has its pictures fetched by now, and its retry has not."""

    def sent(request: Request) -> Request:
        return replace(request, messages=request.messages and as_sent(request.messages))

    return one != other and sent(one) != sent(other)


async def _replay(kept: list[Delta], subscription: Subscription) -> None:
    """Until its reader falls behind. It is asked again when that one reads on."""
    first = bisect_left(kept, subscription.count, key=attrgetter("offset"))
    async for delta in in_turns(islice(kept, first, None), FRAMES_A_TURN):
        if subscription.paused or subscription.done:
            return
        subscription.receive(delta)
