"""What the HTTP APIs keep in NATS: responses, files and batches. The rules of `records` apply."""

import re
from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from segue_schemas.callers import Owner
from segue_schemas.chat import Message
from segue_schemas.delta import Delta
from segue_schemas.errors import InvalidField
from segue_schemas.records import Record, Rewritable

BatchStatus = Literal["validating", "failed", "in_progress", "completed", "expired", "cancelling", "cancelled"]
BATCH_ID = re.compile(r"batch_[0-9a-f]{1,64}")
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_WINDOW_S = 7 * 86400


class Piece(Record, frozen=True):
    """Some of a value that may be larger than a message."""

    data: bytes
    count: int
    """How many pieces the value has."""


class ToolForm(Struct, frozen=True, omit_defaults=True):
    """What a function stands for in the Responses API."""

    type: str
    name: str
    namespace: str | None = None


class ResponseHead(Record, frozen=True):
    """A response's input without its conversation, which only a continuation needs."""

    id: str
    created_at: int
    digest: str
    background: bool
    settings: bytes
    """The fields that the response's body repeats, as a JSON object."""
    forms: dict[str, ToolForm] = field(default_factory=dict)
    """By the name that the model calls, those tools that are not plain functions."""
    carries_thoughts: bool = False
    """Its reasoning items have `encrypted_content`."""


class ResponseInput(ResponseHead, frozen=True, kw_only=True):
    messages: list[Message]
    """The whole conversation before it, without the instructions. So no response needs an earlier one."""
    loaded: list[dict[str, Any]] = field(default_factory=list)
    """The functions that tool searches in that conversation have found."""


class ResponseOutput(Record, frozen=True):
    deltas: list[Delta]
    """As they were streamed, so that its events get the same numbers again."""


class Run(Struct, frozen=True):
    """Chunks of a file, under one key and numbered from 0."""

    key: str
    chunks: int


class Content(Struct, frozen=True, omit_defaults=True):
    runs: tuple[Run, ...] = ()
    size: int = 0


class File(Record, frozen=True):
    id: str
    created_at: int
    name: str
    purpose: Literal["batch", "batch_output"]
    content: Content
    expires_at: int | None = None


class LineFault(Struct, frozen=True):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Tally(Struct, frozen=True, omit_defaults=True):
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class Batch(Rewritable, frozen=True, kw_only=True):
    """Every write is a compare-and-set, so a line's result, its count and its bit in `done` are stored as one."""

    version: ClassVar[int] = 2
    """That of a named key's batch, whose tenant a router of version 1 would not find, or of one that pools."""

    id: str
    caller: str
    tenant: str | None = None
    """None in a batch of format 2, until a router has looked it up by the caller."""
    input_id: str
    input: Content
    endpoint: str
    """Empty if its lines may name any."""
    completion_window: str
    expires_at: int
    metadata: dict[str, str] | None = None
    keep_output_s: int | None = None

    status: BatchStatus
    times: dict[str, int]
    """When it was `created`, and when it came to each status."""
    faults: tuple[LineFault, ...] = ()
    model: str = ""
    """That of its first line."""
    total: int = 0

    runner: str = ""
    """The router that feeds it to the queue."""
    epoch: int = 0
    """Rises with each new runner."""
    reserved: int = 0
    """No line from this one on has been queued."""
    unsent: int = 0
    done: bytes = b""
    """A bit for each line whose result is in `output` or `errors`."""
    tally: Tally = Tally()
    output: Content = Content()
    errors: Content = Content()

    @property
    def owner(self) -> Owner:
        return Owner(self.caller, self.tenant or "")

    @property
    def open(self) -> bool:
        return self.status in ("validating", "in_progress", "cancelling")

    def file_id(self, kind: str) -> str:
        """Of its `output` or its `errors`."""
        return output_ids(self.id)[kind == "errors"]


def output_ids(batch_id: str) -> tuple[str, str]:
    stem = f"file-{batch_id.removeprefix('batch_')}"
    return f"{stem}o", f"{stem}e"


def window_s(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,6})([smhd])", text)
    if not (found and 0 < (seconds := int(found[1]) * _UNITS_S[found[2]]) <= _LONGEST_WINDOW_S):
        raise InvalidField("completion_window", "must be a time such as 24h or 30m, of at most 7d")
    return seconds
