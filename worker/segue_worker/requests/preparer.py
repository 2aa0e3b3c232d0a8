"""Gives a slot its whole request and its tokens. Requests that share a stored body share that work too."""

import asyncio
import dataclasses
from weakref import WeakValueDictionary

from segue_fleet.broker import Broker
from segue_fleet.isolation import FailingAlone
from segue_fleet.ownership import rules
from segue_fleet.tasks import Tasks, off_loop
from segue_schemas.bodies import Body, decode_body, with_outline
from segue_schemas.callers import Owner
from segue_schemas.errors import ContextOverflow, RequestError, Unavailable
from segue_schemas.records import Claim, WorkerInfo
from segue_schemas.request import Request
from segue_schemas.tenants import cache_scope, salted
from segue_worker.model.prompts import Defaults, Prepared, Prompts
from segue_worker.requests.slots import Slot

_BODIES_AT_ONCE = 4

_Loading = asyncio.Task[tuple[Request, Prepared] | RequestError | Unavailable]


class Preparer:
    def __init__(self, info: WorkerInfo, broker: Broker, prompts: Prompts, tasks: Tasks) -> None:
        self._info = info
        self._broker = broker
        self._prompts = prompts
        self._tasks = tasks
        self._context_length = info.context_length
        self._loading = WeakValueDictionary[tuple[object, ...], _Loading]()
        """Each lasts as long as a slot has it."""
        self._room = asyncio.Semaphore(_BODIES_AT_ONCE)

    async def prepare(self, slot: Slot, claim: Claim) -> Prepared:
        """Raises `RequestError`, or `Unavailable`."""
        defaults = rules.sampling_defaults(self._info, self._prompts.sampling_defaults, claim)
        if slot.prepared is None or slot.prepared.defaults != defaults:
            work, rest = slot.work, slot.work.envelope.rest
            scope = cache_scope(self._broker.tenants, Owner(claim.caller, work.tenant))
            if rest:
                request, prepared = await self._shared(slot, rest.body, claim, scope, defaults)
            else:
                request, ids = work.request, slot.passed.prompt if slot.passed else b""
                ids = claim.prompt if claim.prompt and rules.same_revision(self._info, claim) else ids
                size = len(work.delivery.data)
                with FailingAlone("preparing a prompt"):
                    prepared = await self._prompts.prepare(
                        request, claim.queued_at, claim.prompt_tokens, ids, size, scope, defaults
                    )
            slot.request, slot.prepared = request, prepared
            slot.cache_salt = salted(scope, request.cache_salt)
        prompt, made = slot.prepared.prompt, len(claim.output.tokens) - claim.echo * claim.prompt_tokens
        if claim.context_length > self._context_length <= len(prompt) + made:
            raise ContextOverflow("the answer so far does not fit", self._context_length, "max_tokens")
        return slot.prepared

    def is_cramped(self, slot: Slot, prepared: Prepared) -> bool:
        budget = prepared.sampling.max_tokens
        return len(prepared.prompt) + budget == self._context_length and slot.request.max_tokens != budget

    async def _shared(
        self, slot: Slot, body: Body, claim: Claim, scope: str, defaults: Defaults
    ) -> tuple[Request, Prepared]:
        outline = slot.work.request
        # A template may print the time.
        key = body, outline.echo, int(claim.queued_at), claim.prompt_tokens, *defaults.items()
        if (loading := self._loading.get(key)) is None:
            loading = self._tasks.spawn(self._load(body, outline, claim, scope, defaults), "loading a body")
        slot.shared = self._loading[key] = loading
        loaded = await asyncio.shield(loading)
        if isinstance(loaded, Unavailable) and self._loading.get(key) is loading:
            del self._loading[key]
        if isinstance(loaded, Exception):
            raise loaded
        request, prepared = loaded
        sampling = dataclasses.replace(prepared.sampling, seed=outline.seed)
        return with_outline(request, outline), dataclasses.replace(prepared, sampling=sampling)

    async def _load(
        self, body: Body, outline: Request, claim: Claim, scope: str, defaults: Defaults
    ) -> tuple[Request, Prepared] | RequestError | Unavailable:
        try:
            async with self._room:
                with FailingAlone("preparing a stored request"):
                    request = await off_loop(body.size, decode_body, await self._broker.bodies.get(body), outline)
                    prepared = await self._prompts.prepare(
                        request, claim.queued_at, claim.prompt_tokens, scope=scope, defaults=defaults
                    )
                return request, prepared
        except (RequestError, Unavailable) as error:
            return error
