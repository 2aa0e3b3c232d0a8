"""`/v1/responses`."""

import time
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from segue_fleet.budget import TEXT_WEIGHT, current_lease, reserve
from segue_fleet.operations import Operations
from segue_fleet.tasks import off_loop, persist
from segue_router.apis.blocks import event_number
from segue_router.apis.checking import checked
from segue_router.apis.openai.errors import error_response
from segue_router.apis.openai.tokenizing import reserve_tokens
from segue_router.apis.paging import page, page_of
from segue_router.apis.replies import Json, encode, json_response
from segue_router.apis.responses.body import Earlier, Parsed, parse_body, translate
from segue_router.apis.responses.codex import CompactingEncoder, can_compact
from segue_router.apis.responses.context import previous, resolve_references
from segue_router.apis.responses.items import input_items
from segue_router.apis.responses.keeper import ANY_SIZE, Found, Keeper
from segue_router.apis.responses.wire import ResponseEncoder
from segue_router.http.callers import Caller
from segue_router.http.encoder import Call
from segue_router.http.server import HttpServer
from segue_router.http.transfer import read_body
from segue_router.queueing.admission import Admission
from segue_router.queueing.catalog import Catalog
from segue_schemas.calls import Tokenize
from segue_schemas.chat import ImagePart, ImageUrl, TextPart
from segue_schemas.delta import size_of
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.images import PICTURE_NOTE, images_in, replace_images
from segue_schemas.records import FORMAT
from segue_schemas.request import Request, digest
from segue_schemas.stored import ResponseHead, ResponseInput

_CANCEL_S = 3.0
_ITEM_BYTES = 1024


