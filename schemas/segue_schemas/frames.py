"""Deltas on the wire: JSON frames, one a line, and the step message that a router gets for each engine step."""

from collections.abc import Iterable
from itertools import repeat

import msgspec
from msgspec import Struct

from segue_schemas.delta import Delta, ErrorInfo, FinishReason, Logprob, Part, Usage
from segue_schemas.parts import Meaning, spelt_out, text_in

LEAST_HEARTBEAT_S, MOST_HEARTBEAT_S = 0.015, 0.1
"""A worker leaves at least the first between two heartbeats, and a router waits at most the second for the next."""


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
    pool: str | None = None
    revision: str | None = None
    """These five are on the last frame only."""
    embeddings: list[bytes | list[float]] | None = None
    scores: list[float] | None = None
    """One for each input from `offset` on, in a request for these."""

    @property
    def content(self) -> str:
        """The text without thoughts and calls."""
        return text_in(spelt_out(self.text, self.parts), "content")

    @property
    def reasoning(self) -> str:
        return text_in(self.parts or (), "reasoning")


class Heartbeat(Struct, frozen=True, gc=False, array_like=True):
    worker: str
    alert_subject: str
    """Where the router publishes the worker's id if its next heartbeat is late."""


class StepMessage(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    """One step's deltas for one router, as MessagePack, with a list for each field and without token ids.

    An answer's last delta travels as a frame. Fields are stored in order, so a new one goes last, with a default.
    """

    ids: list[str]
    offsets: list[int]
    ends: list[int]
    texts: list[str]
    meanings: list[Meaning] | None = None
    logprobs: list[list[Logprob] | None] | None = None
    heartbeat: Heartbeat | None = None

    def rows(self) -> Iterable[tuple[str, int, int, str, Meaning, list[Logprob] | None]]:
        meanings, logprobs = self.meanings or repeat(None), self.logprobs or repeat(None)
        return zip(self.ids, self.offsets, self.ends, self.texts, meanings, logprobs, strict=False)


_encode_lines = msgspec.json.Encoder().encode_lines
_decode_lines = msgspec.json.Decoder(Frame).decode_lines
encode_step = msgspec.msgpack.Encoder().encode
decode_step = msgspec.msgpack.Decoder(StepMessage).decode


def frame_of(d: Delta) -> Frame:
    ending = d.finish_reason, d.usage, d.migrations, d.error
    last = d.stop, d.cached_tokens, d.revision_changed
    later = d.pool, d.revision, d.embeddings, d.scores
    fields = d.id, d.offset, d.tokens or [], d.text, *ending, d.parts, d.logprobs, *last, *later
    return Frame(*fields)


def encode_frames(deltas: list[Delta]) -> bytes:
    return _encode_lines(list(map(frame_of, deltas)))[:-1]


def decode_frames(data: bytes) -> list[Delta]:
    return [_delta_of(frame) for frame in _decode_lines(data)]


def is_step(data: bytes) -> bool:
    """Formats 1 and 2 send both kinds to a router's one subject, with no header. Frames are JSON objects."""
    return not data.startswith(b"{")


def _delta_of(f: Frame) -> Delta:
    end = f.offset + len(f.token_ids or f.embeddings or f.scores or ())
    last = f.finish_reason, f.usage, f.migrations, f.error, f.stop, f.cached_tokens, f.revision_changed
    later = f.pool, f.revision, f.embeddings, f.scores
    return Delta(f.id, f.offset, end, f.text, f.token_ids, f.parts, f.logprobs, *last, *later)
