"""Stored responses, in the blob store. Each has two blobs: its input, and once it has ended, its output."""

from collections.abc import Iterator
from typing import Literal, TypeVar

from segue_fleet.budget import current_lease
from segue_fleet.nats.jetstream import NS
from segue_fleet.stores.blobs import Blobs, Entry
from segue_fleet.tasks import off_loop
from segue_schemas.callers import Owner
from segue_schemas.records import FORMAT, Record, pack, unpack
from segue_schemas.stored import Piece, ResponseHead, ResponseInput, ResponseOutput

_Half = Literal["input", "output"]
_R = TypeVar("_R", bound=Record)
_HEAD_WEIGHT, _INPUT_WEIGHT, _OUTPUT_WEIGHT = 4, 8, 12
"""The memory that each stored byte takes while it is read and decoded. An output is many small objects."""


class Responses:
    """A `key` is a caller and a response's id, with a dot between them. Reads count against the current lease."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._objects = blobs.chunks["responses"]

    async def begin(self, owner: Owner, given: ResponseInput, size: int) -> None:
        await self._put(owner, given.id, "input", await off_loop(size, pack, given))

    async def finish(self, owner: Owner, response_id: str, output: ResponseOutput, size: int) -> None:
        await self._put(owner, response_id, "output", await off_loop(size, pack, output))

    async def open(self, key: str) -> None:
        """Notes that the output is yet to be stored. The request's claim is kept for as long as the note is."""
        await self._objects.put(f"open.{key}", b"")

    async def close(self, key: str) -> None:
        await self._objects.remove(f"open.{key}")

    async def unfinished(self) -> list[str]:
        """The keys that are open."""
        return [each.removeprefix("open.") for each in await self._objects.keys("open.>")]

    async def head(self, key: str) -> ResponseHead | None:
        return await self._get(f"{key}.input", ResponseHead, _HEAD_WEIGHT)

    async def input(self, key: str) -> ResponseInput | None:
        return await self._get(f"{key}.input", ResponseInput, _INPUT_WEIGHT)

    async def output(self, key: str) -> ResponseOutput | None:
        return await self._get(f"{key}.output", ResponseOutput, _OUTPUT_WEIGHT)

    async def exists(self, key: str, half: _Half = "input") -> bool:
        return bool(await self._objects.get(f"{key}.{half}.0"))

    async def stored_at(self, key: str) -> int | None:
        stored = await self._objects.find(f"{key}.input.0")
        return stored.stored_ns // NS if stored else None

    async def ids(self, caller: str) -> list[str]:
        return [key.split(".")[1] for key in await self._objects.keys(f"{caller}.*.input.0")]

    async def remove(self, key: str) -> None:
        await self._objects.remove_chunks(f"{key}.>")
        for half in ("input", "output"):
            await self._blobs.forget("responses", f"{key.partition('.')[2]}-{half}")
        await self.close(key)

    async def review(self, entry: Entry) -> None:
        """For a blob whose writer has not been heard of."""
        response_id, _, half = entry.key.partition("-")
        if await self._objects.find(f"{(key := f'{entry.owner.caller}.{response_id}.{half}')}.0"):
            await self._blobs.record("responses", entry._replace(due_at=0))
        else:
            await self._objects.remove_chunks(f"{key}.>")
            await self._blobs.forget("responses", entry.key)

    async def _put(self, owner: Owner, response_id: str, half: _Half, data: bytes) -> None:
        """The first piece goes last, so whoever finds it finds all."""
        blob, step = self._blobs.blob("responses", owner, f"{response_id}-{half}"), self._objects.chunk_bytes
        count = -(-len(data) // step)

        def pieces(numbers: range) -> Iterator[tuple[str, bytes]]:
            for number in numbers:
                piece = Piece(FORMAT, data[number * step : (number + 1) * step], count)
                yield f"{owner.caller}.{response_id}.{half}.{number}", pack(piece)

        if count > 1:
            await blob.lease()
            await blob.write(pieces(range(1, count)), len(data))
        await blob.write(pieces(range(1)), 0)
        await blob.keep()

    async def _get(self, key: str, kind: type[_R], weight: int) -> _R | None:
        """Only the first piece tells how large the whole is."""
        with current_lease().another() as lease:
            await lease.reserve(self._objects.chunk_bytes)
            read = self._objects.get if kind is ResponseOutput else self._objects.find  # An output may be yet to come.
            if (stored := await read(f"{key}.0")) is None:
                return None
        first = unpack(stored.data, Piece)
        await current_lease().reserve(weight * first.count * len(first.data))
        rest = self._objects.read(f"{key}.{number}" for number in range(1, first.count))
        try:
            pieces = [first.data, *[unpack(each, Piece).data async for each in rest]]
        except KeyError:
            return None
        return await off_loop(first.count * len(first.data), lambda: unpack(b"".join(pieces), kind))
