"""The queue: it holds the fact that work exists. A message stays unacknowledged while its request runs."""

import asyncio
import itertools
import re
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from segue_fleet.nats.bus import BULK_BYTES, Bus
from segue_fleet.nats.connection import Message
from segue_fleet.nats.jetstream import NS, Account, InvalidConfig, Missing, Reply, Stored, Stream, StreamInfo
from segue_fleet.nats.watchdog import Probe
from segue_fleet.ownership import rules
from segue_fleet.tasks import complain, off_loop, persist
from segue_fleet.traces import trace_in
from segue_schemas.envelope import FORMAT_HEADER, Delivery, Envelope, encode_envelope
from segue_schemas.errors import OverLimit, RequestError, StoreFull, Unavailable
from segue_schemas.records import WorkerInfo
from segue_schemas.subjects import LANES, ROLE_LANES, Lane, Subjects, subject_token

_MAX_BYTES = 1 << 30
"""A queue that filled the store would leave no room for the claims that are needed to empty it."""
_LATEST_TAKEN, _TAKEN_READERS = 256, 2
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
    consumer_seq: int = 0


class _ConsumerInfo(Reply):
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    delivered: _Position = msgspec.field(default_factory=_Position)
    ack_floor: _Position = msgspec.field(default_factory=_Position)
    num_pending: int = 0
    num_ack_pending: int = 0


