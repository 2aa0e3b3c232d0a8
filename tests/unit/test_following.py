"""A reader sees each token once, whatever arrives."""

from types import SimpleNamespace

from segue_fleet.following import Follower, Healer
from segue_router.streaming.subscription import Leg
from segue_schemas.frames import ErrorInfo, Frame
from segue_schemas.request import Request


def follow(*frames):
    seen, healed = [], []
    follower = Follower(SimpleNamespace(heal=lambda each: healed.append(each.count)), "r", 0, seen.append, None)
    for frame in frames:
        follower.receive(frame)
    return seen, healed


def test_repeats_are_dropped_and_nothing_follows_the_ending():
    first, last = Frame("r", 0, [1, 2]), Frame("r", 2, [3], finish_reason="stop")
    assert follow(first, first, last, last, Frame("r", 3, [4])) == ([first, last], [])


def test_a_gap_asks_for_what_is_missing():
    first, second, third = (Frame("r", offset, [offset]) for offset in range(3))
    assert follow(first, third, second, third) == ([first, second, third], [1])


def test_an_error_counts_at_any_earlier_offset_and_repeats_no_token():
    error = Frame("r", 0, [1], "a", "error", error=ErrorInfo("not_resumable", ""))
    seen, _ = follow(Frame("r", 0, [1], "a"), error)
    assert [(frame.text, frame.error) for frame in seen] == [("a", None), ("", error.error)]


def test_a_routers_short_cut_also_drops_repeats_and_heals_gaps():
    written, healed = [], []
    healer = SimpleNamespace(heal=lambda each: healed.append(each.count))
    leg = Leg(healer, Request(id="r"), 0, None, None, stream=True, keyed=False)
    leg.outlet, leg.template = SimpleNamespace(write=written.append), b"<%b>"
    for row in [(0, 2, "a\n"), (0, 2, "a\n"), (3, 4, "early"), (2, 3, ""), (3, 4, "b")]:
        leg.receive_text(*row)
    leg.paused = True
    leg.receive_text(4, 5, "unread")
    assert (written, healed, leg.count) == ([b'<"a\\n">', b'<"b">'], [2], 4)


async def test_a_larger_backlog_is_asked_after_no_more_often_but_at_once_after_a_reconnect():
    async def attaches(waiting):
        bus, asked = SimpleNamespace(on_reconnect=[]), []
        healer = Healer(bus)
        await healer.close()

        def heal(follower):
            follower.quiet = 0
            asked.append(follower)

        healer.heal = heal
        healer.followers = {Follower(healer, "r", 0, None, None) for _ in range(waiting)}
        for tick in range(400):
            if tick == 200:
                asked.clear()
            healer._tick()
        steady = len(asked)
        bus.on_reconnect[0]()
        healer._tick()
        assert set(asked[steady:]) == healer.followers
        return steady

    assert await attaches(5000) == await attaches(1000) > 0
