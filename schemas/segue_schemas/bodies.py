"""Large requests. Each is stored once, in pieces, and its queue messages have an outline and a reference."""

import hashlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from segue_schemas.checks import check
from segue_schemas.decoding import decode
from segue_schemas.errors import RequestError
from segue_schemas.request import Request, RequestId

MAX_REQUEST_BYTES = 32 << 20
MAX_BODY_BYTES = MAX_REQUEST_BYTES + (1 << 20)
"""A request grows a little between a door and the store."""
INLINE_BYTES = 64 << 10
"""Requests up to this size, all of a call's choices together, travel in their queue messages."""
_OWN_FIELDS = ("id", "model", "seed", "priority", "routing", "timeout_s", "echo", "stream", "reply_to", "tenant")
"""Those that the queue goes by, or that differ between the requests that share a body."""


class Body(Struct, frozen=True):
    key: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
    size: Annotated[int, Meta(ge=1, le=MAX_BODY_BYTES)]
    piece_bytes: Annotated[int, Meta(ge=4096)]
    sha256: str

    @property
    def starts(self) -> range:
        return range(0, self.size, self.piece_bytes)


class Submit(Struct, frozen=True):
    """A client has stored a request, and asks a router to queue it."""

    id: RequestId
    body: Body


def check_request_size(size: int, limit: int = MAX_BODY_BYTES) -> None:
    if size > limit:
        raise RequestError("too_large", f"the request takes {size} bytes, and the limit is {MAX_REQUEST_BYTES}")


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def outline_of(request: Request) -> Request:
    return Request(**_own_fields(request))


def encode_body(request: Request) -> bytes:
    return msgspec.json.encode(replace(request, **dict.fromkeys(_OWN_FIELDS)))


def decode_body(data: bytes, outline: Request) -> Request:
    """The whole request, checked: anyone who may publish can store a body."""
    request = with_outline(decode(data, Request), outline)
    check(request)
    return request


def with_outline(request: Request, outline: Request) -> Request:
    return replace(request, **_own_fields(outline))


def _own_fields(request: Request) -> dict[str, Any]:
    return {name: getattr(request, name) for name in _OWN_FIELDS}
