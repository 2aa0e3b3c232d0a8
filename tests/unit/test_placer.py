"""What a worker does with a long prompt, and when it tells the others, in simulated time."""

import asyncio
from array import array
from contextlib import asynccontextmanager
from functools import wraps
from types import SimpleNamespace

from msgspec.structs import replace

from segue_fleet.work import Work
from segue_schemas.calls import Answer, Load, decode_load
from segue_schemas.envelope import Delivery, Envelope
from segue_schemas.records import WorkerInfo
from segue_schemas.request import Request
from segue_schemas.subjects import Subjects
from segue_worker.engines.base import Inputs, Job, Sampling
from segue_worker.metrics import WorkerMetrics
from segue_worker.model.prompts import Prompt
from segue_worker.scheduling.placer import Placer
from segue_worker.scheduling.prefixes import landmarks, prefix_hashes
from segue_worker.scheduling.slots import Slots
from segue_worker.steps import Admission, Arrival, Prepared
from tests.simulation.loop import SimLoop

INFO = WorkerInfo(1, "here", "m", "r", "sim", "both", 32)
PROMPT, OTHER = [300] * 1024, [301] * 1024


class Rig:
    def __init__(self):
        self.sent, self.passed_to, self.clock = [], [], asyncio.get_running_loop().time
        bus = SimpleNamespace(max_payload=1 << 20, publish_bulk=self._publish, subscribe=lambda *_: asyncio.sleep(0))
        broker = SimpleNamespace(bus=bus, subjects=Subjects(), clock=self.clock, now=lambda: 0.0, tenants={})
        broker.workers, broker.claims = SimpleNamespace(ask=self._ask), SimpleNamespace(retention_s=600)
        self.slots, self.prompts = Slots(32), {}
        self.placer = Placer(INFO, broker, self.slots, WorkerMetrics(bus, "m", "both"), enabled=True, transport="")
        self.directory, self.reports = self.placer.directory, self.placer.reports

    def hear(self, worker, prompt=(), **fields):
        prefixes = array("Q", prefix_hashes(prompt, None)).tobytes()
        load = Load(worker, "both", "r/0", 32, 0, prefixes=prefixes, cache_clock=1, **fields)
        self.directory.hear(load, self.clock())

    async def place(self, prompt, **claim):
        work = Work(Delivery("m", "normal", 1, 0, b""), "r", "digest", Envelope(Request(prompt=prompt)))
        slot, claim = self.slots.take(work.delivery, Admission()), replace(work.first_claim(), **claim)
        prepared = Prepared(Arrival(slot, work), claim, work.request, Prompt(prompt, Sampling(1)), Inputs(prompt), [])
        self.prompts[slot.number] = prompt
        await self.placer.place(prepared, may_pass=True)
        return slot

    async def prefill(self, slot, cached_tokens=0):
        self.placer.began(slot)
        await asyncio.sleep(0.05)
        job = Job(Inputs(self.prompts[slot.number]), Sampling(1))
        job.cached_tokens = cached_tokens
        self.placer.spoke(slot, job)

    def vacate(self, slot):
        self.slots.vacate(slot)
        self.placer.vacated(slot)

    def announced(self, prompt):
        heard = {prefix for load in self.sent for prefix in array("Q", load.prefixes)}
        return heard >= set(landmarks(prefix_hashes(prompt, None)))

    def _publish(self, subject, data):
        self.sent.append(decode_load(data))

    async def _ask(self, worker, call, timeout_s):
        self.passed_to.append(worker)
        return Answer(True)


@asynccontextmanager
async def running():
    rig = Rig()
    reporting = asyncio.create_task(rig.reports.run())
    await asyncio.sleep(0.01)
    yield rig
    reporting.cancel()


def simulated(test):
    @wraps(test)
    def run():
        with asyncio.Runner(loop_factory=SimLoop) as runner:
            runner.run(test())

    return run


@simulated
async def test_a_request_is_not_passed_back_to_the_owner_that_crashed():
    async with running() as rig:
        rig.hear("gone", PROMPT)
        rig.hear("other")
        await rig.place(PROMPT, owner="gone", cause="crash")
        assert rig.passed_to == []
        rig.hear("gone", OTHER)
        await rig.place(OTHER, owner="gone", cause="preempted")
        assert rig.passed_to == ["gone"]


@simulated
async def test_a_lone_survivor_announces_a_context_when_its_answer_ends():
    async with running() as rig:
        await rig.prefill(slot := await rig.place(PROMPT, owner="gone", cause="crash"))
        assert not rig.announced(PROMPT)
        rig.vacate(slot)
        assert rig.announced(PROMPT)


@simulated
async def test_a_prefix_stays_here_unless_the_engine_has_shown_that_it_keeps_none():
    for cached_tokens, passed_to in [(len(PROMPT), []), (0, ["peer"])]:
        async with running() as rig:
            await rig.prefill(await rig.place(PROMPT))
            for _ in range(3):
                await rig.prefill(await rig.place(PROMPT), cached_tokens)
            await rig.prefill(await rig.place(OTHER))
            rig.hear("peer", PROMPT)
            await rig.place(PROMPT)
            assert rig.passed_to == passed_to


@simulated
async def test_a_peers_backlog_counts_for_less_as_time_passes():
    async with running() as rig:
        await rig.prefill(await rig.place([302] * 1024))
        rig.hear("peer", PROMPT, backlog_tokens=6000)
        await rig.place(PROMPT)
        assert rig.passed_to == []
        rig.hear("peer", OTHER, backlog_tokens=6000)
        await asyncio.sleep(0.3)
        await rig.place(OTHER)
        assert rig.passed_to == ["peer"]


@simulated
async def test_a_new_prefix_is_reported_at_once_and_one_just_after_it_when_the_gap_has_passed():
    async with running() as rig:
        await rig.place(PROMPT)
        await rig.place(OTHER)
        assert (rig.announced(PROMPT), rig.announced(OTHER)) == (True, False)
        await asyncio.sleep(0.006)
        assert rig.announced(OTHER)


@simulated
async def test_the_end_of_a_prefill_is_reported_with_a_step():
    async with running() as rig:
        await rig.prefill(await rig.place(PROMPT))
        await asyncio.sleep(0.02)
        assert rig.sent[-1].backlog_tokens == len(PROMPT)
        rig.reports.step()
        assert rig.sent[-1].backlog_tokens == 0


@simulated
async def test_a_small_prefill_waits_for_a_step_but_not_beyond_the_end_of_its_answer():
    async with running() as rig:
        await rig.place(OTHER)
        await asyncio.sleep(0.01)
        await rig.prefill(slot := await rig.place(short := [302] * 256))
        assert not rig.announced(short)
        rig.vacate(slot)
        assert rig.announced(short)


@simulated
async def test_a_prefix_that_keeps_coming_is_computed_here_even_if_its_holder_looks_idle():
    async with running() as rig:
        for _ in range(10):
            rig.hear("peer", PROMPT)
            rig.vacate(await rig.place(PROMPT))
        assert rig.passed_to == ["peer"] * 4


@simulated
async def test_a_worker_reports_its_adapters_even_if_it_places_nothing():
    """Or a worker that cannot load one would end requests that this one could run."""
    async with running() as rig:
        rig.placer.enabled = False
        rig.sent.clear()
        await asyncio.sleep(1)
        assert not rig.sent
        rig.placer.adapters = ["digest"]
        await asyncio.sleep(1)
        assert {(*load.adapters, load.open) for load in rig.sent} == {("digest", False)}
