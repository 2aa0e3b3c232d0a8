"""Runs one batch: checks its file, feeds the queue a window at a time, and stores the results."""

import asyncio
from contextlib import closing, suppress
from functools import partial
from weakref import WeakKeyDictionary

from segue_fleet.broker import Broker
from segue_fleet.budget import reserve
from segue_fleet.loans import Loan
from segue_fleet.stores.batches import Revised
from segue_fleet.tasks import wait_for_event
from segue_router.apis.batches.lines import validate
from segue_router.apis.batches.progress import Progress, Stopped, patiently
from segue_router.apis.batches.reading import Input, Place
from segue_router.apis.batches.serving import Doors, LineServer
from segue_router.queueing.catalog import Catalog
from segue_schemas import pooling
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.records import FORMAT
from segue_schemas.stored import BatchStatus, File, LineFault

SAVE_EVERY_S = 0.5
_SAVES_A_PURGE = 20
_LEAST_WINDOW = 32
_MOST_WINDOW = 4096
_WINDOW_BYTES = 16 << 20
_HOLD_S = 1.0
"""A batch that can start no line for so long gives back the memory with which it reads its file."""
_UNSAVED_BYTES = 4 << 20


class Runner:
    def __init__(self, broker: Broker, catalog: Catalog, doors: Doors, stored: Revised) -> None:
        self._broker = broker
        self._catalog = catalog
        self._batches = doors.batches
        self._progress = Progress(doors.batches, stored)
        self._input = Input(doors.batches.files, stored.batch.input)
        self._server = LineServer(doors, stored.batch, self._input)
        self._lender = doors.lender
        self._loans = WeakKeyDictionary[Loan, int]()
        """Each with the memory that it began with."""
        self._doubtful = stored.batch.reserved
        self._next = self._bytes = self._short = 0
        self._window = _LEAST_WINDOW
        self._flying: dict[int, int] = {}
        """For each line, the store's sequence when it began, which the note of its ending comes after."""
        self._room, self._over = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        """Raises `Displaced`, in a group."""
        with closing(self._progress):
            await self._run()

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._save_in_rounds(tasks))
            faults = await self._work()
            await self._progress.save()
            while self._progress.unsaved_bytes:  # The store has no room for them yet.
                self._room.clear()
                await self._room.wait()
            self._over.set()
        await self._finish("failed" if faults else self._server.stopped or "completed", faults)

    async def _work(self) -> tuple[LineFault, ...]:
        progress = self._progress
        try:
            if not progress.batch.total:
                urls, loan = set[str](), self._loan(self._input.weight, "files")
                total, faults = await loan.run(partial(validate, self._input, loan, progress.batch.endpoint, urls))
                if faults:
                    return faults
                version = progress.batch.v if urls.isdisjoint(pooling.ENDPOINTS) else progress.batch.version
                await progress.save("in_progress", total=total, unsent=total, v=version)
            async with asyncio.TaskGroup() as tasks:
                await self._feed(tasks)
        except* RequestError as errors:
            faults = (LineFault("input_file_unreadable", str(errors.exceptions[0])),)
        else:
            faults = ()
        return faults

    async def _feed(self, tasks: asyncio.TaskGroup) -> None:
        await self._fit_window()
        place: Place | None = Place()
        while place:
            while self._is_full():
                self._room.clear()
                await self._room.wait()
            place = await self._loan(self._input.weight, "files").run(partial(self._feed_from, place, tasks))

    async def _feed_from(self, first: Place, tasks: asyncio.TaskGroup) -> Place | None:
        """Gives the place at which it had to stop, if any."""
        progress = self._progress
        await reserve(self._input.weight)
        async for place in self._input.places(first):
            if not progress.is_done(index := self._next):
                if self._is_full() and not await self._has_room_soon():
                    place.data = None
                    return place
                if index >= progress.batch.reserved and not self._server.stopped:
                    await progress.save(reserved=index + 4 * self._window)
                self._start(index, place, tasks)
            self._next += 1
        return None

    async def _has_room_soon(self) -> bool:
        """It does not wait for long, as a line may need the very memory with which the file is read."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_HOLD_S):
                while self._is_full():
                    self._room.clear()
                    await self._room.wait()
        return not self._is_full()

    def _start(self, index: int, place: Place, tasks: asyncio.TaskGroup) -> None:
        self._flying[index] = 0 if index < self._doubtful else self._progress.revision
        self._bytes += place.size
        loan = self._loan(self._server.weight_of(place), "lines")
        if not (opened := loan.open_now()):
            place.data = None
            self._note_wait(True)
        tasks.create_task(self._serve(index, place, loan, opened=opened)).add_done_callback(lambda _: loan.settle())

    def _loan(self, needed: int, purpose: str) -> Loan:
        loan = Loan(self._lender, self._progress.batch.caller, needed, purpose)
        self._loans[loan] = needed
        if self._server.stopped:
            loan.hurry(needed)
        return loan

    async def _stop(self, why: Stopped) -> None:
        """Its lines must not wait behind those of the caller's other batches, which may be queued for hours."""
        for loan, needed in self._loans.items():
            loan.hurry(needed)
        await self._server.stop(why)

    def _is_full(self) -> bool:
        crowded = len(self._flying) >= self._window or self._bytes >= _WINDOW_BYTES
        return crowded or self._short > 0 or self._progress.unsaved_bytes >= _UNSAVED_BYTES

    def _note_wait(self, begins: bool) -> None:
        """Counts the lines that wait for memory."""
        self._short += 1 if begins else -1
        self._room.set()

    async def _serve(self, index: int, place: Place, loan: Loan, *, opened: bool) -> None:
        if not opened:
            self._note_wait(False)  # Its loan takes over the count.
        attempt = self._server.attempt_for(index, place, loan, doubtful=index < self._doubtful)
        self._progress.add(index, *await loan.run(attempt, self._note_wait))
        del self._flying[index]
        self._bytes -= place.size
        self._room.set()

    async def _save_in_rounds(self, tasks: asyncio.TaskGroup) -> None:
        """Each write also tells the other routers that this one lives."""
        progress, server, saves = self._progress, self._server, 0
        while True:
            cancelled = progress.batch.status == "cancelling"
            if not progress.stopped and (cancelled or self._broker.now() >= progress.batch.expires_at):
                progress.stopped = "cancelled" if cancelled else "expired"
                tasks.create_task(self._stop(progress.stopped))
            if await wait_for_event(self._over, SAVE_EVERY_S):
                return
            needed_from = min(self._flying.values(), default=progress.revision) if self._next >= self._doubtful else 0
            model = progress.batch.model or next(iter(server.models), "")
            await progress.save(unsent=max(0, progress.batch.total - self._next), model=model)
            await self._fit_window()
            if (saves := saves + 1) % _SAVES_A_PURGE == 0 and not progress.lacking:
                with suppress(Unavailable):
                    await self._batches.drop_results(progress.batch.id, needed_from)

    async def _fit_window(self) -> None:
        """For each slot, one line runs and one waits. Until its lines have named a model, all workers count."""
        with suppress(Unavailable):
            workers = await self._catalog.workers()
            pools = {pool for name in self._server.models for pool in self._catalog.pools_of(name)}
            slots = sum(each.max_concurrency for each in workers if each.pool in pools or not pools)
            self._window = min(_MOST_WINDOW, _LEAST_WINDOW + 2 * slots)
        self._room.set()

    async def _finish(self, status: BatchStatus, faults: tuple[LineFault, ...]) -> None:
        batch, now = self._progress.batch, int(self._broker.now())
        # The first chunks are as old as the batch.
        expires_at = batch.times["created"] + int(self._broker.options.storage_days * 86400)
        expires_at = min(expires_at, now + batch.keep_output_s) if batch.keep_output_s else expires_at
        for kind, content in zip(("output", "errors"), (batch.output, batch.errors), strict=True):
            if content.size:
                file = File(
                    FORMAT, batch.file_id(kind), now, f"{batch.id}_{kind}.jsonl", "batch_output", content, expires_at
                )
                (blob := self._progress.blobs[kind]).rewind(content.size)
                await patiently(partial(blob.keep, expires_at if batch.keep_output_s else 0))
                await patiently(partial(self._batches.files.add, batch.caller, file))
        if status == "completed" and batch.status == "cancelling":
            status = "cancelled"
        await self._progress.save(status, unsent=0, **({"faults": faults} if faults else {}))
