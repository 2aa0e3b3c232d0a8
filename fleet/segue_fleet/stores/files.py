"""Files, in chunks, so that nobody holds one whole. When their stream is full, new ones are refused."""

import secrets
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress

from segue_fleet.broker import Broker
from segue_fleet.operations import PATIENCE_S
from segue_fleet.stores.objects import READS_AT_ONCE, Objects
from segue_fleet.tasks import persist
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.records import pack, unpack
from segue_schemas.stored import Content, File, Run

MAX_FILE_BYTES = 200 << 20
_MAX_BYTES = 8 << 30


class Files:
    """Each belongs to a `caller`, which is one token of a subject. So are ids."""

    def __init__(self, broker: Broker) -> None:
        self.now = broker.now
        self.objects = Objects(broker, "files", _MAX_BYTES, "new", broker.subjects.batch_result(">"))

    def new_id(self, prefix: str) -> str:
        """Ids sort by their age."""
        return f"{prefix}{int(self.now() * 1e6):013x}{secrets.token_hex(10)}"

    async def write(self, file_id: str, chunks: AsyncIterable[bytes]) -> Content:
        """Stores an upload's bytes, or none of them. Uploads leave half of the store for the batches' results."""
        await persist(self.objects.ensure, within_s=PATIENCE_S)
        info = await persist(self.objects.stream.info, within_s=PATIENCE_S)
        limit = info.config["max_bytes"]
        room = limit // 2 - info.state.bytes if limit > 0 else MAX_FILE_BYTES
        content = Content()
        try:
            async for chunk in _regrouped(chunks, self.objects.chunk_bytes):
                if content.size + len(chunk) > MAX_FILE_BYTES:
                    raise RequestError("too_large", f"a file may have at most {MAX_FILE_BYTES} bytes")
                if content.size + len(chunk) > room:
                    raise RequestError("too_large", f"the store has room for {max(0, room)} more bytes: delete files")
                content = await self.append(content, f"{file_id}.0", chunk)
        except BaseException:
            with suppress(Unavailable):
                await self.discard(file_id)
            raise
        return content

    async def append(self, content: Content, key: str, data: bytes) -> Content:
        """Gives the longer content. `key` starts with the file's id, and only one writer may use it."""
        runs = content.runs if content.runs and content.runs[-1].key == key else (*content.runs, Run(key, 0))
        step, count = self.objects.chunk_bytes, runs[-1].chunks
        for start in range(0, len(data), step):
            await self.objects.put(f"data.{key}.{count}", data[start : start + step])
            count += 1
        return Content((*runs[:-1], Run(key, count)), content.size + len(data)) if data else content

    async def read(self, content: Content, at_once: int = READS_AT_ONCE) -> AsyncIterator[bytes]:
        for run in content.runs:
            for first in range(0, run.chunks, at_once):
                numbers = range(first, min(run.chunks, first + at_once))
                for stored in await self.objects.get_all([f"data.{run.key}.{number}" for number in numbers]):
                    if stored is None:
                        raise RequestError("not_found", "the file has expired or has been deleted")
                    yield stored.data

    async def add(self, caller: str, file: File) -> None:
        await self.objects.put(f"file.{caller}.{file.id}", pack(file))

    async def get(self, caller: str, file_id: str) -> File | None:
        stored = await self.objects.get(f"file.{caller}.{file_id}")
        file = unpack(stored.data, File) if stored else None
        if file and file.expires_at is not None and file.expires_at <= self.now():
            await self.remove(caller, file_id)
            return None
        return file

    async def ids(self, caller: str) -> list[str]:
        return [key.rpartition(".")[2] for key in await self.objects.keys(f"file.{caller}.*")]

    async def remove(self, caller: str, file_id: str) -> None:
        await self.objects.remove(f"file.{caller}.{file_id}")
        await self.collect(caller, file_id)

    async def collect(self, caller: str, file_id: str) -> None:
        """Discards the bytes of a deleted file, unless a batch still reads them."""
        if not (await self.objects.get(f"file.{caller}.{file_id}") or await self.objects.keys(f"open.{file_id}.>")):
            await self.discard(file_id)

    async def discard(self, file_id: str) -> None:
        await self.objects.remove(f"data.{file_id}.>")


async def _regrouped(chunks: AsyncIterable[bytes], size: int) -> AsyncIterator[bytes]:
    gathered = bytearray()
    async for chunk in chunks:
        gathered += chunk
        while len(gathered) >= size:
            yield bytes(gathered[:size])
            del gathered[:size]
    if gathered:
        yield bytes(gathered)
