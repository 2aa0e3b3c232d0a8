"""The one way into the queue for both front doors."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.budget import reserve, reserve_json
from segue_fleet.nats.connection import Message
from segue_fleet.operations import PATIENCE_S, Operations
from segue_fleet.ownership.events import Attach, Tend
from segue_fleet.ownership.state import Outcome
from segue_fleet.process.health import ProcessMetrics
from segue_fleet.tasks import off_loop
from segue_router.queueing.backlog import Backlog
from segue_router.queueing.catalog import Catalog
from segue_router.queueing.packing import Packer, digests
from segue_router.queueing.quota import Ask, Quota
from segue_router.queueing.sweeper import Sweeper
from segue_router.queueing.tenancy import Tenancy
from segue_schemas.bodies import Body, Submit
from segue_schemas.callers import PUBLISHER, Owner
from segue_schemas.checks import check, check_fits
from segue_schemas.decoding import TEXT_WEIGHT, decode
from segue_schemas.envelope import Envelope, Work
from segue_schemas.errors import ContextOverflow, RequestError, Unavailable
from segue_schemas.records import Listener, ModelInfo
from segue_schemas.request import Request
from segue_schemas.subjects import lane_for, subject_token
from segue_schemas.tenants import Tenant
from segue_schemas.traces import trace_in

_T = TypeVar("_T")


class Terms(NamedTuple):
    """How a request comes to the queue."""

    owner: Owner = Owner(PUBLISHER)
    fresh: bool = False
    """Nobody else knows its id, so it has no claim, and that is left to the worker."""
    lasting: bool = True
    """It goes on when its caller or its router goes away."""
    resumes: bool = False
    """Its caller has some of the answer, so it must not start afresh."""
    may_wait: bool = False
    """It may be in the queue already, with no claim."""
    kept_at: str = ""
    """For a batch's line: a subject that notes its ending. Such lines may fill only half of each limit."""
    size: int = 0
    """Roughly, of the body that it came in."""
    trace: str = ""
    later_choice: bool = False
    """For a choice that is queued by itself: an earlier one has the same prompt."""
    stored: Body | None = None
    """Where its sender has put it."""


