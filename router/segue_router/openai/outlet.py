"""Writes response bodies to clients' sockets, which is the largest part of what a router spends on a token."""

import asyncio
import os
from collections.abc import Callable

MAX_UNSENT_BYTES = 128 << 10
_MAX_GATHERED_BYTES = 8 << 10


class Outlets:
    """Gathers writes until the event loop has read what was waiting, so that a backlog costs one write a client."""

    def __init__(self) -> None:
        self._gathered: dict[Outlet, bytes] = {}

    def write(self, outlet: "Outlet", data: bytes) -> None:
        gathered = self._gathered
        if not gathered:
            asyncio.get_running_loop().call_soon(self._send_all)
        data = gathered[outlet] = gathered.get(outlet, b"") + data
        if len(data) > _MAX_GATHERED_BYTES:
            outlet.send(gathered.pop(outlet))

    def take_back(self, outlet: "Outlet") -> bytes:
        """What was written and has not been sent."""
        return self._gathered.pop(outlet, b"")

    def _send_all(self) -> None:
        gathered, self._gathered = self._gathered, {}
        for outlet, data in gathered.items():
            outlet.send(data)


class Outlet:
    """The plain TCP connection of a response whose headers have left."""

    __slots__ = ("_chunked", "_descriptor", "_on_full", "_transport", "used")

    def __init__(self, transport: asyncio.Transport, on_full: Callable[[], None], *, chunked: bool) -> None:
        self._transport = transport
        self._descriptor: int = transport.get_extra_info("socket").fileno()
        self._on_full = on_full
        self._chunked = chunked
        self.used = False
        """Set by each send."""

    def send(self, data: bytes) -> None:
        transport, self.used = self._transport, True
        if transport.is_closing():  # The descriptor may be another client's by now.
            return
        if self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        if not transport.get_write_buffer_size():
            try:  # noqa: SIM105
                data = data[os.write(self._descriptor, data) :]
            except OSError:
                pass  # The socket is full or broken. The transport deals with either.
        if data:
            transport.write(data)
            if transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                self._on_full()
