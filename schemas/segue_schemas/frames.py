"""Deltas on the wire: JSON frames, one a line, and the columns that a router gets for each engine step."""

from collections.abc import Iterable
from itertools import repeat

import msgspec
from msgspec import Struct

from segue_schemas.delta import Delta, ErrorInfo, FinishReason, Logprob, Part, Usage
from segue_schemas.parts import Meaning, spelt_out, text_in

LEAST_BEAT_S, MOST_BEAT_S = 0.015, 0.1
"""The gap between two beats: a worker keeps to the first, and a router waits no longer than the second."""


class Frame(Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    offset: int
    """The number of generated tokens before this frame."""
    token_ids: list[int] = []
    text: str = ""
    finish_reason: FinishReason | None = None
    """Set on the last frame only, as are the next three."""
    usage: Usage | None = None
    migrations: int | None = None
    error: ErrorInfo | None = None

    parts: list[Part] | None = None
    """What the text means. None: all of it is content."""
    logprobs: list[Logprob] | None = None
    stop: str | None = None
    cached_tokens: int = 0
    revision_changed: bool = False
    """These three are on the last frame only."""

    @property
    def content(self) -> str:
        """The text without thoughts and calls."""
        return text_in(spelt_out(self.text, self.parts), "content")

    @property
    def reasoning(self) -> str:
        return text_in(self.parts or (), "reasoning")


class Beat(Struct, frozen=True, gc=False, array_like=True):
    worker: str
    watcher: str
    """The subject to tell if the worker's next is late."""


class Columns(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    """As MessagePack, and without token ids. None is a last. A new column goes at the end, with a default."""

    ids: list[str]
    offsets: list[int]
    ends: list[int]
    texts: list[str]
    meanings: list[Meaning] | None = None
    logprobs: list[list[Logprob] | None] | None = None
    beat: Beat | None = None

    def rows(self) -> Iterable[tuple[str, int, int, str, Meaning, list[Logprob] | None]]:
        meanings, logprobs = self.meanings or repeat(None), self.logprobs or repeat(None)
        return zip(self.ids, self.offsets, self.ends, self.texts, meanings, logprobs, strict=False)


_encode_lines = msgspec.json.Encoder().encode_lines
_decode_lines = msgspec.json.Decoder(Frame).decode_lines
encode_columns = msgspec.msgpack.Encoder().encode
decode_columns = msgspec.msgpack.Decoder(Columns).decode
_FRAMES_BEGIN = b"{"
"""Format 1 has no other mark for which of the two a router is sent. Columns begin with an array's tag."""


def frame_of(d: Delta) -> Frame:
    ending = d.finish_reason, d.usage, d.migrations, d.error
    last = d.stop, d.cached_tokens, d.revision_changed
    return Frame(d.id, d.offset, d.tokens or [], d.text, *ending, d.parts, d.logprobs, *last)


def encode_frames(deltas: list[Delta]) -> bytes:
    return _encode_lines(list(map(frame_of, deltas)))[:-1]


def decode_frames(data: bytes) -> list[Delta]:
    return [_delta_of(frame) for frame in _decode_lines(data)]


def has_columns(data: bytes) -> bool:
    return not data.startswith(_FRAMES_BEGIN)


def _delta_of(f: Frame) -> Delta:
    end = f.offset + len(f.token_ids)
    last = f.finish_reason, f.usage, f.migrations, f.error, f.stop, f.cached_tokens, f.revision_changed
    return Delta(f.id, f.offset, end, f.text, f.token_ids, f.parts, f.logprobs, *last)
