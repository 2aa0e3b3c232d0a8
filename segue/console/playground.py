"""The prompt box of `segue up`, and its buttons. No other console can send a request or stop a worker."""

import secrets
import signal
import socket
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from segue import Client
from segue.local.process import Process
from segue_fleet.broker import Broker
from segue_schemas.decoding import decode
from segue_schemas.errors import RequestError, SetupError
from segue_schemas.request import RequestId

_MAX_TOKENS = 1024
_SIGNALS = {"drain": signal.SIGTERM, "kill": signal.SIGKILL}


class _Ask(Struct):
    prompt: Annotated[str, Meta(min_length=1)]
    raw: bool = False


class _Stop(Struct):
    id: RequestId
    how: Literal["drain", "kill"]


class Playground:
    def __init__(self, broker: Broker, url: str, workers: Sequence[Process]) -> None:
        """`workers` are the only processes that it will signal."""
        self._broker = broker
        self._url = url
        self._workers = workers

    async def ask(self, http: web.Request) -> web.StreamResponse:
        """Streams lines of JSON: the request's id, each piece of text, and an error if there is one."""
        ask, request_id = decode(await http.read(), _Ask), f"console-{secrets.token_hex(6)}"
        prompt, messages = (ask.prompt, None) if ask.raw else (None, [{"role": "user", "content": ask.prompt}])
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(http)

        async def send(**line: object) -> None:
            await response.write(msgspec.json.encode(line) + b"\n")

        with suppress(ConnectionError):
            try:
                async with Client(self._url, namespace=self._broker.subjects.namespace) as client:
                    frames = client.stream(
                        prompt, messages=messages, id=request_id, max_tokens=_MAX_TOKENS, clamp_max_tokens=True
                    )
                    ended = False
                    try:
                        async with aclosing(frames):
                            await send(id=request_id)
                            async for frame in frames:
                                ended = bool(frame.finish_reason)
                                await send(offset=frame.offset, text=frame.text)
                    finally:
                        if not ended:  # A request with an id would otherwise outlive the page.
                            await client.cancel(request_id)
            except (RequestError, SetupError) as error:
                await send(error=str(error))
        return response

    async def stop(self, http: web.Request) -> web.Response:
        """Drains or kills the worker that runs a request."""
        stop = decode(await http.read(), _Stop)
        stored = await self._broker.claims.read(stop.id)
        if stored is None or stored.claim.state != "running":
            raise RequestError("not_found", "no worker is answering just now")
        owner = stored.claim.owner
        places = [
            (each.host, each.pid, each.port) for each in await self._broker.registry.workers() if each.id == owner
        ]
        for process in self._workers:
            if (socket.gethostname(), process.pid, process.port) in places:
                process.signal(_SIGNALS[stop.how])
                return web.json_response({"worker": owner})
        raise RequestError("invalid_request", f"{owner} is not one of the workers that this `segue up` runs")
