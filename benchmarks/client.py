"""The HTTP load client for both systems.

It shares the machine with the servers, so while they are measured it only keeps each read with its time, and looks
for the end of the response. All parsing comes afterwards.
"""

import asyncio
import json
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

from benchmarks.workload import Question

TIME_LIMIT_S = 240.0
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_OK = b"HTTP/1.1 200"


@dataclass(eq=False, slots=True)
class Exchange:
    question: Question
    request: bytes
    sent_at: float = 0.0
    reads: list[bytes] = field(default_factory=list)
    read_times: list[float] = field(default_factory=list)


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport
    _exchange: Exchange

    def __init__(self) -> None:
        self._ended: asyncio.Future[None] | None = None
        self._tail = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, exchange: Exchange) -> asyncio.Future[None]:
        self._exchange, self._tail = exchange, b""
        self._ended = asyncio.get_running_loop().create_future()
        exchange.sent_at = time.perf_counter()
        self.transport.write(exchange.request)
        # Dynamo leaves Nagle's algorithm on, so a delayed ACK would hold its first token back for 40 ms.
        # Linux forgets this option when the socket sends, so it is set after each request.
        if hasattr(socket, "TCP_QUICKACK"):
            self.transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return self._ended

    def data_received(self, data: bytes) -> None:
        exchange = self._exchange
        exchange.read_times.append(time.perf_counter())
        exchange.reads.append(data)
        if not self._tail and not data.startswith(_OK):
            self.transport.close()
        self._tail = data if len(data) >= len(_LAST_CHUNK) else self._tail + data
        if self._tail.endswith(_LAST_CHUNK):
            self._end()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()

    def _end(self) -> None:
        if self._ended and not self._ended.done():
            self._ended.set_result(None)


class HttpClient:
    """One keep-alive connection for each stream."""

    def __init__(self, port: int, questions: Sequence[Question]) -> None:
        self.exchanges = [Exchange(question, _request(question)) for question in questions]
        self._port = port
        self._connections: list[_Connection] = []
        self._asking: set[_Connection] = set()

    async def connect(self, streams: int) -> None:
        self._connections = [await self._open() for _ in range(streams)]

    async def run(self, stagger_s: float = 0.0, time_limit_s: float = TIME_LIMIT_S) -> None:
        """Asks every question, with the streams' starts spread over `stagger_s`. Late answers stay incomplete."""
        waiting = iter(self.exchanges)
        with suppress(TimeoutError):
            async with asyncio.timeout(time_limit_s), asyncio.TaskGroup() as tasks:
                for index, connection in enumerate(self._connections):
                    delay_s = stagger_s * index / len(self._connections)
                    tasks.create_task(self._stream(connection, waiting, delay_s), name=f"stream-{index}")

    async def replay(self, times_s: Sequence[float]) -> None:
        """Asks each question at its time, whether or not the earlier ones have been answered."""

        async def ask(exchange: Exchange) -> None:
            connection = self._connections.pop() if self._connections else await self._open()
            connection = await self._open() if connection.transport.is_closing() else connection
            self._asking.add(connection)
            await connection.send(exchange)
            self._asking.remove(connection)
            self._connections.append(connection)

        began = time.perf_counter()
        with suppress(TimeoutError):
            async with asyncio.timeout(TIME_LIMIT_S), asyncio.TaskGroup() as tasks:
                for exchange, at in zip(self.exchanges, times_s, strict=True):
                    await asyncio.sleep(max(0, began + at - time.perf_counter()))
                    tasks.create_task(ask(exchange))
        for connection in (*self._connections, *self._asking):
            connection.transport.close()

    async def _stream(self, connection: _Connection, waiting: Iterator[Exchange], delay_s: float) -> None:
        try:
            await asyncio.sleep(delay_s)
            for exchange in waiting:
                if connection.transport.is_closing():
                    connection = await self._open()
                await connection.send(exchange)
        finally:
            connection.transport.close()

    async def _open(self) -> _Connection:
        _, connection = await asyncio.get_running_loop().create_connection(_Connection, "127.0.0.1", self._port)
        return connection


def _request(question: Question) -> bytes:
    body = json.dumps(question.fields() | {"stream_options": {"include_usage": True}}).encode()
    head = f"POST {question.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n".encode()
    return b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body)
