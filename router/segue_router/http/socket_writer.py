"""Writes response bodies to clients' sockets, which is the largest part of what a router spends on a token."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

FEW_UNSENT_BYTES = 4 << 10
_MAX_GATHERED_BYTES = 8 << 10
_chunk_head = lru_cache(maxsize=1024)(b"%x\r\n".__mod__)


class SocketWriter:
    """The plain TCP connection of a response whose headers have left.

    Writes are gathered until the event loop has read what was waiting, so that a backlog costs one send a client.
    They go past the transport, through a descriptor of the writer's own: the transport's may be closed and given to
    another client at any time.
    """

    __slots__ = ("_backed_up", "_chunked", "_due", "_gathered", "_on_backlog", "_socket", "_transport", "used")

    def __init__(
        self,
        transport: asyncio.Transport,
        due: list["SocketWriter"],
        on_backlog: Callable[[int], None],
        *,
        chunked: bool,
    ) -> None:
        """`due` is shared by all writers, and lists those that have gathered something.

        `on_backlog` is told how many bytes wait in the transport, whenever those are more than a few.
        """
        self._transport = transport
        self._due = due
        self._on_backlog = on_backlog
        self._chunked = chunked
        self._gathered = b""
        self._backed_up = True
        """The transport may hold bytes, which nothing may overtake."""
        self._socket: socket.SocketType | None = None
        with suppress(OSError):  # With no descriptor to spare, the transport does all the writing.
            self._socket = socket.SocketType(fileno=socket.dup(transport.get_extra_info("socket").fileno()))
        self.used = False
        """Set by each send."""

    def write(self, data: bytes) -> None:
        if self._gathered:
            self._gathered += data
            if len(self._gathered) > _MAX_GATHERED_BYTES:
                self._send()
            return
        if not self._due:
            asyncio.get_running_loop().call_soon(self._send_due)
        self._due.append(self)
        self._gathered = data

    def close(self) -> bytes:
        """Gives what was written and has not been sent."""
        if self._socket:
            self._socket.close()
        unsent, self._gathered = self._gathered, b""
        return unsent

    def _send_due(self) -> None:
        due = self._due.copy()
        self._due.clear()
        for writer in due:
            writer._send()

    def _send(self) -> None:
        data = self._gathered
        if not data:
            return
        self._gathered, self.used = b"", True
        if self._chunked:
            data = _chunk_head(len(data)) + data + b"\r\n"
        if self._socket and not (self._backed_up and self._transport.get_write_buffer_size()):
            self._backed_up = False
            try:  # noqa: SIM105
                data = data[self._socket.send(data) :]
            except OSError:
                pass  # The socket is full or broken. The transport deals with either.
        if data and not self._transport.is_closing():
            self._backed_up = True
            self._transport.write(data)
            if (unsent := self._transport.get_write_buffer_size()) > FEW_UNSENT_BYTES:
                self._on_backlog(unsent)
