"""`/v1/messages`."""

from contextlib import closing
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from segue_fleet.stores.claims import Claims
from segue_fleet.tasks import off_loop
from segue_router.apis.blocks import event_number
from segue_router.apis.bodies import Ignored
from segue_router.apis.checking import checked
from segue_router.apis.messages.body import parse_body
from segue_router.apis.messages.start import Start
from segue_router.apis.messages.wire import MessageEncoder, error_response
from segue_router.apis.openai.tokenizing import reserve_tokens
from segue_router.apis.replies import encode, json_response
from segue_router.http.callers import Caller
from segue_router.http.encoder import Call
from segue_router.http.server import HttpServer
from segue_router.http.transfer import read_body
from segue_router.queueing.admission import Admission
from segue_router.queueing.catalog import Catalog
from segue_schemas.calls import Tokenize
from segue_schemas.request import Request


class MessagesApi:
    def __init__(self, server: HttpServer, admission: Admission, catalog: Catalog, claims: Claims) -> None:
        self._claims = claims
        self._server = server
        self._admission = admission
        self._catalog = catalog

    def add_routes(self, app: web.Application) -> None:
        guarded = partial(self._server.guarded, error_response=error_response)
        app.router.add_post("/v1/messages", guarded(self._create))
        app.router.add_post("/v1/messages/count_tokens", guarded(self._count_tokens))

    async def _create(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        request, stream, size, headers = await self._read(http)
        request = replace(request, id=(call_id := f"msg_{caller.token}"))
        after = event_number(caller.resumes_after(stream=stream), "Last-Event-ID")
        encoder = MessageEncoder(request, after, ids=caller.keyed)
        with closing(Start(self._claims, call_id, encoder)) as start:
            intercept = start.before if stream and after < 0 else None
            call = Call(call_id, [request], encoder, stream, size, headers | {"Request-Id": call_id}, intercept)
            del request  # The call may wait for hours, and the queue will have its prompt.
            return await self._server.serve(http, caller, call)

    async def _count_tokens(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        request, _stream, size, headers = await self._read(http)
        await reserve_tokens(size)
        request, _ = await self._admission.with_pictures(request, size)
        counted = await self._catalog.ask_tokenizer(request.model or "", Tokenize(request, False), caller.owner)
        return json_response(encode({"input_tokens": len(counted.tokens)}), headers=headers)

    async def _read(self, http: web.Request) -> tuple[Request, bool, int, dict[str, str]]:
        data, ignored = await read_body(http), Ignored()
        request = await off_loop(len(data), parse_body, data, ignored)
        stream = bool(request.stream)
        request = await checked(self._admission, self._catalog, request, len(data), ignored)
        return request, stream, len(data), ignored.headers
