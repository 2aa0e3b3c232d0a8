"""Text, stop strings and budgets are the same however the tokens arrive, and wherever the request moves."""

import codecs
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segue_schemas.checks import MAX_STOP_CHARS
from segue_schemas.output import Output
from segue_schemas.records import FORMAT, Claim
from segue_schemas.request import MAX_STOPS
from segue_worker.engines.base import Inputs, Job, Sampling
from segue_worker.model.detokenizer import Transcript
from segue_worker.model.vocabulary import Vocabulary
from segue_worker.tokens.stream import MAX_FRAME_TOKENS, Stream

PIECES = [b"a", b"b", b"ab", b"ba", b"aab", b" ", b"", b"\xe4", b"\xbd", b"\xa0", b"\xe4\xbd", b"\xa0a", b"\xff"]
EOS = 6


class Pieces(Vocabulary):
    def __init__(self, pieces):
        self.data = pieces
        self.texts = [text if (text := piece.decode(errors="replace")).encode() == piece else None for piece in pieces]

    def opening(self, token):
        return self.data[token].removeprefix(b" ")


def answer(vocabulary, tokens, sampling, stops=(), *, moves=(), frame=1, chat=False):
    """Feeds `frame` tokens at a time, and gives the stream a new owner at each offset in `moves`."""
    output, journalled = Output(), Output()
    for until in [*sorted(moves), len(tokens)]:
        job, claim = Job(Inputs([1]), sampling), Claim(v=FORMAT, id="r", state="running", output=output)
        stream = Stream(claim, job, Transcript(vocabulary, sampling, list(stops), chat=chat))
        while not stream.ending and stream.made < min(until, len(tokens)):
            job.tokens += tokens[stream.made : min(until, stream.made + frame)]
            if entry := stream.cut():
                journalled.add_frame(entry.tokens, entry.pieces)
        output = stream.output
    assert journalled == output.part(0, output.starts[-1]), "the journal must give back every frame but the last"
    return "".join(output.pieces) + stream.ending.text, stream.ending.reason, len(output.tokens)


def reference(tokens, sampling, stops, chat):
    """Decodes everything again after each token."""

    def text(count, final=False):
        data = b"".join(PIECES[token] for token in tokens[:count])
        return codecs.utf_8_decode(data.removeprefix(b" " * chat), "replace", final)[0]

    for count in range(1, sampling.max_tokens + 1):
        if count > sampling.min_tokens:
            if tokens[count - 1] in sampling.stop_token_ids:
                return text(count - 1, True), "stop", count
            old, new = text(count - 1), text(count)
            found = [new.find(stop, max(0, len(old) - len(stop) + 1)) for stop in stops]
            if any(at >= 0 for at in found):
                return new[: min(at for at in found if at >= 0)], "stop", count
    return text(count, True), "length", count


@settings(max_examples=1500, deadline=None, derandomize=True, database=None)
@given(
    tokens=st.lists(st.integers(0, len(PIECES) - 1), min_size=1, max_size=24),
    stops=st.lists(st.text("ab 你", min_size=1, max_size=5), max_size=3),
    moves=st.lists(st.integers(0, 24), max_size=4),
    frame=st.integers(1, 6),
    min_tokens=st.integers(0, 8),
    eos=st.booleans(),
    chat=st.booleans(),
)
def test_resumed_text_equals_undisturbed_text(tokens, stops, moves, frame, min_tokens, eos, chat):
    sampling = Sampling(len(tokens), min_tokens, stop_token_ids=frozenset([EOS] * eos))
    moved = answer(Pieces(PIECES), tokens, sampling, stops, moves=moves, frame=frame, chat=chat)
    assert (
        moved == answer(Pieces(PIECES), tokens, sampling, stops, chat=chat) == reference(tokens, sampling, stops, chat)
    )


BYTES = [bytes([byte]) for byte in "🔥a".encode()] + [b"", b"\xff", b"a\xf0", b" a"]
FIRE = [0, 1, 2, 3]


