"""Batches, in the files' stream. Routers run them, and anyone may create, read and cancel them."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.operations import PATIENCE_S
from segue_fleet.stores.files import Files
from segue_fleet.tasks import persist
from segue_schemas import pooling
from segue_schemas.callers import Owner, is_named
from segue_schemas.errors import Conflict, NoRoom, RequestError
from segue_schemas.records import FORMAT, pack, unpack
from segue_schemas.stored import Batch, BatchStatus, File, output_ids, window_s

MAX_OPEN = 1000
"""For each caller."""
_RECORD_BYTES = 8 << 10
"""What a record grows by, with a bit for each of 50,000 lines."""


class Revised(NamedTuple):
    batch: Batch
    revision: int


class Opened(NamedTuple):
    """A mark that stays until its batch has ended and been tidied up."""

    input_id: str
    caller: str
    id: str


class Batches:
    def __init__(self, broker: Broker, files: Files) -> None:
        self._broker = broker
        self._objects = files.objects
        self._notes = files.objects.under(broker.subjects.batch_result(""))
        self.files = files

    async def create(
        self,
        owner: Owner,
        file: File,
        endpoint: str,
        window: str,
        metadata: dict[str, str] | None,
        keep_output_s: int | None = None,
    ) -> Batch:
        now, caller = int(self._broker.now()), owner.caller
        if len(await self._objects.keys(f"open.*.{caller}.*")) >= MAX_OPEN:
            raise RequestError("overloaded", f"an API key may have {MAX_OPEN} batches that have not ended")
        batch = Batch(
            v=Batch.version if is_named(caller) or endpoint in pooling.ENDPOINTS else FORMAT,
            id=self.files.new_id("batch_"),
            caller=caller,
            tenant=owner.tenant,
            input_id=file.id,
            input=file.content,
            endpoint=endpoint,
            completion_window=window,
            expires_at=now + window_s(window),
            metadata=metadata,
            keep_output_s=keep_output_s,
            status="validating",
            times={"created": now},
        )
        await self._objects.put(f"open.{file.id}.{caller}.{batch.id}", b"")  # First, or a crash could orphan it.
        record = [(f"batch.{caller}.{batch.id}", pack(batch))]
        try:
            await self.files.blobs.blob("files", owner, batch.id).charge(len(record[0][1]) + _RECORD_BYTES, 0, record)
        except NoRoom:
            await self.close(Opened(file.id, caller, batch.id))
            raise
        self.announce()
        return batch

    async def read(self, caller: str, batch_id: str) -> Revised | None:
        stored = await self._objects.find(f"batch.{caller}.{batch_id}")
        return Revised(unpack(stored.data, Batch), stored.seq) if stored else None

    async def write(self, batch: Batch, revision: int) -> Revised:
        """Raises `Conflict` if `revision` is not current, which may be due to an earlier try of this write."""
        put = partial(self._objects.put, f"batch.{batch.caller}.{batch.id}", pack(batch), after=revision)
        try:
            return Revised(batch, await put())
        except NoRoom:  # In format 2 the notes were whole answers, and could fill the stream.
            await self.drop_results(batch.id)
            return Revised(batch, await put())

    async def cancel(self, caller: str, batch_id: str) -> Batch | None:
        async def attempt() -> Batch | None:
            found = await self.read(caller, batch_id)
            if found and found.batch.open and not found.batch.runner:
                return await self.end_unstarted(found, "cancelled")
            if found and found.batch.status in ("validating", "in_progress"):
                found = await self.write(self.with_status(found.batch, "cancelling"), found.revision)
            return found.batch if found else None

        return await persist(attempt, within_s=PATIENCE_S, on=(Conflict,))

    async def end_unstarted(self, found: Revised, status: BatchStatus) -> Batch:
        batch, _ = await self.write(self.with_status(found.batch, status), found.revision)
        await self.close(Opened(batch.input_id, batch.caller, batch.id))
        return batch

    async def remove(self, batch: Batch) -> None:
        """Its files stay."""
        await self._objects.remove(f"batch.{batch.caller}.{batch.id}")
        await self.files.blobs.forget("files", batch.id)

    async def caller_of(self, batch_id: str) -> str | None:
        return next((key.split(".")[1] for key in await self._objects.keys(f"batch.*.{batch_id}")), None)

    def with_status(self, batch: Batch, status: BatchStatus) -> Batch:
        return replace(batch, status=status, times=batch.times | {status: int(self._broker.now())})

    async def ids(self, caller: str) -> list[str]:
        return [key.rpartition(".")[2] for key in await self._objects.keys(f"batch.{caller}.*")]

    async def opened(self) -> list[Opened]:
        """The oldest first."""
        return sorted((Opened(*key.split(".")[1:]) for key in await self._objects.keys("open.>")), key=lambda o: o.id)

    async def close(self, opened: Opened) -> None:
        """The sweep finishes this if the process dies in between."""
        blobs, file_ids = self.files.blobs, (opened.input_id, *output_ids(opened.id))
        for file_id in file_ids:
            if not await self._objects.keys(f"file.*.{file_id}"):
                async for entry in blobs.entries("files", f"*.*.kept.{file_id}.>"):
                    with suppress(NoRoom):
                        await blobs.record("files", entry._replace(due_at=int(self._broker.now() + blobs.lease_s)))
        await self.drop_results(opened.id)
        await self._objects.remove(f"open.{'.'.join(opened)}")
        for file_id in file_ids:
            await self.files.collect(file_id)

    def result_subject(self, batch_id: str, request_id: str) -> str:
        """A worker notes here that the request has ended. Its claim is kept for as long as the note is."""
        return self._broker.subjects.batch_result(f"{batch_id}.{request_id}")

    async def has_ended(self, batch_id: str, request_id: str) -> bool:
        return await self._notes.get(f"{batch_id}.{request_id}") is not None

    async def drop_results(self, batch_id: str, before: int | None = None) -> None:
        await self._notes.remove(f"{batch_id}.*", before)

    async def drop_stray_results(self) -> None:
        """Those that came after their batch had ended, or that no batch has asked for."""
        noted = {key.partition(".")[0] for key in await self._notes.keys(">")}
        for batch_id in noted and noted - {each.id for each in await self.opened()}:
            await self._notes.remove(f"{batch_id}.>")

    def announce(self) -> None:
        """Has the routers look at once."""
        self._broker.bus.publish(self._broker.subjects.batches, b"")
