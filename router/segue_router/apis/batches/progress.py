"""A batch's record, as its runner changes it. Results go into chunks first, and count once the record names those."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import astuple, replace

from segue_fleet.stores.batches import Batches, Revised
from segue_schemas.errors import Conflict, RequestError, Unavailable
from segue_schemas.stored import BatchStatus, Content, Tally

_AFTER_FAILURE_S = 0.5
_T = TypeVar("_T")


class Displaced(Exception):
    """Another router runs the batch, or it has expired from the store."""


class Result(NamedTuple):
    line: bytes
    tally: Tally


class Progress:
    def __init__(self, batches: Batches, stored: Revised) -> None:
        self._batches = batches
        self._saving = asyncio.Lock()
        self._results: dict[int, Result] = {}
        self.batch, self.revision = stored
        self.unsaved_bytes = 0

    def is_done(self, index: int) -> bool:
        done = self.batch.done
        return index >> 3 < len(done) and bool(done[index >> 3] >> (index & 7) & 1)

    def add(self, index: int, result: Result) -> None:
        self._results[index] = result
        self.unsaved_bytes += len(result.line)

    async def save(self, status: BatchStatus | None = None, **changes: Any) -> None:
        """Stores the results so far with the `changes`. It outwaits any outage, and raises `Displaced`."""
        async with self._saving:
            results, self._results = self._results, {}
            if results:
                changes |= await self._stored(results)
            await patiently(lambda: self._write(status, changes))
            self.unsaved_bytes -= sum(len(each.line) for each in results.values())

    async def _stored(self, results: dict[int, Result]) -> dict[str, Any]:
        batch, files = self.batch, self._batches.files

        async def longer(content: Content, file_id: str, *, failed: bool) -> Content:
            data = b"".join(each.line for each in results.values() if bool(each.tally.failed) == failed)
            return await patiently(lambda: files.append(content, f"{file_id}.{batch.epoch}", data))

        done = bytearray(batch.done.ljust((batch.total + 7) // 8, b"\0"))
        for index in results:
            done[index >> 3] |= 1 << (index & 7)
        return {
            "output": await longer(batch.output, batch.file_id("output"), failed=False),
            "errors": await longer(batch.errors, batch.file_id("errors"), failed=True),
            "tally": Tally(
                *map(sum, zip(*map(astuple, (batch.tally, *(r.tally for r in results.values()))), strict=True))
            ),
            "done": bytes(done),
        }

    async def _write(self, status: BatchStatus | None, changes: dict[str, Any]) -> None:
        """The changes are whole values, so it does not matter whether an earlier try was stored."""
        batch = replace(self.batch, **changes)
        if status and (status != "in_progress" or batch.status == "validating"):
            batch = self._batches.with_status(batch, status)
        try:
            self.batch, self.revision = await self._batches.write(batch, self.revision)
        except Conflict:
            found = await self._batches.read(batch.caller, batch.id)
            if found is None or (found.batch.runner, found.batch.epoch) != (self.batch.runner, self.batch.epoch):
                raise Displaced from None
            self.batch, self.revision = found
            await self._write(status, changes)


async def patiently(attempt: Callable[[], Awaitable[_T]]) -> _T:
    """Outwaits a broker that is away or full."""
    while True:
        try:
            return await attempt()
        except RequestError as error:
            if error.code not in ("overloaded", "unavailable"):
                raise
        except Unavailable:
            pass
        await asyncio.sleep(_AFTER_FAILURE_S)
