"""Batches, in the files' stream. Routers run them, and anyone may create, read and cancel them."""

from typing import NamedTuple

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.operations import PATIENCE_S
from segue_fleet.stores.files import Files
from segue_fleet.tasks import persist
from segue_schemas.callers import Owner, is_named
from segue_schemas.errors import Conflict
from segue_schemas.records import FORMAT, pack, unpack
from segue_schemas.stored import Batch, BatchStatus, File, window_s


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
        batch = Batch(
            v=Batch.version if is_named(caller) else FORMAT,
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
        await self._objects.put(f"batch.{caller}.{batch.id}", pack(batch))
        self.announce()
        return batch

    async def read(self, caller: str, batch_id: str) -> Revised | None:
        stored = await self._objects.get(f"batch.{caller}.{batch_id}")
        return Revised(unpack(stored.data, Batch), stored.seq) if stored else None

    async def write(self, batch: Batch, revision: int) -> Revised:
        """Raises `Conflict` if `revision` is not current, which may be due to an earlier try of this write."""
        return Revised(batch, await self._objects.put(f"batch.{batch.caller}.{batch.id}", pack(batch), after=revision))

    async def cancel(self, caller: str, batch_id: str) -> Batch | None:
        async def attempt() -> Batch | None:
            found = await self.read(caller, batch_id)
            if found and found.batch.status in ("validating", "in_progress"):
                found = await self.write(self.with_status(found.batch, "cancelling"), found.revision)
            return found.batch if found else None

        return await persist(attempt, within_s=PATIENCE_S, on=(Conflict,))

    def with_status(self, batch: Batch, status: BatchStatus) -> Batch:
        return replace(batch, status=status, times=batch.times | {status: int(self._broker.now())})

    async def ids(self, caller: str) -> list[str]:
        return [key.rpartition(".")[2] for key in await self._objects.keys(f"batch.{caller}.*")]

    async def opened(self) -> list[Opened]:
        """The oldest first."""
        return sorted((Opened(*key.split(".")[1:]) for key in await self._objects.keys("open.>")), key=lambda o: o.id)

    async def close(self, opened: Opened) -> None:
        await self.drop_results(opened.id)
        await self._objects.remove(f"open.{'.'.join(opened)}")
        await self.files.collect(opened.caller, opened.input_id)

    def result_subject(self, batch_id: str, request_id: str) -> str:
        """A worker notes here that the request has ended. Its claim is kept for as long as the note is."""
        return self._broker.subjects.batch_result(f"{batch_id}.{request_id}")

    async def has_ended(self, batch_id: str, request_id: str) -> bool:
        return await self._objects.last(self.result_subject(batch_id, request_id)) is not None

    async def drop_results(self, batch_id: str, before: int | None = None) -> None:
        await self._objects.purge(self.result_subject(batch_id, "*"), before)

    def announce(self) -> None:
        """Has the routers look at once."""
        self._broker.bus.publish(self._broker.subjects.batches, b"")
