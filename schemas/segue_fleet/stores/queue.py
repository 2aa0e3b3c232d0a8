"""The queue: it holds the fact that work exists. A message stays unacknowledged while its request runs."""

import re
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, cast

import msgspec
from msgspec import Struct

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.connection import Message
from segue_fleet.nats.jetstream import NS, Missing, Reply, Stored, Stream, StreamInfo
from segue_fleet.tasks import off_loop, persist
from segue_schemas.envelope import FORMAT_HEADER, Delivery, Envelope, encode_envelope, format_of
from segue_schemas.errors import RequestError, StoreFull, Unavailable
from segue_schemas.ownership import rules
from segue_schemas.subjects import LANES, Lane, Subjects

_MAX_BYTES = 1 << 30
"""A queue that filled the store would leave no room for the claims that are needed to empty it."""
_STORED_FORMAT = re.compile(rb"\r\n%b: *([^\r]*)" % FORMAT_HEADER.encode())

Pull = Callable[[int, float | None], None]
"""Asks for up to so many messages, waiting so many seconds for them, or not at all."""


@dataclass(frozen=True)
class LaneDepth:
    waiting: int
    """Never yet delivered."""
    taken: int
    """Delivered and not acknowledged: running, or about to be delivered again."""
    delivered: int
    """The sequence of the newest message that has been delivered."""


class _Position(Struct):
    stream_seq: int = 0


class _ConsumerInfo(Reply):
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    delivered: _Position = msgspec.field(default_factory=_Position)
    num_pending: int = 0
    num_ack_pending: int = 0


