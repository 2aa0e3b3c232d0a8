"""Counts what connections hold against the router's budget.

Anyone can open a connection, and aiohttp buffers its headers, the start of its body and pipelined requests before any
route sees them. While a connection has a call, that memory is the call's. All other connections share one part of the
budget, and when that is full, the group that has the most of it loses its oldest connection. Each caller has two
groups, the light and the heavy, as have all who have not shown a key. So a flood of long heads, or of refused calls
whose bodies are unread, closes no new connection.
"""

import asyncio
import resource
from collections import Counter, defaultdict
from typing import Any, NamedTuple, cast

from aiohttp import StreamReader, web
from aiohttp.streams import EMPTY_PAYLOAD

from segue_fleet.budget import Budget, Lease

_READ_BYTES = 16 << 10
"""aiohttp stops reading a body that nobody takes once it has more than twice this much."""
_CONNECTION_BYTES = 10 << 10
_CALL_BYTES = 32 << 10
_HEAD_WEIGHT, _HEADER_BYTES = 6, 256
"""A header is kept as bytes, and as a string of up to four bytes a character."""
_UNFINISHED_HEAD_BYTES = 128 * _HEADER_BYTES
_UNREAD_BODY_BYTES = 3 * _READ_BYTES
_INFLATING_BYTES = 160 << 10
_LARGEST_REQUEST_BYTES = 128 * 8192 * _HEAD_WEIGHT
_IDLE_PART = 4
_LIGHT_BYTES, _HEAVY_WEIGHT = 32 << 10, 8
_SPARE_DESCRIPTORS = 128
_MOST_PIPELINED = 30
"""At 32 aiohttp stops reading. It would not see the client leave, and the call would keep its caller's room."""


class _Group(NamedTuple):
    caller: str = ""
    heavy: bool = False


