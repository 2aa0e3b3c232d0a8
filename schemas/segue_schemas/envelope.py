"""The queue's messages: a publisher's bare request, or the envelope that routers and workers put around one.

An envelope has the oldest format that holds its request, so that older workers serve all that they can. In every
format, present and future, `request.id` and `listeners` stay where they are.
"""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from segue_schemas.bodies import Body
from segue_schemas.callers import Owner
from segue_schemas.errors import RequestError
from segue_schemas.formats import FIRST_FORMAT, LATEST_FORMAT, format_of
from segue_schemas.records import Listener
from segue_schemas.request import Request, TenantName
from segue_schemas.subjects import Lane

FORMAT_HEADER = "Segue-Format"
MAX_TRACE_CHARS = 600
ENVELOPE_BYTES = 16384
"""Kept free below the payload limit, so that every accepted request also fits in a hand-off."""


class HandOff(Struct, frozen=True, omit_defaults=True):
    epoch: int
    """The claim's epoch when the request was handed off."""
    priority: int = 0
    prefix: list[int] = []
    """Output so far. It only warms the successor's cache, and is left out if it does not fit."""


class Reference(Struct, frozen=True, omit_defaults=True):
    """Where the rest of a request is, and what can only be told from all of it."""

    body: Body
    digest: Annotated[str, Meta(min_length=1, max_length=64)]
    format: Annotated[int, Meta(ge=FIRST_FORMAT, le=LATEST_FORMAT)]
    chat: bool = False
    pooling: bool = False


class Envelope(Struct, frozen=True, omit_defaults=True):
    request: Request
    listeners: tuple[Listener, ...] = ()
    fresh: bool = False
    """A router made up the id, so there is most likely no claim to read."""
    hand_off: HandOff | None = None
    caller: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_~-]{0,160}\Z")] = ""
    tenant: TenantName | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] | None = None
    """Set if the tenant's ceiling has lowered the request's."""
    trace: Annotated[str, Meta(max_length=MAX_TRACE_CHARS)] = ""
    rest: Reference | None = None
    """With it, `request` is only an outline."""
    later_choice: bool = False
    """An earlier choice of its call has the same prompt, and is charged for that."""
    routed: bool | None = None
    """The request's `model` is not the name of the pool whose queue it is in, but a name that pointed there."""
    own_id: Annotated[str, Meta(max_length=256)] = ""
    """The `X-Request-Id` that its caller sent."""
    adapter: Annotated[str, Meta(pattern=r"^[a-z0-9]{1,64}\Z")] | None = None
    """The digest of the adapter that its `model` named when it was accepted."""

    @property
    def owner(self) -> Owner:
        return Owner(self.caller, self.tenant or "")

    @property
    def format(self) -> int:
        return max(format_of(self.request, self), self.rest.format if self.rest else FIRST_FORMAT)


class Delivery(Struct, frozen=True):
    """A queue message as the broker handed it over."""

    pool: str = msgspec.field(name="model")
    """The token of the subject that names its queue."""
    lane: Lane
    sequence: int
    stored_ns: int
    data: bytes
    format: str | None = None
    """The envelope's format; None for a bare request."""
    ack: str = ""
    count: int = 0
    """How many times it has been delivered."""
    pending: int = 0
    """How many messages wait behind it."""
    tenant: str = ""
    """Whose lane it is in."""
    trace: str = ""
    """From a publisher's headers."""

    @property
    def stored_at(self) -> float:
        return self.stored_ns / 1e9

    @property
    def default_id(self) -> str:
        return f"q{self.stored_ns:x}-{self.sequence}"


def encode_envelope(envelope: Envelope, max_payload: int) -> bytes:
    data = msgspec.json.encode(envelope)
    if envelope.hand_off is None:
        check_size(len(data), max_payload)
    elif len(data) > max_payload - ENVELOPE_BYTES:
        data = msgspec.json.encode(replace(envelope, hand_off=replace(envelope.hand_off, prefix=[])))
    return data


def check_size(size: int, max_payload: int) -> None:
    if size > (limit := max_payload - ENVELOPE_BYTES):
        remedy = "send it over HTTP or with segue.Client, or raise NATS's max_payload"
        raise RequestError("too_large", f"the request takes {size} bytes, and this broker allows {limit}: {remedy}")
