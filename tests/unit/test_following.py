"""A reader sees each token once, whatever arrives."""

from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import AsyncMock

import msgspec
import pytest

from segue_fleet.following import Follower, Reattacher
from segue_fleet.nats.connection import Message
from segue_fleet.nats.jetstream import StreamInfo
from segue_fleet.ownership.events import Outcome
from segue_fleet.stores.queue_index import QueueIndex
from segue_router.streaming.relay import Relay
from segue_schemas.delta import Delta, ErrorInfo, Part
from segue_schemas.envelope import Envelope
from segue_schemas.errors import Unavailable
from segue_schemas.frames import StepMessage, encode_step
from segue_schemas.parts import REASONING
from segue_schemas.request import Request
from segue_schemas.subjects import Subjects


def tokens(offset, count=1, text="", **ending):
    return Delta("r", offset, offset + count, text, list(range(count)), **ending)


def follow(*deltas):
    seen, reattached = [], []
    follower = Follower(SimpleNamespace(reattach=lambda each: reattached.append(each.count)), "r", 0, seen.append, None)
    for delta in deltas:
        follower.receive(delta)
    return seen, reattached


def test_repeats_are_dropped_and_nothing_follows_the_ending():
    first, last = tokens(0, 2), tokens(2, finish_reason="stop")
    assert follow(first, first, last, last, tokens(3)) == ([first, last], [])


def test_a_gap_asks_for_what_is_missing():
    first, second, third = map(tokens, range(3))
    assert follow(first, third, second, third) == ([first, second, third], [1])


def test_an_error_counts_at_any_earlier_offset_and_repeats_no_token():
    error = tokens(0, 1, "a", finish_reason="error", error=ErrorInfo("not_resumable", ""))
    seen, _ = follow(tokens(0, 1, "a"), error)
    assert [(delta.text, delta.error) for delta in seen] == [("a", None), ("", error.error)]


async def test_a_routers_short_cut_also_drops_repeats_and_heals_gaps():
    written, reattached = [], []
    broker = SimpleNamespace(subjects=Subjects(), bus=SimpleNamespace(on_reconnect=[]))
    relay = Relay(broker, None, None, None)
    await relay.reattacher.close()
    relay.reattacher.reattach = lambda each: reattached.append(each.count)
    follower = relay.follow(Envelope(Request(id="r")), 0, None, stream=True)
    follower.write, follower.template = written.append, (b"<", b">")

    def receive(offset, end, text):
        relay._receive(Message("", "", encode_step(StepMessage(["r"], [offset], [end], [text]))))

    for row in [(0, 2, "a\n"), (0, 2, "a\n"), (3, 4, "early"), (2, 3, ""), (3, 4, "b")]:
        receive(*row)
    follower.paused = True
    receive(4, 5, "unread")
    assert (written, reattached, follower.count) == ([rb'<"a\n">', b'<"b">'], [2], 4)


async def test_the_short_cut_is_only_for_text_with_the_same_meaning():
    written, delivered = [], []
    relay = Relay(SimpleNamespace(subjects=Subjects(), bus=SimpleNamespace(on_reconnect=[])), None, None, None)
    await relay.reattacher.close()
    follower = relay.follow(Envelope(Request(id="r")), 0, delivered.append, stream=True)
    follower.write, follower.template, follower.meaning = written.append, (b"", b""), 0
    marked = [Part("tool_call", "", 0)]

    for at, meaning in enumerate([0, None, REASONING, 1, marked, 0]):
        relay._receive(Message("", "", encode_step(StepMessage(["r"], [at], [at + 1], [str(at)], [meaning]))))

    assert written == [b'"0"', b'"5"']
    assert [each.parts for each in delivered] == [None, [Part("reasoning", "2")], [Part("tool_call", "3", 1)], marked]


async def test_a_larger_backlog_is_asked_after_no_more_often_but_at_once_after_a_reconnect():
    async def attaches(waiting):
        bus, asked = SimpleNamespace(on_reconnect=[]), []
        reattacher = Reattacher(bus)
        await reattacher.close()

        def reattach(follower):
            follower.quiet = 0
            asked.append(follower)

        reattacher.reattach = reattach
        reattacher.followers = {Follower(reattacher, "r", 0, None, None) for _ in range(waiting)}
        for tick in range(400):
            if tick == 200:
                asked.clear()
            reattacher._tick()
        steady = len(asked)
        bus.on_reconnect[0]()
        reattacher._tick()
        assert set(asked[steady:]) == reattacher.followers
        return steady

    assert await attaches(5000) == await attaches(1000) > 0


async def test_a_router_gives_a_request_up_only_after_three_misses_in_a_row():
    outcomes, delivered = [Outcome.UNKNOWN] * 2 + [Outcome.KNOWN] + [Outcome.UNKNOWN] * 3, []
    operations = SimpleNamespace(attach=AsyncMock(side_effect=outcomes))
    relay = Relay(SimpleNamespace(subjects=Subjects(), bus=SimpleNamespace(on_reconnect=[])), operations, None, None)
    await relay.reattacher.close()
    follower = relay.follow(Envelope(Request(id="r")), 0, delivered.append, stream=True)
    follower.admitted = True
    for _ in outcomes:
        assert not delivered
        with suppress(Unavailable):
            await follower.attach(follower)
    assert delivered[0].error.code == "not_resumable"


async def test_a_queue_with_no_leader_cannot_show_that_a_request_is_missing():
    info = msgspec.convert({"cluster": {"leader": "", "replicas": [{"current": True}] * 2}}, StreamInfo)
    index = QueueIndex(SimpleNamespace(info=AsyncMock(return_value=info)), None, None, {}, None)
    with pytest.raises(Unavailable):
        await index.find("r")
    info.cluster.leader = "nats-1"
    assert await index.find("r") is None
