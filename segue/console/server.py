"""Serves the page and its data on loopback.

The console has no login, so other pages in the user's browser are what it guards against. Such a page can send it a
request, which the browser marks as foreign. Or it can point its own host name at 127.0.0.1, which shows in `Host`.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.structs import replace

from segue.console.playground import Playground
from segue.console.watcher import Watcher
from segue.explain import events_of, read_story
from segue_fleet.broker import Broker
from segue_fleet.nats.jetstream import Missing
from segue_fleet.process.health import listen
from segue_schemas.delta import ErrorInfo
from segue_schemas.errors import RequestError, Unavailable, UnknownFormat

HOST, DEFAULT_PORT = "127.0.0.1", 8484
_PAGE = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
"""It allows any port, as a tunnel may end on another."""
_LOOKUPS_AT_ONCE = 4
_STATUSES = {"not_found": 404, "unavailable": 503}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Console:
    def __init__(self, broker: Broker, playground: Playground | None = None) -> None:
        self._broker = broker
        self._playground = playground
        self._watcher = Watcher(broker, playground=playground is not None)
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    @asynccontextmanager
    async def listening(self, port: int, flag: str = "--port") -> AsyncIterator[str]:
        """Gives the page's address."""
        app = web.Application(middlewares=[_guard])
        app.on_response_prepare.append(_add_headers)
        app.add_routes([*_files(), web.get("/api/fleet", self._fleet), web.get("/api/request", self._request)])
        if self._playground:
            app.add_routes([web.post("/api/ask", self._playground.ask), web.post("/api/stop", self._playground.stop)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        port = await listen(runner, HOST, port, flag)
        try:
            yield f"http://{HOST}:{port}/"
        finally:
            await runner.cleanup()

    async def watch(self) -> None:
        """Runs until it is cancelled. The page says so for as long as NATS is away, but a refused login ends it."""
        bus = self._broker.bus
        connecting = asyncio.create_task(bus.connect(patient=True), name="connecting")
        try:
            while not (await asyncio.wait([connecting], timeout=1.0))[0]:
                await self._watcher.refresh()
            connecting.result()
            await self._watcher.run()
        finally:
            connecting.cancel()
            await bus.close()

    async def _fleet(self, _: web.Request) -> web.Response:
        return web.Response(body=self._watcher.json, content_type="application/json")

    async def _request(self, http: web.Request) -> web.Response:
        if self._lookups.locked():
            raise Unavailable("the console is busy with other searches: try again")
        async with self._lookups:
            story = await read_story(self._broker, http.query.get("id", ""))
        if story.error:  # Its message may quote the request.
            story = replace(story, error=ErrorInfo(story.error.code, ""))
        body = msgspec.json.encode({"story": story, "events": events_of(story)})
        return web.Response(body=body, content_type="application/json")


def _files() -> list[web.RouteDef]:
    def route(file: Path) -> web.RouteDef:
        body, path = file.read_bytes(), file.relative_to(_PAGE).as_posix()

        async def send(_: web.Request) -> web.Response:
            return web.Response(body=body, content_type=_TYPES[file.suffix], charset="utf-8")

        return web.get(f"/{path.removesuffix('index.html')}", send)

    return [route(file) for file in _PAGE.rglob("*") if file.suffix in _TYPES]


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    host, site = request.headers.get("Host", ""), request.headers.get("Sec-Fetch-Site", "none")
    if not _LOOPBACK.fullmatch(host):
        return _refusal(403, "the console answers only at 127.0.0.1 and localhost")
    if site not in ("same-origin", "none") or request.headers.get("Origin", f"http://{host}") != f"http://{host}":
        return _refusal(403, "the console takes no request from another site: enter its address in the browser")
    if request.method == "POST" and request.content_type != "application/json":  # No form can send this type.
        return _refusal(415, "the body must be application/json")
    try:
        return await handler(request)
    except Missing:
        return _refusal(404, "no worker or router has started in this namespace")
    except RequestError as error:
        return _refusal(_STATUSES.get(error.code, 400), error.message)
    except (Unavailable, UnknownFormat) as error:
        return _refusal(503, str(error))


def _refusal(status: int, why: str) -> web.Response:
    return web.json_response({"error": why}, status=status)


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
