"""When a watcher pings and when it gives up, in simulated time."""

import asyncio
from itertools import cycle
from types import SimpleNamespace

import pytest

from segue_fleet.nats.connection import Message
from segue_router.streaming.late_beats import LateBeats
from segue_schemas.frames import Beat
from segue_schemas.subjects import Subjects
from segue_worker.health.probe import Probe
from segue_worker.tokens.beats import Beats
from tests.simulation.loop import SimLoop

FAULT_AT = 3.001


def watched(*, steps_s, fault, first=True, busy_until=FAULT_AT, router_until=2 * FAULT_AT, stranger=False):
    """The times of the pings that a worker gets before its fault, and how long after that it is missed."""
    pings, hearers = [], {}

    def now():
        return loop.time() - began

    async def subscribe(inbox, hear):
        hearers[inbox] = hear

    def send(inbox, data, headers=None):
        loop.call_soon(hearers[inbox], Message(inbox, "", data, headers))

    def ping(subject, data, reply):
        if now() < FAULT_AT:
            pings.append(now())
            send(reply, [each.answer_ping(reply, loop.time()) for each in beating][0])  # noqa: RUF015
        elif fault == "dead":
            send(reply, b"", b"NATS/1.0 503\r\n\r\n")

    async def step(router, beats, until_s):
        for step_s in cycle(steps_s):
            if now() >= until_s:
                return
            if beat := beats.take(loop.time()):
                router.hear(beat)
            await asyncio.sleep(step_s)

    async def watch():
        bus = SimpleNamespace(new_inbox=lambda: "inbox", subscribe=subscribe, publish=ping)
        probe = Probe(SimpleNamespace(bus=bus, subjects=Subjects(), clock=loop.time), 0.1, set(), first=first)
        await probe.open()
        missing = asyncio.create_task(probe.until_missed("w"))
        router = LateBeats(SimpleNamespace(publish=lambda *message: now() < router_until and send(*message)))
        async with asyncio.TaskGroup() as tasks:
            for beats, until_s in zip(beating, (busy_until, 2 * FAULT_AT), strict=False):
                tasks.create_task(step(router, beats, until_s))
            await missing
            return now() - FAULT_AT

    beating = [Beats(name) for name in ("w", "watched before")[: 1 + stranger]]
    with asyncio.Runner(loop_factory=SimLoop) as runner:
        loop = runner.get_loop()
        began = loop.time()
        return pings, runner.run(watch())


@pytest.mark.parametrize("steps_s", [[0.001], [0.01], [0.02], [0.05], [0.02, 0.024, 0.016]], ids=str)
@pytest.mark.parametrize("fault", ["dead", "hung"])
def test_a_busy_worker_is_seldom_pinged_and_is_missed_soon_after_its_next_step(steps_s, fault):
    pings, missed_s = watched(steps_s=steps_s, fault=fault)
    assert 3 <= len([at for at in pings if at > 1]) <= 4
    assert 0 < missed_s <= 1.2 * max(*steps_s, 0.02) + 0.007


def test_one_stall_does_not_make_a_router_patient():
    assert watched(steps_s=[0.02] * 143 + [0.09], fault="dead")[1] <= 0.03


@pytest.mark.parametrize("case", [{"steps_s": []}, {"steps_s": [0.02], "first": False}])
@pytest.mark.parametrize("fault", ["dead", "hung"])
def test_without_beats_it_is_pinged_at_the_interval(case, fault):
    pings, missed_s = watched(**case, fault=fault)
    assert 30 <= len(pings) <= 31
    assert 0 < missed_s <= 0.125


@pytest.mark.parametrize("idle_s", [0.05, 0.15, 0.3, 0.45])
def test_a_worker_that_has_just_become_idle_is_pinged_at_the_interval_again(idle_s):
    assert watched(steps_s=[0.02], fault="hung", busy_until=FAULT_AT - idle_s)[1] <= 0.125


@pytest.mark.parametrize("step_s", [0.09, 0.13, 0.7])
def test_long_steps_do_not_delay_the_news(step_s):
    assert watched(steps_s=[step_s], fault="hung")[1] <= 0.125


def test_a_worker_that_goes_with_its_router_is_missed_at_the_next_ping():
    assert watched(steps_s=[0.02], fault="hung", router_until=FAULT_AT)[1] <= 0.525


def test_the_beats_of_another_worker_do_not_hide_a_fault():
    assert watched(steps_s=[0.02], fault="hung", stranger=True)[1] <= 0.035


def test_a_router_sends_nothing_to_a_watcher_that_is_no_subject():
    async def hear():
        router = LateBeats(SimpleNamespace(publish=lambda subject, _: told.append(subject)))
        router.hear(Beat("a", "inbox 0\r\n\r\nPUB elsewhere"))
        router.hear(Beat("b", "inbox"))
        await asyncio.sleep(1)

    told = []
    with asyncio.Runner(loop_factory=SimLoop) as runner:
        runner.run(hear())
    assert told == ["inbox"]
