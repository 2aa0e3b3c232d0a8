"""One process's connection to NATS: ordered sends, cheap requests, and reconnects without end.

Nothing is buffered across a disconnect. Frames can be had again by attaching, and every write has a caller that
retries it. Bulk data has a second connection, so that on a slow link it holds up no append, frame or probe.
"""

import asyncio
import itertools
import logging
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from segue_fleet.nats.connection import LINK_ERRORS, Connection, Denial, Message, encode_publish
from segue_fleet.nats.dialer import Dialer
from segue_fleet.nats.options import DEFAULT_URL, NatsOptions
from segue_fleet.nats.watchdog import SILENCE_S, Probe, find_better_server, until_lost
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
_BULK_PING_TIMEOUT_S = 60
_LOCKED_OUT_S = 30.0
_DOWN = "not connected to NATS"
_T = TypeVar("_T")


class Bus:
    def __init__(self, options: NatsOptions, name: str, inbox_prefix: str = "_INBOX") -> None:
        self._options = options
        self._name = name
        self._inbox_prefix = options.inbox_prefix or inbox_prefix
        self._dialer = Dialer(options, name)
        self._client = Connection()
        self._probe: Probe | None = None
        self._main: Bus | None = None
        """The first connection, if this is the second."""
        self.tasks = Tasks(lambda name, error: log.error("%s failed", name, exc_info=error))
        """They end when the bus is closed."""
        self._up = asyncio.Event()
        self._lost_at = -math.inf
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
        self.on_denial: Callable[[Denial], None] = lambda denial: None

    @property
    def server_info(self) -> dict[str, Any]:
        return self._client.server_info

    @property
    def clustered(self) -> bool:
        """Whether other servers are involved. A leaf node with a name counts as a cluster of its own."""
        return bool(self.server_info.get("cluster") or self._options.js_domain)

    @property
    def locked_out(self) -> bool:
        """Whether NATS has refused this process for so long that only a restart with another login will help."""
        since = self._dialer.refused_since
        return since is not None and time.monotonic() - since >= _LOCKED_OUT_S

    async def wait_for_reconnect(self, within_s: float) -> None:
        """Waits for a connection, but no longer than until the last has been lost for `within_s`."""
        await wait_for_event(self._up, max(0.0, self._lost_at + within_s - time.monotonic()))

    def new_inbox(self) -> str:
        return f"{self._inbox_prefix}.{secrets.token_hex(11)}"

    async def connect(self, *, patient: bool, probe: Probe | None = None) -> None:
        """A server is `patient` and waits for NATS to come up; a command tries twice.

        With a `probe`, it leaves a server of a cluster that fails the probe for one that passes.
        """
        self._probe, dial = probe, partial(self._dial, first=True)
        try:
            await persist(dial, attempts=None if patient else 2)
        except Unavailable as error:
            raise SetupError(str(error)) from None
        self.tasks.spawn(self._stay_connected(), "nats-connection")

    async def for_bulk(self) -> "Bus":
        """The second connection, which is made at the first call. While it is down, this one has to do."""
        if self._bulk is None or self._bulk_tried is None:
            self._bulk = bulk = Bus(self._options, f"{self._name} (bulk)", self._inbox_prefix)
            bulk._main, bulk._probe, bulk.on_denial = self, self._probe, self._denied
            bulk.tasks.spawn(bulk._keep_second(), "nats-connection")
            self._bulk_tried = self.tasks.spawn(wait_for_event(bulk._up, _BULK_CONNECT_S), "connecting for bulk")
        if not self._bulk_tried.done():
            await asyncio.wait([self._bulk_tried])
        return self._bulk

    async def close(self) -> None:
        await self.flush()
        for bus in filter(None, (self._bulk, self)):
            await bus.tasks.close()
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
            if not self._outbox:  # One write for each turn of the loop saves a tenth of the CPU at saturation.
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
            better = await self._watch()
            if self._bulk and self._bulk._client.server_id == self._client.server_id:
                self._bulk._client.lost.set()  # It would take longer to notice, as it allows for large uploads.
            await self._drop()
            await (self._take(better) if better else persist(self._dial))
            log.info("%s reconnected to NATS at %s", self._name, self._client.server)
            self.reconnects += 1
            for callback in self.on_reconnect:
                callback()

    async def _watch(self) -> Connection | None:
        """Returns when the connection is to be left, with the next one if that has been made."""
        client, main, search = self._client, self._main, None
        lost = self.tasks.spawn(until_lost(client, _BULK_PING_TIMEOUT_S if main else SILENCE_S), "pinging NATS")
        if self._probe and self.clustered:
            # On the first connection's server, the second need only follow the first.
            def is_needed() -> bool:
                return main is None or main._client.server_id != client.server_id

            finding = find_better_server(client, self._dialer, self._probe, self.new_inbox, is_needed)
            search = self.tasks.spawn(finding, "probing NATS")
        _, pending = await asyncio.wait(filter(None, (lost, search)), return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        better = search.result() if search and search.done() else None
        why = "the fleet cannot be reached through its server" if better else lost.result()
        log.warning("%s lost the connection to NATS at %s: %s", self._name, client.server, why)
        return better

    async def _drop(self) -> None:
        self.connected, self._lost_at = False, time.monotonic()
        self._up.clear()
        self._outbox = []
        self._give_up(math.inf, "lost the connection to NATS")
        self._set_alarm(math.inf)
        await self._client.hang_up()

    async def _dial(self, *, first: bool = False) -> None:
        servers = self._dialer.servers_after(self._client)
        if self._main:  # The second connection goes where the first has gone.
            await self._main._up.wait()
            servers = [*filter(None, [self._main._client.server]), *servers]
        try:
            await self._take(await self._dialer.dial(servers, first=first))
        except Unavailable as error:
            self.failure = f"{_DOWN}: {error}"
            raise

    async def _take(self, client: Connection) -> None:
        self._client, self.denial, self.failure = client, "", _DOWN
        client.on_limits, client.on_denial = self._read_limits, self._denied
        with suppress(*LINK_ERRORS):  # A connection that is lost already is replaced like any other.
            while missing := self._subscriptions.keys() - client.subjects.keys():
                await self._subscribe(missing.pop())
        self._read_limits()
        self.connected = True
        self._up.set()

    def _read_limits(self) -> None:
        self.max_payload = self._client.max_payload - _HEADER_BYTES

    async def _subscribe(self, subject: str) -> None:
        callback, queue = self._subscriptions[subject]
        await self._client.listen(subject, queue, callback)

    def _denied(self, denial: Denial) -> None:
        self.denial = denial.text
        complain(f"NATS denies this user something that it needs: {denial.text}", "denial")
        self.on_denial(denial)
