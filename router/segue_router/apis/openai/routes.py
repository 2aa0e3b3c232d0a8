"""The HTTP routes."""

import asyncio
import hashlib
import hmac
import secrets
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial

from aiohttp import web

from segue_router.apis.openai.body import choice, parse_body
from segue_router.apis.openai.events import Cursor, EventStream, WholeAnswer
from segue_router.apis.openai.wire import Format, encode, error_response, json_response
from segue_router.http.socket_writer import Outlet
from segue_router.metrics import RouterMetrics
from segue_router.queueing.admission import Admission
from segue_router.queueing.catalog import Catalog
from segue_router.streaming.relay import Relay
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.frames import ErrorInfo
from segue_schemas.records import ModelInfo
from segue_schemas.request import Request

_BODY_S = 60.0
_MAX_TICK_S = 2.0
_CLIENT_LEFT = 499
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class OpenAiApi:
    def __init__(
        self,
        admission: Admission,
        catalog: Catalog,
        relay: Relay,
        metrics: RouterMetrics,
        obstacle: Callable[[], str | None],
        api_keys: tuple[str, ...],
        keep_alive_s: float,
    ) -> None:
        self._admission = admission
        self._catalog = catalog
        self._relay = relay
        self._metrics = metrics
        self._obstacle = obstacle
        self._key_hashes = [_hash(key) for key in api_keys]
        self._keep_alive_s = keep_alive_s
        self._due: list[Outlet] = []
        self.calls: set[EventStream | WholeAnswer] = set()
        self.busy: set[web.RequestHandler] = set()
        """The connections that have a request in progress."""

    def add_routes(self, app: web.Application) -> None:
        app.router.add_post("/v1/chat/completions", self._guarded(partial(self._complete, chat=True)))
        app.router.add_post("/v1/completions", self._guarded(partial(self._complete, chat=False)))
        app.router.add_get("/v1/models", self._guarded(self._models))
        app.router.add_get("/v1/models/{name:.+}", self._guarded(self._model))
        app.router.add_route("*", "/{rest:.*}", self._guarded(self._no_route))

    async def keep_time(self) -> None:
        """One timer serves every stream."""
        period_s = min(self._keep_alive_s / 4, _MAX_TICK_S)
        while True:
            await asyncio.sleep(period_s)
            self._tick(period_s)

    def _tick(self, period_s: float) -> None:
        for call in self.calls:
            if isinstance(call, EventStream):
                call.tick(period_s, self._keep_alive_s)

    def _guarded(self, handler: _Handler) -> _Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            self.busy.add(request.protocol)
            status = 500
            try:
                response = await self._answer(request, handler)
                status = response.status
            except asyncio.CancelledError:
                status = _CLIENT_LEFT
                raise
            finally:
                self.busy.discard(request.protocol)
                self._metrics.responses(status).inc()
            if self._obstacle():  # The client's next call should find another router.
                response.force_close()
            return response

        return guarded

    async def _answer(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        if not self._authorized(request):
            return error_response(ErrorInfo("invalid_api_key", "send a valid API key as `Authorization: Bearer KEY`"))
        if obstacle := self._obstacle():
            return error_response(ErrorInfo("unavailable", f"this router takes no work: {obstacle}"))
        try:
            return await handler(request)
        except RequestError as error:
            return error_response(ErrorInfo.of(error))
        except Unavailable as error:
            return error_response(ErrorInfo("unavailable", str(error)))
        except ConnectionError:
            return web.Response(status=_CLIENT_LEFT)

    def _authorized(self, request: web.Request) -> bool:
        if not self._key_hashes:
            return True
        offered = _hash(_bearer(request))
        return sum(hmac.compare_digest(offered, known) for known in self._key_hashes) > 0

    async def _complete(self, request: web.Request, *, chat: bool) -> web.StreamResponse:
        body = parse_body(await _read(request), chat=chat)
        prompts: list[Request] = []
        for prompt in body.prompts:
            if prompts:
                await asyncio.sleep(0)  # Each check walks the whole schema, and no stream should wait for them all.
            prompts.append(await self._admission.check(prompt))
        key = request.headers.get("Idempotency-Key")
        unique = _hash(f"{_hash(_bearer(request)).hex()}{key}").hex()[:32] if key else secrets.token_hex(12)
        call_id = f"{'chatcmpl' if chat else 'cmpl'}-{unique}"
        resume_after = request.headers.get("Last-Event-ID") if body.stream else None
        if resume_after and not key:
            raise RequestError("invalid_request", "`Last-Event-ID` needs the call's `Idempotency-Key`")
        cursor = Cursor(len(prompts) * body.n, resume_after)
        shapes = Format(call_id, prompts[0].model or "", body.n, chat=chat)
        call = (
            EventStream(request, shapes, cursor, self._due, keyed=bool(key), usage=body.include_usage)
            if body.stream
            else WholeAnswer(shapes)
        )
        self.calls.add(call)
        try:
            for index, offset in enumerate(cursor.counts):
                one = choice(prompts[index // body.n], f"{call_id}-{index}" if index else call_id, index % body.n)
                receiver = call.receiver(index)
                call.legs.append(self._relay.follow(one, offset, receiver, stream=body.stream, keyed=bool(key)))
            for leg in call.legs:
                await self._relay.submit(leg)
            return await call.respond({"X-Request-Id": call_id})
        finally:
            self.calls.discard(call)
            for leg in call.legs:
                self._relay.leave(leg)

    async def _models(self, _: web.Request) -> web.StreamResponse:
        with suppress(Unavailable):
            await self._catalog.refresh()
        return json_response(
            encode({"object": "list", "data": [_card(each) for each in self._catalog.models.values()]})
        )

    async def _model(self, request: web.Request) -> web.StreamResponse:
        return json_response(encode(_card(await self._catalog.resolve(request.match_info["name"]))))

    async def _no_route(self, request: web.Request) -> web.StreamResponse:
        if request.path in ("/v1/chat/completions", "/v1/completions", "/v1/models"):
            return error_response(ErrorInfo("method_not_allowed", f"{request.path} does not take {request.method}"))
        raise RequestError("not_found", f"there is no route {request.method} {request.path}")


async def _read(request: web.Request) -> bytes:
    too_large = f"the body is larger than {request.client_max_size} bytes"
    if (request.content_length or 0) > request.client_max_size:
        raise RequestError("too_large", too_large)
    try:
        async with nullcontext() if request.content.is_eof() else asyncio.timeout(_BODY_S):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise RequestError("too_large", too_large) from None
    except (TimeoutError, web.RequestPayloadError):
        raise RequestError("invalid_request", "the body did not arrive whole") from None


def _card(model: ModelInfo) -> dict[str, object]:
    card = {"id": model.name, "object": "model", "created": model.created, "owned_by": "segue"}
    return {**card, "max_model_len": model.context_length or None}


def _bearer(request: web.Request) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
