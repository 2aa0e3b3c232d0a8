"""`/v1/responses`."""

import time
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from segue_fleet.operations import Operations
from segue_fleet.tasks import off_loop, persist
from segue_router.apis.blocks import event_number
from segue_router.apis.openai.errors import error_response
from segue_router.apis.paging import page
from segue_router.apis.replies import Json, encode, json_response
from segue_router.apis.responses.body import Parsed, parse_body, translate
from segue_router.apis.responses.keeper import Found, Keeper
from segue_router.apis.responses.wire import ResponseEncoder, response_of
from segue_router.http.callers import Caller
from segue_router.http.encoder import Call
from segue_router.http.server import HttpServer, read_body
from segue_router.queueing.admission import Admission
from segue_router.queueing.packing import wrap
from segue_schemas.chat import Message
from segue_schemas.delta import size_of
from segue_schemas.errors import InvalidField, RequestError, Unavailable
from segue_schemas.records import FORMAT
from segue_schemas.request import Request, digest
from segue_schemas.stored import ResponseInput

_MOST_REFERRED = 256
_CANCEL_S = 3.0
_ANY_SIZE = 1 << 30


class ResponsesApi:
    def __init__(self, server: HttpServer, admission: Admission, operations: Operations, keeper: Keeper) -> None:
        self._server = server
        self._admission = admission
        self._operations = operations
        self._keeper = keeper

    def add_routes(self, app: web.Application) -> None:
        guarded = partial(self._server.guarded, error_response=error_response)
        app.router.add_post("/v1/responses", guarded(self._create))
        app.router.add_get("/v1/responses", guarded(self._list))
        app.router.add_get("/v1/responses/{id}", guarded(self._retrieve))
        app.router.add_delete("/v1/responses/{id}", guarded(self._delete))
        app.router.add_post("/v1/responses/{id}/cancel", guarded(self._cancel))

    async def translate(self, data: bytes, caller: Caller) -> Call:
        """For a response that is not stored."""
        parsed = await off_loop(len(data), parse_body, data)
        parsed.body.store = parsed.body.background = False
        request, given, _ = await self._read(parsed, len(data), caller)
        return Call(given.id, [request], ResponseEncoder(given), False, _size(parsed, data))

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
        found = known or Found(caller.owner, given, None)
        encoder = ResponseEncoder(found.given, after, ids=caller.keyed)
        if found.deltas:
            return await (self._server.stream_again(http, given.id, encoder, found.deltas) if stream else _body(found))
        if store and not known:
            await self._keeper.begin(found, _size(parsed, data))
        elif known:  # Its first call may have failed half-way.
            await self._keeper.store.open(known.key)
        try:
            call = Call(given.id, [request], encoder, stream, _size(parsed, data), headers)
            if found.given.background and not stream:
                self._server.note(http, call)
                await self._admission.admit(wrap([request], caller.owner, fresh=False, trace=caller.trace), call.size)
                return json_response(encode(encoder.body()), headers=headers)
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
        before, output = list[Message](), list[Json]()
        if previous_id := parsed.body.previous_response_id:
            previous = await self._ended(caller, previous_id, "previous_response_id")
            before, output = previous.given.messages, (await previous.encoder()).body()["output"]
        await self._resolve_references(parsed, caller)
        size = _ANY_SIZE if previous_id else size
        translated = await off_loop(size, translate, parsed, before, output)
        request = replace(await self._admission.check(translated.request, size), id=f"resp_{caller.token}")
        essence = await off_loop(size, digest, request, request.model or "") if caller.keyed else ""
        settings, now = encode({"model": request.model, **translated.settings}), int(time.time())
        given = ResponseInput(FORMAT, f"resp_{caller.token}", now, essence, parsed.body.background, settings, [])
        return request, replace(given, messages=translated.messages), bool(translated.request.stream)

    async def _resolve_references(self, parsed: Parsed, caller: Caller) -> None:
        outputs: dict[str, list[Json]] = {}
        for index, item_id in parsed.references.items():
            if (response_id := response_of(item_id)) not in outputs:
                if len(outputs) == _MOST_REFERRED:
                    raise InvalidField("input", f"may refer to {_MOST_REFERRED} responses at most")
                found = await self._ended(caller, response_id, f"input[{index}].id")
                outputs[response_id] = (await found.encoder()).body()["output"]
            if not (items := [each for each in outputs[response_id] if each["id"] == item_id]):
                raise InvalidField.because(f"input[{index}].id", "its response has no such item")
            parsed.items[index] = items[0]

    async def _ended(self, caller: Caller, response_id: str, field: str) -> Found:
        found = await self._lookup(caller, response_id)
        if found is None:
            error = InvalidField.because(field, f"{response_id!r} is not stored, or has expired")
            error.reason = "previous_response_not_found"
            raise error
        if found.deltas is None:
            raise InvalidField.because(field, "that response has not ended yet")
        return found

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
        found = await self._find(http, caller)
        if found.deltas is None:
            await self._operations.cancel(found.given.id)
        await self._keeper.store.remove(found.key)
        return json_response(encode({"id": found.given.id, "object": "response", "deleted": True}))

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
            raise RequestError("not_found", f"no stored response has the id {response_id!r}")
        return found


async def _body(found: Found) -> web.StreamResponse:
    encoder = await found.encoder()
    return json_response(await off_loop(size_of(found.deltas or []), lambda: encode(encoder.body())))


def _size(parsed: Parsed, data: bytes) -> int:
    return _ANY_SIZE if parsed.body.previous_response_id or parsed.references else len(data)
