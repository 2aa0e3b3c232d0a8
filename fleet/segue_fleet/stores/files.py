"""Files, in the blob store. Nobody ever holds one whole."""

import secrets
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from itertools import islice

from segue_fleet.broker import Broker
from segue_fleet.stores.blobs import Blob, Blobs, Entry
from segue_fleet.stores.objects import CHUNKS_AT_ONCE
from segue_schemas.callers import Owner
from segue_schemas.errors import RequestError
from segue_schemas.records import pack, unpack
from segue_schemas.stored import Content, File, Run

MAX_FILE_BYTES = 200 << 20
_UPLOAD_CHUNKS = 4
"""So many are stored at once."""


class Files:
    """Each belongs to a `caller`, which is one token of a subject. So are ids."""

    def __init__(self, broker: Broker, blobs: Blobs) -> None:
        self.now = broker.now
        self.blobs = blobs
        self.objects = blobs.chunks["files"]

    def new_id(self, prefix: str) -> str:
        """Ids sort by their age."""
        return f"{prefix}{int(self.now() * 1e6):013x}{secrets.token_hex(10)}"

    def new_blob(self, owner: Owner) -> Blob:
        """Its key is the file's id."""
        return self.blobs.blob("files", owner, self.new_id("file-"))

    async def upload(self, blob: Blob, parts: AsyncIterable[bytes]) -> Content:
        """The sweep takes the bytes away unless the blob is kept soon after."""
        content, gathered, step = Content(), bytearray(), _UPLOAD_CHUNKS * self.objects.chunk_bytes
        await blob.lease()
        await blob.charge(0)
        async for part in parts:
            await blob.lease()
            gathered += part
            if content.size + len(gathered) > MAX_FILE_BYTES:
                raise RequestError("too_large", f"a file may have at most {MAX_FILE_BYTES} bytes")
            while len(gathered) >= step:
                content = await self.append(blob, content, 0, bytes(gathered[:step]))
                del gathered[:step]
        return await self.append(blob, content, 0, bytes(gathered))

    async def append(self, blob: Blob, content: Content, writer: int, data: bytes, spare: int = 0) -> Content:
        """Gives the longer content. No two processes may use the same number as `writer`."""
        if not data:
            return content
        key, step = f"{blob.key}.{writer}", self.objects.chunk_bytes
        runs = content.runs if content.runs and content.runs[-1].key == key else (*content.runs, Run(key, 0))
        starts, first = range(0, len(data), step), runs[-1].chunks
        chunks = ((f"data.{key}.{number}", data[at : at + step]) for number, at in enumerate(starts, first))
        blob.rewind(content.size)
        await blob.write(chunks, len(data), spare)
        return Content((*runs[:-1], Run(key, first + len(starts))), content.size + len(data))

    async def read(self, content: Content, at_once: int = CHUNKS_AT_ONCE, *, first: int = 0) -> AsyncIterator[bytes]:
        """Its chunks, from the one with the number `first`."""
        keys = (f"data.{run.key}.{number}" for run in content.runs for number in range(run.chunks))
        try:
            async for chunk in self.objects.read(islice(keys, first, None), at_once):
                yield chunk
        except KeyError:
            raise RequestError("not_found", "the file has expired or has been deleted") from None

    async def add(self, caller: str, file: File) -> None:
        await self.objects.put(f"file.{caller}.{file.id}", pack(file))

    async def get(self, caller: str, file_id: str) -> File | None:
        stored = await self.objects.find(f"file.{caller}.{file_id}")
        file = unpack(stored.data, File) if stored else None
        if file and file.expires_at is not None and file.expires_at <= self.now():
            await self.remove(caller, file_id)
            return None
        return file

    async def ids(self, caller: str) -> list[str]:
        return [key.rpartition(".")[2] for key in await self.objects.keys(f"file.{caller}.*")]

    async def remove(self, caller: str, file_id: str) -> None:
        await self.objects.remove(f"file.{caller}.{file_id}")
        await self.collect(file_id)

    async def collect(self, file_id: str) -> None:
        """Discards the bytes of a file that has no record, unless a batch still reads or writes them."""
        batch_id = f"batch_{file_id.removeprefix('file-')[:-1]}"
        for pattern in (f"open.{file_id}.>", f"open.*.*.{batch_id}", f"file.*.{file_id}"):
            if await self.objects.keys(pattern):
                return
        await self.blobs.doom("files", file_id)
        await self.objects.remove_chunks(f"data.{file_id}.>")
        await self.blobs.forget("files", file_id)

    async def review(self, entry: Entry) -> None:
        """For a file that has expired, or whose upload has not been heard of."""
        file = await self.get(entry.owner.caller, entry.key)
        with suppress(RequestError):  # A stream that is full takes no entry, and must be freed all the same.
            await self.blobs.record("files", entry._replace(due_at=(file and file.expires_at) or 0))
        await self.collect(entry.key)

    async def adopt(self, owner_of: Callable[[str], Owner]) -> None:
        """Gives entries to the files of format 2, which had none. Bytes with no record may be an upload in progress."""
        stored = {key.split(".")[1] for key in await self.objects.keys("data.*.*.0")}
        stored -= {entry.key async for entry in self.blobs.entries("files")}
        callers = dict(key.split(".")[:0:-1] for key in await self.objects.keys("file.>")) if stored else {}
        for file_id in stored:
            if file := file_id in callers and await self.get(callers[file_id], file_id):
                entry = Entry(owner_of(callers[file_id]), file_id, file.content.size, file.expires_at or 0)
            else:
                entry = Entry(Owner(""), file_id, 0, int(self.now() + 4 * self.blobs.lease_s))
            await self.blobs.record("files", entry, replacing=False)
