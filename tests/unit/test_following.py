"""A reader sees each token once, whatever arrives."""

from types import SimpleNamespace

from segue_router.following import Follower
from segue_schemas.frames import ErrorInfo, Frame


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
