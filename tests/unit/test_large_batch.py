"""A worker with very many requests."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from segue_schemas.records import FORMAT, Claim, Hold, JournalRecord, pack, unpack
from segue_worker.engines.base import Inputs, Job, Sampling
from segue_worker.model.detokenizer import Transcript
from segue_worker.scheduling.slots import Slots
from segue_worker.settings import Settings
from segue_worker.steps import Admission
from segue_worker.tokens.batch import Batch
from segue_worker.tokens.checkpoints import Checkpoints
from segue_worker.tokens.journal import MAX_ENTRIES, JournalWriter
from segue_worker.tokens.stream import Stream

STREAMS = 3 * MAX_ENTRIES


async def test_streams_take_turns_although_all_have_news_for_every_record():
    batch, records = Batch(Mock(), Mock()), asyncio.Queue()
    for slot in range(STREAMS):
        job, claim = Job(Inputs([1]), Sampling(100)), Claim(v=FORMAT, id=f"r{slot}", state="running", slot=slot)
        batch.start(Stream(claim, job, Transcript(SimpleNamespace(texts=["a"]), job.sampling, [])))

    def step():
        for job in batch.streams:
            job.tokens.append(0)
        batch._report(batch.streams)

    async def append(worker, record, after):
        records.put_nowait(unpack(pack(record), JournalRecord))
        step()
        return after + 1

    broker = Mock(bus=Mock(max_payload=1 << 20), now=lambda: 1.0, clock=lambda: 1.0, journals=Mock(append=append))
    step()
    writing = asyncio.create_task(JournalWriter("w", broker, batch, Mock(generation_tokens=0), Mock(), Mock()).run())
    written = [(await records.get()).entries for _ in range(6)]
    writing.cancel()
    assert [len(entries) for entries in written] == [MAX_ENTRIES] * 6
    assert [entry.slot for entries in written for entry in entries] == [*range(STREAMS)] * 2


@pytest.mark.parametrize(("streams", "records"), [(MAX_ENTRIES, 256), (STREAMS, 3 * 256)])
def test_a_request_is_checkpointed_no_more_often_in_a_large_batch(streams, records):
    journal = Mock(count=0)
    checkpoints = Checkpoints(Mock(claims=Mock(retention_s=3600), clock=lambda: 0.0), journal, Settings())
    for slot in range(streams):
        checkpoints.pin(Hold(slot, "r", slot, ""))
    for journal.count, due in ((records - 1, 0), (records, streams)):
        assert len(checkpoints.due()) == due


def test_a_search_for_work_to_displace_meets_only_lower_lanes():
    slots, held = Slots(4), {}
    for priority in (1, 0, -1, -2):
        held[priority] = Mock(slot=slots.take(Mock(), Admission()), priority=priority)
        slots.start(held[priority])
    slots.vacate(held[-2].slot)
    below = [list(slots.running(below=lane)) for lane in ("high", "normal", "low")]
    assert below == [[held[0], held[-1]], [held[-1]], []]
