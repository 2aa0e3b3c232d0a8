"""The one way into the queue for both front doors."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.budget import TEXT_WEIGHT, reserve, reserve_json
from segue_fleet.nats.connection import Message
from segue_fleet.operations import PATIENCE_S, Operations
from segue_fleet.ownership.events import Outcome
from segue_fleet.ownership.goals import Attach, Review
from segue_fleet.process.health import ProcessMetrics
from segue_fleet.tasks import finish_all, off_loop, persist
from segue_fleet.traces import trace_in
from segue_fleet.work import Work
from segue_router.media.pictures import Pictures
from segue_router.queueing.backlog import Backlog
from segue_router.queueing.catalog import Catalog
from segue_router.queueing.packing import Packer, digests, wrap
from segue_router.queueing.quota import Quota
from segue_router.queueing.sweeper import Sweeper
from segue_router.queueing.tenancy import Tenancy
from segue_schemas.bodies import Body, Submit
from segue_schemas.callers import PUBLISHER, Owner
from segue_schemas.checks import check, check_fits
from segue_schemas.decoding import decode
from segue_schemas.envelope import Envelope
from segue_schemas.errors import ContextOverflow, RequestError, Unavailable
from segue_schemas.images import has_images
from segue_schemas.pooling import check_dimensions, check_inputs_fit, check_task
from segue_schemas.records import Listener, PoolInfo
from segue_schemas.request import Request
from segue_schemas.subjects import lane_for, subject_token
from segue_schemas.tenants import Tenant

_NEEDS = {
    "generate": "`prompt` or `messages`, and no `input`, `query` or `documents`",
    "embed": "`input`",
    "score": "`query` and `documents`, and no `input`",
}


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
        pictures: Pictures,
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
        self._pictures = pictures

    async def receive(self, task: str, message: Message) -> None:
        """The NATS front door, which has a subject for each task."""
        request = await off_loop(len(message.data), decode, message.data, Request)
        if request.task != task:
            raise RequestError("invalid_request", f"a request to {message.subject} needs {_NEEDS[task]}")
        await self._take(message, request, None)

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
        model = await self._catalog.resolve(request.model, or_removed=True)
        if model.vocab_size:
            check_task(request.task, model.task, model.name)
            if request.input is not None:
                check_dimensions(request.dimensions, model.dimensions)
                fit = partial(check_inputs_fit, vocab_size=model.vocab_size, context_length=model.context_length)
                await off_loop(size, fit, request)
        if isinstance(request.prompt, list) and model.vocab_size and not request.truncate_prompt_tokens:
            try:
                _check_fits(request, request.prompt, model)
            except ContextOverflow:  # A worker with a longer context may have just come.
                await self._catalog.refresh()
                _check_fits(request, request.prompt, await self._catalog.resolve(model.name, or_removed=True))
        return replace(request, model=model.name, stream=None, reply_to=None, tenant=None)

    async def with_pictures(
        self, request: Request, size: int, fetched: dict[str, str] | None = None
    ) -> tuple[Request, int]:
        """The request with its pictures checked and fetched, and its size then. A model that cannot see needs none."""
        if not await off_loop(size, has_images, request.messages):
            return request, size
        if not (await self._catalog.resolve(request.model, or_removed=True)).may_see:
            return request, size
        request, grown = await self._pictures.attach(request, {} if fetched is None else fetched)
        return request, size + grown

    def most_parts(self, tenant: str) -> int:
        return self._quota.most_parts(self._tenancy.stored(tenant))

    async def admit(
        self,
        envelopes: Sequence[Envelope],
        size: int,
        *,
        may_wait: bool = False,
        resumes: bool = False,
        stored: Body | None = None,
        fetched: dict[str, str] | None = None,
        on_sending: Callable[[], None] = lambda: None,
    ) -> str:
        """Queues the requests of one call together, or joins each to the same one that came before. Gives their pool.

        `size` is roughly that of each request, or far more, and `stored` is where its sender has put its body.
        With `may_wait` they may be in the queue already, with no claim. A caller that `resumes` has some of the answer,
        so its requests must not start afresh. Choices that come one by one share their pictures through `fetched`.

        A message is stored before any claim, so a claim always means that the request is in the queue.
        """
        first = envelopes[0]
        tenant, pool = self._tenancy.stored(first.owner.tenant), self._catalog.choose(first)
        hashes = [""] * len(envelopes) if first.fresh else await digests([each.request for each in envelopes], size)
        new = list(zip(envelopes, hashes, strict=True))
        if not first.fresh:
            joined = await finish_all(self._join(*each, may_wait=may_wait, resumes=resumes) for each in new)
            if any(joined):
                pool = await self._pool_of(envelopes[joined.index(True)].request) or pool
            if not (new := [each for each, known in zip(new, joined, strict=True) if not known]):
                return pool
        routed = pool != first.request.model or None
        adapter = self._catalog.adapter_for(first.request.model or "", pool)
        envelopes = [replace(each, routed=routed, adapter=adapter) for each, _ in new]
        hashes = [digest for _, digest in new]
        async with self._quota.take(tenant, pool, envelopes, size):
            # A request that came before has been joined by now, so its retry fetches nothing.
            whole, whole_size = await self.with_pictures(envelopes[0].request, size, fetched)
            if whole_size > size:
                envelopes = [
                    replace(each, request=replace(each.request, messages=whole.messages)) for each in envelopes
                ]
            packed = await self._packer.pack(pool, envelopes, whole_size, stored if whole_size == size else None)
            on_sending()
            await finish_all(self._queue(pool, tenant, *each) for each in zip(packed, hashes, strict=True))
        return pool

    async def _pool_of(self, request: Request) -> str | None:
        """That of a request that came before, when its name may have pointed elsewhere."""
        if request.model not in self._broker.routes.reached:
            return None
        stored = await persist(lambda: self._broker.claims.read(request.id or ""), within_s=PATIENCE_S)
        pool = self._catalog.pool_at(subject_token(stored.claim.pool)) if stored else None
        return pool if pool in self._catalog.pools else None

    async def _take(self, message: Message, request: Request, stored: Body | None) -> None:
        if request.reply_to is not None:
            self._broker.subjects.check_reply(request.reply_to)
        reply, size = message.reply or request.reply_to, stored.size if stored else len(message.data)
        checked = await self.check(replace(request, id=request.id or secrets.token_hex(16)), size)
        trace = trace_in(message.headers) if message.headers else ""
        trace = self._tracer.published(trace) if self._tracer else trace
        owner = Owner(PUBLISHER, self._tenancy.named(request.tenant).name)
        [envelope] = wrap([checked], owner, fresh=request.id is None, trace=trace)
        listeners = (Listener(reply, bool(request.stream)),) if reply else ()
        await self.admit([replace(envelope, listeners=listeners)], size, stored=stored)

    async def _queue(self, pool: str, tenant: Tenant, envelope: Envelope, digest: str) -> None:
        request, lowered = envelope.request, tenant.ceiling_for(envelope.request.urgency)
        envelope = replace(envelope, tenant=tenant.name or None, priority=lowered)
        request_id, lane = request.id or "", lane_for(request.urgency if lowered is None else lowered)
        delivery = await self._broker.queue.put(subject_token(pool), lane, envelope, PATIENCE_S, tenant.name)
        self._backlog.note(pool, delivery, envelope.caller)
        self._sweeper.watch_deadline(request_id, request.timeout_s and delivery.stored_at + request.timeout_s)
        if not envelope.fresh:
            with suppress(Unavailable):  # The request is accepted. A worker or a sweep will write the claim.
                work = Work(delivery, request_id, digest, envelope)
                await self._operations.review(request_id, Review(register=True, work=work), 1.0)

    async def _join(self, envelope: Envelope, digest: str, *, may_wait: bool, resumes: bool) -> bool:
        """Whether the request came before. If so, the caller's listener, which is the first, now hears it too."""
        request_id, listener = envelope.request.id or "", next(iter(envelope.listeners), None)
        goal = Attach(listener, digest, search=resumes or may_wait or request_id in self._operations.index)
        outcome = await self._operations.attach(request_id, goal)
        if outcome is Outcome.DIFFERENT:
            raise RequestError("id_conflict", f"a different request has the id {request_id!r}")
        if outcome is not Outcome.KNOWN and resumes:
            raise RequestError("not_found", "there is no such request to continue, or its result has expired")
        return outcome is Outcome.KNOWN


def _check_fits(request: Request, prompt: list[int], model: PoolInfo) -> None:
    check_fits(request, prompt, vocab_size=model.vocab_size, context_length=model.context_length)
