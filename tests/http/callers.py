"""Ways to call a router: the makers' SDKs, and a bare socket for what those hide."""

import asyncio
import json
import socket
from collections import defaultdict
from dataclasses import dataclass

import openai

from tests.harness import PATIENCE_S, greedy_tokens, until

KEY, OTHER_KEY = "sk-first", "sk-second"
PROMPT = [300, 301, 302]
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = 8000
"""Enough tokens that a request is still running when a test wants it to be, however slow the machine."""


def greedy(max_tokens, prompt=PROMPT, **fields):
    return {"model": "smol", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0} | fields


def greedy_text(tokenizer, max_tokens, prompt=PROMPT):
    return tokenizer.decode(greedy_tokens(prompt, max_tokens))


async def start(fleet, router=(), worker=(), workers=1):
    """A router and workers, with these flags."""
    return await asyncio.gather(fleet.router(*router), *(fleet.worker(*worker) for _ in range(workers)))


async def read_text(stream, chunks=None):
    """The text of a completion's next chunks. Without a number, of all of them, which must end once."""
    text, reasons = "", []
    async with asyncio.timeout(PATIENCE_S):
        while len(reasons) != chunks and (chunk := await anext(stream, None)):
            text += chunk.choices[0].text
            reasons.append(chunk.choices[0].finish_reason)
    assert reasons == ([None] * chunks if chunks else [*[None] * (len(reasons) - 1), "length"])
    return text


@dataclass
class Event:
    id: str | None
    name: str | None
    data: dict | str


def texts(events):
    """Each choice's text in a completion's events."""
    found = defaultdict(str)
    for event in events:
        for choice in event.data["choices"] if event.data != "[DONE]" else ():
            found[choice["index"]] += choice["text"]
    return [found[index] for index in sorted(found)]


class Connection:
    """An HTTP client that reads only when it is asked to."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.status, self.headers = None, {}
        self._body, self._complete = b"", False

    def send(self, body, headers=None, line="POST /v1/completions HTTP/1.1", *, withhold=0):
        """Sends a request, apart from its last `withhold` bytes, which it returns."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        fields = {"Host": "127.0.0.1", "Authorization": f"Bearer {KEY}", "Content-Length": len(data)} | (headers or {})
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
        self.writer.write(f"{line}\r\n{head}\r\n".encode() + data[: len(data) - withhold])
        self.status, self._body, self._complete = None, b"", False
        return data[len(data) - withhold :]

    def hang_up(self):
        self.writer.transport.abort()

    async def head(self):
        if self.status is None:
            first, *lines = (await _soon(self.reader.readuntil(b"\r\n\r\n"))).decode().strip().split("\r\n")
            self.status = int(first.split()[1])
            self.headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
        return self.status

    async def json(self):
        await self.head()
        return json.loads(await _soon(self.reader.readexactly(int(self.headers["content-length"]))))

    async def error(self):
        return await self.head(), (await self.json())["error"]["code"]

    async def events(self, count=None):
        """The next events of a stream, or all that are left."""
        assert await self.head() == 200, await self.json()
        events = []
        async with asyncio.timeout(PATIENCE_S):
            while len(events) != count and not (self._complete and not self._body):
                *blocks, self._body = self._body.split(b"\n\n", count - len(events) if count else -1)
                events += map(_event, blocks)
                if not blocks:
                    await self._read_chunk()
        return events

    async def keep_alives(self, count):
        await self.head()
        async with asyncio.timeout(PATIENCE_S):
            while self._body.count(b": keep-alive\n") < count:
                await self._read_chunk()

    async def closed(self):
        assert await _soon(self.reader.read()) == b""

    async def _read_chunk(self):
        size = int(await self.reader.readline(), 16)
        self._body += (await self.reader.readexactly(size + 2))[:-2]
        self._complete = not size


class Callers:
    """Makes clients, and closes them when the test ends."""

    def __init__(self, stack):
        self._stack = stack

    def sdk(self, router, **options):
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)  # Loading certificates is slow.
        options = {"api_key": KEY, "max_retries": 0, "timeout": PATIENCE_S, "http_client": http} | options
        sdk = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{router.port}/v1", **options)
        self._stack.push_async_callback(sdk.close)
        return sdk

    def anthropic(self, router, **options):
        import anthropic

        http = anthropic.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        options = {"api_key": KEY, "max_retries": 0, "timeout": PATIENCE_S, "http_client": http} | options
        sdk = anthropic.AsyncAnthropic(base_url=f"http://127.0.0.1:{router.port}", **options)
        self._stack.push_async_callback(sdk.close)
        return sdk

    async def connect(self, router, *, narrow=False):
        """A `narrow` connection has small kernel buffers at both ends, which therefore fill soon."""
        sock = socket.socket()
        if narrow:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32768)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", router.port))
        connection = Connection(*await asyncio.open_connection(sock=sock, limit=4096 if narrow else 65536))
        self._stack.push_async_callback(_close, connection)
        return connection

    async def post(self, router, body, headers=None, **options):
        connection = await self.connect(router)
        connection.send(body, headers, **options)
        return connection


async def until_unready(router):
    async def unready():
        return (await router.get("/readyz"))[0] == 503

    await until(unready)


async def _close(connection):
    connection.hang_up()
    await asyncio.gather(connection.writer.wait_closed(), return_exceptions=True)


async def _soon(awaitable):
    async with asyncio.timeout(PATIENCE_S):
        return await awaitable


def _event(block):
    fields = dict(line.split(": ", 1) for line in block.decode().split("\n"))
    data = fields["data"]
    return Event(fields.get("id"), fields.get("event"), data if data == "[DONE]" else json.loads(data))
