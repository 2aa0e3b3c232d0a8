"""When a monitor pings another worker and when it begins an inquiry, in simulated time."""

import asyncio
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from segue_fleet.tasks import Tasks
from segue_router.streaming.heartbeats import HeartbeatTimers
from segue_schemas.errors import NoResponders, Unavailable
from segue_schemas.frames import Heartbeat
from segue_schemas.subjects import Subjects
from segue_worker.health.peers import Peers
from segue_worker.settings import Settings
from segue_worker.tokens.heartbeats import Heartbeats
from tests.simulation.loop import SimLoop

FAULT_AT = 3.001


def watched(*, steps_s, fault, first=True, busy_until=FAULT_AT, router_until=2 * FAULT_AT, stranger=False):
    """The times of the routine pings that a worker gets before its fault, and how long after that it is missed."""
    pings, hearers, subjects, missed = [], {}, Subjects(), asyncio.Event()

    def now():
        return loop.time() - began

    async def subscribe(subject, hear):
        hearers[subject] = hear

    def alert(subject, data):
        if now() < router_until and subject in hearers:
            loop.call_soon(hearers[subject], data)

    async def ping(worker, timeout_s):
        if worker != "w":
            return
        if now() < FAULT_AT:
            pings.append(now())
            return
        await asyncio.sleep(timeout_s if fault == "hung" else 0)
        raise Unavailable if fault == "hung" else NoResponders

    async def stays_silent(worker):
        if worker == "w" and now() >= FAULT_AT:
            missed.set()

    async def step(router, worker, until_s):
        heartbeats = Heartbeats(worker, subjects.alerts(worker))
        for step_s in cycle(steps_s):
            if now() >= until_s:
                return
            if heartbeat := heartbeats.take(loop.time()):
                router.hear(heartbeat)
            await asyncio.sleep(step_s)

    async def watch():
        broker = SimpleNamespace(
            bus=SimpleNamespace(subscribe=subscribe),
            subjects=subjects,
            workers=SimpleNamespace(ping=ping),
            read_tenants=AsyncMock(),
            registry=AsyncMock(worker_ids=AsyncMock(return_value=["a", "w"] if first else ["a", "b", "w"])),
        )
        tasks, router = Tasks(pytest.fail), HeartbeatTimers(SimpleNamespace(publish=alert))
        peers = Peers(SimpleNamespace(id="a"), broker, None, Settings(), None, tasks, lambda: None)
        peers._stays_silent = stays_silent
        tasks.spawn(peers.run(), "monitoring")
        tasks.spawn(step(router, "w", busy_until), "steps")
        tasks.spawn(step(router, "x", 2 * FAULT_AT * stranger), "another worker's steps")
        await asyncio.wait_for(missed.wait(), 10)
        return now() - FAULT_AT

    with asyncio.Runner(loop_factory=SimLoop) as runner:
        loop = runner.get_loop()
        began = loop.time()
        return pings, runner.run(watch())


@pytest.mark.parametrize("steps_s", [[0.001], [0.01], [0.02], [0.05], [0.02, 0.024, 0.016]], ids=str)
@pytest.mark.parametrize("fault", ["dead", "hung"])
def test_a_busy_worker_is_missed_soon_after_its_next_step(steps_s, fault):
    _, missed_s = watched(steps_s=steps_s, fault=fault)
    assert 0 < missed_s <= 1.2 * max(*steps_s, 0.02) + 0.007


def test_one_stall_does_not_make_a_router_patient():
    assert watched(steps_s=[0.02] * 143 + [0.09], fault="dead")[1] <= 0.03


@pytest.mark.parametrize("fault", ["dead", "hung"])
def test_an_idle_worker_is_pinged_at_the_interval(fault):
    pings, missed_s = watched(steps_s=[], fault=fault)
    assert 30 <= len(pings) <= 31
    assert 0 < missed_s <= 0.125


@pytest.mark.parametrize("fault", ["dead", "hung"])
def test_the_second_monitor_pings_seldom_and_leaves_the_first_time_to_act(fault):
    pings, missed_s = watched(steps_s=[0.02], fault=fault, first=False)
    assert 6 <= len(pings) <= 7
    assert 0.5 < missed_s <= 1.125


@pytest.mark.parametrize("idle_s", [0.05, 0.15, 0.3, 0.45])
def test_a_worker_that_has_just_become_idle_is_missed_at_the_next_ping(idle_s):
    assert watched(steps_s=[0.02], fault="hung", busy_until=FAULT_AT - idle_s)[1] <= 0.125


@pytest.mark.parametrize("step_s", [0.09, 0.13, 0.7])
def test_long_steps_do_not_delay_the_news(step_s):
    assert watched(steps_s=[step_s], fault="hung")[1] <= 0.125


def test_a_worker_that_goes_with_its_router_is_missed_at_the_next_ping():
    assert watched(steps_s=[0.02], fault="hung", router_until=FAULT_AT)[1] <= 0.125


def test_the_heartbeats_of_another_worker_do_not_hide_a_fault():
    assert watched(steps_s=[0.02], fault="hung", stranger=True)[1] <= 0.035


def test_a_router_sends_nothing_if_a_heartbeat_names_no_valid_subject():
    async def hear():
        router = HeartbeatTimers(SimpleNamespace(publish=lambda subject, _: told.append(subject)))
        router.hear(Heartbeat("a", "inbox 0\r\n\r\nPUB elsewhere"))
        router.hear(Heartbeat("b", "inbox"))
        await asyncio.sleep(1)

    told = []
    with asyncio.Runner(loop_factory=SimLoop) as runner:
        runner.run(hear())
    assert told == ["inbox"]