class Admission:
    def __init__(
        self,
        broker: Broker,
        operations: Operations,
        catalog: Catalog,
        backlog: Backlog,
        sweeper: Sweeper,
        tenancy: Tenancy,
        quota: Quota,
        packer: Packer,
        metrics: ProcessMetrics,
    ) -> None:
        self._broker = broker
        self._operations = operations
        self._catalog = catalog
        self._backlog = backlog
        self._sweeper = sweeper
        self._tenancy = tenancy
        self._quota = quota
        self._tracer = metrics.tracer
        self._packer = packer

    async def generate(self, message: Message) -> None:
        """The NATS front door."""
        await self._take(message, await off_loop(len(message.data), decode, message.data, Request), None)

    async def submit(self, message: Message) -> None:
        """The same for a request that its sender has stored."""
        call = decode(message.data, Submit)
        await reserve(TEXT_WEIGHT * call.body.size)
        data = await self._broker.bodies.get(call.body)
        await reserve_json(data, reserved=TEXT_WEIGHT * call.body.size)
        request = await off_loop(len(data), decode, data, Request)
        await self._take(message, replace(request, id=call.id), call.body)

    async def check(self, request: Request, size: int) -> Request:
        """The request of `size` bytes as it will be queued. Only a worker can tell whether a text fits the context."""
        await off_loop(size, check, request)
        if not self._broker.bus.connected:
            raise Unavailable("the router is not connected to NATS")
        model = await self._catalog.resolve(request.model)
        if isinstance(request.prompt, list) and model.vocab_size and not request.truncate_prompt_tokens:
            try:
                _check_fits(request, request.prompt, model)
            except ContextOverflow:  # A worker with a longer context may have just come.
                await self._catalog.refresh()
                _check_fits(request, request.prompt, await self._catalog.resolve(model.name))
        return replace(request, model=model.name, stream=None, reply_to=None, tenant=None)

    async def admit(
        self,
        requests: Sequence[Request],
        listeners: Sequence[Listener | None],
        terms: Terms,
        on_sending: Callable[[], None] = lambda: None,
    ) -> None:
        """Queues a call's checked requests together, or joins each to the same one that came before.

        A message is stored before any claim, so a claim always means that the request is in the queue.
        """
        tenant = self._tenancy.stored(terms.owner.tenant)
        essences = [""] * len(requests) if terms.fresh else await digests(requests, terms.size)
        entries = list(zip(requests, essences, listeners, strict=True))
        if not terms.fresh:
            joined = await _all(self._join(each.id or "", essence, its, terms) for each, essence, its in entries)
            if not (entries := [entry for entry, known in zip(entries, joined, strict=True) if not known]):
                return
        new = [entry[0] for entry in entries]
        async with self._quota.take(Ask(terms.owner.caller, tenant, new, terms.size, 0.5 if terms.kept_at else 1.0)):
            envelopes = await self._packer.pack(new, terms.size, terms.stored, terms.owner)
            on_sending()
            await _all(
                self._queue(envelope, essence, listener, terms, tenant)
                for envelope, (_, essence, listener) in zip(envelopes, entries, strict=True)
            )

    async def _take(self, message: Message, request: Request, stored: Body | None) -> None:
        if request.reply_to is not None:
            self._broker.subjects.check_reply(request.reply_to)
        reply, size = message.reply or request.reply_to, stored.size if stored else len(message.data)
        listener = Listener(reply, bool(request.stream)) if reply else None
        checked = await self.check(replace(request, id=request.id or secrets.token_hex(16)), size)
        trace = trace_in(message.headers) if message.headers else ""
        trace = self._tracer.published(trace) if self._tracer else trace
        owner = Owner(PUBLISHER, self._tenancy.named(request.tenant).name)
        terms = Terms(owner, fresh=request.id is None, size=size, trace=trace, stored=stored)
        await self.admit([checked], [listener], terms)

    async def _queue(
        self, envelope: Envelope, essence: str, listener: Listener | None, terms: Terms, tenant: Tenant
    ) -> None:
        request, lowered = envelope.request, tenant.ceiling_for(envelope.request.urgency)
        envelope = replace(
            envelope,
            listeners=tuple(filter(None, (listener, Listener(terms.kept_at) if terms.kept_at else None))),
            fresh=terms.fresh,
            caller=terms.owner.caller,
            tenant=tenant.name or None,
            priority=lowered,
            later_choice=envelope.later_choice or terms.later_choice,
            trace=terms.trace,
        )
        request_id, lane = request.id or "", lane_for(request.urgency if lowered is None else lowered)
        delivery = await self._broker.queue.put(
            subject_token(request.model or ""), lane, envelope, PATIENCE_S, tenant.name
        )
        self._backlog.note(request.model or "", delivery, terms.owner.caller)
        self._sweeper.watch_deadline(request_id, request.timeout_s and delivery.stored_at + request.timeout_s)
        if not terms.fresh:
            with suppress(Unavailable):  # The request is accepted. A worker or a sweep will write the claim.
                work = Work(delivery, request_id, essence, envelope)
                await self._operations.tend(request_id, Tend("register", work), 1.0)

    async def _join(self, request_id: str, essence: str, listener: Listener | None, terms: Terms) -> bool:
        goal = Attach(listener, essence, search=terms.resumes or terms.may_wait or request_id in self._operations.index)
        outcome = await self._operations.attach(request_id, goal)
        if outcome is Outcome.DIFFERENT:
            raise RequestError("id_conflict", f"a different request has the id {request_id!r}")
        if outcome is not Outcome.KNOWN and terms.resumes:
            raise RequestError("not_found", "there is no such request to continue, or its result has expired")
        return outcome is Outcome.KNOWN


def _check_fits(request: Request, prompt: list[int], model: ModelInfo) -> None:
    check_fits(request, prompt, vocab_size=model.vocab_size, context_length=model.context_length)


async def _all(calls: Iterable[Awaitable[_T]]) -> list[_T]:
    """Side by side. It raises the first failure only when all have ended."""
    if len(calls := list(calls)) == 1:
        return [await calls[0]]
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
