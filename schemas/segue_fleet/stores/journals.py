"""The journal store: one subject for each worker process."""

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.jetstream import NS, Stored, Stream
from segue_schemas.errors import Unavailable
from segue_schemas.records import FORMAT, JournalRecord, Revoke, pack, unpack
from segue_schemas.subjects import Subjects

_PARALLEL_READS = 8
_REVOKES_A_RECORD = 256

Records = dict[int, JournalRecord]
"""By sequence, in order."""


class Journals:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._subjects = subjects
        self._stream = Stream(bus, subjects.stream("journal"))

    async def ensure(self, replicas: int, retention_s: float) -> None:
        # Live workers trim their own journals. The age limit clears up after dead ones, once no claim can name them.
        await self._stream.ensure(replicas, subjects=[self._subjects.journal("*")], max_age=int(2 * retention_s * NS))

    async def append(self, worker: str, record: JournalRecord, after: int | None) -> int:
        return await self._stream.append(self._subjects.journal(worker), pack(record), after=after)

    async def revoke(self, worker: str, revokes: list[Revoke]) -> int:
        """Breaks the worker's chain of appends. Gives the sequence of the last record that this took."""
        for index in range(0, max(1, len(revokes)), _REVOKES_A_RECORD):
            record = JournalRecord(FORMAT, revokes=revokes[index : index + _REVOKES_A_RECORD])
            sequence = await self.append(worker, record, None)
        return sequence

    async def end(self, worker: str) -> int:
        """The sequence of the last record; 0 if there is none."""
        stored = await self._stream.last(self._subjects.journal(worker))
        return stored.seq if stored else 0

    async def start(self, worker: str) -> int:
        """The sequence of the first record that trimming has kept; 0 if there is none."""
        stored = await self._stream.next(self._subjects.journal(worker), 1)
        return stored.seq if stored else 0

    async def read_needed(self, worker: str) -> Records:
        """From the oldest record that the worker's claims and holds need, to the end."""
        last = await self._stream.last(self._subjects.journal(worker))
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

        if not await self._stream.scan(self._subjects.journal(worker), range(first, last + 1), _PARALLEL_READS, note):
            raise Unavailable(f"the journal does not show record {last} yet")  # A deposed leader has answered.
        return dict(sorted(found.items()))

    async def trim(self, worker: str, keep_from: int) -> None:
        await self._stream.purge(self._subjects.journal(worker), before=keep_from)