class Queue:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus = bus
        self._subjects = subjects
        self._stream = Stream(bus, subjects.stream("queue"))

    async def ensure(self, replicas: int) -> None:
        # No age limit, and `discard: new`: the defaults would delete accepted work in silence.
        subjects = [self._subjects.queue("*", lane) for lane in LANES]
        limits = {"discard": "new", "max_bytes": _MAX_BYTES, "duplicate_window": 60 * NS}
        await self._stream.ensure(replicas, subjects=subjects, retention="workqueue", **limits)

    async def ensure_lanes(self, model: str, ack_wait_s: float) -> float:
        """Creates the model's consumers if they are missing, and gives the shortest `ack_wait` in force."""
        waits = []
        for lane in LANES:
            try:
                info = await self._consumer_info(model, lane)
            except Missing:
                config = {
                    "durable_name": f"{model}_{lane}",
                    "filter_subject": self._subjects.queue(model, lane),
                    "ack_policy": "explicit",
                    "ack_wait": int(ack_wait_s * NS),
                    "max_ack_pending": -1,
                    "max_waiting": 1 << 16,
                }
                endpoint = f"CONSUMER.DURABLE.CREATE.{self._stream.name}.{model}_{lane}"
                info = await self._stream.api(
                    endpoint, {"stream_name": self._stream.name, "config": config}, _ConsumerInfo
                )
            waits.append(info.config["ack_wait"] / NS)
        return float(min(waits))

    async def put(self, model: str, lane: Lane, envelope: Envelope, within_s: float) -> Delivery:
        data = encode_envelope(envelope, self._bus.max_payload)
        subject = self._subjects.queue(model, lane)
        # The message id only makes retries safe. One shared with an earlier message would be acknowledged unstored.
        headers = {FORMAT_HEADER: str(format_of(envelope.request)), "Nats-Msg-Id": secrets.token_hex(8)}

        async def attempt() -> int:
            try:
                return await self._stream.append(subject, data, headers=headers)
            except StoreFull as error:
                raise RequestError("overloaded", f"the broker has no room for more work: {error}") from None

        sequence = await persist(attempt, within_s=within_s)
        return Delivery(model, lane, sequence, time.time_ns(), data, headers[FORMAT_HEADER])

    async def puller(
        self, model: str, lane: Lane, on_delivery: Callable[[Delivery], None], on_end: Callable[[bool], None]
    ) -> Pull:
        """`on_end` is called when a pull ends short: with True if the lane is empty, False if the pull failed."""
        inbox = self._bus.new_inbox()
        endpoint = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream.name}.{model}_{lane}"

        def receive(message: Message) -> None:
            if not message.reply:
                on_end(message.status in (b"404", b"408"))
                return
            count, sequence, _, stored_ns, pending = _numbers_in(message.reply)
            wrapped = _format_in(message.headers)
            on_delivery(
                Delivery(model, lane, sequence, stored_ns, message.data, wrapped, message.reply, count, pending)
            )

        def pull(batch: int, wait_s: float | None) -> None:
            wait = b'"no_wait":true' if wait_s is None else b'"expires":%d' % int(wait_s * NS)
            self._bus.publish(endpoint, b'{"batch":%d,%b}' % (batch, wait), inbox)

        await self._bus.subscribe(inbox, receive)
        return pull

    def ack(self, ack: str) -> None:
        self._bus.publish(ack, b"+ACK")

    def nak(self, ack: str, delay_s: float = 0.0) -> None:
        self._bus.publish(ack, b'-NAK {"delay":%d}' % int(delay_s * NS) if delay_s else b"-NAK")

    def keep_alive(self, ack: str) -> None:
        self._bus.publish(ack, b"+WPI")

    async def ack_if_current(self, ack: str) -> None:
        """For a delivery from before a reconnect. NATS goes by the sequence, which a wiped store gives out again."""
        _, sequence, _, stored_ns, _ = _numbers_in(ack)
        stored = await self._stream.at(sequence)
        if stored and stored.stored_ns == stored_ns:
            self.ack(ack)

    async def remove(self, sequence: int, request_id: str) -> None:
        """As good as an acknowledgement, for someone who was not delivered the message."""
        if await self.read(sequence, request_id):
            await self._stream.delete(sequence)

    async def read(self, sequence: int, request_id: str) -> Delivery | None:
        """The message with this sequence, if it is that request's."""
        delivery = _peeked(await self._stream.at(sequence))
        if delivery is None:
            return None
        theirs = await off_loop(len(delivery.data), rules.is_message_of, delivery, request_id)
        return delivery if theirs else None

    async def info(self) -> StreamInfo:
        return await self._stream.info()

    async def scan(self, sequences: range, readers: int, visit: Callable[[Delivery], Awaitable[None]]) -> None:
        await self._stream.scan(self._subjects.any_queue, sequences, readers, lambda each: visit(_delivery(each)))

    async def peek(self, model: str, lane: Lane, after: int) -> Delivery | None:
        return _peeked(await self._stream.next(self._subjects.queue(model, lane), after + 1))

    async def depth(self, model: str, lane: Lane) -> LaneDepth:
        info = await self._consumer_info(model, lane)
        if not info.config:
            raise Unavailable("the queue's consumer has no leader yet")
        return LaneDepth(info.num_pending, info.num_ack_pending, info.delivered.stream_seq)

    async def _consumer_info(self, model: str, lane: Lane) -> _ConsumerInfo:
        return await self._stream.api(f"CONSUMER.INFO.{self._stream.name}.{model}_{lane}", None, _ConsumerInfo)


def _peeked(stored: Stored | None) -> Delivery | None:
    return _delivery(stored) if stored else None


def _delivery(stored: Stored) -> Delivery:
    model, lane = stored.subject.split(".")[-2:]
    return Delivery(model, cast(Lane, lane), stored.seq, stored.stored_ns, stored.data, _format_in(stored.hdrs))


def _numbers_in(ack: str) -> list[int]:
    """The delivery count, the sequences in stream and consumer, the time of storing and the number pending."""
    parts = ack.split(".")
    return [*map(int, parts[4:9] if len(parts) == 9 else parts[6:11])]


def _format_in(headers: bytes | None) -> str | None:
    found = _STORED_FORMAT.search(headers or b"")
    return found[1].decode(errors="replace") if found else None