class Connection(asyncio.BufferedProtocol):
    """Stands before aiohttp's protocol, to keep each read small and to see how much has been read."""

    def __init__(self, connections: "Connections", handler: web.RequestHandler) -> None:
        self._all = connections
        self.handler = handler
        self._message: object = None
        self._body: StreamReader = EMPTY_PAYLOAD
        self._ahead = self._heads = self._body_bytes = 0
        """The bytes of a head that is still coming, and the memory of whole heads and of a body that is not read."""
        self.caller, self.group = "", _Group()
        """The caller of its last call, and where it is counted while it has no call."""
        self.lease: Lease | None = None
        """That of its call."""
        self.counted = 0

    @property
    def size(self) -> int:
        size = _CONNECTION_BYTES + self._heads + (0 if self._body.at_eof() else self._body_bytes)
        return size + _HEAD_WEIGHT * self._ahead + _UNFINISHED_HEAD_BYTES if self._ahead else size

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.handler.connection_made(transport)
        self._all.add(self.handler, self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.remove(self.handler)
        self.handler.connection_lost(exc)
        self.handler._messages.clear()  # They refer back to it, and would wait for the garbage collector.

    def drop(self) -> None:
        """Frees its memory at once, as the event loop may read a thousand others before it reports the loss."""
        self.transport.abort()
        self.connection_lost(None)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._all.buffer

    def buffer_updated(self, nbytes: int) -> None:
        before = self._body.total_bytes
        self.handler.data_received(bytes(self._all.buffer[:nbytes]))
        self._ahead += max(0, nbytes - (self._body.total_bytes - before))
        if (waiting := self.handler._messages) and waiting[-1][0] is not self._message:
            self._note_requests(waiting)
        if len(waiting) > _MOST_PIPELINED:
            self.drop()
        self._all.recount(self)

    def pause_writing(self) -> None:
        self.handler.pause_writing()
        self._all.recount(self)

    def resume_writing(self) -> None:
        self.handler.resume_writing()

    def _note_requests(self, waiting: Any) -> None:
        message, self._body = waiting[-1]
        heads = _HEAD_WEIGHT * max(0, self._ahead - self._body.total_bytes)
        self._message, self._ahead = message, 0
        if len(waiting) > 1 or self.lease:  # It is pipelined, so the earlier ones are still there.
            heads += self._heads + len(waiting) * (_INFLATING_BYTES + _UNFINISHED_HEAD_BYTES)
            self._heads = min(heads, (len(waiting) + 1) * _LARGEST_REQUEST_BYTES)
        else:
            self._heads = heads + _HEADER_BYTES * len(getattr(message, "raw_headers", ()))
        if getattr(message, "compression", None):
            self._body_bytes = _INFLATING_BYTES
        else:
            self._body_bytes = self._body.total_bytes if self._body.is_eof() else _UNREAD_BODY_BYTES


class Connections:
    def __init__(self, budget: Budget) -> None:
        self.buffer = memoryview(bytearray(_READ_BYTES))
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        self._call_bytes = max(_CALL_BYTES, budget.limit // self._descriptors)
        """A call takes a file descriptor. Where those are scarcer than memory, this shares them out too."""
        self._lease = budget.lease("idle connections")
        self._most_bytes = budget.limit // _IDLE_PART
        self._all: dict[web.RequestHandler, Connection] = {}
        self._idle = defaultdict[_Group, dict[Connection, None]](dict)
        """The oldest first."""
        self._idle_bytes = Counter[_Group]()

    def add(self, handler: web.RequestHandler, connection: Connection) -> None:
        self._all[handler] = connection
        self.recount(connection)

    def remove(self, handler: web.RequestHandler) -> None:
        if connection := self._all.pop(handler, None):
            self._leave_idle(connection)

    def begin_call(self, request: web.Request, lease: Lease) -> None:
        """Raises `RequestError` if the caller has no room for another call."""
        if (connection := self._all.get(request.protocol)) is None:
            raise ConnectionResetError("the client has left")
        self._leave_idle(connection)
        connection.caller = lease.caller
        lease.take(self._call_bytes + (size := connection.size))
        connection.lease, connection.counted = lease, size

    def settle(self, request: web.Request, lease: Lease, kept_bytes: int) -> int:
        """Gives back all of a call's lease but its connection's part and `kept_bytes`. It gives what is lacking."""
        if connection := self._all.get(request.protocol):
            connection.counted = min(connection.counted, connection.size)
            kept_bytes += self._call_bytes + connection.counted
        lease.shrink_to(kept_bytes)
        return kept_bytes - lease.size

    def end_call(self, request: web.Request) -> None:
        if connection := self._all.get(request.protocol):
            if connection.lease:
                connection.lease, connection.counted = None, 0
            self.recount(connection)

    def recount(self, connection: Connection) -> None:
        if connection.transport.is_closing():
            return
        if connection.lease is None:
            self._count_idle(connection)
        elif (more := connection.size - connection.counted) > 0:
            connection.counted += more
            if not connection.lease.grow(more):
                connection.drop()

    def _count_idle(self, connection: Connection) -> None:
        self._leave_idle(connection)
        size = connection.size + 2 * connection.transport.get_write_buffer_size()
        while not (self._has_room_for(size) and self._lease.grow(size)):
            group = max(self._idle_bytes, key=self._weight_of, default=_Group())
            oldest = next(iter(self._idle[group])) if self._idle_bytes[group] > size else connection
            oldest.drop()
            if oldest is connection:
                return
        connection.counted = size
        connection.group = _Group(connection.caller, size > _LIGHT_BYTES)
        self._idle[connection.group][connection] = None
        self._idle_bytes[connection.group] += size

    def _weight_of(self, group: _Group) -> int:
        """A flood may open all its connections before it sends, and is then mostly light while it turns heavy."""
        return self._idle_bytes[group] * (_HEAVY_WEIGHT if group.heavy else 1)

    def _has_room_for(self, size: int) -> bool:
        return self._lease.size + size <= self._most_bytes and len(self._all) <= self._descriptors

    def _leave_idle(self, connection: Connection) -> None:
        if connection.lease is None and connection.counted:
            del self._idle[connection.group][connection]
            self._idle_bytes[connection.group] -= connection.counted
            self._lease.shrink_to(self._lease.size - connection.counted)
            connection.counted = 0


class Runner(web.AppRunner):
    """Gives each connection to `Connections`."""

    def __init__(self, app: web.Application, connections: Connections) -> None:
        super().__init__(app, shutdown_timeout=0.5)
        self._connections = connections

    async def _make_server(self) -> web.Server:
        return _Server(await super()._make_server(), self._connections)


class _Server(web.Server):
    def __init__(self, plain: web.Server, connections: Connections) -> None:
        settings: dict[str, Any] = {"handler_cancellation": True, "access_log": None, "read_bufsize": _READ_BYTES}
        super().__init__(plain.request_handler, request_factory=plain.request_factory, **settings)
        self._counted = connections

    def __call__(self) -> Any:
        return Connection(self._counted, super().__call__())
