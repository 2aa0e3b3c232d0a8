"""`/v1/files`. Uploads and downloads pass through in chunks."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Annotated

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError
from msgspec import Meta

from segue_fleet.budget import reserve
from segue_fleet.stores.blobs import Blob
from segue_fleet.stores.files import Files
from segue_fleet.stores.objects import CHUNKS_AT_ONCE
from segue_router.apis.openai.errors import error_response
from segue_router.apis.paging import page
from segue_router.apis.replies import Json, encode, json_response
from segue_router.http.callers import Caller
from segue_router.http.server import HttpServer
from segue_router.http.transfer import BODY_S, UNREAD_S
from segue_schemas.decoding import convert
from segue_schemas.errors import InvalidField, RequestError, Unavailable
from segue_schemas.records import FORMAT
from segue_schemas.stored import File

Seconds = Annotated[int, Meta(ge=1, le=10**9)]
_ID = re.compile(r"file-[0-9a-z]{1,64}")
_MOST_FIELDS = 16
_READ_BYTES = 64 << 10
_MAX_NAME_CHARS = 255
_CHUNK_WEIGHT = 3
"""How many copies of a chunk there are between the socket and NATS."""


class FilesApi:
    def __init__(self, server: HttpServer, files: Files) -> None:
        self._server = server
        self._files = files

    def add_routes(self, app: web.Application) -> None:
        guarded = partial(self._server.guarded, error_response=error_response)
        app.router.add_post("/v1/files", guarded(self._upload))
        app.router.add_get("/v1/files", guarded(self._list))
        app.router.add_get("/v1/files/{id}", guarded(self._retrieve))
        app.router.add_get("/v1/files/{id}/content", guarded(self._download))
        app.router.add_delete("/v1/files/{id}", guarded(self._delete))

    async def find(self, caller: Caller, file_id: str) -> File:
        file = await caller.find(partial(self._files.get, file_id=file_id)) if _ID.fullmatch(file_id) else None
        if file is None:
            raise RequestError("not_found", f"no file has the id {file_id!r}")
        return file

    async def _upload(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        if http.content_type != "multipart/form-data":
            raise RequestError("invalid_request", "send the `file` and its `purpose` as multipart/form-data", "file")
        await self._reserve_chunks(None if "Content-Encoding" in http.headers else http.content_length)
        blob = self._files.new_blob(caller.owner)
        try:
            file = await self._read_form(http, blob)
            await blob.lease()
            await self._files.add(caller.name, file)
            await blob.keep(file.expires_at or 0)
        except BaseException:
            with suppress(Unavailable):
                await self._files.remove(caller.name, blob.key)
            raise
        return json_response(encode(_described(file)))

    async def _read_form(self, http: web.Request, blob: Blob) -> File:
        fields, content, name = dict[str, str](), None, ""
        async for part in _parts(http):
            if part.name == "file" and content is None:
                content, name = await self._files.upload(blob, _chunks(part)), part.filename or "input.jsonl"
            else:
                fields[part.name or ""] = (await anext(_chunks(part), b"")).decode(errors="replace")
        if content is None:
            raise InvalidField("file", "is required")
        if (purpose := fields.get("purpose")) != "batch":
            raise InvalidField("purpose", f"is {purpose!r:.80}, but only `batch` is supported")
        now, seconds = int(self._files.now()), fields.get("expires_after[seconds]")
        expires_at = None if seconds is None else now + convert(seconds, Seconds, at="expires_after.seconds", lax=True)
        name = name[:_MAX_NAME_CHARS].encode(errors="replace").decode()
        return File(FORMAT, blob.key, now, name, "batch", content, expires_at)

    async def _list(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        async def read(name: str, file_id: str) -> Json | None:
            file = await self._files.get(name, file_id)
            return _described(file) if file and http.query.get("purpose", file.purpose) == file.purpose else None

        return await page(http, caller, self._files.ids, read, 10_000)

    async def _retrieve(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        return json_response(encode(_described(await self.find(caller, http.match_info["id"]))))

    async def _download(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        file = await self.find(caller, http.match_info["id"])
        await self._reserve_chunks(file.content.size)
        chunks = self._files.read(file.content)
        chunk, response = await anext(chunks, b""), web.StreamResponse()
        response.content_type, response.content_length = "application/octet-stream", file.content.size
        await response.prepare(http)
        try:
            while chunk and http.method != "HEAD":
                async with asyncio.timeout(UNREAD_S):
                    await response.write(chunk)
                chunk = await anext(chunks, b"")
        except (TimeoutError, Unavailable, RequestError):
            if http.transport:  # The length tells the client that it has not got it all.
                http.transport.abort()
        return response

    async def _reserve_chunks(self, size: int | None) -> None:
        """Makes room for those that pass through at a time, of a file whose `size` may be unknown."""
        most = CHUNKS_AT_ONCE * self._files.objects.chunk_bytes
        await reserve(_CHUNK_WEIGHT * (most if size is None else min(size, most)))

    async def _delete(self, http: web.Request, caller: Caller) -> web.StreamResponse:
        file = await self.find(caller, http.match_info["id"])
        for name in caller.names:
            await self._files.remove(name, file.id)
        return json_response(encode({"id": file.id, "object": "file", "deleted": True}))


_BROKEN = (TimeoutError, ValueError, RuntimeError, AssertionError, HttpProcessingError, web.RequestPayloadError)
"""What aiohttp raises for a form that is malformed, or stops coming."""


async def _parts(http: web.Request) -> AsyncIterator[BodyPartReader]:
    try:
        reader = await http.multipart()
        for _ in range(_MOST_FIELDS):
            async with asyncio.timeout(BODY_S):
                part = await reader.next()
            if not isinstance(part, BodyPartReader):
                return
            yield part
    except _BROKEN as error:
        raise _broken(error) from None


async def _chunks(part: BodyPartReader) -> AsyncIterator[bytes]:
    try:
        while not part.at_eof():
            async with asyncio.timeout(BODY_S):
                chunk = await part.read_chunk(_READ_BYTES)
            yield chunk
    except _BROKEN as error:
        raise _broken(error) from None


def _broken(error: Exception) -> RequestError:
    return RequestError("invalid_request", f"the form did not arrive whole: {error or 'it stalled'}")


def _described(file: File) -> Json:
    fields = {"id": file.id, "object": "file", "bytes": file.content.size, "created_at": file.created_at}
    return fields | {
        "filename": file.name,
        "purpose": file.purpose,
        "status": "processed",
        "expires_at": file.expires_at,
    }
