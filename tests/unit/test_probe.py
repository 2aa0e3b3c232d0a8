"""Knocks find a dead worker and pings a hung one. Time moves only by the appends that the probes ride with."""

import asyncio
from types import SimpleNamespace

import pytest

from segue_fleet.nats.connection import Message
from segue_schemas.calls import KNOCK
from segue_schemas.subjects import Subjects
from segue_worker.health.probe import Probe

HOUR = 3600
ECHOES = {
    "well": lambda data: None if data else Message("inbox", "", b""),
    "hung": lambda data: None,
    "dead": lambda data: Message("inbox", "", b"", b"NATS/1.0 503\r\n\r\n"),
}


async def probed(states):
    """What is sent to a worker that is in these states in turn, and whether it is missed."""
    sent, hearers, clock = [], [], [0]

    async def subscribe(_, hear):
        hearers.append(hear)

    def publish(subject, data, reply):
        if echo := ECHOES[states[len(sent)]](data):
            asyncio.get_running_loop().call_soon(hearers[0], echo)
        sent.append(data)

    bus = SimpleNamespace(new_inbox=lambda: "inbox", subscribe=subscribe, publish=publish)
    probe = Probe(SimpleNamespace(bus=bus, subjects=Subjects(), clock=lambda: clock[0]), HOUR, 2, set())
    await probe.open()
    watch = asyncio.create_task(probe.until_missed("w"))
    for _ in range(2 * len(states) - 1):
        for _ in range(4):
            await asyncio.sleep(0)
        clock[0] += HOUR / 2
        if len(sent) < len(states):
            probe.ride_along(clock[0])
    return sent, not watch.cancel()


@pytest.mark.parametrize(
    ("states", "sent", "missed"),
    [
        (["well"] * 5, [b"", KNOCK, KNOCK, b"", KNOCK], False),
        (["well"] + ["dead"] * 4, [b"", KNOCK], True),
        (["well"] + ["hung"] * 5, [b"", KNOCK, KNOCK, b""], True),
    ],
)
async def test_what_is_sent_until_a_worker_is_missed(states, sent, missed):
    assert await probed(states) == (sent, missed)
