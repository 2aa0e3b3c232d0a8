"""OpenAI's routes: chat, completions and models, and those that vLLM adds."""

import asyncio
from contextlib import suppress
from functools import partial

from aiohttp import web

from segue_fleet.tasks import off_loop
from segue_router.apis.bodies import Ignored
from segue_router.apis.checking import checked
from segue_router.apis.openai.body import choice, parse_body
from segue_router.apis.openai.cursor import Cursor
from segue_router.apis.openai.errors import error_response
from segue_router.apis.openai.tokenizing import detokenize, tokenize
from segue_router.apis.openai.wire import OpenAiEncoder
from segue_router.apis.replies import encode, json_response
from segue_router.http.callers import Caller
from segue_router.http.encoder import Call
from segue_router.http.server import HttpServer
from segue_router.http.transfer import read_body
from segue_router.queueing.admission import Admission
from segue_router.queueing.catalog import Catalog
from segue_schemas.errors import Unavailable
from segue_schemas.records import PoolInfo
from segue_schemas.request import Request
from segue_schemas.routes import Routes


class OpenAiApi:
    def __init__(self, server: HttpServer, admission: Admission, catalog: Catalog) -> None:
        self._server = server
        self._admission = admission
        self._catalog = catalog

    def add_routes(self, app: web.Application) -> None:
        guarded = partial(self._server.guarded, error_response=error_response)
        app.router.add_post("/v1/chat/completions", guarded(partial(self._complete, chat=True)))
        app.router.add_post("/v1/completions", guarded(partial(self._complete, chat=False)))
        app.router.add_get("/v1/models", guarded(self._models))
        app.router.add_get("/v1/models/{name:.+}", guarded(self._model))
        app.router.add_post("/tokenize", guarded(partial(tokenize, self._admission, self._catalog)))
        app.router.add_post("/detokenize", guarded(partial(detokenize, self._catalog)))

    async def translate(self, data: bytes, caller: Caller, *, chat: bool) -> Call:
        prompts, extras, custom = await off_loop(len(data), parse_body, data, ignored := Ignored(), chat)
        stream, usage = bool(prompts[0].stream), bool(extras.stream_options and extras.stream_options.include_usage)
        call_id = f"{'chatcmpl' if chat else 'cmpl'}-{caller.token}"
        requests: list[Request] = []
        for prompt in prompts:
            if requests:
                await asyncio.sleep(0)  # Each check walks the whole schema, and no stream should wait for them all.
            request = await checked(self._admission, self._catalog, prompt, len(data), ignored)
            for index in range(extras.n):
                requests.append(choice(request, f"{call_id}-{len(requests)}" if requests else call_id, index))
        cursor, model = Cursor(len(requests), caller.resumes_after(stream=stream)), requests[0].model or ""
        encoder = OpenAiEncoder(
            call_id, model, extras.n, cursor, chat=chat, usage=usage, ids=caller.keyed, custom=custom
        )
        return Call(call_id, requests, encoder, stream, len(data), ignored.headers)

    async def _complete(self, http: web.Request, caller: Caller, *, chat: bool) -> web.StreamResponse:
        return await self._server.serve(http, caller, await self.translate(await read_body(http), caller, chat=chat))

    async def _models(self, http: web.Request, _: Caller) -> web.StreamResponse:
        with suppress(Unavailable):
            await self._catalog.refresh()
        cards = [_card(each, self._catalog.routes) for each in self._catalog.models.values()]
        return json_response(encode({"object": "list", "data": cards}))

    async def _model(self, http: web.Request, _: Caller) -> web.StreamResponse:
        return json_response(encode(_card(await self._catalog.resolve(http.match_info["name"]), self._catalog.routes)))


def _card(model: PoolInfo, routes: Routes) -> dict[str, object]:
    card = {"id": model.name, "object": "model", "created": model.created, "owned_by": "segue"}
    if adapter := routes.adapters.get(model.name):
        card["parent"] = adapter.pool
    return {**card, "max_model_len": model.context_length or None, "task": model.task if model.vocab_size else None}