class ResponsesApi:
    def __init__(
        self, server: HttpServer, admission: Admission, catalog: Catalog, operations: Operations, keeper: Keeper
    ) -> None:
        self._catalog = catalog
        self._server = server
        self._admission = admission
        self._operations = operations
        self._keeper = keeper

    def add_routes(self, app: web.Application) -> None:
        guarded = partial(self._server.guarded, error_response=error_response)
        app.router.add_post("/v1/responses", guarded(self._create))
        app.router.add_get("/v1/responses", guarded(self._list))
        app.router.add_get("/v1/responses/{id}", guarded(self._retrieve))
        app.router.add_get("/v1/responses/{id}/input_items", guarded(self._input_items))
        app.router.add_post("/v1/responses/input_tokens", guarded(self._count_tokens))
        app.router.add_delete("/v1/responses/{id}", guarded(self._delete))
        app.router.add_post("/v1/responses/{id}/cancel", guarded(self._cancel))

    async def translate(self, data: bytes, caller: Caller) -> Call:
        """For a response that is not stored."""
        parsed = await off_loop(len(data), parse_body, data)
        parsed.body.store = parsed.body.background = False
        request, given, _ = await self._read(parsed, len(data), caller)
        return Call(given.id, [request], ResponseEncoder(_head(given)), False, _size(parsed, len(data)))

    async def _create(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        data = await read_body(http)
        parsed = await off_loop(len(data), parse_body, data)
        request, given, stream = await self._read(parsed, len(data), caller)
        after = event_number(caller.resumes_after(stream=stream), "Last-Event-ID")
        store, headers = parsed.body.store, parsed.ignored.headers
        known = await self._lookup(caller, given.id) if caller.keyed else None
        if known and known.given.digest != given.digest:
            raise RequestError("id_conflict", "this Idempotency-Key is in use for a different request")
        if known and known.never_ran:
            await self._keeper.store.remove(known.key)
            known = None
        found = known or Found(caller.owner, _head(given), None)
        kind = CompactingEncoder if stream and not store and can_compact(http, request) else ResponseEncoder
        encoder = kind(found.given, after, ids=caller.keyed)
        if found.deltas:
            return await (self._server.stream_again(http, given.id, encoder, found.deltas) if stream else _body(found))
        size = _size(parsed, len(data))
        if store and not known:
            request, size = await self._admission.with_pictures(request, size)
            await self._keeper.begin(found, await off_loop(size, _with_pictures_of, request, given), size)
        elif known:  # Its first call may have failed half-way.
            await self._keeper.store.open(known.key)
        try:
            call = Call(given.id, [request], encoder, stream, size, headers)
            del data, parsed, request, given  # The call may wait for hours, and its lease will no longer cover these.
            if found.given.background and not stream:
                self._server.note(http, call)
                pool = await self._admission.admit(caller.wrap(call.requests, fresh=False), call.size)
                return json_response(encode(encoder.body()), headers=self._server.note_pool(http, pool) | headers)
            encoder.keep = partial(self._keeper.keep, found) if store else None
            response = await self._server.serve(http, caller, call, lasting=found.given.background)
            if store and not known and not response.prepared and response.status >= 400 and not caller.keyed:
                await self._keeper.store.remove(found.key)  # Its caller has not learnt its id.
            return response
        except RequestError:
            if store and not known:
                await self._keeper.store.remove(found.key)
            raise
        finally:
            if store and encoder.keep and not encoder.settled:
                self._keeper.leave(found)

    async def _read(self, parsed: Parsed, size: int, caller: Caller) -> tuple[Request, ResponseInput, bool]:
        """The checked request, what is stored of it, and whether it streams."""
        body = parsed.body
        earlier = (
            await previous(self._keeper, caller, body.previous_response_id) if body.previous_response_id else Earlier()
        )
        await resolve_references(self._keeper, caller, parsed, size)
        translated = await off_loop(size := _size(parsed, size), translate, parsed, earlier)
        request = await checked(self._admission, self._catalog, translated.request, size, parsed.ignored)
        given = ResponseInput(
            FORMAT,
            id=f"resp_{caller.token}",
            created_at=int(time.time()),
            digest=await off_loop(size, digest, request, request.model or "") if caller.keyed else "",
            background=body.background,
            settings=encode({"model": request.model, **translated.settings}),
            forms=translated.toolbox.forms,
            carries_thoughts=parsed.carries_thoughts,
            messages=translated.messages,
            loaded=translated.toolbox.loaded,
        )
        return replace(request, id=given.id), given, bool(translated.request.stream)

    async def _count_tokens(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        data = await read_body(http)
        parsed = await off_loop(len(data), parse_body, data)
        request, _, _ = await self._read(parsed, len(data), caller)
        await reserve_tokens(current_lease().size // TEXT_WEIGHT)  # The lease also has what the body refers to.
        request, _ = await self._admission.with_pictures(request, _size(parsed, len(data)))
        counted = await self._catalog.ask_tokenizer(request.model or "", Tokenize(request, False), caller.owner)
        answer = {"object": "response.input_tokens", "input_tokens": len(counted.tokens)}
        return json_response(encode(answer), headers=parsed.ignored.headers)

    async def _input_items(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        async def read(name: str) -> ResponseInput | None:
            return await self._keeper.input(name, http.match_info["id"])

        if (given := await caller.find(read)) is None:
            raise _not_found(http.match_info["id"])
        await reserve(_ITEM_BYTES * sum(2 + len(each.tool_calls or ()) for each in given.messages))
        return await page_of(http, await off_loop(ANY_SIZE, input_items, given), 20)

    async def _retrieve(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        found = await self._find(http, caller)
        if http.query.get("stream", "").lower() not in ("true", "1"):
            return await _body(found)
        after = event_number(http.query.get("starting_after", caller.last_event_id), "starting_after")
        encoder = ResponseEncoder(found.given, after, ids=True, at_once=True)
        if found.deltas is None:
            encoder.keep = partial(self._keeper.keep, found)
        return await self._server.stream_again(http, found.given.id, encoder, found.deltas)

    async def _cancel(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        async def ended() -> Found:
            if (found := await self._find(http, caller)).deltas is None:
                raise Unavailable("the cancel is recorded, but the response has not ended yet")
            return found

        if (found := await self._find(http, caller)).deltas is None:
            await self._operations.cancel(found.given.id)
            found = await persist(ended, within_s=_CANCEL_S)
        return await _body(found)

    async def _delete(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        response_id = http.match_info["id"]
        if not await caller.find(partial(self._keeper.delete, response_id=response_id)):
            raise _not_found(response_id)
        return json_response(encode({"id": response_id, "object": "response", "deleted": True}))

    async def _list(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        """OpenAI has no such route. Without it, a caller who has not kept their ids could never free its room."""

        async def describe(name: str, response_id: str) -> Json | None:
            stored_at = await self._keeper.store.stored_at(f"{name}.{response_id}")
            return {"id": response_id, "object": "response", "created_at": stored_at} if stored_at else None

        return await page(http, caller, self._keeper.store.ids, describe, 100)

    async def _lookup(self, caller: Caller, response_id: str) -> Found | None:
        return await caller.find(partial(self._keeper.find, response_id=response_id))

    async def _find(self, http: web.Request, caller: Caller) -> Found:
        if (found := await self._lookup(caller, response_id := http.match_info["id"])) is None:
            raise _not_found(response_id)
        return found


async def _body(found: Found) -> web.StreamResponse:
    encoder = await found.encoder()
    return json_response(await off_loop(size_of(found.deltas or []), lambda: encode(encoder.body())))


def _with_pictures_of(request: Request, given: ResponseInput) -> ResponseInput:
    """A later turn goes on with what this one saw, whatever has become of a picture's URL."""
    seen = (ImagePart(ImageUrl(image.source)) for _, image in images_in(request.messages))
    return replace(given, messages=replace_images(given.messages, lambda _: next(seen, TextPart(PICTURE_NOTE))))


def _size(parsed: Parsed, size: int) -> int:
    return ANY_SIZE if parsed.body.previous_response_id or parsed.references else size


def _head(given: ResponseInput) -> ResponseHead:
    return ResponseHead(**{name: getattr(given, name) for name in ResponseHead.__struct_fields__})


def _not_found(response_id: str) -> RequestError:
    return RequestError("not_found", f"no stored response has the id {response_id!r}")
