"""OpenAI's routes: chat, completions and models, and those that vLLM adds."""

import asyncio
from contextlib import suppress
from functools import partial

from aiohttp import web

from segue_fleet.tasks import off_loop
from segue_router.apis.openai.body import choice, parse_body
from segue_router.apis.openai.errors import encode, error_response, json_response
from segue_router.apis.openai.tokenizing import detokenize, tokenize
from segue_router.apis.openai.wire import OpenAiEncoder
from segue_router.http.server import HttpServer, call_token, read_body
from segue_router.queueing.admission import Admission
from segue_router.queueing.catalog import Catalog
from segue_schemas.delta import ErrorInfo
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.records import ModelInfo
from segue_schemas.request import Request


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
        app.router.add_post("/tokenize", guarded(partial(tokenize, self._catalog)))
        app.router.add_post("/detokenize", guarded(partial(detokenize, self._catalog)))
        app.router.add_route("*", "/{rest:.*}", guarded(self._no_route))

    async def _complete(self, request: web.Request, *, chat: bool) -> web.StreamResponse:
        data = await read_body(request)
        body = await off_loop(len(data), parse_body, data, chat)
        call_id = f"{'chatcmpl' if chat else 'cmpl'}-{call_token(request)}"
        requests: list[Request] = []
        for prompt in body.prompts:
            if requests:
                await asyncio.sleep(0)  # Each check walks the whole schema, and no stream should wait for them all.
            checked = await self._admission.check(prompt, len(data))
            for index in range(body.n):
                requests.append(choice(checked, f"{call_id}-{len(requests)}" if requests else call_id, index))
        encoder = OpenAiEncoder(call_id, requests[0].model or "", body.n, chat=chat, usage=body.include_usage)
        return await self._server.call(request, call_id, requests, encoder, body.headers, stream=body.stream)

    async def _models(self, _: web.Request) -> web.StreamResponse:
        with suppress(Unavailable):
            await self._catalog.refresh()
        return json_response(
            encode({"object": "list", "data": [_card(each) for each in self._catalog.models.values()]})
        )

    async def _model(self, request: web.Request) -> web.StreamResponse:
        return json_response(encode(_card(await self._catalog.resolve(request.match_info["name"]))))

    async def _no_route(self, request: web.Request) -> web.StreamResponse:
        if request.path in ("/v1/chat/completions", "/v1/completions", "/v1/models", "/tokenize", "/detokenize"):
            return error_response(ErrorInfo("method_not_allowed", f"{request.path} does not take {request.method}"))
        raise RequestError("not_found", f"there is no route {request.method} {request.path}")


def _card(model: ModelInfo) -> dict[str, object]:
    card = {"id": model.name, "object": "model", "created": model.created, "owned_by": "segue"}
    return {**card, "max_model_len": model.context_length or None}
