"""Text, stop strings and budgets are the same however the tokens arrive, and wherever the request moves."""

import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from segue_schemas.records import FORMAT, Claim, Output
from segue_worker.engines.base import Job, Sampling
from segue_worker.model.detokenizer import Transcript, Vocabulary, whole_characters
from segue_worker.tokens.stream import Stream

PIECES = [b"a", b"b", b"ab", b"ba", b"aab", b" ", b"", b"\xe4", b"\xbd", b"\xa0", b"\xe4\xbd", b"\xa0a", b"\xff"]
EOS = 6


class Pieces(Vocabulary):
    def __init__(self, pieces):
        self.bytes_of = pieces.__getitem__
        self.texts = [whole_characters(piece) for piece in pieces]


def answer(vocabulary, tokens, sampling, stops=(), *, moves=(), frame=1):
    """Feeds `frame` tokens at a time, and gives the stream a new owner at each offset in `moves`."""
    output, journalled = Output(), Output()
    for until in [*sorted(moves), len(tokens)]:
        job, claim = Job([1], sampling), Claim(v=FORMAT, id="r", state="running", output=output)
        stream = Stream(claim, job, Transcript(vocabulary, sampling, list(stops)))
        while not stream.ending and stream.made < min(until, len(tokens)):
            job.tokens += tokens[stream.made : min(until, stream.made + frame)]
            if entry := stream.cut():
                journalled.add_frame(entry.tokens, entry.pieces)
        output = stream.output
    assert journalled == output.part(0, output.starts[-1]), "the journal must give back every frame but the last"
    return "".join(output.pieces) + stream.ending.text, stream.ending.reason, len(output.tokens)


def reference(tokens, sampling, stops):
    """Decodes everything again after each token."""

    def text(count, final=False):
        return codecs.utf_8_decode(b"".join(PIECES[token] for token in tokens[:count]), "replace", final)[0]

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
)
def test_resumed_text_equals_undisturbed_text(tokens, stops, moves, frame, min_tokens, eos):
    sampling = Sampling(len(tokens), min_tokens, stop_token_ids=frozenset([EOS] * eos))
    moved = answer(Pieces(PIECES), tokens, sampling, stops, moves=moves, frame=frame)
    assert moved == answer(Pieces(PIECES), tokens, sampling, stops) == reference(tokens, sampling, stops)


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


def test_every_token_of_a_byte_level_vocabulary_decodes_as_the_library_does(tokenizer):
    tokens = list(range(tokenizer.get_vocab_size()))
    assert answer(Vocabulary(tokenizer, tokenizer.get_vocab_size()), tokens, Sampling(len(tokens)), frame=200)[
        0
    ] == tokenizer.decode(tokens)


def test_a_sentencepiece_vocabulary_keeps_its_spaces_and_bytes():
    names = ["▁", "a", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["</s>"])
    tokens = [3, 1, 0, *(4 + byte for byte in "🔥".encode()), 2, tokenizer.token_to_id("</s>")]
    assert (
        answer(Vocabulary(tokenizer, tokenizer.get_vocab_size()), tokens, Sampling(len(tokens)), moves=[5])[0]
        == " ba 🔥 a"
    )
