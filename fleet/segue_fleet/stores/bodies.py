"""Large requests, in the blob store. Their chunks have public subjects, so that a client can store one itself."""

import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.jetstream import Stream
from segue_fleet.stores.objects import Chunks, Layout, Objects, ensure_stream
from segue_fleet.tasks import off_loop
from segue_schemas.bodies import Body, check_request_size, checksum
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.records import FORMAT, Readers, pack, unpack
from segue_schemas.subjects import Subjects

_MAX_BYTES = 4 << 30
_READERS = "readers"

Write = Callable[[str, Chunks, int], Awaitable[None]]
"""Stores a body's chunks for some caller. It also gets the body's key and its size."""


class Bodies:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._subjects = subjects
        self._entries = subjects.room("bodies")
        self.objects = Objects(bus, Stream(bus, subjects.stream("bodies")), subjects.body(""))
        self.lacking = ""
        """Why the stream cannot be created, if that is known."""

    async def ensure(self, replicas: int | None) -> None:
        subjects = [self._subjects.body("*.*"), f"{self._entries}>"]
        await ensure_stream(self.objects.stream, Layout(subjects, _MAX_BYTES, replicas))

    async def put(self, data: bytes, write: Write | None = None) -> Body:
        """With no `write`, the body is charged to nobody."""
        check_request_size(len(data))
        if self.lacking:
            raise RequestError("too_large", f"the request does not fit one NATS message, and {self.lacking}")
        step = self.objects.chunk_bytes
        body = Body(secrets.token_hex(16), len(data), step, await off_loop(len(data), checksum, data))
        chunks = ((f"{body.key}.{at}", data[at : at + step]) for at in body.starts)
        await (write(body.key, chunks, body.size) if write else self.objects.write(chunks))
        return body

    async def keep_for(self, body: Body, request_ids: Sequence[str]) -> None:
        """Call it before any of them is queued."""
        await self.objects.put(f"{body.key}.{_READERS}", pack(Readers(FORMAT, tuple(request_ids))))

    async def get(self, body: Body) -> bytes:
        """Raises `RequestError` if it is gone or has been changed, and `Unavailable`."""
        with suppress(KeyError):
            keys = (f"{body.key}.{at}" for at in body.starts)
            pieces = [each[: body.piece_bytes] async for each in self.objects.read(keys)]
            data = await off_loop(body.size, b"".join, pieces)
            if await off_loop(body.size, checksum, data) == body.sha256:
                return data
        raise RequestError("not_resumable", "the request's stored body is gone, or has been changed")

    async def readers(self, key: str) -> tuple[str, ...]:
        stored = await self.objects.find(f"{key}.{_READERS}", 0)
        return unpack(stored.data, Readers).ids if stored else ()

    async def sizes(self) -> Counter[str]:
        """For each key, how many messages it has."""
        return Counter(key.partition(".")[0] for key in await self.objects.keys("*.*"))

    async def remove(self, key: str) -> None:
        await self.objects.remove_chunks(f"{key}.*")
        await self.objects.under(self._entries).remove(f"*.*.*.{key}.>")

    async def discard(self, key: str) -> None:
        """If this fails, the sweep removes it later."""
        with suppress(Unavailable):
            await self.remove(key)
