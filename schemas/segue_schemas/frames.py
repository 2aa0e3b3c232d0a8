"""Deltas on the wire: JSON frames, one a line, and the columns that a router gets for each engine step."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from segue_schemas.delta import Delta, ErrorInfo, FinishReason, Usage


class Frame(Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    offset: int
    """The number of generated tokens before this frame."""
    token_ids: list[int] = []
    text: str = ""
    finish_reason: FinishReason | None = None
    """Set on the last frame only, as are the fields below."""
    usage: Usage | None = None
    migrations: int | None = None
    error: ErrorInfo | None = None


class _Columns(Struct, frozen=True, gc=False, array_like=True):
    """As MessagePack, and without token ids. None is a last. A new column goes at the end, with a default."""

    ids: list[str]
    offsets: list[int]
    ends: list[int]
    texts: list[str]


_encode_lines = msgspec.json.Encoder().encode_lines
_decode_lines = msgspec.json.Decoder(Frame).decode_lines
_encode_columns = msgspec.msgpack.Encoder().encode
_decode_columns = msgspec.msgpack.Decoder(_Columns).decode
_FRAMES_BEGIN = b"{"
"""Format 1 has no other mark for which of the two a router is sent. Columns begin with an array's tag."""


def frame_of(d: Delta) -> Frame:
    return Frame(d.id, d.offset, d.tokens or [], d.text, d.finish_reason, d.usage, d.migrations, d.error)


def encode_frames(deltas: list[Delta]) -> bytes:
    return _encode_lines(list(map(frame_of, deltas)))[:-1]


def decode_frames(data: bytes) -> list[Delta]:
    return [_delta_of(frame) for frame in _decode_lines(data)]


def encode_columns(deltas: list[Delta]) -> bytes:
    ids, texts = [each.id for each in deltas], [each.text for each in deltas]
    return _encode_columns(_Columns(ids, [each.offset for each in deltas], [each.end for each in deltas], texts))


def decode_for_router(data: bytes) -> Iterable[Delta]:
    if data.startswith(_FRAMES_BEGIN):
        return decode_frames(data)
    step = _decode_columns(data)
    return map(Delta, step.ids, step.offsets, step.ends, step.texts)


def _delta_of(f: Frame) -> Delta:
    end = f.offset + len(f.token_ids)
    return Delta(f.id, f.offset, end, f.text, f.token_ids, None, f.finish_reason, f.usage, f.migrations, f.error)
