"""An answer as it is stored: in a claim, its pages and a journal."""

from bisect import bisect_left
from itertools import accumulate, pairwise
from operator import attrgetter

import msgspec
from msgspec import Struct

from segue_schemas.delta import Logprob, Part
from segue_schemas.parts import CONTENT, Mark, parts_of

_AT = attrgetter("at")
pack_logprob = msgspec.msgpack.Encoder().encode
_unpack_logprob = msgspec.msgpack.Decoder(Logprob).decode


class Details(Struct, frozen=True, array_like=True, gc=False):
    """What a frame adds to an `Output` beside tokens and text."""

    marks: list[Mark]
    logprobs: list[bytes]
    splitter: bytes
    """Empty if it has not changed."""


class Entry(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    """One delta in a journal. There is one for each token, so its fields are stored in order: a new one goes last."""

    slot: int
    offset: int
    tokens: list[int]
    text: str
    lengths: list[int] | None = None
    """How many characters of the text each token freed. It may be left out for a single token."""

    @property
    def pieces(self) -> list[str]:
        if not self.lengths:
            return [self.text]
        return [self.text[start:end] for start, end in pairwise(accumulate(self.lengths, initial=0))]


class Output(Struct, omit_defaults=True):
    """Tokens, the text that each one freed, and where frames began. It only ever grows."""

    tokens: list[int] = []
    pieces: list[str] = []
    starts: list[int] = []
    marks: list[Mark] = []
    logprobs: list[bytes] = []
    """None at all, or one for each token. They stay packed, which makes them cheap to hold and to store."""
    splitter: bytes = b""
    """What a worker needs to go on splitting the text into parts. Empty if it is not being split."""
    vectors: list[bytes] = []
    """In place of all the above: an embedding or a score for each input. Only a finished claim has any."""

    @property
    def length(self) -> int:
        """The positions that pages are cut by."""
        return len(self.tokens or self.vectors)

    def add_frame(self, tokens: list[int], pieces: list[str], details: Details | None = None) -> None:
        self.starts.append(len(self.tokens))
        self.tokens += tokens
        self.pieces += pieces
        if details:
            self.add_details(details)

    def add_details(self, details: Details) -> None:
        self.marks += details.marks
        self.logprobs += details.logprobs
        self.splitter = details.splitter or self.splitter

    def add_single_tokens(self, tokens: list[int], pieces: list[str]) -> None:
        """Adds a frame for each token."""
        self.starts += range(len(self.tokens), len(self.tokens) + len(tokens))
        self.tokens += tokens
        self.pieces += pieces

    def extend(self, part: "Output") -> None:
        self.tokens += part.tokens
        self.pieces += part.pieces
        self.starts += part.starts
        self.marks += part.marks
        self.logprobs += part.logprobs
        self.vectors += part.vectors
        self.splitter = part.splitter

    def part(self, start: int, stop: int) -> "Output":
        """A copy of these tokens, which later ones do not change. Positions still count from the start of the whole."""
        if self.vectors:
            return Output(vectors=self.vectors[start:stop])
        starts = self.starts[bisect_left(self.starts, start) : bisect_left(self.starts, stop)]
        marks = self.marks[bisect_left(self.marks, start, key=_AT) : bisect_left(self.marks, stop, key=_AT)]
        return Output(self.tokens[start:stop], self.pieces[start:stop], starts, marks, self.logprobs[start:stop])

    def copy(self, start: int = 0) -> "Output":
        rest = self.part(start, self.length)
        rest.splitter = self.splitter
        return rest

    def parts(self, start: int, stop: int, text: str = "", parts: list[Part] | None = None) -> list[Part] | None:
        """Those of these tokens, and of the `text` that ends the answer after them, which may have its own `parts`."""
        if not self.marks and parts is None:
            return None
        first = bisect_left(self.marks, start, key=_AT)
        marks = self.marks[first : bisect_left(self.marks, stop, key=_AT)]
        marks += [] if parts is None else [Mark(stop, parts, CONTENT)]
        channel = self.marks[first - 1].channel if first else CONTENT
        return parts_of([*self.pieces[start:stop], text], start, marks, channel)

    def scores(self, start: int, stop: int) -> list[Logprob] | None:
        return list(map(_unpack_logprob, self.logprobs[start:stop])) or None
