"""What reply subjects receive: JSON frames, one a line."""

from typing import Literal

import msgspec
from msgspec import Struct

from segue_schemas.errors import RequestError

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int


class ErrorInfo(Struct, frozen=True):
    code: str
    message: str

    @classmethod
    def of(cls, error: RequestError) -> "ErrorInfo":
        return cls(error.code, error.message)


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


class Texts(Struct, frozen=True, gc=False, array_like=True):
    """One step's frames as a router gets them: in columns, as MessagePack, and without token ids. None is a last."""

    ids: list[str]
    offsets: list[int]
    ends: list[int]
    """The offset of each request's next frame."""
    texts: list[str]


def error_frame(request_id: str, error: RequestError) -> Frame:
    return Frame(request_id, 0, finish_reason="error", error=ErrorInfo.of(error))


_encoder = msgspec.json.Encoder()
decode_frames = msgspec.json.Decoder(Frame).decode_lines
encode_texts = msgspec.msgpack.Encoder().encode
decode_texts = msgspec.msgpack.Decoder(Texts).decode


def encode_frames(frames: list[Frame]) -> bytes:
    return _encoder.encode_lines(frames)[:-1]
