"""One connection to one server: nats-py's client, with a shorter way in and out for messages.

The library does the handshake, TLS, credentials, subscriptions and pings. It would also pass each message through
queues and tasks in either direction, which costs a worker more than the rest of an engine step. This is the only
module that relies on its private names, and the reason why its version is capped.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

from msgspec import Struct
from nats.aio.client import Client
from nats.aio.transport import WebSocketTransport

log = logging.getLogger(__name__)

_MAX_UNSENT_BYTES = 64 << 20


class Message(Struct, frozen=True, gc=False):
    subject: str
    reply: str
    data: bytes
    headers: bytes | None = None

    @property
    def status(self) -> bytes:
        """The code of a message from the server itself, such as 503 for "no responders"."""
        return self.headers[9:12] if self.headers and self.headers.startswith(b"NATS/1.0 ") else b""


Receiver = Callable[[Message], None]


def encode_publish(subject: str, data: bytes, reply: str, headers: dict[str, str] | None) -> bytes:
    """Subjects and headers must be the fleet's own, or have passed `Subjects.check_reply`."""
    if headers is None:
        return b"%b%b\r\n" % (f"PUB {subject} {reply} {len(data)}\r\n".encode(), data)
    block = "NATS/1.0\r\n"
    for name, value in headers.items():
        block += f"{name}: {value}\r\n"
    size = len(block) + 2
    return b"%b%b\r\n" % (f"HPUB {subject} {reply} {size} {size + len(data)}\r\n{block}\r\n".encode(), data)


class MessageReader(asyncio.Protocol):
    """Stands before the library's protocol. It calls receivers with messages, and passes every other line on."""

    def __init__(self, library: asyncio.Protocol, receivers: dict[str, Receiver]) -> None:
        """`receivers` are by subscription id."""
        self._library = library
        self._receivers = receivers
        self._unread = bytearray()
        self._needed = 0

    def data_received(self, data: bytes) -> None:
        if self._needed:
            self._unread += data
            if len(self._unread) < self._needed:
                return
            data, self._unread, self._needed = bytes(self._unread), bytearray(), 0
        at = 0
        while at < len(data):
            end = self._read_one(data, at)
            if end > len(data):
                self._unread += data[at:]
                self._needed = end - at
            at = end

    def eof_received(self) -> bool | None:
        return self._library.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._library.connection_lost(exc)

    def pause_writing(self) -> None:
        self._library.pause_writing()

    def resume_writing(self) -> None:
        self._library.resume_writing()

    def _read_one(self, data: bytes, at: int) -> int:
        """Where the line or message that starts `at` ends. Beyond `data`, if it is not all there."""
        start = data.find(b"\n", at) + 1
        if not start:
            return len(data) + 1
        # The server passes on subjects that are not UTF-8, and those that hold other white space than blanks.
        verb, *words = data[at : start - 2].decode(errors="replace").split(" ")
        if verb != "MSG" and verb != "HMSG":
            self._library.data_received(data[at:start])
            return start
        end = start + int(words.pop())
        if end + 2 <= len(data):
            body = start + int(words.pop()) if verb == "HMSG" else start
            message = Message(words[0], words[2] if len(words) > 2 else "", data[body:end], data[start:body] or None)
            try:
                self._receivers[words[1]](message)
            except Exception:
                log.exception("could not handle a message on %r", message.subject)
        return end + 2


class _FrameParser(asyncio.Protocol):
    """Puts a `MessageReader` before the library's parser, as a WebSocket has no protocol to stand before."""

    def __init__(self, library: Any, receivers: dict[str, Receiver]) -> None:
        self._library = library
        self._reader = MessageReader(self, receivers)
        self._lines = bytearray()
        self.reset = library.reset

    def data_received(self, data: bytes) -> None:
        self._lines += data

    async def parse(self, data: bytes) -> None:
        self._reader.data_received(data)
        lines, self._lines = self._lines, bytearray()
        await self._library.parse(lines)


class Connection(Client):
    def __init__(self) -> None:
        super().__init__()
        self._receivers: dict[str, Receiver] = {}
        self.subjects: dict[str, Any] = {}
        self.on_limits: Callable[[], None] = lambda: None

    @property
    def server_info(self) -> dict[str, Any]:
        return self._server_info

    @cached_property
    def _socket(self) -> asyncio.Transport:
        return self._transport._io_writer.transport  # type: ignore[union-attr,no-any-return]

    async def listen(self, subject: str, queue: str, receiver: Receiver) -> None:
        if not self._receivers and isinstance(self._transport, WebSocketTransport):
            self._ps = _FrameParser(self._ps, self._receivers)  # type: ignore[assignment]
        elif not self._receivers and not self._socket.is_closing():
            library = cast(asyncio.Protocol, self._socket.get_protocol())
            self._socket.set_protocol(MessageReader(library, self._receivers))
        self._receivers[str(self._sid + 1)] = receiver
        self.subjects[subject] = await self.subscribe(subject, queue)

    async def stop_listening(self, subject: str) -> None:
        """Messages that are already on their way still reach the receiver."""
        await self.subjects.pop(subject).unsubscribe()

    def send(self, commands: list[bytes]) -> None:
        """Writes at once, after what the library has yet to write. Drops all if the server has stopped reading."""
        if type(self._transport) is WebSocketTransport:  # `isinstance` would go through its abstract base.
            self._send_in_frames(b"".join(commands))
            return
        socket = self._socket
        if self.is_connected and not socket.is_closing() and socket.get_write_buffer_size() < _MAX_UNSENT_BYTES:
            socket.write(b"".join(self._pending + commands))
            self._pending, self._pending_data_size = [], 0

    async def sync(self, timeout_s: float) -> None:
        """Waits until the server has read all that was sent. The library's `flush` can overtake its own commands."""
        self._pongs.append(pong := asyncio.Future[None]())
        self.send([b"PING\r\n"])
        await asyncio.wait([pong], timeout=timeout_s)

    async def hang_up(self) -> None:
        """In any state. After a failed handshake the library would leave its transport open."""
        if self.is_connected or self.is_connecting:
            await self.close()
        elif self._transport:
            self._transport.close()  # type: ignore[no-untyped-call]
            await self._transport.wait_closed()  # type: ignore[no-untyped-call]

    def _send_in_frames(self, data: bytes) -> None:
        if self.is_connected and self._flush_queue and self._pending_data_size < _MAX_UNSENT_BYTES:
            self._pending.append(data)
            self._pending_data_size += len(data)
            if self._flush_queue.empty():
                self._flush_queue.put_nowait(asyncio.Future())

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        """The library takes `max_payload` from the first INFO alone, and a larger message ends the connection."""
        await super()._process_info(info, initial_connection)
        self._max_payload = info.get("max_payload", self._max_payload)
        self.on_limits()
