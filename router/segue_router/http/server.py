"""What every API's routes go through: keys, readiness, bodies, and the life of a call."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from segue_router.http.callers import Caller, identify
from segue_router.http.encoder import Call, Encoder, ErrorResponse
from segue_router.http.socket_writer import SocketWriter
from segue_router.http.sse import EventStream
from segue_router.http.visit import Visit, trace_in
from segue_router.http.whole import WholeAnswer
from segue_router.metrics import RouterMetrics
from segue_router.queueing.admission import Terms
from segue_router.queueing.tenancy import Tenancy
from segue_router.streaming.relay import Relay
from segue_schemas.delta import Delta, ErrorInfo
from segue_schemas.errors import RequestError, Unavailable, UnknownFormat

BODY_S = 60.0
_MAX_TICK_S = 2.0
_CLIENT_LEFT = 499
_REQUEST_ID = re.compile(r"[ -~]{1,256}")
Route = Callable[[web.Request, Caller], Awaitable[web.StreamResponse]]


class HttpServer:
    def __init__(
        self,
        relay: Relay,
        metrics: RouterMetrics,
        obstacle: Callable[[], str | None],
        tenancy: Tenancy,
        keep_alive_s: float,
    ) -> None:
        self._relay = relay
        self._metrics = metrics
        self._obstacle = obstacle
        self._tenancy = tenancy
        self._keep_alive_s = keep_alive_s
        self._visits: dict[int, Visit] = {}
        """By the identity of the HTTP request."""
        self._due: list[SocketWriter] = []
        self.calls: set[EventStream | WholeAnswer] = set()
        self.busy: set[web.RequestHandler] = set()
        """The connections that have a request in progress."""

    def guarded(self, route: Route, error_response: ErrorResponse) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            self.busy.add(request.protocol)
            status = 500
            if self._metrics.tracer or self._metrics.logs_calls:
                self._visits[id(request)] = Visit(request, self._metrics)
            try:
                response = await self._answer(request, route, error_response)
                status = response.status
            except asyncio.CancelledError:
                status = _CLIENT_LEFT
                raise
            finally:
                self.busy.discard(request.protocol)
                self._metrics.responses(status).inc()
                if self._visits:
                    self._visits.pop(id(request)).end(status, _own_id(request).get("X-Request-Id"))
            if self._obstacle():  # The client's next call should find another router.
                response.force_close()
            if not response.prepared:
                response.headers.update(_own_id(request))
            return response

        return guarded

    async def serve(
        self, http: web.Request, caller: Caller, call: Call, *, lasting: bool = False
    ) -> web.StreamResponse:
        """Queues a call's requests, or joins them, and responds with their answers. A `lasting` one outlives it."""
        lasting = lasting or caller.keyed
        resumes = call.stream and bool(caller.last_event_id)
        terms = Terms(caller.owner, not lasting, lasting, resumes, size=call.size, trace=caller.trace)
        answer = EventStream(http, call.encoder, self._due) if call.stream else WholeAnswer(call.encoder)
        self.calls.add(answer)
        try:
            self.note(http, call, answer)
            for index, (request, offset) in enumerate(zip(call.requests, call.encoder.offsets, strict=True)):
                receiver = answer.receiver(index)
                answer.subscriptions.append(self._relay.follow(request, offset, receiver, terms, stream=call.stream))
            await self._relay.submit(answer.subscriptions)
            return await answer.respond({"X-Request-Id": call.id, **call.headers, **_own_id(http)})
        finally:
            self._end(answer)

    async def stream_again(
        self, http: web.Request, request_id: str, encoder: Encoder, kept: list[Delta] | None
    ) -> web.StreamResponse:
        """Streams an answer from its start: the deltas that were `kept`, or else those of a request in the fleet."""
        self.calls.add(answer := EventStream(http, encoder, self._due))
        try:
            answer.subscriptions.append(self._relay.watch(request_id, answer.receiver(0), kept))
            return await answer.respond({"X-Request-Id": request_id, **_own_id(http)})
        finally:
            self._end(answer)

    def note(self, http: web.Request, call: Call, answer: EventStream | WholeAnswer | None = None) -> None:
        if self._visits:
            visit = self._visits[id(http)]
            visit.call, visit.answer = call, answer

    async def keep_time(self) -> None:
        """One timer serves every stream."""
        period_s = min(self._keep_alive_s / 4, _MAX_TICK_S)
        while True:
            await asyncio.sleep(period_s)
            self._tick(period_s)

    def _end(self, answer: EventStream | WholeAnswer) -> None:
        self.calls.discard(answer)
        for subscription in answer.subscriptions:
            self._relay.leave(subscription)

    def _tick(self, period_s: float) -> None:
        for call in self.calls:
            if isinstance(call, EventStream):
                call.tick(period_s, self._keep_alive_s)

    async def _answer(self, request: web.Request, route: Route, refuse: ErrorResponse) -> web.StreamResponse:
        visit = self._visits.get(id(request))
        try:
            caller = identify(request, self._tenancy)
            if trace := visit.trace if visit else trace_in(request):
                caller = caller._replace(trace=trace)
            if visit:
                visit.caller = caller
            if obstacle := self._obstacle():
                raise Unavailable(f"this router takes no work: {obstacle}")
            return await route(request, caller)
        except RequestError as error:
            fault = ErrorInfo.of(error)
        except (Unavailable, UnknownFormat) as error:
            fault = ErrorInfo("unavailable", str(error))
        except ConnectionError:
            return web.Response(status=_CLIENT_LEFT)
        if visit:
            visit.error = fault
        return refuse(fault)


async def read_body(request: web.Request) -> bytes:
    too_large = f"the body is larger than {request.client_max_size} bytes"
    if (request.content_length or 0) > request.client_max_size:
        raise RequestError("too_large", too_large)
    try:
        if request.content.is_eof() and request.content.total_bytes <= request.client_max_size:
            return request.content.read_nowait()
        async with asyncio.timeout(BODY_S):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise RequestError("too_large", too_large) from None
    except (TimeoutError, web.RequestPayloadError):
        raise RequestError("invalid_request", "the body did not arrive whole") from None


def _own_id(request: web.Request) -> dict[str, str]:
    """A caller's own name for its call comes back unchanged."""
    given = request.headers.get("X-Request-Id")
    return {"X-Request-Id": given} if given and _REQUEST_ID.fullmatch(given) else {}
