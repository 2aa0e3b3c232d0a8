"""Reads a queue message as work: a checked request, with its id, its digest and the queue that it belongs in.

Anyone who may publish can forge an envelope. So nothing in it reaches a client as output, and it is held to its
tenant's limits like a bare request. Only a message's subject is trusted.
"""

import re

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from segue_fleet.routing import choose_pool, conversation_of
from segue_schemas.checks import check
from segue_schemas.decoding import decode
from segue_schemas.envelope import Delivery, Envelope, HandOff, check_size
from segue_schemas.errors import InvalidField, RequestError, UnknownFormat
from segue_schemas.formats import ADAPTER_FORMAT, INTRODUCED, LATEST_FORMAT, format_of
from segue_schemas.records import Claim, Listener
from segue_schemas.request import Request, digest
from segue_schemas.routes import NO_ROUTES, Routes
from segue_schemas.subjects import Lane, Subjects, lane_for, subject_token
from segue_schemas.tenants import Tenants, tenant_named

_READABLE = frozenset(map(str, INTRODUCED))
_ENVELOPE_LISTENERS = 16
_LANE_PRIORITY: dict[Lane, int] = {"resume": 0, "high": 1, "normal": 0, "low": -1}
_SALVAGE = re.compile(rb'"(id|reply_to)"\s*:\s*"([!#-\[\]-~]{1,512})"')
_ID = re.compile(r"[A-Za-z0-9_-]{1,128}")


class Address(Struct, frozen=True):
    """Whose a message is, as far as that can be made out whatever else it holds."""

    id: str | None
    listeners: tuple[Listener, ...] = ()


class Work(Struct, frozen=True):
    """A delivery that holds a valid request."""

    delivery: Delivery
    id: str
    digest: str
    envelope: Envelope
    moves_to: str = ""
    """The pool that its name points to, if it is in the queue of another."""

    @property
    def request(self) -> Request:
        return self.envelope.request

    @property
    def priority(self) -> int:
        if self.envelope.hand_off:
            return max(-(2**31), min(2**31, self.envelope.hand_off.priority))
        if self.envelope.priority is not None:
            return self.envelope.priority
        return self.request.urgency or _LANE_PRIORITY[self.delivery.lane]

    @property
    def tenant(self) -> str:
        return self.delivery.tenant or self.envelope.tenant or ""

    @property
    def format(self) -> int:
        needed = self.envelope.rest.format if self.envelope.rest else format_of(self.request)
        return max(needed, ADAPTER_FORMAT) if self.envelope.adapter else needed

    @property
    def misfiled(self) -> bool:
        """It is not in its pool's queue, or not in its tenant's lane, or in one above its tenant's ceiling.

        A bare request under another name than its pool's needs an envelope too. If it were delivered again, a worker
        that reads only an older format would refuse it in mid-answer.
        """
        delivery, lowered = self.delivery, self.envelope.priority
        too_high = lowered is not None and _is_above(delivery.lane, lowered)
        unwrapped = delivery.format is None and self.envelope.routed
        return bool(self.moves_to or unwrapped) or too_high or self.tenant != delivery.tenant

    @property
    def pool_token(self) -> str:
        """Names the queue that it belongs in."""
        return subject_token(self.moves_to) or self.delivery.pool

    def routed(self, name: str, routes: Routes) -> "Work":
        """As a request for that name, with the pool that a router would now choose."""
        pool = choose_pool(routes.pools_of(name), name, conversation_of(self.request, self.envelope.caller, self.id))
        if subject_token(pool) == self.delivery.pool:
            return self
        adapter = routes.digest_for(name, subject_token(pool))
        envelope = replace(self.envelope, request=replace(self.request, model=name), routed=True, adapter=adapter)
        return replace(self, envelope=envelope, moves_to=pool)

    def first_claim(self) -> Claim:
        timeout_s = self.request.timeout_s
        claim = Claim(
            v=self.format,
            id=self.id,
            state="queued",
            digest=self.digest,
            message=self.delivery.sequence,
            listeners=self.envelope.listeners,
            caller=self.envelope.caller,
            own_id=self.envelope.own_id,
            tenant=self.tenant,
            later_choice=self.envelope.later_choice,
            pool=self.pool_token,
            lane=self.delivery.lane,
            adapter=self.envelope.adapter or "",
            echo=bool(self.request.echo),
            queued_at=self.delivery.stored_at,
            deadline=timeout_s and self.delivery.stored_at + timeout_s,
        )
        return self.traced(claim, self.envelope.trace)

    def traced(self, claim: Claim, trace: str) -> Claim:
        request, rest = self.request, self.envelope.rest
        if claim.trace or not trace:
            return claim
        chat, pooling = (rest.chat, rest.pooling) if rest else (bool(request.messages), request.task != "generate")
        return replace(claim, trace=trace, model=request.model or self.delivery.pool, chat=chat, pooling=pooling)

    def handed_off(self, epoch: int, prefix: list[int], listeners: tuple[Listener, ...]) -> Envelope:
        """The listeners go along so that they can be told if the claim expires."""
        request = replace(self.request, id=self.id, reply_to=None)
        hand_off, old = HandOff(epoch, self.priority, prefix), self.envelope
        listeners = listeners[:_ENVELOPE_LISTENERS]
        return replace(old, request=request, listeners=listeners, fresh=False, hand_off=hand_off, priority=None)


