"""The journal store: one subject for each worker process."""

import asyncio
from itertools import pairwise

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.jetstream import NS, Stored, Stream
from segue_schemas.errors import Unavailable
from segue_schemas.records import JournalRecord, pack, unpack
from segue_schemas.subjects import Subjects

_PARALLEL_READS = 8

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
        """The records from `first` to `last`, which must name a record that was stored.

        Stretches are read side by side, with no consumer: creating one needs a cluster's meta leader.
        """
        subject = self._subjects.journal(worker)
        step = max(16, (last - first) // _PARALLEL_READS + 1)
        bounds = [*range(first, last + 1, step), last + 1]
        stretches = await asyncio.gather(*(self._walk(subject, start, stop, last) for start, stop in pairwise(bounds)))
        return {stored.seq: unpack(stored.data, JournalRecord) for stretch in stretches for stored in stretch}

    async def trim(self, worker: str, keep_from: int) -> None:
        await self._stream.purge(self._subjects.journal(worker), before=keep_from)

    async def _walk(self, subject: str, sequence: int, stop: int, last: int) -> list[Stored]:
        found = []
        while sequence < stop:
            stored = await self._stream.next(subject, sequence)
            if stored is None:  # Not the end, as `last` lies ahead: a deposed leader has answered.
                raise Unavailable(f"the journal does not show record {last} yet")
            if stored.seq < stop:
                found.append(stored)
            sequence = stored.seq + 1
        return found
