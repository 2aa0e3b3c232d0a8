"""When a watcher pings and when it gives up, in simulated time."""

import asyncio
from types import SimpleNamespace

import pytest

from segue_fleet.nats.connection import Message
from segue_schemas.subjects import Subjects
from segue_worker.health.probe import Probe
from segue_worker.tokens.beats import Beats
from tests.simulation.loop import SimLoop

FAULT_AT = 1.001


def watched(*, step_s, fault, asks_for_beats=True, stranger=False):
    """The times of the pings that a worker gets before its fault, and how long after that it is missed."""
    pings, hearers = [], {}

    async def subscribe(inbox, hear):
        hearers[inbox] = hear

    def send(inbox, data, headers=None):
        loop.call_soon(hearers[inbox], Message(inbox, "", data, headers))

    def ping(subject, data, reply):
        if loop.time() - began < FAULT_AT:
            pings.append(loop.time() - began)
            send(reply, b"")
            for each in beating:
                each.pinged(reply)
        elif fault == "dead":
            send(reply, b"", b"NATS/1.0 503\r\n\r\n")

    async def append(beats, until_s):
        while step_s and loop.time() - began < until_s:
            beats.send(loop.time())
            await asyncio.sleep(step_s)

    async def watch():
        bus = SimpleNamespace(new_inbox=lambda: "inbox", subscribe=subscribe, publish=ping)
        probe = Probe(SimpleNamespace(bus=bus, subjects=Subjects(), clock=loop.time), 0.1, set(), beats=asks_for_beats)
        await probe.open()
        missing = asyncio.create_task(probe.until_missed("w"))
        async with asyncio.TaskGroup() as tasks:
            for beats, until_s in zip(beating, (FAULT_AT, 2 * FAULT_AT), strict=False):
                tasks.create_task(append(beats, until_s))
            await missing
            return loop.time() - began - FAULT_AT

    beating = [Beats(name, SimpleNamespace(publish=send)) for name in ("w", "watched before")[: 1 + stranger]]
    with asyncio.Runner(loop_factory=SimLoop) as runner:
        loop = runner.get_loop()
        began = loop.time()
        return pings, runner.run(watch())


@pytest.mark.parametrize("step_s", [0.001, 0.01, 0.02, 0.05])
@pytest.mark.parametrize("fault", ["dead", "hung"])
def test_a_busy_worker_is_not_pinged_and_is_missed_soon_after_its_next_step(step_s, fault):
    pings, missed_s = watched(step_s=step_s, fault=fault)
    assert pings == [0]
    assert 0 < missed_s <= 1.5 * max(step_s, 0.02)


@pytest.mark.parametrize("case", [{"step_s": 0}, {"step_s": 0.5}, {"step_s": 0.02, "asks_for_beats": False}])
@pytest.mark.parametrize("fault", ["dead", "hung"])
def test_without_beats_it_is_pinged_at_the_interval(case, fault):
    pings, missed_s = watched(**case, fault=fault)
    assert 9 <= len(pings) <= 11
    assert 0 < missed_s <= 0.125


def test_the_beats_of_another_worker_do_not_hide_a_fault():
    assert watched(step_s=0.02, fault="hung", stranger=True)[1] <= 0.03