def read_work(
    delivery: Delivery, subjects: Subjects, max_payload: int, tenants: Tenants | None = None, routes: Routes = NO_ROUTES
) -> Work:
    envelope = _bare(delivery, subjects, max_payload) if delivery.format is None else _wrapped(delivery, subjects)
    request = envelope.request
    if not envelope.rest:
        check(request)
    token = delivery.pool if request.model is None else subject_token(request.model)
    if token != delivery.pool and not envelope.routed:
        if not routes.has_reached(request.model or "", delivery.pool):
            raise RequestError("unknown_model", f"the model {request.model!r} is not served from this queue")
        envelope = replace(envelope, routed=True, adapter=routes.digest_for(request.model or "", delivery.pool))
    if delivery.lane == "resume" and envelope.hand_off is None:
        raise RequestError("invalid_request", "the `resume` lane is the workers' own: use high, normal or low")
    request_digest = envelope.rest.digest if envelope.rest else digest(request, token)
    work = Work(delivery, request.id or delivery.default_id, request_digest, envelope)
    if delivery.format is None and not envelope.routed and (name := routes.by_token.get(token)):
        work = work.routed(name, routes)
    return _within_tenant_limits(work, tenants or {}) if tenants or request.tenant else work


def address_of(delivery: Delivery, subjects: Subjects | None = None) -> Address:
    """Without `subjects` to check them by, it has no listeners."""
    if delivery.format is None:
        request_id, reply_to = salvage(delivery.data)
        if subjects and reply_to and subjects.may_listen(reply_to) and not subjects.is_router(reply_to):
            return Address(request_id, (Listener(reply_to),))
        return Address(request_id)
    try:
        outline = msgspec.json.decode(delivery.data, type=_EnvelopeAddresses)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Address(None)
    listeners = [each for each in _without_offsets(outline.listeners) if subjects and subjects.may_listen(each.subject)]
    return Address(_valid_id(outline.request.id), tuple(listeners))


def salvage(data: bytes) -> tuple[str | None, str | None]:
    """The id and the unchecked reply subject of a bare request, even if its JSON is broken."""
    try:
        fields = msgspec.json.decode(data, type=_Addresses)
        request_id, reply_to = fields.id, fields.reply_to
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        found = {name: value.decode() for name, value in reversed(_SALVAGE.findall(data))}
        request_id, reply_to = found.get(b"id"), found.get(b"reply_to")
    return _valid_id(request_id), reply_to if isinstance(reply_to, str) else None


class _Addresses(Struct):
    id: object = None
    reply_to: object = None


class _EnvelopeAddresses(Struct):
    request: _Addresses
    listeners: tuple[Listener, ...] = ()


def _valid_id(request_id: object) -> str | None:
    return request_id if isinstance(request_id, str) and _ID.fullmatch(request_id) else None


def _bare(delivery: Delivery, subjects: Subjects, max_payload: int) -> Envelope:
    check_size(len(delivery.data), max_payload)
    request = decode(delivery.data, Request)
    if request.reply_to is None:
        return Envelope(request, trace=delivery.trace)
    subjects.check_reply(request.reply_to)
    return Envelope(request, (Listener(request.reply_to, bool(request.stream)),), trace=delivery.trace)


def _within_tenant_limits(work: Work, tenants: Tenants) -> Work:
    """Does again what a router has done, if it was a router that queued the request."""
    request, envelope, filed_under = work.request, work.envelope, work.delivery.tenant
    if filed_under and request.tenant not in (None, filed_under):
        raise InvalidField("tenant", f"is {request.tenant!r}, but the subject is that of {filed_under!r}")
    if filed_under and filed_under not in tenants and work.delivery.format:
        return work  # A router has read its file before this process knows of the tenant.
    tenant = tenant_named(tenants, filed_under or request.tenant or envelope.tenant)
    envelope, ceiling = (
        replace(envelope, request=replace(request, tenant=None), tenant=tenant.name or None),
        tenant.max_priority,
    )
    if ceiling is not None and (work.priority > ceiling or _is_above(work.delivery.lane, ceiling)):
        lowered, hand_off = min(work.priority, ceiling), envelope.hand_off
        envelope = replace(envelope, priority=lowered, hand_off=hand_off and replace(hand_off, priority=lowered))
    return replace(work, envelope=envelope)


def _is_above(lane: Lane, priority: int) -> bool:
    return lane != "resume" and _LANE_PRIORITY[lane] > _LANE_PRIORITY[lane_for(priority)]


def _wrapped(delivery: Delivery, subjects: Subjects) -> Envelope:
    if delivery.format not in _READABLE:
        raise UnknownFormat(f"a queue message has format {delivery.format!r:.20}; this release reads {LATEST_FORMAT}")
    envelope = decode(delivery.data, Envelope)
    listeners = _without_offsets(envelope.listeners)
    for listener in listeners:
        notes_a_line = subjects.is_batch_result(listener.subject) and not listener.stream
        if not (notes_a_line or subjects.is_router(listener.subject)):
            subjects.check_reply(listener.subject)
    return replace(envelope, listeners=listeners)


def _without_offsets(listeners: tuple[Listener, ...]) -> tuple[Listener, ...]:
    return tuple(Listener(each.subject, each.stream, leased=each.leased) for each in listeners[:_ENVELOPE_LISTENERS])
