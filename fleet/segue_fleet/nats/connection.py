"""One connection to one server: nats-py's client, with a shorter way in and out for messages.

The library does the handshake, TLS, credentials and subscriptions. It would also pass each message through
queues and tasks in either direction, which adds about 4% to a paced token's CPU. This is the only module that relies
on its private names, and the reason why its version is capped.

Its makers' newer client, nats-core 0.2 with nats-jetstream 0.3, does not serve in its place. It needs Python 3.13 and
has no WebSocket transport. A step's append and frames cost as much CPU with it as with nats-py, which is 1.7 times as
much as here. It also keeps its writes 5 ms apart, so appends in a row take 5.6 ms each, and 0.2 ms here.
"""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

import aiohttp
import nats.errors
from msgspec import Struct
from nats.aio.client import Client
from nats.aio.transport import WebSocketTransport
from nkeys import NkeysError  # type: ignore[import-untyped]

from segue_fleet.nats.options import Server
from segue_schemas.errors import SetupError

log = logging.getLogger(__name__)

LINK_ERRORS = (OSError, nats.errors.Error, aiohttp.ClientError, NkeysError, SetupError)

_MAX_UNSENT_BYTES = 64 << 20
# The protocol's -ERR lines have no codes. These two are read here, as nats-py passes them on, and nowhere else.
_LOGIN_REFUSED = "nats: 'Authorization Violation'"
_DENIED = re.compile(r'\'?(permissions violation for (?:publish|subscription)[a-z ]* "([^"]*)"[^\']*)')


class Denial(NamedTuple):
    """The server's word that this user may not use a subject. nats-py has put both fields in lower case."""

    text: str
    subject: str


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
        self.reads = 0

    def data_received(self, data: bytes) -> None:
        self.reads += 1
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
        self.reader = MessageReader(self, receivers)
        self._lines = bytearray()
        self.reset = library.reset

    def data_received(self, data: bytes) -> None:
        self._lines += data

    async def parse(self, data: bytes) -> None:
        self.reader.data_received(data)
        lines, self._lines = self._lines, bytearray()
        await self._library.parse(lines)


class Connection(Client):
    def __init__(self, server: Server | None = None) -> None:
        """Without a `server` it stands for a connection that has yet to be made."""
        super().__init__()
        self.server = server
        self._receivers: dict[str, Receiver] = {}
        self._reader = MessageReader(asyncio.Protocol(), {})
        self.subjects: dict[str, Any] = {}
        self.sent_bytes = 0
        self.lost = asyncio.Event()
        self.on_limits: Callable[[], None] = lambda: None
        self.on_denial: Callable[[Denial], None] = lambda denial: None

    @property
    def server_info(self) -> dict[str, Any]:
        return self._server_info

    @property
    def server_id(self) -> str:
        return str(self._server_info.get("server_id", ""))

    @property
    def peers(self) -> list[Server]:
        """Servers gossip bare addresses, which need this one's scheme and login, and fit no certificate."""
        if self.server is None or self._server_info.get("tls_required"):
            return []
        return [self.server._replace(address=url.netloc) for url in self.discovered_servers]

    @property
    def reads(self) -> int:
        """How often bytes have arrived."""
        return self._reader.reads

    @cached_property
    def _socket(self) -> asyncio.Transport:
        return self._transport._io_writer.transport  # type: ignore[union-attr,no-any-return]

    async def open(self, **settings: Any) -> None:
        """`settings` go to nats-py."""

        async def note_error(error: Exception) -> None:
            log.debug("NATS: %r", error)

        async def note_close() -> None:
            self.lost.set()

        await self.connect(
            str(self.server), allow_reconnect=False, error_cb=note_error, closed_cb=note_close, **settings
        )
        if isinstance(self._transport, WebSocketTransport):
            self._ps = parser = _FrameParser(self._ps, self._receivers)  # type: ignore[assignment]
            self._reader = parser.reader
        await self.sync(2.0)  # An account's own limits come in a second INFO.
        if not self.is_connected:
            raise self.last_error or nats.errors.ConnectionClosedError
        if not isinstance(self._transport, WebSocketTransport) and not self._socket.is_closing():
            self._reader = MessageReader(cast(asyncio.Protocol, self._socket.get_protocol()), self._receivers)
            self._socket.set_protocol(self._reader)

    async def listen(self, subject: str, queue: str, receiver: Receiver) -> None:
        self._receivers[str(self._sid + 1)] = receiver
        self.subjects[subject] = await self.subscribe(subject, queue)

    async def stop_listening(self, subject: str) -> None:
        """Messages that are already on their way still reach the receiver."""
        if subscription := self.subjects.pop(subject, None):
            await subscription.unsubscribe()
            self.ping().add_done_callback(lambda _: self._receivers.pop(str(subscription._id)))

    def send(self, commands: list[bytes]) -> None:
        """Writes at once, after what the library has yet to write. Drops all if the server has stopped reading."""
        if type(self._transport) is WebSocketTransport:  # `isinstance` would go through its abstract base.
            self._send_in_frames(b"".join(commands))
            return
        socket = self._socket
        if self.is_connected and not socket.is_closing() and socket.get_write_buffer_size() < _MAX_UNSENT_BYTES:
            socket.write(data := b"".join(self._pending + commands))
            self._pending, self._pending_data_size = [], 0
            self.sent_bytes += len(data)

    def ping(self) -> asyncio.Future[None]:
        """It is done when the server has read all that was sent. The library's `flush` can overtake its commands."""
        self._pongs.append(pong := asyncio.Future[None]())
        self.send([b"PING\r\n"])
        return pong

    async def sync(self, timeout_s: float) -> None:
        await asyncio.wait([self.ping()], timeout=timeout_s)

    async def hang_up(self) -> None:
        """In any state. After a failed handshake the library would leave its transport open."""
        with suppress(*LINK_ERRORS):
            async with asyncio.timeout(1.0):
                if self.is_connected or self.is_connecting:
                    await self.close()
                elif self._transport:
                    self._transport.close()  # type: ignore[no-untyped-call]
                    await self._transport.wait_closed()  # type: ignore[no-untyped-call]

    def _send_in_frames(self, data: bytes) -> None:
        if self.is_connected and self._flush_queue and self._pending_data_size < _MAX_UNSENT_BYTES:
            self._pending.append(data)
            self._pending_data_size += len(data)
            self.sent_bytes += len(data)
            if self._flush_queue.empty():
                self._flush_queue.put_nowait(asyncio.Future())

    async def _select_next_server(self) -> None:
        """The library would try twice, and then hide the cause behind "no servers available"."""
        self._current_server = self._server_pool[0]
        await self._connect_to_server(self._current_server)

    async def _process_connect_init(self) -> None:
        try:
            await super()._process_connect_init()
        except (TimeoutError, nats.errors.Error) as error:
            if not self._server_info:
                raise ConnectionError("no greeting; a server with `handshake_first` needs --nats-tls-first") from None
            raise SetupError(str(error)) if str(error) == _LOGIN_REFUSED else error from None

    async def _process_err(self, err_msg: str) -> None:
        if denied := _DENIED.match(err_msg):
            self.on_denial(Denial(*denied.groups()))
        else:
            await super()._process_err(err_msg)

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        """The library takes `max_payload` from the first INFO alone, and a larger message ends the connection."""
        await super()._process_info(info, initial_connection)
        self._max_payload = info.get("max_payload", self._max_payload)
        self.on_limits()
