"""A TCP proxy on loopback, for cutting one process off from NATS."""

import asyncio
from contextlib import suppress

from segue.local.process import free_port


class Proxy:
    def __init__(self, url, rewrite=lambda data: data):
        """`rewrite` changes what the server sends."""
        self._target = int(url.rpartition(":")[2])
        self._port = free_port()
        self._rewrite = rewrite
        self._writers, self._pumps = [], []
        self.passing = asyncio.Event()
        """While clear, the connection stays open and carries nothing."""
        self.passing.set()
        self.withhold = None
        """When the server sends these bytes, `passing` is cleared and `withheld` is set."""
        self.withheld = asyncio.Event()
        self.lag_s = 0
        self.latency_s = 0
        """Unlike `lag_s`, it delays what passes without holding up what follows."""
        self.bytes_a_s = 0
        """In each direction, for all connections together."""
        self.sent = [0, 0]
        """Up and down."""
        self._wires = [asyncio.Lock(), asyncio.Lock()]
        self.refusing, self.refused = False, 0
        self._greetings, self._silenced = {}, set()
        self.url = f"nats://127.0.0.1:{self._port}"

    async def __aenter__(self):
        await self.open()
        return self

    async def __aexit__(self, *_):
        await self.cut()

    async def open(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self._port)

    async def cut(self):
        self._server.close()
        self.passing.set()
        for writer in self._writers:
            writer.transport.abort()
        await asyncio.gather(*self._pumps)
        self._writers, self._pumps, self._greetings = [], [], {}

    def silence(self, name):
        """From now on, the open connections that have introduced themselves with these bytes carry nothing."""
        self._silenced |= {connection for connection, greeting in self._greetings.items() if name in greeting}

    async def _serve(self, reader, writer):
        if self.refusing:
            self.refused += 1
            writer.close()
            return
        self._pumps.append(asyncio.current_task())
        self._writers.append(writer)
        try:
            up_reader, up_writer = await asyncio.open_connection("127.0.0.1", self._target)
        except ConnectionError:
            writer.close()
            return
        self._writers.append(up_writer)
        await asyncio.gather(
            self._pump(reader, up_writer, bytes, 0, writer), self._pump(up_reader, writer, self._rewrite, 1, writer)
        )

    async def _pump(self, reader, writer, rewrite, way, connection):
        with suppress(ConnectionError):
            while data := await reader.read(1 << (14 if self.bytes_a_s else 16)):
                if way == 0:
                    self._greetings.setdefault(connection, data)
                if connection in self._silenced:
                    continue
                if self.withhold and self.withhold in data and not self.withheld.is_set():
                    self.passing.clear()
                    self.withheld.set()
                await asyncio.sleep(self.lag_s)
                await self.passing.wait()
                self.sent[way] += len(data)
                if rate := self.bytes_a_s:
                    async with self._wires[way]:
                        await asyncio.sleep(len(data) / rate)
                if self.latency_s:
                    asyncio.get_running_loop().call_later(self.latency_s, _write, writer, rewrite(data))
                else:
                    _write(writer, rewrite(data))
        writer.close()


def _write(writer, data):
    if not writer.is_closing():
        writer.write(data)
