"""A stream that keeps one message for each key, and values of any size as chunks under several keys."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from segue_fleet.nats.bus import BULK_BYTES, Bus
from segue_fleet.nats.jetstream import NS, Missing, Reply, Stored, Stream, StreamInfo
from segue_fleet.tasks import finish_all, persist
from segue_schemas.errors import NoRoom, OverLimit, RequestError, StoreFull, Unavailable

CHUNKS_AT_ONCE = 8
_CHUNK_BYTES = 256 << 10
_PATIENCE_S = 10.0
_SUBJECTS_A_PAGE = 100_000
"""As many as a server lists at once."""
_T = TypeVar("_T")

Chunks = Iterable[tuple[str, bytes]]
"""Each has its key."""


class Layout(NamedTuple):
    """How a stream is made."""

    subjects: list[str]
    max_bytes: int
    replicas: int | None
    max_age_s: float = 0.0


class Objects:
    """Each call is retried for ten seconds, and then raises `Unavailable`."""

    def __init__(self, bus: Bus, stream: Stream, prefix: str, layout: Layout | None = None) -> None:
        """A key's subject begins with `prefix`. With a `layout`, the stream is created at its first write."""
        self._bus = bus
        self._prefix = prefix
        self._layout = layout
        self._creating = asyncio.Lock()
        self._exists = False
        self.stream = stream

    @property
    def chunk_bytes(self) -> int:
        return min(_CHUNK_BYTES, self._bus.max_payload // 2)

    def under(self, prefix: str) -> "Objects":
        """Other subjects of the same stream."""
        return Objects(self._bus, self.stream, prefix, self._layout)

    async def put(self, key: str, data: bytes, *, after: int | None = None) -> int:
        """With `after`, only if that is the key's revision (0: it has none). Else it raises `Conflict`."""

        async def attempt() -> int:
            try:
                await self.ensure()
                return await self.stream.append(self._prefix + key, data, after=after)
            except StoreFull as error:
                raise NoRoom("overloaded", f"NATS has no room: {error}") from None
            except OverLimit as error:
                raise RequestError("unavailable", str(error)) from None
            except Unavailable:
                self._exists = False
                raise

        return await persist(attempt, within_s=_PATIENCE_S, on=(Unavailable,))

    async def get(self, key: str, size: int = BULK_BYTES) -> Stored | None:
        return await persist(lambda: self.stream.last(self._prefix + key, size), within_s=_PATIENCE_S)

    async def find(self, key: str, size: int = BULK_BYTES) -> Stored | None:
        """Like `get`, and sure of a None: see `Stream.find`."""
        return await persist(lambda: self.stream.find(self._prefix + key, size), within_s=_PATIENCE_S)

    async def write(self, chunks: Chunks) -> None:
        for group in in_groups(chunks):
            # All have ended before a failure is raised, so that none arrives after its value has been removed.
            await finish_all(self.put(*each) for each in group)

    async def read(self, keys: Iterable[str], at_once: int = CHUNKS_AT_ONCE) -> AsyncIterator[bytes]:
        """Raises `KeyError` at a chunk that is gone."""
        for group in in_groups(keys, at_once):
            found = await asyncio.gather(*(self.find(key, self.chunk_bytes) for key in group))
            for key, stored in zip(group, found, strict=True):
                if stored is None:
                    raise KeyError(key)
                yield stored.data

    async def pages(self, pattern: str) -> AsyncIterator[list[str]]:
        """The keys that match, in order."""
        wanted, offset = self._prefix + pattern, 0
        while subjects := await persist(partial(self.stream.subjects, wanted, offset), within_s=_PATIENCE_S):
            yield [subject.removeprefix(self._prefix) for subject in subjects]
            if len(subjects) < _SUBJECTS_A_PAGE:
                return
            offset += len(subjects)

    async def keys(self, pattern: str) -> list[str]:
        return [key async for page in self.pages(pattern) for key in page]

    async def remove(self, pattern: str, before: int | None = None) -> None:
        async def attempt() -> None:
            with suppress(Missing):
                await self.stream.purge(self._prefix + pattern, before=before)

        await persist(attempt, within_s=_PATIENCE_S)

    async def remove_chunks(self, pattern: str) -> None:
        """For values of any size. Chunks with the number 0 go last, and together.

        When a purge empties one of its files, NATS may keep that file and note nothing. If it is killed soon after, all
        that the purge took from that file is back. With a purge for each chunk, that is one chunk of 32.
        """
        for group in in_groups(key for key in await self.keys(pattern) if not key.endswith(".0")):
            await finish_all(map(self.remove, group))
        await self.remove(pattern)

    async def info(self) -> StreamInfo:
        """One attempt."""
        try:
            await self.ensure()
            return await self.stream.info()
        except OverLimit as error:
            raise RequestError("unavailable", str(error)) from None
        except Missing:
            self._exists = False
            raise

    async def ensure(self) -> None:
        if self._exists or self._layout is None:
            return
        async with self._creating:
            if not self._exists:
                await ensure_stream(self.stream, self._layout)
                self._exists = True


async def ensure_stream(stream: Stream, layout: Layout) -> None:
    """A stream of format 2 may lack a subject, or drop its oldest messages when it is full. It is then changed."""
    settings = {"max_bytes": layout.max_bytes, "max_age": int(layout.max_age_s * NS), "max_msgs_per_subject": 1}
    info = await stream.ensure(layout.replicas, 0, subjects=layout.subjects, discard="new", **settings)
    wanted = info.config | {
        "discard": "new",
        "subjects": list(dict.fromkeys(info.config["subjects"] + layout.subjects)),
    }
    if wanted != info.config:
        await stream.api(f"STREAM.UPDATE.{stream.name}", wanted, Reply)
    if info.config["discard"] == "old" and 0 < info.config["max_bytes"] < 2 * info.state.bytes:
        with suppress(StoreFull):  # It could always be written to, and would now begin nearly full.
            await stream.api(f"STREAM.UPDATE.{stream.name}", wanted | {"max_bytes": 2 * info.state.bytes}, Reply)


def in_groups(items: Iterable[_T], size: int = CHUNKS_AT_ONCE) -> Iterator[list[_T]]:
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group
