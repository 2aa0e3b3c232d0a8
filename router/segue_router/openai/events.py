"""One streamed HTTP response.

Frames are written to the socket from the NATS callback, with no task switch for a token. A client that stops
reading has its frames dropped, and they are fetched again by offset when it reads on.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web

from segue_router.following import Follower
from segue_router.openai.wire import Format, encode, error_body, error_response
from segue_schemas.errors import RequestError
from segue_schemas.frames import ErrorInfo, Frame
from segue_schemas.tasks import wait_for_event

_MAX_UNSENT_BYTES = 128 << 10
_MAX_UNREAD_S = 300.0
_POLL_S = 0.05
_KEEP_ALIVE = b": keep-alive\n"
"""With a blank line after it, the Python SDK would raise once it has seen an event id."""
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_MARK = re.compile(r"([0-9]{1,9})(e?)")


class Cursor:
    """How far the client has got, as an SSE id: tokens for each choice, `e` once it has ended, `u` after usage."""

    def __init__(self, choices: int, last_event_id: str | None) -> None:
        text = last_event_id or ".".join("0" * choices)
        self.past_usage = text.endswith(".u")
        marks = [_MARK.fullmatch(mark) for mark in text.removesuffix(".u").split(".")]
        if len(marks) != choices or None in marks:
            raise RequestError("invalid_request", "`Last-Event-ID` is not an id from this call's stream")
        self.counts = [int(mark[1]) for mark in marks if mark]
        self.ended = [bool(mark[2]) for mark in marks if mark]

    def line(self) -> bytes:
        marks = (f"{count}{'e' * ended}" for count, ended in zip(self.counts, self.ended, strict=True))
        return f"id: {'.'.join(marks)}{'.u' * self.past_usage}\n".encode()


class _Response(web.StreamResponse):
    _send_headers_immediately = False  # They leave in one packet with the first event.


class _Choice:
    """The short cut for a choice's ordinary events. It touches little memory, as that is most of a token's cost."""

    __slots__ = ("overhead", "room", "slow_way", "template", "write")
    write: Callable[[bytes], None]

    def __init__(self, before: bytes, after: bytes, slow_way: Callable[[Frame], None]) -> None:
        self.template = b"%x\r\n" + before.replace(b"%", b"%%") + b"%b" + after + b"\r\n"
        self.overhead = len(before) + len(after)
        self.slow_way = slow_way
        self.room = 0
        """How many bytes may go the short way before `EventStream` looks at the socket again."""

    def deliver(self, frame: Frame) -> None:
        if self.room <= 0 or frame.finish_reason or not frame.text:
            self.slow_way(frame)
            return
        text = encode(frame.text)
        size = self.overhead + len(text)
        self.room -= size
        try:
            self.write(self.template % (size, text))
        except RuntimeError:  # The socket has closed, and the call is about to be cancelled.
            self.room = 0


class EventStream:
    def __init__(self, request: web.Request, shapes: Format, cursor: Cursor, *, keyed: bool, usage: bool) -> None:
        self.followers: list[Follower] = []
        self._request = request
        self._shapes = shapes
        self._cursor = cursor
        self._keyed = keyed
        self._usage = usage
        self._choices: dict[int, _Choice] = {}
        self._endings: dict[int, Frame] = {}
        self._error: ErrorInfo | None = None
        self._changed = asyncio.Event()
        self._transport: asyncio.Transport | None = None
        self._chunked = request.version >= (1, 1)
        self._held: list[bytes] = []
        """Events that come before the headers have left, or wait for the tail."""
        self._held_bytes = self._writes = 0
        self._blocked = False

    def receiver(self, index: int) -> Callable[[Frame], None]:
        choice = self._choices[index] = _Choice(*self._shapes.around_text(index), partial(self._deliver, index))
        return choice.deliver

    def fail(self, error: ErrorInfo) -> None:
        self._error = self._error or error
        self._changed.set()

    async def respond(self, headers: dict[str, str], keep_alive_s: float) -> web.StreamResponse:
        try:
            # The status waits for the first frame, so that a worker's refusal can still be a 400.
            await wait_for_event(self._changed, keep_alive_s)
            if self._error and not self._held:
                return error_response(self._error)
            response = _Response(headers=_HEADERS | headers)
            await response.prepare(self._request)
            async with self._patience_for_reader():
                await response.write(self._take_held() or _KEEP_ALIVE)
            await self._relay_events(keep_alive_s)
        finally:
            self._transport = None
            for choice in self._choices.values():
                choice.room = 0
            self._choices.clear()
        async with self._patience_for_reader():
            await response.write_eof(self._take_held() + self._tail())
        return response

    async def _relay_events(self, keep_alive_s: float) -> None:
        self._transport = self._request.transport
        if self._held:
            self._write(self._take_held())
        while self._error is None and len(self._endings) < len(self.followers):
            self._changed.clear()
            written = self._written()
            if self._blocked:
                await self._wait_for_reader()
            elif not await wait_for_event(self._changed, keep_alive_s / 2) and written == self._written():
                self._write(_KEEP_ALIVE)

    def _written(self) -> tuple[int, int]:
        """Changes with every write."""
        return self._writes, sum(choice.room for choice in self._choices.values())

    def _take_held(self) -> bytes:
        held, self._held, self._held_bytes = self._held, [], 0
        return b"".join(held)

    def _deliver(self, index: int, frame: Frame) -> None:
        cursor = self._cursor
        if frame.error:
            self.fail(frame.error)
            return
        if frame.finish_reason:
            self._endings[index] = frame
            self._changed.set()
            if len(self._endings) == len(self.followers):
                self._transport = None  # The last event leaves with the tail.
            if cursor.ended[index]:
                return
            cursor.ended[index] = True
        elif not frame.text:
            return
        event = self._shapes.event(index, frame.text, frame.finish_reason, first=not cursor.counts[index])
        cursor.counts[index] = frame.offset + len(frame.token_ids)
        self._write(cursor.line() + event if self._keyed else event)
        if self._transport and self._chunked and not self._keyed:
            choice = self._choices[index]
            choice.write, choice.room = self._transport.write, _MAX_UNSENT_BYTES // 4 // len(self._choices)

    def _write(self, data: bytes) -> None:
        transport = self._transport
        if transport is None:
            self._held.append(data)
            self._changed.set()
            unsent = self._held_bytes = self._held_bytes + len(data)
        elif transport.is_closing():
            return
        else:
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
            unsent = transport.get_write_buffer_size()
        self._writes += 1
        if unsent > _MAX_UNSENT_BYTES:
            self._pause(True)
            self._changed.set()

    def _pause(self, paused: bool) -> None:
        self._blocked = paused
        for follower in self.followers:
            follower.paused = paused

    async def _wait_for_reader(self) -> None:
        async with self._patience_for_reader():
            while not (self._error or self._can_read_on()):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
        self._pause(False)
        for follower in self.followers:
            if not follower.done:
                follower.healer.heal(follower)

    def _can_read_on(self) -> bool:
        # An attach asked for during another would be put off for seconds.
        if any(follower.healing for follower in self.followers):
            return False
        return self._transport is None or self._transport.get_write_buffer_size() < _MAX_UNSENT_BYTES // 4

    @asynccontextmanager
    async def _patience_for_reader(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_MAX_UNREAD_S):
                yield
        except TimeoutError:
            if transport := self._request.transport:
                transport.abort()
            raise ConnectionResetError("the client stopped reading") from None

    def _tail(self) -> bytes:
        if self._error:  # A stream that merely ended would look like success.
            return b"event: error\ndata: %b\n\n" % error_body(self._error)
        usage = b""
        if self._usage and not self._cursor.past_usage:
            self._cursor.past_usage = True
            usage = self._shapes.usage_event([frame for _, frame in sorted(self._endings.items())])
            usage = self._cursor.line() + usage if self._keyed else usage
        return usage + b"data: [DONE]\n\n"


class WholeAnswer:
    """The same interface, for a call that is not streamed."""

    def __init__(self, shapes: Format) -> None:
        self.followers: list[Follower] = []
        self._shapes = shapes
        self._frames: dict[int, list[Frame]] = {}
        self._error: ErrorInfo | None = None
        self._over = asyncio.Event()

    def receiver(self, index: int) -> Callable[[Frame], None]:
        return partial(self._deliver, self._frames.setdefault(index, []))

    def fail(self, error: ErrorInfo) -> None:
        self._error = self._error or error
        self._over.set()

    async def respond(self, headers: dict[str, str], keep_alive_s: float) -> web.StreamResponse:
        await self._over.wait()
        if self._error:
            return error_response(self._error)
        texts = ["".join(frame.text for frame in frames) for frames in self._frames.values()]
        body = self._shapes.whole(texts, [frames[-1] for frames in self._frames.values()])
        return web.Response(body=body, content_type="application/json", headers=headers)

    def _deliver(self, frames: list[Frame], frame: Frame) -> None:
        frames.append(frame)
        if frame.error:
            self.fail(frame.error)
        elif all(follower.done for follower in self.followers):
            self._over.set()