class Queue:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus = bus
        self._subjects = subjects
        self._stream = Stream(bus, subjects.stream("queue"))
        self._lanes_at = subjects.any_queue.count(".")
        """Where the pool stands among a subject's tokens."""
        self._message_ids = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())
        self.max_batch = 1 << 16
        """The most messages that the server lets one pull ask for."""
        self.lanes_made = 0
        self._ack_waits_ns: dict[str, int] = {}
        """By pool. Its workers keep messages alive at this pace, so a lane that is made later gets the same."""

    def probe(self) -> Probe:
        return self._stream.probe()

    async def ensure(self, replicas: int | None) -> StreamInfo:
        # No age limit, and `discard: new`: the defaults would delete accepted work in silence.
        config = {"subjects": self._patterns(""), "retention": "workqueue", "discard": "new", "max_bytes": _MAX_BYTES}
        try:
            return await self._stream.ensure(replicas, 0, **config, duplicate_window=60 * NS)
        except InvalidConfig:  # The server has a lower limit for the window, which it does not tell but applies.
            return await self._stream.ensure(replicas, 0, **config)

    async def check_limits(self, replicas: int) -> None:
        """Finds out now what would otherwise show only after a model has loaded."""
        if 0 < (most := (await self._stream.limits(replicas)).max_consumers) < len(LANES):
            raise OverLimit(f"the account's `max_consumers` is {most}, and each model needs {len(LANES)}: raise it")

    async def allow_tenants(self) -> None:
        config = (await self.info()).config
        if missing := [each for each in self._patterns("*") if each not in config["subjects"]]:
            config |= {"subjects": config["subjects"] + missing}
            await self._stream.api(f"STREAM.UPDATE.{self._stream.name}", config, Reply)

    async def ensure_lanes(self, pool: str, ack_wait_s: float, tenant: str = "") -> float:
        """Creates the consumers if they are missing, and gives the shortest `ack_wait` in force."""
        configs = [await self._ensure_lane(pool, lane, tenant, ack_wait_s) for lane in LANES]
        self.max_batch = min(self.max_batch, *(each.get("max_batch") or self.max_batch for each in configs))
        if most := max(0, *(each["max_ack_pending"] for each in configs)):
            complain(f"NATS's `max_ack_pending` lets only {most} requests of a lane run at once in the whole fleet")
        return float(min(each["ack_wait"] for each in configs) / NS)

    async def put(
        self, pool: str, lane: Lane, envelope: Envelope, within_s: float, tenant: str = "", once: str = ""
    ) -> Delivery:
        version = envelope.format
        data = encode_envelope(envelope, self._bus.max_payload)
        subject = self._subjects.queue(pool, lane, tenant)
        # A message with an earlier one's id is acknowledged unstored. That makes retries safe, and is all `once` needs.
        headers = {FORMAT_HEADER: str(version), "Nats-Msg-Id": once or next(self._message_ids)}

        async def attempt() -> int:
            try:
                return await self._stream.append(subject, data, headers=headers)
            except StoreFull as error:
                raise RequestError("overloaded", f"the broker has no room for more work: {error}") from None

        sequence = await persist(attempt, within_s=within_s)
        return Delivery(pool, lane, sequence, time.time_ns(), data, headers[FORMAT_HEADER], tenant=tenant)

    async def puller(
        self,
        pool: str,
        lane: Lane,
        tenant: str,
        on_delivery: Callable[[Delivery], None],
        on_end: Callable[[bool], None],
    ) -> Pull:
        """`on_end` is called when a pull ends short: with True if the lane is empty, False if the pull failed."""
        bus, bulk = self._bus, await self._bus.for_bulk()
        inbox, bulk_inbox = bus.new_inbox(), bus.new_inbox()
        endpoint = f"{bus.js_api}.CONSUMER.MSG.NEXT.{self._stream.name}.{_consumer(pool, lane, tenant)}"

        def receive(message: Message) -> None:
            if not message.reply:
                on_end(_is_empty(message))
                return
            count, sequence, _, stored_ns, pending = _numbers_in(message.reply)
            stored = pool, lane, sequence, stored_ns, message.data, (wrapped := _format_in(message.headers))
            trace = trace_in(message.headers) if message.headers and wrapped is None else ""
            on_delivery(Delivery(*stored, message.reply, count, pending, tenant, trace))

        def pull(batch: int, wait_s: float | None) -> None:
            wait = b'"no_wait":true' if wait_s is None else b'"expires":%d' % int(wait_s * NS)
            bus.publish(endpoint, b'{"batch":%d,%b}' % (batch, wait), bulk_inbox if bulk.connected else inbox)

        await bus.subscribe(inbox, receive)
        await bulk.subscribe(bulk_inbox, receive)
        await bulk.flush()  # The pulls leave on the other connection, and could overtake the subscription.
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
        stored = await self._stream.at(sequence, BULK_BYTES)
        if stored and stored.stored_ns == stored_ns:
            self.ack(ack)

    async def remove(self, sequence: int, request_id: str) -> None:
        """As good as an acknowledgement, for someone who was not delivered the message."""
        if await self.read(sequence, request_id):
            await self._stream.delete(sequence)

    async def read(self, sequence: int, request_id: str, size: int = BULK_BYTES) -> Delivery | None:
        """The message with this sequence, if it is that request's."""
        delivery = self._peeked(await self._stream.at(sequence, size))
        if delivery is None:
            return None
        theirs = await off_loop(len(delivery.data), rules.is_message_of, delivery, request_id)
        return delivery if theirs else None

    async def info(self) -> StreamInfo:
        return await self._stream.info()

    async def account(self) -> Account:
        return await self._stream.account()

    async def data_of(self, delivery: Delivery, size: int) -> bytes | None:
        """None if the message has left the queue."""
        stored = await self._stream.at(delivery.sequence, size)
        return stored.data if stored and stored.stored_ns == delivery.stored_ns else None

    async def scan(
        self, sequences: range, readers: int, visit: Callable[[Delivery], Awaitable[None]], pool: str = ""
    ) -> None:
        subject = self._subjects.queue(pool, ">") if pool else self._subjects.any_queue
        await self._stream.scan(subject, sequences, readers, lambda each: visit(self._delivery(each)), BULK_BYTES)

    async def peek(self, pool: str, lane: Lane, after: int, tenant: str = "") -> Delivery | None:
        return self._peeked(await self._stream.next(self._subjects.queue(pool, lane, tenant), after + 1, BULK_BYTES))

    async def census(self, pool: str = "*") -> Counter[tuple[str, Lane]]:
        """By tenant and lane, how many requests wait or run."""
        counts = Counter[tuple[str, Lane]]()
        for subject, count in (await self._stream.info(self._subjects.queue(pool, ">"))).state.subjects.items():
            _, lane, tenant = self._lane_of(subject)
            counts[tenant, lane] += count
        return counts

    async def occupancy(self) -> tuple[set[str], range]:
        """The tokens of the queues that hold any message, and the sequences that the messages lie among."""
        state = (await self._stream.info(self._subjects.any_queue)).state
        return {self._lane_of(each)[0] for each in state.subjects}, range(state.first_seq, state.last_seq + 1)

    async def depth(self, pool: str, lane: Lane, tenant: str = "") -> LaneDepth:
        info = await self._consumer_info(pool, lane, tenant)
        if not info.config:
            raise Unavailable("the queue's consumer has no leader yet")
        return LaneDepth(info.num_pending, info.num_ack_pending, info.delivered.stream_seq)

    async def depths(self, pool: str) -> dict[tuple[str, Lane], LaneDepth]:
        """By tenant and lane. A named tenant's empty lanes are left out."""

        async def depth(tenant: str, lane: Lane) -> LaneDepth:
            try:
                return await self.depth(pool, lane, tenant)
            except Missing:  # No worker has served the tenant yet.
                if not tenant:
                    raise
                return LaneDepth(counts[tenant, lane], 0, 0)

        counts = await self.census(pool)
        lanes = [*(("", lane) for lane in LANES), *(each for each in counts if each[0])]
        return dict(zip(lanes, await asyncio.gather(*(depth(*each) for each in lanes)), strict=True))

    async def visit_orphans(self, pool: str, visit: Callable[[Delivery], Awaitable[None]]) -> None:
        """Visits the messages that NATS still stores although they are acknowledged, as after it has been killed."""
        for tenant, lane in await self.census(pool):
            with suppress(Missing):
                acknowledged = range(1, (await self._consumer_info(pool, lane, tenant)).ack_floor.stream_seq + 1)
                subject = self._subjects.queue(pool, lane, tenant)
                await self._stream.scan(subject, acknowledged, 1, lambda each: visit(self._delivery(each)), BULK_BYTES)

    async def latest_taken(self, worker: WorkerInfo) -> list[Delivery]:
        """The newest messages of the worker's lanes that are delivered and not acknowledged, with ack subjects."""
        pool, taken = subject_token(worker.pool), list[Delivery]()

        async def note(template: str, stored: Stored) -> None:
            taken.append(replace(self._delivery(stored), ack=template % stored.seq))

        for tenant, lane in [each for each in await self.census(pool) if each[1] in ROLE_LANES[worker.role]]:
            with suppress(Missing):
                last = (await self._consumer_info(pool, lane, tenant)).delivered
                # NATS goes by the message's sequence, and asks only that the delivery's is not too old.
                ack = f"$JS.ACK.{self._stream.name}.{_consumer(pool, lane, tenant)}.1.%d.{last.consumer_seq}.0.0"
                latest = range(max(1, last.stream_seq - _LATEST_TAKEN), last.stream_seq + 1)
                subject = self._subjects.queue(pool, lane, tenant)
                await self._stream.scan(subject, latest, _TAKEN_READERS, partial(note, ack), BULK_BYTES)
        return taken

    async def _ensure_lane(self, pool: str, lane: Lane, tenant: str, ack_wait_s: float) -> dict[str, Any]:
        stream, name = self._stream, _consumer(pool, lane, tenant)
        try:
            info = await self._consumer_info(pool, lane, tenant)
        except Missing:
            config = {
                "durable_name": name,
                "filter_subject": self._subjects.queue(pool, lane, tenant),
                "ack_policy": "explicit",
                "ack_wait": self._ack_waits_ns.get(pool, int(ack_wait_s * NS)),
                "max_ack_pending": -1,
                "max_waiting": 1 << 16,
            }
            body = {"stream_name": stream.name, "config": config}
            info = await stream.api(f"CONSUMER.DURABLE.CREATE.{stream.name}.{name}", body, _ConsumerInfo)
            self.lanes_made += 1
        if not info.config:
            raise Unavailable("the queue's consumer has no leader yet")
        if not tenant:
            self._ack_waits_ns[pool] = info.config["ack_wait"]
        return info.config

    async def _consumer_info(self, pool: str, lane: Lane, tenant: str) -> _ConsumerInfo:
        endpoint = f"CONSUMER.INFO.{self._stream.name}.{_consumer(pool, lane, tenant)}"
        return await self._stream.api(endpoint, None, _ConsumerInfo)

    def _patterns(self, tenant: str) -> list[str]:
        return [self._subjects.queue("*", lane, tenant) for lane in LANES]

    def _lane_of(self, subject: str) -> tuple[str, Lane, str]:
        pool, lane, *tenant = subject.split(".")[self._lanes_at :]
        return pool, cast(Lane, lane), "".join(tenant)

    def _peeked(self, stored: Stored | None) -> Delivery | None:
        return self._delivery(stored) if stored else None

    def _delivery(self, stored: Stored) -> Delivery:
        pool, lane, tenant = self._lane_of(stored.subject)
        wrapped, trace = _format_in(stored.hdrs), trace_in(stored.hdrs)
        return Delivery(pool, lane, stored.seq, stored.stored_ns, stored.data, wrapped, tenant=tenant, trace=trace)


def _consumer(pool: str, lane: Lane, tenant: str) -> str:
    return f"{pool}_{lane}{tenant and '@'}{tenant}"


def _is_empty(end: Message) -> bool:
    if end.status == b"409":  # A limit is in the way, or the consumer has moved or gone.
        said = (end.headers or b"").splitlines()[0].partition(b"409 ")[2]
        complain(f"NATS ended a pull from the queue: {said.decode(errors='replace')}")
    return end.status in (b"404", b"408")


def _numbers_in(ack: str) -> list[int]:
    """The delivery count, the sequences in stream and consumer, the time of storing and the number pending."""
    parts = ack.split(".")
    return [*map(int, parts[4:9] if len(parts) == 9 else parts[6:11])]


def _format_in(headers: bytes | None) -> str | None:
    found = _STORED_FORMAT.search(headers or b"")
    return found[1].decode(errors="replace") if found else None
