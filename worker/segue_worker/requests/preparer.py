"""Tokenizes a request, and first loads it if it is stored apart. Requests with the same body share that work."""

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
from segue_worker.answers.place import open_place
from segue_worker.model.prompts import Defaults, Prompt, Prompts
from segue_worker.steps import Arrival, Prepared

_BODIES_AT_ONCE = 4

_Loading = asyncio.Task[tuple[Request, Prompt] | RequestError | Unavailable]


def generated_in(output: list[int], claim: Claim, prompt: Prompt) -> list[int]:
    """The tokens of an output that follow the prompt, as many as leave room for one more."""
    return output[len(prompt.prompt) if claim.echo else 0 :][: prompt.sampling.max_tokens - 1]


class Preparer:
    def __init__(self, info: WorkerInfo, broker: Broker, prompts: Prompts, tasks: Tasks) -> None:
        self._info = info
        self._broker = broker
        self._prompts = prompts
        self._tasks = tasks
        self._loading = WeakValueDictionary[tuple[object, ...], _Loading]()
        """Each lasts as long as a request has it."""
        self._room = asyncio.Semaphore(_BODIES_AT_ONCE)

    async def prepare(self, arrival: Arrival, claim: Claim, prefix: list[int], earlier: Prepared | None) -> Prepared:
        """Raises `RequestError`, or `Unavailable`. An `earlier` try for the same arrival spares the tokenizing.

        Raises `UnknownFormat` for an answer that has begun in a format which this worker cannot read.
        """
        open_place(claim.output.splitter)
        defaults = rules.sampling_defaults(self._info, self._prompts.sampling_defaults, claim)
        work, shared = arrival.work, None
        scope = cache_scope(self._broker.tenants, Owner(claim.caller, work.tenant))
        if earlier and earlier.prompt.defaults == defaults:
            request, prompt, shared = earlier.request, earlier.prompt, earlier.shared
        elif work.envelope.rest:
            request, prompt, shared = await self._shared(work.envelope.rest.body, work.request, claim, scope, defaults)
        else:
            request, passed, size = work.request, arrival.slot.admission.passed, len(work.delivery.data)
            ids = claim.prompt if claim.prompt and rules.same_revision(self._info, claim) else passed and passed.prompt
            with FailingAlone("preparing a prompt"):
                prompt = await self._prompts.prepare(
                    request, claim.queued_at, claim.prompt_tokens, ids or b"", size, scope, defaults
                )
        limit, made = self._info.context_length, len(claim.output.tokens) - claim.echo * claim.prompt_tokens
        if claim.context_length > limit <= len(prompt.prompt) + made and not prompt.pooling:
            raise ContextOverflow("the answer so far does not fit", limit, "max_tokens")
        inputs = prompt.inputs(salted(scope, request.cache_salt))
        if claim.adapter:  # No scope begins with a plus, so no caller's salt can pass for this one.
            salt = f"+{claim.adapter}{inputs.cache_salt or ''}"
            inputs = dataclasses.replace(inputs, cache_salt=salt, adapter=claim.adapter)
        generated = generated_in(self.checked(prefix, claim), claim, prompt)
        return Prepared(arrival, claim, request, prompt, inputs, generated, shared)

    def checked(self, prefix: list[int], claim: Claim) -> list[int]:
        """A hand-off's prefix may be forged, and an id that the vocabulary lacks would harm the engine."""
        return prefix if prefix is claim.output.tokens or self._prompts.knows(prefix) else claim.output.tokens

    async def _shared(
        self, body: Body, outline: Request, claim: Claim, scope: str, defaults: Defaults
    ) -> tuple[Request, Prompt, object]:
        # A template may print the time.
        key = body, outline.echo, int(claim.queued_at), claim.prompt_tokens, *defaults.items()
        if (loading := self._loading.get(key)) is None:
            loading = self._tasks.spawn(self._load(body, outline, claim, scope, defaults), "loading a body")
        self._loading[key] = loading
        loaded = await asyncio.shield(loading)
        if isinstance(loaded, Unavailable) and self._loading.get(key) is loading:
            del self._loading[key]
        if isinstance(loaded, Exception):
            raise loaded
        request, prepared = loaded
        sampling = dataclasses.replace(prepared.sampling, seed=outline.seed)
        return with_outline(request, outline), dataclasses.replace(prepared, sampling=sampling), loading

    async def _load(
        self, body: Body, outline: Request, claim: Claim, scope: str, defaults: Defaults
    ) -> tuple[Request, Prompt] | RequestError | Unavailable:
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
