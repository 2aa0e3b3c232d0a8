"""The journal store: one subject for each worker process, in one of several streams."""

from functools import lru_cache

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.jetstream import NS, Stored, Stream
from segue_fleet.stores.retention import take_over_retention
from segue_schemas.errors import StoreFull, Unavailable
from segue_schemas.records import FORMAT, JournalRecord, Revoke, pack, unpack
from segue_schemas.subjects import Subjects, shard_of

MAX_SHARDS = 256
_PARALLEL_READS = 16
_SIZE = 4 << 30
_REVOKES_A_RECORD = 256
_BYTES_A_TRIM = 4 << 20
"""Logprobs can fill a small store between two of a worker's timed trims."""

Records = dict[int, JournalRecord]
"""By sequence, in order."""


class Journals:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._subjects = subjects
        self._bus = bus
        self._stream = lru_cache(maxsize=16)(lambda worker: self._shard(shard_of(worker)))
        self._subject = lru_cache(maxsize=16)(lambda worker: subjects.journal(worker, shard_of(worker)))
        self._untrimmed_bytes = self._trimmed_to = 0
        self.refusals = 0
        """How many of this process's appends have found no room."""

    async def ensure(self, replicas: int | None, shard: int = 0) -> None:
        """Live workers trim their own journals, and expiry clears up after dead ones."""
        stream = self._shard(shard)
        await take_over_retention(stream, await stream.ensure(replicas, _SIZE, subjects=[self._any(shard)]))

    async def idle(self, shard: int, since: float) -> dict[str, int]:
        """The last sequence of each of a shard's journals that has no later record, by worker."""
        stream, ends = self._shard(shard), {}
        await take_over_retention(stream, info := await stream.info(self._any(shard)))
        for subject in info.state.subjects:
            if (last := await stream.last(subject)) and last.stored_ns / NS <= since:
                ends[subject.rpartition(".")[2]] = last.seq
        return ends

    async def append(self, worker: str, record: JournalRecord, after: int | None) -> int:
        if self._untrimmed_bytes >= _BYTES_A_TRIM and record.needed_from not in (0, self._trimmed_to):
            self._untrimmed_bytes, self._trimmed_to = 0, record.needed_from
            await self.trim(worker, record.needed_from)
        data = pack(record)
        self._untrimmed_bytes += len(data)
        try:
            return await self._stream(worker).append(self._subject(worker), data, after=after)
        except StoreFull:
            self.refusals += 1
            raise

    async def revoke(self, worker: str, revokes: list[Revoke]) -> int:
        """Breaks the worker's chain of appends. Gives the sequence of the last record that this took."""
        for index in range(0, max(1, len(revokes)), _REVOKES_A_RECORD):
            record = JournalRecord(FORMAT, revokes=revokes[index : index + _REVOKES_A_RECORD])
            sequence = await self.append(worker, record, None)
        return sequence

    async def end(self, worker: str) -> int:
        """The sequence of the last record; 0 if there is none."""
        stored = await self._stream(worker).last(self._subject(worker))
        return stored.seq if stored else 0

    async def start(self, worker: str) -> int:
        """The sequence of the first record that trimming has kept; 0 if there is none."""
        stored = await self._stream(worker).next(self._subject(worker), 1)
        return stored.seq if stored else 0

    async def read_needed(self, worker: str) -> Records:
        """From the oldest record that the worker's claims and holds need, to the end."""
        last = await self._stream(worker).last(self._subject(worker))
        if last is None:
            return {}
        return await self.read(
            worker, unpack(last.data, JournalRecord).needed_from or await self.start(worker), last.seq
        )

    async def read(self, worker: str, first: int, last: int) -> Records:
        """The records from `first` to `last`, which must name a record that was stored."""
        found: Records = {}

        async def note(stored: Stored) -> None:
            found[stored.seq] = unpack(stored.data, JournalRecord)

        if not await self._stream(worker).scan(self._subject(worker), range(first, last + 1), _PARALLEL_READS, note):
            raise Unavailable(f"the journal does not show record {last} yet")  # A deposed leader has answered.
        return dict(sorted(found.items()))

    async def trim(self, worker: str, keep_from: int) -> None:
        await self._stream(worker).purge(self._subject(worker), before=keep_from)

    def _any(self, shard: int) -> str:
        return self._subjects.journal("*", shard)

    def _shard(self, shard: int) -> Stream:
        return Stream(self._bus, self._subjects.stream(f"journal{shard or ''}"), urgent=True)
