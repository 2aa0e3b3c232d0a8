"""One connection to one server: nats-py's client, with a shorter way in and out for messages.

The library does the handshake, TLS, credentials, pings and parsing. It would also pass each message through a queue
and a task in either direction, which costs a worker more than the rest of an engine step. This is the only module
that relies on its private names, and the reason why its version is capped.
"""

import logging
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from nats.aio.client import Client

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


def encode_publish(subject: str, data: bytes, reply: str, headers: dict[str, str] | None) -> bytes:
    """Subjects and headers must be the fleet's own, or have passed `Subjects.check_reply`."""
    address = f"{subject} {reply}".encode()
    if headers is None:
        return b"PUB %b %d\r\n%b\r\n" % (address, len(data), data)
    block = "".join(["NATS/1.0\r\n", *(f"{name}: {value}\r\n" for name, value in headers.items()), "\r\n"]).encode()
    return b"HPUB %b %d %d\r\n%b%b\r\n" % (address, len(block), len(block) + len(data), block, data)


class Connection(Client):
    def __init__(self) -> None:
        super().__init__()
        self._receivers: dict[int, Callable[[Message], None]] = {}
        self.subjects: dict[str, Any] = {}

    @property
    def server_info(self) -> dict[str, Any]:
        return self._server_info

    async def listen(self, subject: str, queue: str, receiver: Callable[[Message], None]) -> None:
        self._receivers[self._sid + 1] = receiver
        self.subjects[subject] = await self.subscribe(subject, queue)

    async def stop_listening(self, subject: str) -> None:
        """Messages that are already on their way still reach the receiver."""
        await self.subjects.pop(subject).unsubscribe()

    def send(self, commands: list[bytes]) -> None:
        """Writes at once, after what the library has yet to write. Drops all if the server has stopped reading."""
        socket = self._transport._io_writer.transport  # type: ignore[union-attr]
        if self.is_connected and not socket.is_closing() and socket.get_write_buffer_size() < _MAX_UNSENT_BYTES:
            socket.write(b"".join(self._pending + commands))
            self._pending, self._pending_data_size = [], 0

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        # The server passes on subjects that are not UTF-8, and an exception here would end the read loop.
        try:
            self._receivers[sid](
                Message(subject.decode(errors="replace"), reply.decode(errors="replace"), data, headers)
            )
        except Exception:
            log.exception("could not handle a message on %r", subject)
