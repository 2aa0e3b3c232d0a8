"""Lets pages from chosen origins call the router. Without this, browsers let none."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

_PREFLIGHT = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    """`*` allows every origin."""
    allowed = {origin.rstrip("/").lower() for origin in origins}

    def is_allowed(request: web.Request) -> bool:
        origin = request.headers.get("Origin", "")
        return origin.isascii() and bool(origin) and not allowed.isdisjoint(("*", origin.lower()))

    @web.middleware
    async def answer_preflights(request: web.Request, handler: Handler) -> web.StreamResponse:
        """A browser sends them without the key."""
        if request.method != "OPTIONS" or not is_allowed(request):
            return await handler(request)
        wanted = request.headers.get("Access-Control-Request-Headers", "")
        headers = wanted if wanted and wanted.isascii() else "Authorization, Content-Type"
        return web.Response(status=204, headers=_PREFLIGHT | {"Access-Control-Allow-Headers": headers})

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if is_allowed(request):
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = "*"

    if allowed:
        app.middlewares.append(answer_preflights)
        app.on_response_prepare.append(add_headers)
