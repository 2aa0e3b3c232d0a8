"""`/v1/batches`."""

from functools import partial
from typing import Any

from aiohttp import web
from msgspec import Struct

from segue_fleet.stores.batches import Batches
from segue_fleet.tasks import off_loop
from segue_router.apis.batches.files import FilesApi, Seconds
from segue_router.apis.batches.lines import ENDPOINTS
from segue_router.apis.bodies import Ignored, read
from segue_router.apis.openai.errors import error_response
from segue_router.apis.paging import page
from segue_router.apis.replies import Json, encode, json_response
from segue_router.apis.responses.body import Metadata
from segue_router.http.callers import Caller
from segue_router.http.server import HttpServer
from segue_router.http.transfer import read_body
from segue_schemas.decoding import decode
from segue_schemas.errors import InvalidField, RequestError
from segue_schemas.stored import BATCH_ID, Batch, window_s

_TIMES = ("created", "in_progress", "completed", "failed", "expired", "cancelling", "cancelled")


class _Expiry(Struct):
    seconds: Seconds
    anchor: str = "created_at"


class _Body(Struct):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Metadata | None = None
    output_expires_after: _Expiry | None = None


class BatchesApi:
    def __init__(self, server: HttpServer, batches: Batches, files: FilesApi) -> None:
        self._server = server
        self._batches = batches
        self._files = files

    def add_routes(self, app: web.Application) -> None:
        guarded = partial(self._server.guarded, error_response=error_response)
        app.router.add_post("/v1/batches", guarded(self._create))
        app.router.add_get("/v1/batches", guarded(self._list))
        app.router.add_get("/v1/batches/{id}", guarded(self._retrieve))
        app.router.add_delete("/v1/batches/{id}", guarded(self._delete))
        app.router.add_post("/v1/batches/{id}/cancel", guarded(self._cancel))

    async def _create(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        data, ignored = await read_body(http), Ignored()
        body = read(await off_loop(len(data), decode, data, dict[str, Any]), _Body, "", ignored)
        if body.endpoint not in ENDPOINTS:
            allowed = ", ".join(ENDPOINTS)
            raise InvalidField.because("endpoint", f"{body.endpoint!r:.80} is not supported, only {allowed}")
        window_s(body.completion_window)
        file = await self._files.find(caller, body.input_file_id)
        keep_s = body.output_expires_after.seconds if body.output_expires_after else None
        batch = await self._batches.create(
            caller.owner, file, body.endpoint, body.completion_window, body.metadata, keep_s
        )
        return json_response(encode(_described(batch)), headers=ignored.headers)

    async def _list(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        async def describe(name: str, batch_id: str) -> Json | None:
            found = await self._batches.read(name, batch_id)
            return _described(found.batch) if found else None

        return await page(http, caller, self._batches.ids, describe, 20)

    async def _retrieve(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        return json_response(encode(_described(await self._find(http, caller))))

    async def _cancel(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        batch = await self._find(http, caller)
        return json_response(encode(_described(await self._batches.cancel(batch.caller, batch.id) or batch)))

    async def _delete(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        if (batch := await self._find(http, caller)).open:
            raise RequestError("invalid_request", "the batch has not ended: cancel it first")
        await self._batches.remove(batch)
        return json_response(encode({"id": batch.id, "object": "batch", "deleted": True}))

    async def _find(self, http: web.Request, caller: Caller) -> Batch:
        batch_id = http.match_info["id"]
        found = (
            await caller.find(partial(self._batches.read, batch_id=batch_id)) if BATCH_ID.fullmatch(batch_id) else None
        )
        if found is None:
            raise RequestError("not_found", f"no batch has the id {batch_id!r}")
        return found.batch


def _described(batch: Batch) -> Json:
    tally = batch.tally
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model or None,
        "input_file_id": batch.input_id,
        "completion_window": batch.completion_window,
        "status": batch.status,
        "errors": {"object": "list", "data": batch.faults} if batch.faults else None,
        "output_file_id": batch.file_id("output") if batch.output.size and not batch.open else None,
        "error_file_id": batch.file_id("errors") if batch.errors.size and not batch.open else None,
        **{f"{name}_at": batch.times.get(name) for name in _TIMES},
        "finalizing_at": batch.times.get("completed"),
        "expires_at": batch.expires_at,
        "request_counts": {"total": batch.total, "completed": tally.completed, "failed": tally.failed},
        "usage": {
            "input_tokens": tally.input_tokens,
            "input_tokens_details": {"cached_tokens": tally.cached_tokens},
            "output_tokens": tally.output_tokens,
            "output_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
            "total_tokens": tally.input_tokens + tally.output_tokens,
        },
        "metadata": batch.metadata,
    }
