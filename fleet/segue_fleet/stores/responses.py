"""Stored responses. When their stream is full, the oldest give way, so that new conversations always work."""

from typing import TypeVar

from segue_fleet.broker import Broker
from segue_fleet.stores.objects import Objects
from segue_fleet.tasks import off_loop
from segue_schemas.records import FORMAT, Record, pack, unpack
from segue_schemas.stored import Piece, ResponseInput, ResponseOutput

_MAX_BYTES = 4 << 30
_R = TypeVar("_R", bound=Record)


class Responses:
    """A `key` is a caller and a response's id, with a dot between them."""

    def __init__(self, broker: Broker) -> None:
        self._objects = Objects(broker, "responses", _MAX_BYTES, "old")

    async def begin(self, key: str, given: ResponseInput, size: int) -> None:
        await self._put(f"{key}.input", await off_loop(size, pack, given))
        if given.background:
            await self._objects.put(f"open.{key}", b"")

    async def finish(self, key: str, output: ResponseOutput, size: int, *, background: bool) -> None:
        await self._put(f"{key}.output", await off_loop(size, pack, output))
        if background:
            await self.close(key)

    async def close(self, key: str) -> None:
        await self._objects.remove(f"open.{key}")

    async def input(self, key: str) -> ResponseInput | None:
        return await self._get(f"{key}.input", ResponseInput)

    async def output(self, key: str) -> ResponseOutput | None:
        return await self._get(f"{key}.output", ResponseOutput)

    async def exists(self, key: str) -> bool:
        return await self._objects.get(f"{key}.input.0") is not None

    async def unfinished(self) -> list[str]:
        """The keys of background responses that have no output yet."""
        return [each.removeprefix("open.") for each in await self._objects.keys("open.>")]

    async def remove(self, key: str) -> None:
        await self._objects.remove(f"{key}.>")
        await self.close(key)

    async def _put(self, key: str, data: bytes) -> None:
        """The first piece goes last, so whoever finds it finds all."""
        step = self._objects.chunk_bytes
        starts = range(0, len(data), step)
        for number in reversed(range(len(starts))):
            piece = Piece(FORMAT, data[starts[number] : starts[number] + step], len(starts))
            await self._objects.put(f"{key}.{number}", pack(piece))

    async def _get(self, key: str, kind: type[_R]) -> _R | None:
        if (stored := await self._objects.get(f"{key}.0")) is None:
            return None
        first = unpack(stored.data, Piece)
        rest = await self._objects.get_all([f"{key}.{number}" for number in range(1, first.count)])
        if None in rest:
            return None
        data = b"".join([first.data, *(unpack(each.data, Piece).data for each in rest if each)])
        return await off_loop(len(data), unpack, data, kind)
