"""`/v1/embeddings`, `/v1/rerank` and `/v1/score`. A call is queued in parts, as a completion is in choices."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import get_args

from aiohttp import web
from msgspec.structs import replace

from segue_fleet.tasks import off_loop
from segue_router.apis.bodies import Ignored
from segue_router.apis.openai.errors import error_response
from segue_router.apis.pooling.body import Endpoint, parse_body
from segue_router.apis.pooling.wire import PoolingEncoder
from segue_router.http.callers import Caller
from segue_router.http.encoder import Call, Receiver
from segue_router.http.server import HttpServer
from segue_router.http.transfer import read_body
from segue_router.queueing.admission import Admission
from segue_router.queueing.catalog import Catalog
from segue_schemas.delta import Delta, ErrorInfo
from segue_schemas.pooling import CANCELLED, parts_of

_PREFIXES = {"embeddings": "embd", "rerank": "rerank", "score": "score"}
_OTHER_PATHS: dict[str, Endpoint] = {"/rerank": "rerank", "/v2/rerank": "rerank", "/score": "score"}
"""vLLM answers at these too, and Cohere's client calls the second."""
_LIKELY_DIMENSIONS = 1024
"""For the memory of a call whose model no worker has loaded yet."""


class PoolingApi:
    def __init__(self, server: HttpServer, admission: Admission, catalog: Catalog) -> None:
        self._server = server
        self._admission = admission
        self._catalog = catalog

    @property
    def batch_endpoints(self) -> dict[str, Callable[[bytes, Caller], Awaitable[Call]]]:
        """A batch is spread over the workers by its lines, so a line stays whole."""
        return {f"/v1/{name}": partial(self._translate, endpoint=name, most_parts=1) for name in get_args(Endpoint)}

    def add_routes(self, app: web.Application) -> None:
        for path, endpoint in ({f"/v1/{name}": name for name in get_args(Endpoint)} | _OTHER_PATHS).items():
            app.router.add_post(path, self._server.guarded(partial(self._serve, endpoint), error_response))

    async def _serve(self, endpoint: Endpoint, http: web.Request, caller: Caller) -> web.StreamResponse:
        most = self._admission.most_parts(caller.tenant)
        return await self._server.serve(
            http, caller, await self._translate(await read_body(http), caller, endpoint=endpoint, most_parts=most)
        )

    async def _translate(self, data: bytes, caller: Caller, *, endpoint: Endpoint, most_parts: int) -> Call:
        asked = await off_loop(len(data), parse_body, data, endpoint, ignored := Ignored())
        request = await self._admission.check(asked.request, len(data))
        call_id, parts = f"{_PREFIXES[endpoint]}-{caller.token}", parts_of(request, most_parts)
        requests = [replace(each, id=f"{call_id}-{index}" if index else call_id) for index, each in enumerate(parts)]
        dimensions = request.dimensions or (await self._catalog.resolve(request.model)).dimensions or _LIKELY_DIMENSIONS
        encoder = PoolingEncoder(call_id, endpoint, asked._replace(request=request), len(parts), dimensions)
        size = len(data) // len(parts) + (len(request.query) if isinstance(request.query, str) and parts[1:] else 0)
        return Call(call_id, requests, encoder, False, size, ignored.headers, _whole_or_nothing)


def _whole_or_nothing(receiver: Receiver) -> Receiver:
    """A part that was cancelled has no vectors, and the later ones must not move up into its places."""

    def receive(delta: Delta) -> None:
        cancelled = delta.finish_reason == "cancelled"
        receiver(replace(delta, error=ErrorInfo.of(CANCELLED)) if cancelled else delta)

    return receive
