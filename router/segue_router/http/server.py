"""What every API's routes go through: keys, readiness, bodies, and the life of a call."""

import asyncio
import hashlib
import hmac
import secrets
from collections.abc import Awaitable, Callable
from contextlib import nullcontext

from aiohttp import web

from segue_router.http.encoder import Encoder, ErrorResponse
from segue_router.http.socket_writer import SocketWriter
from segue_router.http.sse import Cursor, EventStream
from segue_router.http.whole import WholeAnswer
from segue_router.metrics import RouterMetrics
from segue_router.streaming.relay import Relay
from segue_schemas.delta import ErrorInfo
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.request import Request

_BODY_S = 60.0
_MAX_TICK_S = 2.0
_CLIENT_LEFT = 499
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class HttpServer:
    def __init__(
        self,
        relay: Relay,
        metrics: RouterMetrics,
        obstacle: Callable[[], str | None],
        api_keys: tuple[str, ...],
        keep_alive_s: float,
    ) -> None:
        self._relay = relay
        self._metrics = metrics
        self._obstacle = obstacle
        self._key_hashes = [_hash(key) for key in api_keys]
        self._keep_alive_s = keep_alive_s
        self._due: list[SocketWriter] = []
        self.calls: set[EventStream | WholeAnswer] = set()
        self.busy: set[web.RequestHandler] = set()
        """The connections that have a request in progress."""

    def guarded(self, handler: Handler, error_response: ErrorResponse) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            self.busy.add(request.protocol)
            status = 500
            try:
                response = await self._answer(request, handler, error_response)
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

    async def call(
        self,
        http: web.Request,
        call_id: str,
        requests: list[Request],
        encoder: Encoder,
        headers: dict[str, str],
        *,
        stream: bool,
    ) -> web.StreamResponse:
        """Queues checked requests, or joins them, and responds with their answers."""
        keyed = bool(http.headers.get("Idempotency-Key"))
        resume_after = http.headers.get("Last-Event-ID") if stream else None
        if resume_after and not keyed:
            raise RequestError("invalid_request", "`Last-Event-ID` needs the call's `Idempotency-Key`")
        cursor = Cursor(len(requests), resume_after)
        call = EventStream(http, encoder, cursor, self._due, keyed=keyed) if stream else WholeAnswer(encoder)
        self.calls.add(call)
        try:
            for index, (request, offset) in enumerate(zip(requests, cursor.counts, strict=True)):
                receiver = call.receiver(index)
                call.subscriptions.append(self._relay.follow(request, offset, receiver, stream=stream, keyed=keyed))
            for subscription in call.subscriptions:
                await self._relay.submit(subscription)
            return await call.respond({"X-Request-Id": call_id, **headers})
        finally:
            self.calls.discard(call)
            for subscription in call.subscriptions:
                self._relay.leave(subscription)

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

    async def _answer(self, request: web.Request, handler: Handler, refuse: ErrorResponse) -> web.StreamResponse:
        if not self._authorized(request):
            return refuse(ErrorInfo("invalid_api_key", "send a valid API key as `Authorization: Bearer KEY`"))
        if obstacle := self._obstacle():
            return refuse(ErrorInfo("unavailable", f"this router takes no work: {obstacle}"))
        try:
            return await handler(request)
        except RequestError as error:
            return refuse(ErrorInfo.of(error))
        except Unavailable as error:
            return refuse(ErrorInfo("unavailable", str(error)))
        except ConnectionError:
            return web.Response(status=_CLIENT_LEFT)

    def _authorized(self, request: web.Request) -> bool:
        if not self._key_hashes:
            return True
        offered = _hash(_bearer(request))
        return sum(hmac.compare_digest(offered, known) for known in self._key_hashes) > 0


def call_token(request: web.Request) -> str:
    """What makes a call's id unique. A retry with the same `Idempotency-Key` and API key gets the same."""
    key = request.headers.get("Idempotency-Key")
    return _hash(f"{_hash(_bearer(request)).hex()}{key}").hex()[:32] if key else secrets.token_hex(12)


async def read_body(request: web.Request) -> bytes:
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


def _bearer(request: web.Request) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
