"""One process's connection to NATS: ordered sends, cheap requests, and reconnects without end.

Nothing is buffered across a disconnect. Frames can be had again by attaching, and every write has a caller that
retries it. Bulk data has a second connection, so that on a slow link it holds up no append, frame or probe.
"""

import asyncio
import itertools
import logging
import math
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from segue_fleet.nats.connection import Connection, Message, encode_publish
from segue_fleet.nats.dialer import LINK_ERRORS, Dialer, hang_up
from segue_fleet.nats.options import DEFAULT_URL, NatsOptions
from segue_fleet.tasks import Allowance, Tasks, complain, persist, wait_for_event
from segue_schemas.errors import NoResponders, SetupError, Unavailable

__all__ = ["BULK_BYTES", "DEFAULT_URL", "Bus", "NatsOptions"]

log = logging.getLogger(__name__)

BULK_BYTES = 32 << 10
"""From this size on, data is bulk."""

_HEADER_BYTES = 512
_ALARM_GAP_S = 0.005
_BULK_AT_ONCE_BYTES = 2 << 20
_SLOWEST_BYTES_A_S = 256 << 10
_BULK_CONNECT_S = 1.0
_DOWN = "not connected to NATS"
_T = TypeVar("_T")


class Bus:
    def __init__(self, options: NatsOptions, name: str, inbox_prefix: str = "_INBOX", *, silence_s: int = 5) -> None:
        """A connection is given up after `silence_s` without an answer to its pings."""
        self._options = options
        self._name = name
        self._inbox_prefix = options.inbox_prefix or inbox_prefix
        self._dialer = Dialer(
            options,
            name=name,
            ping_interval=1,
            max_outstanding_pings=silence_s,
            error_cb=self._on_error,
            closed_cb=self._on_closed,
        )
        self._client = Connection()
        self._tasks = Tasks(lambda name, error: log.error("%s failed", name, exc_info=error))
        self._trouble, self._up = asyncio.Event(), asyncio.Event()
        self._outbox: list[bytes] = []
        self._replies = self.new_inbox() + "."
        self._serial = itertools.count()
        self._waiting: dict[str, tuple[asyncio.Future[Message], float]] = {}
        """Each request's answer and deadline."""
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._subscriptions: dict[str, tuple[Callable[[Message], None], str]] = {
            self._replies + "*": (self._answer, "")
        }
        self._bulk: Bus | None = None
        self._bulk_tried: asyncio.Task[bool] | None = None
        self._bulk_room = Allowance(_BULK_AT_ONCE_BYTES)
        self.connected = False
        self.reconnects = 0
        self.on_reconnect: list[Callable[[], None]] = []
        self.max_payload = 0
        """The most that one message may carry, leaving room for our headers."""
        self.js_api = f"$JS.{options.js_domain}.API" if options.js_domain else "$JS.API"
        self.failure = _DOWN
        """What to say while it is not connected."""
        self.denial = ""
        """The server's words for the last thing that this user may not do."""
        self.on_denial: Callable[[str], None] = lambda denial: None

    @property
    def server_version(self) -> str:
        return str(self._client.server_info.get("version", ""))

    @property
    def clustered(self) -> bool:
        """Whether other servers are involved. A leaf node with a name counts as a cluster of its own."""
        return bool(self._client.server_info.get("cluster") or self._options.js_domain)

    def new_inbox(self) -> str:
        return f"{self._inbox_prefix}.{secrets.token_hex(11)}"

    async def connect(self, *, patient: bool) -> None:
        """A server is `patient` and waits for NATS to come up; a command tries twice."""
        try:
            await self._dial(first=True)
        except Unavailable:
            try:
                await (persist(partial(self._dial, first=True)) if patient else self._dial(first=True))
            except Unavailable as error:
                raise SetupError(str(error)) from None
        self._tasks.spawn(self._stay_connected(), "nats-connection")

    async def for_bulk(self) -> "Bus":
        """The second connection, which is made at the first call. While it is down, this one has to do."""
        if self._bulk is None or self._bulk_tried is None:
            self._bulk = bulk = Bus(self._options, f"{self._name} (bulk)", self._inbox_prefix, silence_s=20)
            bulk.on_denial = self._denied
            bulk._tasks.spawn(bulk._keep_second(), "nats-connection")
            self._bulk_tried = self._tasks.spawn(wait_for_event(bulk._up, _BULK_CONNECT_S), "connecting for bulk")
        if not self._bulk_tried.done():
            await asyncio.wait([self._bulk_tried])
        return self._bulk

    async def close(self) -> None:
        await self.flush()
        for bus in filter(None, (self._bulk, self)):
            await bus._tasks.close()
            await bus._drop()

    async def flush(self) -> None:
        """Waits, briefly, until the server has what was published so far."""
        if self.connected:
            self._send()
            await self._client.sync(1.0)

    async def subscribe(self, subject: str, callback: Callable[[Message], None], queue: str = "") -> None:
        self._subscriptions[subject] = callback, queue
        if self.connected:
            with suppress(*LINK_ERRORS):  # The next connection subscribes to everything.
                await self._subscribe(subject)

    async def unsubscribe(self, subject: str) -> None:
        del self._subscriptions[subject]
        if self.connected:
            with suppress(*LINK_ERRORS):
                await self._client.stop_listening(subject)
            await self.flush()

    def publish(self, subject: str, data: bytes, reply: str = "", headers: dict[str, str] | None = None) -> None:
        if len(data) > self.max_payload > 0:
            log.error("dropped a message of %d bytes, above the broker's max_payload", len(data))
        elif self.connected:
            if not self._outbox:
                asyncio.get_running_loop().call_soon(self._send)
            self._outbox.append(encode_publish(subject, data, reply, headers))

    def publish_bulk(self, subject: str, data: bytes) -> None:
        """For an answer that may be large, and need not keep its order."""
        bulk = self._bulk if len(data) >= BULK_BYTES and self._bulk and self._bulk.connected else self
        bulk.publish(subject, data)

    def publish_all(self, subject: str, items: list[_T], encode: Callable[[list[_T]], bytes]) -> None:
        """Sends the items in as few messages as they fit."""
        data = encode(items)
        if len(data) <= self.max_payload or len(items) == 1:
            self.publish(subject, data)
        else:
            self.publish_all(subject, items[: len(items) // 2], encode)
            self.publish_all(subject, items[len(items) // 2 :], encode)

    async def request(
        self, subject: str, data: bytes, timeout_s: float, headers: dict[str, str] | None = None
    ) -> Message:
        if not self.connected:
            raise Unavailable(_DOWN)
        loop, token = asyncio.get_running_loop(), f"{self._replies}{next(self._serial)}"
        answer: asyncio.Future[Message] = loop.create_future()
        deadline = loop.time() + timeout_s
        self._waiting[token] = answer, deadline
        if deadline < self._alarm_at:
            self._set_alarm(deadline)
        self.publish(subject, data, token, headers)
        try:
            return await answer
        finally:
            del self._waiting[token]

    async def request_bulk(
        self, subject: str, data: bytes, timeout_s: float, size: int, headers: dict[str, str] | None = None
    ) -> Message:
        """For `size` bytes in either direction. The time allowed grows with all that is under way."""
        bulk = await self.for_bulk()
        async with self._bulk_room.take(size):
            timeout_s += self._bulk_room.taken / _SLOWEST_BYTES_A_S
            return await (bulk if bulk.connected else self).request(subject, data, timeout_s, headers)

    def _send(self) -> None:
        outbox, self._outbox = self._outbox, []
        if outbox:
            self._client.send(outbox)

    def _answer(self, message: Message) -> None:
        answer, _ = self._waiting.get(message.subject, (None, 0))
        if answer is None or answer.done():
            return
        if message.headers and message.status == b"503":
            answer.set_exception(NoResponders("no responders"))
        else:
            answer.set_result(message)

    def _set_alarm(self, at: float) -> None:
        """One timer serves all requests, as nearly all are answered long before their deadline."""
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = at
        self._alarm = asyncio.get_running_loop().call_at(at, self._ring) if at < math.inf else None

    def _ring(self) -> None:
        now = asyncio.get_running_loop().time()
        self._give_up(now, "no answer in time" + (f"; NATS has said: {self.denial}" if self.denial else ""))
        deadlines = (deadline for answer, deadline in self._waiting.values() if not answer.done())
        self._set_alarm(max(min(deadlines, default=math.inf), now + _ALARM_GAP_S))

    def _give_up(self, due_by: float, why: str) -> None:
        for answer, deadline in self._waiting.values():
            if deadline <= due_by and not answer.done():
                answer.set_exception(Unavailable(why))

    async def _keep_second(self) -> None:
        await persist(self._dial)
        await self._stay_connected()

    async def _stay_connected(self) -> None:
        while True:
            while self._client.is_connected:
                await wait_for_event(self._trouble, 1.0)
                self._trouble.clear()
            log.warning("%s lost the connection to NATS: %s", self._name, self._client.last_error or "it was closed")
            await self._drop()
            await persist(self._dial)
            log.info("%s reconnected to NATS", self._name)
            self.reconnects += 1
            for callback in self.on_reconnect:
                callback()

    async def _drop(self) -> None:
        self.connected = False
        self._outbox = []
        self._give_up(math.inf, "lost the connection to NATS")
        self._set_alarm(math.inf)
        await hang_up(self._client)

    async def _dial(self, *, first: bool = False) -> None:
        try:
            await self._dialer.dial(self._take, first=first)
        except Unavailable as error:
            self.failure = f"{_DOWN}: {error}"
            raise

    async def _take(self, client: Connection) -> None:
        self._client, self.denial, self.failure = client, "", _DOWN
        while missing := self._subscriptions.keys() - client.subjects.keys():
            await self._subscribe(missing.pop())
        client.on_limits = self._read_limits
        self._read_limits()
        self.connected = True
        self._up.set()

    def _read_limits(self) -> None:
        self.max_payload = self._client.max_payload - _HEADER_BYTES

    async def _subscribe(self, subject: str) -> None:
        callback, queue = self._subscriptions[subject]
        await self._client.listen(subject, queue, callback)

    async def _on_error(self, error: Exception) -> None:
        if "permissions violation" in str(error):  # The protocol has no code for it.
            self._denied(str(error).removeprefix("nats: "))
        else:
            log.debug("NATS: %r", error)

    def _denied(self, denial: str) -> None:
        self.denial = denial
        complain(f"NATS denies this user something that it needs: {denial}", "denial")
        self.on_denial(denial)

    async def _on_closed(self) -> None:
        self._trouble.set()