@settings(max_examples=1500, deadline=None, derandomize=True, database=None)
@given(
    runs=st.lists(st.sampled_from([FIRE, FIRE * 5, [4], [5] * 30, *([token] for token in range(9))]), max_size=16),
    stops=st.lists(st.text("🔥a \ufffd", min_size=1, max_size=6), max_size=3),
    min_tokens=st.integers(0, 150),
    stop_id=st.sampled_from([None, 5, 6]),
    spare=st.integers(0, 1),
    chat=st.booleans(),
)
def test_a_resumed_transcript_is_one_that_was_fed_everything(runs, stops, min_tokens, stop_id, spare, chat):
    """Characters of four one-byte tokens and long runs with no text push the state as far back as it can lie."""
    tokens, vocabulary = [token for run in runs for token in run], Pieces(BYTES)
    sampling = Sampling(len(tokens) + spare, min_tokens, stop_token_ids=frozenset({stop_id}))

    def state(transcript):
        return (
            transcript.reason,
            transcript.plain_below,
            transcript._held,
            transcript._opening,
            transcript._utf8.getstate(),
        )

    fed = Transcript(vocabulary, sampling, stops, chat=chat)
    for cut in range(1, len(tokens) + 1):
        fed.feed(tokens[cut - 1 : cut])
        resumed = Transcript(vocabulary, sampling, stops, chat=chat)
        resumed.resume(tokens[:cut])
        assert state(resumed) == state(fed)
        if fed.reason:
            break


def lines_run(call):
    """How many lines of Python `call` runs."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


def near_misses(count):
    """The longest stop strings, each of which a run of the letter a matches in all but one place."""
    return ["a" * (MAX_STOP_CHARS - 2 - index) + "b" + "a" * (index + 1) for index in range(count)]


@pytest.mark.parametrize("stops", [[], near_misses(MAX_STOPS)], ids=["no stops", "most stops"])
def test_resuming_costs_the_same_late_in_an_answer_as_early(stops):
    class Counted(list):
        reads = 0

        def __getitem__(self, token):
            self.reads += 1
            return super().__getitem__(token)

    def work(count):
        vocabulary, sampling = Pieces(Counted(PIECES)), Sampling(200_000)
        claim = Claim(v=FORMAT, id="r", state="running", output=Output([0] * count, ["a"] * count, [0]))
        lines = lines_run(lambda: Stream(claim, Job(Inputs([1]), sampling), Transcript(vocabulary, sampling, stops)))
        return lines, vocabulary.data.reads

    assert work(110_000) == work(5_000)


def test_a_frame_costs_no_more_for_more_stop_strings():
    def work(stops):
        transcript = Transcript(Pieces(PIECES), Sampling(9000), near_misses(stops))
        transcript.feed([0] * 2000)
        return lines_run(lambda: transcript.feed([0] * MAX_FRAME_TOKENS))

    assert work(MAX_STOPS) == work(1) < 50 * MAX_FRAME_TOKENS


@pytest.mark.parametrize(
    ("pieces", "stop", "max_tokens", "expected"),
    [
        ("o there", "ozzy", 2, ("othere", "length", 2)),
        ("o zzy !", "ozzy", 3, ("", "stop", 2)),
        ("DEF G HI J", "DEFGHIJ", 4, ("", "stop", 4)),
        ("DEF G HI J", "DEFGHIJ", 3, ("DEFGHI", "length", 3)),
    ],
)
@pytest.mark.parametrize("move", range(5))
def test_a_possible_stop_string_is_held_back_across_a_move(pieces, stop, max_tokens, expected, move):
    vocabulary = Pieces(pieces.encode().split())
    assert answer(vocabulary, list(range(len(pieces.split()))), Sampling(max_tokens), [stop], moves=[move]) == expected


def test_min_tokens_counts_from_the_first_token_not_from_the_move():
    sampling = Sampling(30, min_tokens=10, stop_token_ids=frozenset({EOS}))
    assert answer(Pieces(PIECES), [0] * 8 + [EOS] * 22, sampling, moves=[8])[1:] == ("stop", 11)


def test_a_move_inside_a_character_keeps_it_whole(tokenizer):
    tokens, vocabulary = tokenizer.encode("你有点聪明🔥").ids, Vocabulary(tokenizer, tokenizer.get_vocab_size())
    assert any(vocabulary.texts[token] is None for token in tokens)
    for move in range(len(tokens) + 1):
        assert answer(vocabulary, tokens, Sampling(len(tokens)), moves=[move])[0] == "你有点聪明🔥"
