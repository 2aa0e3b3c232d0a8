"""One streamed HTTP response.

Deltas go from the NATS callback to the socket with no task switch for a token. A client that stops
reading has its deltas dropped, and they are fetched again by offset when it reads on. The same happens while its
caller has no memory left for what the encoder keeps.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from aiohttp import web

from segue_fleet.budget import WAIT_S, current_lease
from segue_router.http.encoder import Encoder
from segue_router.http.socket_writer import FEW_UNSENT_BYTES, SocketWriter
from segue_router.http.transfer import UNREAD_S
from segue_router.streaming.subscription import Subscription
from segue_schemas.delta import Delta, ErrorInfo
from segue_schemas.parts import channel_of, meaning_of

_MAX_UNREAD_S = UNREAD_S
_MAX_UNSENT_BYTES = 128 << 10
"""A stream may have more than a few bytes unsent only if its caller has room for these."""
_UNSENT_WEIGHT = 3
_STEP_BYTES = 8 << 10
_POLL_S = 0.05
_KEEP_ALIVE = b": keep-alive\n"
"""With a blank line after it, the Python SDK would raise once it has seen an event id."""
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class _Response(web.StreamResponse):
    _send_headers_immediately = False  # They leave in one packet with the first event.


class EventStream:
    def __init__(self, request: web.Request, encoder: Encoder, due: list[SocketWriter]) -> None:
        self.subscriptions: list[Subscription] = []
        self._request = request
        self._encoder = encoder
        self._due = due
        self.endings: list[Delta] = []
        self.first_at = 0.0
        self.error: ErrorInfo | None = None
        self._changed = asyncio.Event()
        self._writer: SocketWriter | None = None
        self._held = bytearray()
        """Events that come before the headers have left, or wait for the tail."""
        self._blocked = False
        self._silent_s = self._unread_s = 0.0
        self._unsent_bytes = 0
        self._lease = current_lease()
        self._most_unsent = FEW_UNSENT_BYTES
        self._paid_bytes = encoder.size
        """What the lease covers of the encoder's size."""
        self._write(encoder.opening())

    @property
    def size(self) -> int:
        return self._paid_bytes + _UNSENT_WEIGHT * (self._most_unsent - FEW_UNSENT_BYTES)

    def receiver(self, index: int) -> Callable[[Delta], None]:
        return partial(self._deliver, index)

    def fail(self, error: ErrorInfo) -> None:
        self.error = self.error or error
        self._changed.set()

    def tick(self, period_s: float, keep_alive_s: float) -> None:
        """Stands in for timers of its own: it sends keep-alives, and drops a client that has stopped reading."""
        unsent, writer = self._unsent(), self._writer
        self._unread_s = self._unread_s + period_s if 0 < unsent == self._unsent_bytes else 0.0
        self._unsent_bytes = unsent
        if self._unread_s >= _MAX_UNREAD_S and self._request.transport:
            self._request.transport.abort()
        self._silent_s = 0.0 if unsent or (writer and writer.used) else self._silent_s + period_s
        if writer:
            writer.used = False
        if self._silent_s + period_s >= keep_alive_s:
            self._write(self._encoder.keep_alive() or _KEEP_ALIVE)

    async def respond(self, headers: dict[str, str]) -> web.StreamResponse:
        try:
            # The status waits for the first frame or keep-alive, so that a worker's refusal can still be a 400.
            await self._changed.wait()
            if self.error and not self._held:
                return self._encoder.error_response(self.error)
            response = _Response(headers=_HEADERS | headers)
            await response.prepare(self._request)
            await response.write(self._take_held() or _KEEP_ALIVE)
            await self._relay_events()
        finally:
            self._close_writer()
        await response.write_eof(self._take_held() + await self._tail())
        return response

    async def _relay_events(self) -> None:
        transport = self._request.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError("the client has left")
        self._writer = SocketWriter(transport, self._due, self._note_backlog, chunked=self._request.version >= (1, 1))
        for subscription in self.subscriptions:
            subscription.write = self._writer.write if subscription.template else None
        if self._held:
            self._write(self._take_held())
        while self.error is None and len(self.endings) < len(self.subscriptions):
            self._changed.clear()
            await (self._wait_for_reader() if self._blocked else self._changed.wait())

    def _close_writer(self) -> None:
        if self._writer:
            self._held += self._writer.close()
        self._writer = None
        for subscription in self.subscriptions:
            subscription.write = None

    def _take_held(self) -> bytes:
        held, self._held = self._held, bytearray()
        return bytes(held)

    def _deliver(self, index: int, delta: Delta) -> None:
        if delta.error:
            self.fail(delta.error)
            return
        self.first_at = self.first_at or time.monotonic()
        if delta.finish_reason:
            self.endings.append(delta)
            self._changed.set()
            if len(self.endings) == len(self.subscriptions):
                self._close_writer()  # The last event leaves with the tail.
        event = self._encoder.event(index, delta)
        if self._encoder.size > self._paid_bytes and not self._pay():
            self._block()
        if not event:
            return
        self._write(event)
        meaning = meaning_of(channel_of(delta.parts[-1])) if delta.parts else None
        subscription = self.subscriptions[index]
        known = subscription.template and subscription.meaning == meaning
        if not (known or delta.finish_reason) and (template := self._encoder.template(index, meaning)):
            subscription.template, subscription.meaning = template, meaning
            subscription.write = self._writer.write if self._writer else None

    def _write(self, data: bytes) -> None:
        if not data:
            return
        self._silent_s = 0.0
        if self._writer:
            self._writer.write(data)
            return
        self._held += data
        self._changed.set()
        self._note_backlog(len(self._held))

    def _note_backlog(self, unsent: int) -> None:
        more = _MAX_UNSENT_BYTES - self._most_unsent
        if unsent > self._most_unsent and more and self._lease.grow(_UNSENT_WEIGHT * more):
            self._most_unsent += more
        if unsent > self._most_unsent:
            self._block()

    def _pay(self) -> bool:
        owed = self._encoder.size - self._paid_bytes
        if owed > 0 and self._lease.grow(owed + _STEP_BYTES):
            self._paid_bytes += owed + _STEP_BYTES
        return self._encoder.size <= self._paid_bytes

    def _block(self) -> None:
        self._pause(True)
        self._changed.set()

    def _pause(self, paused: bool) -> None:
        self._blocked = paused
        for subscription in self.subscriptions:
            subscription.paused = paused

    async def _wait_for_reader(self) -> None:
        give_up_at = time.monotonic() + WAIT_S
        while not (self.error or self._pay()):
            if time.monotonic() > give_up_at:  # Its caller's other streams may all be waiting too.
                self.fail(ErrorInfo.of(self._lease.refusal(self._encoder.size - self._paid_bytes)))
            await asyncio.sleep(_POLL_S)
        while not (self.error or self._can_read_on()):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        self._pause(False)
        for subscription in self.subscriptions:
            if not subscription.done:
                subscription.reattacher.reattach(subscription)

    def _can_read_on(self) -> bool:
        # An attach asked for during another would be put off for seconds.
        return (
            not any(subscription.attaching for subscription in self.subscriptions)
            and self._unsent() < self._most_unsent // 4
        )

    def _unsent(self) -> int:
        transport = self._request.transport
        return transport.get_write_buffer_size() if transport else 0

    async def _tail(self) -> bytes:
        if self.error:  # A stream that merely ended would look like success.
            return self._encoder.error_event(self.error)
        await self._encoder.settle()
        return self._encoder.tail()
