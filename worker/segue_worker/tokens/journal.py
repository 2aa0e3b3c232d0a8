"""The token path: one journal append for the whole batch, and frames only after it is acknowledged.

Each append is conditional on the one before, so anyone can stop this worker from publishing by appending a revoke.
The chain goes on only when every record in between has been read and obeyed. One append is in flight at a time,
and what the engine makes meanwhile joins the next.
"""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Set
from itertools import islice

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.ownership import rules
from segue_fleet.tasks import persist
from segue_schemas.errors import Conflict, UnknownFormat
from segue_schemas.frames import StepMessage, encode_frames, encode_step
from segue_schemas.output import Details, Entry
from segue_schemas.records import FORMAT, Hold, JournalRecord, Revoke
from segue_worker.metrics import WorkerMetrics
from segue_worker.tokens.batch import Batch
from segue_worker.tokens.heartbeats import Heartbeats
from segue_worker.tokens.stream import Stream

log = logging.getLogger(__name__)

MAX_ENTRIES = 512
"""A larger batch takes several records a step, oldest news first. Each holds up the event loop only briefly, and
routers send one while the next is made."""
_ENTRY_BYTES = 32
_TOKEN_BYTES = 10
_HOLD_BYTES = 640
_MARK_BYTES = 64


class JournalWriter:
    def __init__(
        self,
        worker: str,
        broker: Broker,
        batch: Batch,
        metrics: WorkerMetrics,
        before_append: Callable[[], None],
        on_revoked: Callable[[Set[Revoke] | None], None],
    ) -> None:
        self.worker = worker
        self._broker = broker
        self._batch = batch
        self._metrics = metrics
        self._holds: dict[int, Hold] = {}
        self._drops: list[int] = []
        self._record = JournalRecord(FORMAT)
        self._staged: dict[Stream, Entry] = {}
        self._details: dict[int, Details] = {}
        self._must_write = True
        self._heartbeats = Heartbeats(worker, broker.subjects.alerts(worker))
        self.position = 0
        """The last record that is known to be in the journal."""
        self.count = self.needed_from = 0
        self.written_at = 0.0
        self.anchored = asyncio.Event()
        """Set while there is a record for claims to name."""
        self.floor = 0
        """Positions below this were lost with the journal."""
        self._before_append = before_append
        """What this publishes leaves in one packet with the record."""
        self._on_revoked = on_revoked
        """It must mute those streams before it returns. None says that the revokes cannot be known."""

    def hold(self, hold: Hold, *, soon: bool) -> None:
        """Unless it is wanted `soon`, it waits for the next step's record, or for `flush`."""
        self._holds[hold.slot] = hold
        if soon:
            self._batch.news.set()

    def flush(self) -> None:
        if self._holds:
            self._batch.news.set()

    def drop(self, slot: int) -> None:
        self._holds.pop(slot, None)
        self._drops.append(slot)

    def touch(self) -> None:
        """Asks for a record even if there are no tokens."""
        self._must_write = True
        self._batch.news.set()

    async def run(self) -> None:
        batch = self._batch
        while True:
            batch.news.clear()
            self._collect()
            if self._staged or self._holds or self._must_write:
                await self.commit()
                self.publish()
            if batch.changed or (self._holds and len(self._holds) > self._holds_a_record):
                await asyncio.sleep(0)  # The frames leave at the loop's next turn, and should not wait for a record.
            else:
                await batch.news.wait()

    @property
    def _holds_a_record(self) -> int:
        return max(1, self._broker.bus.max_payload // 8 // _HOLD_BYTES)

    def _collect(self) -> None:
        changed, streams, staged = self._batch.changed, self._batch.streams, self._staged
        room = self._broker.bus.max_payload // 2
        for job in list(islice(changed, MAX_ENTRIES)):
            del changed[job]
            stream = streams.get(job)
            if stream is None or not stream.live:
                continue
            try:
                entry = stream.cut()
            except BaseException as error:
                stream.fail(error)
                continue
            if entry:
                staged[stream] = entry
                room -= _ENTRY_BYTES + _TOKEN_BYTES * len(entry.tokens) + 4 * len(entry.text)
                if stream.details:
                    self._details[stream.slot] = stream.details
                    room -= _size_of(stream.details)
                if job.tokens:
                    changed[job] = None
                if room <= 0:
                    break

    async def commit(self) -> None:
        limit = self._holds_a_record
        holds = [self._holds.pop(number) for number in list(self._holds)[:limit]] if self._holds else []
        drops, self._drops = self._drops[: 64 * limit], self._drops[64 * limit :]
        self._must_write = False
        self.count += 1
        started, entries = self._broker.clock(), list(self._staged.values())
        details, self._details = self._details, {}
        now = self._broker.now()
        self._record = JournalRecord(FORMAT, self.count, now, self.needed_from, entries, holds, drops, [], details)
        self._before_append()
        await persist(self._append)
        self.written_at = self._broker.clock()
        self._metrics.append_time.observe(self.written_at - started)

    async def _append(self) -> None:
        """One attempt. A retry repeats the same record, so it does not matter which of the two is stored."""
        try:
            self._advance(await self._broker.journals.append(self.worker, self._record, self.position))
        except Conflict:
            if not await self._catch_up():
                raise

    async def _catch_up(self) -> bool:
        """Reads what broke the chain. True if the record in hand turns out to be stored."""
        journals = self._broker.journals
        end = await journals.end(self.worker)
        if end == self.position:
            return False
        try:
            records = await journals.read(self.worker, self.position or 1, end) if end > self.position else {}
        except UnknownFormat:  # A later release's revoke.
            records = {}
        if self.position and self.position not in records:
            self._start_over(end)
            return False
        if revokes := rules.revokes_in(records, self.position):
            self._metrics.stale_appends.inc()
            self._obey(revokes)
        if end:
            self._advance(end)
        return any(each.number == self._record.number for each in records.values())

    def _obey(self, revokes: set[Revoke]) -> None:
        log.warning("%d requests were revoked", len(revokes))
        self._on_revoked(revokes)
        gone = {stream.slot for stream in self._staged if Revoke(stream.id, stream.epoch) in revokes}
        entries = [entry for entry in self._record.entries if entry.slot not in gone]
        self._record = replace(self._record, entries=entries)

    def _start_over(self, end: int) -> None:
        """The last record is gone, and with it any revoke that followed: so every request counts as revoked."""
        log.warning("this worker's journal is gone or unreadable; giving up its requests")
        self._on_revoked(None)
        self._record = replace(self._record, entries=[])
        self.anchored.clear()
        self.position = 0
        if end:
            self._advance(end)

    def _advance(self, position: int) -> None:
        self.position = position
        if not self.anchored.is_set():
            self.floor = position
            self.anchored.set()

    def publish(self) -> None:
        now, streams = self.written_at, [stream for stream in self._staged if stream.live]
        by_subject: defaultdict[str, list[Stream]] = defaultdict(list)
        for stream in streams:
            for subject in stream.routes:
                by_subject[subject].append(stream)
        for subject, senders in by_subject.items():
            encode = self._step_message if self._broker.subjects.is_router(subject) else self._frames
            self._broker.bus.publish_all(subject, senders, encode)
        self._staged.clear()
        for spoke_at, count in Counter([stream.spoke_at for stream in streams]).items():
            if spoke_at:
                self._metrics.inter_token.observe(now - spoke_at, count)
        for stream in streams:
            self._metrics.generation_tokens += stream.made - stream.sent
            stream.sent, stream.spoke_at = stream.made, now
            if stream.on_sent:
                stream.on_sent()

    def _frames(self, streams: list[Stream]) -> bytes:
        return encode_frames([stream.delta(self._staged[stream]) for stream in streams])

    def _step_message(self, streams: list[Stream]) -> bytes:
        entries, meanings = list(map(self._staged.__getitem__, streams)), [each.meaning for each in streams]
        scored = any(details.logprobs for details in self._record.details.values())
        step = StepMessage(
            [each.id for each in streams],
            [each.offset for each in entries],
            [each.made for each in streams],
            [each.text for each in entries],
            meanings if meanings.count(None) < len(meanings) else None,
            [each.logprobs for each in streams] if scored else None,
            self._heartbeats.take(self.written_at),
        )
        return encode_step(step)


def _size_of(details: Details) -> int:
    size = _MARK_BYTES * len(details.marks) + sum(map(len, details.logprobs)) + len(details.splitter)
    for mark in details.marks:
        for part in mark.parts:
            size += _MARK_BYTES + 4 * len(part.text)
    return size
