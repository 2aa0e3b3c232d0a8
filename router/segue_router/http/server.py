"""What every API's routes go through: keys, readiness, bodies, and the life of a call."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from segue_fleet.budget import Budget, Lease, current_lease
from segue_router.http.callers import Caller, identify
from segue_router.http.connections import Connections
from segue_router.http.encoder import Call, Encoder, ErrorResponse
from segue_router.http.gate import Gate
from segue_router.http.socket_writer import SocketWriter
from segue_router.http.sse import EventStream
from segue_router.http.transfer import SLICE_BYTES, large_body, send_in_slices
from segue_router.http.visit import Visit, trace_in
from segue_router.http.whole import WholeAnswer
from segue_router.metrics import RouterMetrics
from segue_router.queueing.tenancy import Tenancy
from segue_router.streaming.relay import Relay
from segue_schemas.bodies import INLINE_BYTES, outline_of
from segue_schemas.delta import Delta, ErrorInfo
from segue_schemas.errors import RequestError, Unavailable, UnknownFormat

_CHOICE_BYTES = 4 << 10
_MAX_TICK_S = 2.0
_CLIENT_LEFT = 499
_REQUEST_ID = re.compile(r"[ -~]{1,256}")
Route = Callable[[web.Request, Caller], Awaitable[web.StreamResponse]]


class HttpServer:
    def __init__(
        self,
        relay: Relay,
        budget: Budget,
        metrics: RouterMetrics,
        gate: Gate,
        tenancy: Tenancy,
        keep_alive_s: float,
    ) -> None:
        self._relay = relay
        self._budget = budget
        self.connections = Connections(budget)
        self._metrics = metrics
        self._gate = gate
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
                response = await self._respond(request, route, error_response)
                status = response.status
            except asyncio.CancelledError:
                status = _CLIENT_LEFT
                raise
            finally:
                self.busy.discard(request.protocol)
                self._metrics.responses(status).inc()
                if self._visits:
                    self._visits.pop(id(request)).end(status, _own_id(request).get("X-Request-Id"))
            return response

        return guarded

    async def serve(
        self, http: web.Request, caller: Caller, call: Call, *, lasting: bool = False
    ) -> web.StreamResponse:
        """Queues a call's requests, or joins them, and responds with their answers. A `lasting` one outlives it."""
        lasting = lasting or caller.keyed
        resumes = call.stream and bool(caller.last_event_id)
        answer = EventStream(http, call.encoder, self._due) if call.stream else WholeAnswer(call.encoder)
        lease, choices = current_lease(), len(call.requests)
        await lease.reserve(call.encoder.size + (choices - 1) * (_CHOICE_BYTES + 3 * min(call.size, INLINE_BYTES)))
        self.calls.add(answer)
        try:
            self.note(http, call, answer)
            for index, envelope in enumerate(caller.wrap(call.requests, fresh=not lasting)):
                offset, receiver = call.encoder.offsets[index], answer.receiver(index)
                receiver = call.intercept(receiver) if call.intercept else receiver
                answer.subscriptions.append(
                    self._relay.follow(envelope, offset, receiver, stream=call.stream, lasting=lasting)
                )
            del envelope  # The call may wait for hours, and the queue will have its prompts.
            pool = await self._relay.submit(answer.subscriptions, call.size, resumes=resumes)
            named = self.note_pool(http, pool)
            call.requests[:] = map(outline_of, call.requests)
            self.connections.settle(http, lease, choices * _CHOICE_BYTES + answer.size)
            response = await answer.respond({"X-Request-Id": call.id, **named, **call.headers, **_own_id(http)})
            if not response.prepared:  # A worker's error names its pool too.
                response.headers.update(named)
            return response
        finally:
            self._end(answer)

    async def stream_again(
        self, http: web.Request, request_id: str, encoder: Encoder, kept: list[Delta] | None
    ) -> web.StreamResponse:
        """Streams an answer from its start: the deltas that were `kept`, or else those of a request in the fleet."""
        await current_lease().reserve(encoder.size)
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

    def note_pool(self, http: web.Request, pool: str) -> dict[str, str]:
        """Gives the header that names the pool which a call was queued for."""
        if self._visits:
            self._visits[id(http)].pool = pool
        return {"Segue-Pool": quote(pool, safe="/:@+")}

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

    async def _respond(self, request: web.Request, route: Route, refuse: ErrorResponse) -> web.StreamResponse:
        with self._budget.lease("") as lease:
            try:
                response = await self._answer(request, lease, route, refuse)
                if body := large_body(response):
                    size = len(body) + 3 * min(len(body), SLICE_BYTES)
                    if (lacking := self.connections.settle(request, lease, size)) and not lease.grow(lacking):
                        response, body = refuse(ErrorInfo.of(lease.refusal(lacking))), b""
                if not response.prepared:
                    response.headers.update(_own_id(request))
                return await send_in_slices(request, response, body) if body else response
            finally:
                self.connections.end_call(request)

    async def _answer(
        self, request: web.Request, lease: Lease, route: Route, refuse: ErrorResponse
    ) -> web.StreamResponse:
        visit = self._visits.get(id(request))
        try:
            caller = identify(request, self._tenancy)
            if trace := visit.trace if visit else trace_in(request):
                caller = caller._replace(trace=trace)
            if named := _own_id(request):
                caller = caller._replace(own_id=named["X-Request-Id"])
            if visit:
                visit.caller = caller
            await self._gate.admit(request.protocol)
            lease.caller = caller.name
            self.connections.begin_call(request, lease)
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


def _own_id(request: web.Request) -> dict[str, str]:
    """A caller's own name for its call comes back unchanged."""
    given = request.headers.get("X-Request-Id")
    return {"X-Request-Id": given} if given and _REQUEST_ID.fullmatch(given) else {}
