"""What the fleet asks of one worker, over core NATS. An empty message is a ping, and its answer is empty."""

from typing import Literal

import msgspec
from msgspec import Struct

from segue_schemas.delta import ErrorInfo
from segue_schemas.records import WorkerInfo
from segue_schemas.request import Request

KNOCK = b"."
"""Gets no answer, except from NATS if the worker is gone."""


class Sync(Struct, frozen=True, tag=True):
    """The claim has changed: read it."""

    id: str


class Offer(Struct, frozen=True, tag=True):
    """A queue message for your request was delivered to me. If you still run it, keep the message alive."""

    id: str
    epoch: int
    message: int
    ack: str


class Release(Struct, frozen=True, tag=True):
    """I am warm and will take over, unless I lack many of your tokens: then send those first."""

    id: str
    epoch: int
    have: int | None = None
    """How many tokens of the output I have warmed up with. None: release in any case."""


class ReadKv(Struct, frozen=True, tag=True):
    id: str
    epoch: int
    offset: int


class FreeKv(Struct, frozen=True, tag=True):
    id: str
    epoch: int


class Drain(Struct, frozen=True, tag=True):
    pass


class Describe(Struct, frozen=True, tag=True):
    pass


Call = Sync | Offer | Release | ReadKv | FreeKv | Drain | Describe
decode_call = msgspec.msgpack.Decoder(Call).decode


class Answer(Struct, frozen=True, omit_defaults=True):
    held: bool
    """Whether the worker still has the request, or the KV cache."""
    tokens: list[int] = []
    data: bytes = b""


class Tokenize(Struct, frozen=True, tag=True):
    """To any worker of a model: the prompt of this request."""

    request: Request
    names: bool = False
    """The tokens' names too."""


class Detokenize(Struct, frozen=True, tag=True):
    tokens: list[int]


decode_tokenizer_call = msgspec.msgpack.Decoder(Tokenize | Detokenize).decode


class Tokenized(Struct, frozen=True, omit_defaults=True):
    tokens: list[int] = []
    names: list[str] | None = None
    text: str = ""
    error: ErrorInfo | None = None


class WorkerStatus(Struct, frozen=True):
    info: WorkerInfo
    state: Literal["ready", "draining", "silent"]
    running: int = 0
    requests: list[str] = []
    """The ids of the first of them."""
