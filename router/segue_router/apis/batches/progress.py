"""A batch's record, as its runner changes it. Results go into chunks first, and count once the record names those."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec.structs import astuple, replace

from segue_fleet.budget import Lease
from segue_fleet.stores.batches import Batches, Revised
from segue_router.apis.batches.lines import unserved_line
from segue_schemas.errors import Conflict, NoRoom, RequestError, Unavailable
from segue_schemas.stored import BatchStatus, Content, LineFault, Tally

AFTER_FAILURE_S = 0.5
_UNSERVED_BYTES = 256
"""So much room is left for each line that has no result, to say that it was cancelled."""
Stopped = Literal["cancelled", "expired"]
_T = TypeVar("_T")


class Displaced(Exception):
    """Another router runs the batch, or it has expired from the store."""


class Result(NamedTuple):
    line: bytes
    tally: Tally
    token: str
    custom_id: str


class Progress:
    def __init__(self, batches: Batches, stored: Revised) -> None:
        self._batches = batches
        self._saving = asyncio.Lock()
        self._results: dict[int, Result] = {}
        self._leases: dict[int, Lease] = {}
        self.batch, self.revision = batch, _ = stored
        self.blobs = {
            kind: batches.files.blobs.blob("files", batch.owner, batch.file_id(kind), content.size)
            for kind, content in (("output", batch.output), ("errors", batch.errors))
        }
        self.unsaved_bytes = 0
        self.stopped: Stopped | None = None
        self.lacking = ""
        """Why the last results found no room."""
        self._dropped = False

    def is_done(self, index: int) -> bool:
        done = self.batch.done
        return index >> 3 < len(done) and bool(done[index >> 3] >> (index & 7) & 1)

    def add(self, index: int, result: Result, lease: Lease) -> None:
        """The lease covers the result, and is closed once that is stored."""
        self._results[index], self._leases[index] = result, lease
        self.unsaved_bytes += len(result.line)

    def close(self) -> None:
        while self._leases:
            self._leases.popitem()[1].close()

    async def save(self, status: BatchStatus | None = None, **changes: Any) -> None:
        """Stores the results so far with the `changes`. It outwaits any outage, and raises `Displaced`."""
        async with self._saving:
            results, self._results = self._results, {}
            size = sum(len(each.line) for each in results.values())
            if stored := await self._stored_if_possible(results):
                changes |= stored
                while results:
                    self._leases.pop(results.popitem()[0]).close()
            else:
                self._results |= results
            await patiently(lambda: self._write(status, {"faults": self._faults(), **changes}))
            self.unsaved_bytes -= size if stored else 0

    async def _stored_if_possible(self, results: dict[int, Result]) -> dict[str, Any] | None:
        """A batch with no room waits. Once it is stopped it ends with what fits: a short line for each, or none."""
        if not results:
            return None
        try:
            stored = await self._stored(results, _UNSERVED_BYTES * (self._lines_left() - len(results)))
            self.lacking = self.lacking if self.stopped else ""
            return stored
        except NoRoom as error:
            self.lacking = error.message
        if self.stopped is None:
            return None
        with suppress(NoRoom):
            return await self._stored(
                {at: unserved(each.token, each.custom_id, self.stopped) for at, each in results.items()}
            )
        self._dropped = True
        return await self._stored(dict.fromkeys(results, Result(b"", Tally(failed=1), "", "")))

    def _lines_left(self) -> int:
        return self.batch.total - self.batch.tally.completed - self.batch.tally.failed

    def _faults(self) -> tuple[LineFault, ...]:
        if self._dropped:
            return (LineFault("storage_full", f"some failed lines are in no file: {self.lacking}"),)
        waits = self.lacking and not self.stopped
        return (LineFault("storage_full", f"the batch waits until its results fit: {self.lacking}"),) if waits else ()

    async def _stored(self, results: dict[int, Result], spare: int = 0) -> dict[str, Any]:
        batch, files = self.batch, self._batches.files

        async def longer(kind: str, content: Content) -> Content:
            data = b"".join(each.line for each in results.values() if bool(each.tally.failed) == (kind == "errors"))
            blob = self.blobs[kind]
            append = partial(
                files.append, blob, content, batch.epoch, data, 0 if self.stopped and kind == "errors" else spare
            )
            return await patiently(append, unless=NoRoom)

        done = bytearray(batch.done.ljust((batch.total + 7) // 8, b"\0"))
        for index in results:
            done[index >> 3] |= 1 << (index & 7)
        tallies = batch.tally, *(each.tally for each in results.values())
        return {
            "output": await longer("output", batch.output),
            "errors": await longer("errors", batch.errors),
            "tally": Tally(*map(sum, zip(*map(astuple, tallies), strict=True))),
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


def unserved(token: str, custom_id: str, why: Stopped) -> Result:
    return Result(unserved_line(token, custom_id, why), Tally(failed=1), token, custom_id)


async def patiently(attempt: Callable[[], Awaitable[_T]], unless: type[Exception] = Displaced) -> _T:
    """Outwaits a broker that is away or full."""
    while True:
        try:
            return await attempt()
        except RequestError as error:
            if error.code not in ("overloaded", "unavailable") or isinstance(error, unless):
                raise
        except Unavailable:
            pass
        await asyncio.sleep(AFTER_FAILURE_S)
