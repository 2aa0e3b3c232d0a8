"""The queue's messages: a publisher's bare request, or the envelope that routers and workers put around one.

Anyone who may publish can forge an envelope, so nothing in it reaches a client as output.
"""

import re
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from segue_schemas.errors import RequestError, UnknownFormat
from segue_schemas.records import FORMAT, Claim, Listener
from segue_schemas.request import Request, check, decode, digest
from segue_schemas.subjects import Lane, Subjects, subject_token

FORMAT_HEADER = "Segue-Format"
_ENVELOPE_LISTENERS = 16
ENVELOPE_BYTES = 16384
"""Kept free below the payload limit, so that every accepted request also fits in a hand-off."""

_LANE_PRIORITY: dict[Lane, int] = {"resume": 0, "high": 1, "normal": 0, "low": -1}
_SALVAGE = re.compile(rb'"(id|reply_to)"\s*:\s*"([!#-\[\]-~]{1,512})"')
_ID = re.compile(r"[A-Za-z0-9_-]{1,128}")


class HandOff(Struct, frozen=True, omit_defaults=True):
    epoch: int
    """The claim's epoch when the request was handed off."""
    priority: int = 0
    prefix: list[int] = []
    """Output so far. It only warms the successor's cache, and is left out if it does not fit."""


class Envelope(Struct, frozen=True, omit_defaults=True):
    request: Request
    listeners: tuple[Listener, ...] = ()
    fresh: bool = False
    """A router made up the id, so there is most likely no claim to read."""
    hand_off: HandOff | None = None


class Delivery(Struct, frozen=True):
    """A queue message as the broker handed it over."""

    model: str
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

    @property
    def stored_at(self) -> float:
        return self.stored_ns / 1e9

    @property
    def default_id(self) -> str:
        return f"q{self.stored_ns:x}-{self.sequence}"


class Work(Struct, frozen=True):
    """A delivery that holds a valid request."""

    delivery: Delivery
    id: str
    digest: str
    envelope: Envelope

    @property
    def request(self) -> Request:
        return self.envelope.request

    @property
    def priority(self) -> int:
        if self.envelope.hand_off:
            return max(-(2**31), min(2**31, self.envelope.hand_off.priority))
        return self.request.urgency or _LANE_PRIORITY[self.delivery.lane]

    def first_claim(self) -> Claim:
        timeout_s = self.request.timeout_s
        return Claim(
            v=FORMAT,
            id=self.id,
            state="queued",
            digest=self.digest,
            message=self.delivery.sequence,
            listeners=self.envelope.listeners,
            queued_at=self.delivery.stored_at,
            deadline=timeout_s and self.delivery.stored_at + timeout_s,
        )

    def handed_off(self, epoch: int, prefix: list[int], listeners: tuple[Listener, ...]) -> Envelope:
        """The listeners go along so that they can be told if the claim expires."""
        request = replace(self.request, id=self.id, reply_to=None)
        return Envelope(request, listeners[:_ENVELOPE_LISTENERS], hand_off=HandOff(epoch, self.priority, prefix))


def encode_envelope(envelope: Envelope, max_payload: int) -> bytes:
    data = msgspec.json.encode(envelope)
    if envelope.hand_off is None:
        check_size(len(data), max_payload)
    elif len(data) > max_payload - ENVELOPE_BYTES:
        data = msgspec.json.encode(replace(envelope, hand_off=replace(envelope.hand_off, prefix=[])))
    return data


def check_size(size: int, max_payload: int) -> None:
    if size > (limit := max_payload - ENVELOPE_BYTES):
        raise RequestError("too_large", f"the request takes {size} bytes, and this broker allows {limit}")


def read_work(delivery: Delivery, subjects: Subjects, max_payload: int) -> Work:
    envelope = _bare(delivery, subjects, max_payload) if delivery.format is None else _wrapped(delivery, subjects)
    request = envelope.request
    check(request)
    if request.model is not None and subject_token(request.model) != delivery.model:
        raise RequestError("unknown_model", f"the model {request.model!r} is not served from this queue")
    if delivery.lane == "resume" and envelope.hand_off is None:
        raise RequestError("invalid_request", "the `resume` lane is the workers' own: use high, normal or low")
    return Work(delivery, request.id or delivery.default_id, digest(request, delivery.model), envelope)


def salvage(data: bytes, subjects: Subjects) -> tuple[str | None, str | None]:
    """The id and reply subject of a message that was refused, as far as they can be made out and are valid."""
    try:
        fields = msgspec.json.decode(data, type=_Addresses)
        request_id, reply_to = fields.id, fields.reply_to
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        found = {name: value.decode() for name, value in reversed(_SALVAGE.findall(data))}
        request_id, reply_to = found.get(b"id"), found.get(b"reply_to")
    valid_id = request_id if isinstance(request_id, str) and _ID.fullmatch(request_id) else None
    if isinstance(reply_to, str):
        with suppress(RequestError):
            subjects.check_reply(reply_to)
            return valid_id, reply_to
    return valid_id, None


class _Addresses(Struct):
    id: object = None
    reply_to: object = None


def _bare(delivery: Delivery, subjects: Subjects, max_payload: int) -> Envelope:
    check_size(len(delivery.data), max_payload)
    request = decode(delivery.data, Request)
    if request.reply_to is None:
        return Envelope(request)
    subjects.check_reply(request.reply_to)
    return Envelope(request, (Listener(request.reply_to, bool(request.stream)),))


def _wrapped(delivery: Delivery, subjects: Subjects) -> Envelope:
    if delivery.format != str(FORMAT):
        raise UnknownFormat(f"a queue message has format {delivery.format!r:.20}; this release reads {FORMAT}")
    envelope = decode(delivery.data, Envelope)
    listeners = tuple(Listener(each.subject, each.stream, leased=each.leased) for each in envelope.listeners)
    for listener in listeners:
        if not subjects.is_router(listener.subject):
            subjects.check_reply(listener.subject)
    return replace(envelope, listeners=listeners[:_ENVELOPE_LISTENERS])
