"""Performs the ownership machine's effects for a request that the worker does not own yet."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext

from segue_fleet.broker import Broker
from segue_fleet.driver import Performers
from segue_fleet.ownership import effects as fx
from segue_fleet.ownership import rules
from segue_fleet.ownership.events import Alone, Answered, Crowded, Found, Passed, Ready, Rejected, Screened, Serve, Warm
from segue_fleet.process.health import ProcessMetrics
from segue_fleet.tasks import wait_for_event
from segue_schemas.calls import Release
from segue_schemas.errors import Conflict, RequestError, Unavailable
from segue_schemas.records import Claim, Silence
from segue_schemas.subjects import Role
from segue_worker.engines.base import Engine, Inputs, Job, Sampling
from segue_worker.model.prompts import Prompts
from segue_worker.requests.placer import Placer
from segue_worker.requests.preparer import Preparer
from segue_worker.requests.slots import Slot, Slots
from segue_worker.tokens.batch import Batch
from segue_worker.tokens.checkpoints import Checkpoints

_CUTOVERS_AT_ONCE = 8
"""Few enough that each is quick. The rest lose nothing by waiting, as their owner goes on generating."""
_LOOK_AGAIN_S = 0.5
_CLAIMED_PROMPT_BYTES = 8 << 10
"""Each checkpoint writes them again. A longer prompt's prefill outweighs its tokenizing by far."""


class Acquirer:
    def __init__(
        self,
        broker: Broker,
        slots: Slots,
        prompts: Prompts,
        preparer: Preparer,
        placer: Placer,
        batch: Batch,
        checkpoints: Checkpoints,
        metrics: ProcessMetrics,
        investigate: Callable[[str], Awaitable[bool]],
        screen: Callable[[Claim], Awaitable[tuple[Silence, ...]]],
    ) -> None:
        """`investigate` says whether a worker that has just failed to answer is dead or hung."""
        self._broker = broker
        self._slots = slots
        self._prompts = prompts
        self._preparer = preparer
        self._placer = placer
        self._batch = batch
        self._checkpoints = checkpoints
        self._tracer = metrics.tracer
        self._investigate = investigate
        self._counting_silences = screen
        self._cutovers = asyncio.Semaphore(max(_CUTOVERS_AT_ONCE, slots.capacity // 16))
        self.performers: Performers = {
            fx.Screen: self._screen,
            fx.Prepare: self._prepare,
            fx.Unregister: lambda slot, _: slots.unregister(slot),
            fx.WarmUp: self._warm_up,
            fx.Ask: self._ask,
            fx.PassOn: self._pass_on,
        }

    async def _screen(self, slot: Slot, effect: fx.Screen) -> Screened:
        silences = await self._counting_silences(effect.claim)
        if rules.PROBATION_CRASHES <= effect.claim.crashes + len(silences) < rules.MAX_CRASHES:
            await self._slots.begin_probation(slot)
        return Screened(silences)

    async def _pass_on(self, slot: Slot, effect: fx.PassOn) -> Passed | Crowded | Alone:
        """The registry also lists workers that drain, and dead ones until their requests have been freed."""
        for worker in effect.workers:
            state = (await self._broker.workers.describe(worker)).state
            if state == "ready":
                return await self._placer.pass_to(slot, worker.id)
            if state == "silent" and not await self._investigate(worker.id):
                return Crowded()
        return Alone()

    async def _prepare(self, slot: Slot, effect: fx.Prepare) -> Ready | Rejected | Passed | Crowded:
        try:
            prepared = await self._preparer.prepare(slot, effect.claim)
        except RequestError as error:
            return Rejected(error)
        made = effect.claim.generated
        if elsewhere := await self._placer.place(slot, prepared.prompt, made):
            return elsewhere
        position = await self._checkpoints.anchor(slot.hold)
        if not self._slots.register(slot):
            raise Conflict
        engine, role = self._batch.engine, slot.state.aim(Serve).worker.role
        one_token = is_prefill_only(engine, role, prepared.sampling, len(made))
        movable = not one_token and engine.resumes_exactly(prepared.sampling)
        trace = effect.claim.trace or slot.work.envelope.trace or (self._tracer.published() if self._tracer else "")
        ids = prepared.packed(slot.request, min(_CLAIMED_PROMPT_BYTES, self._broker.bus.max_payload // 16))
        cramped = self._preparer.is_cramped(slot, prepared)
        return Ready(len(prepared.prompt), slot.number, position, movable, cramped, trace, ids, prepared.defaults)

    async def _warm_up(self, slot: Slot, effect: fx.WarmUp) -> Warm | Rejected | Found | Passed | Crowded:
        claim = effect.claim
        try:
            prepared = await self._preparer.prepare(slot, claim)
        except RequestError as error:
            return Rejected(error)
        prefix = effect.prefix if self._prompts.knows(effect.prefix) else claim.output.tokens
        context = prefix[len(prepared.prompt) if claim.echo else 0 :][: prepared.sampling.max_tokens - 1]
        if elsewhere := await self._placer.place(slot, prepared.prompt, context):
            return elsewhere
        inputs = Inputs(prepared.prompt, slot.cache_salt)
        job = Job(inputs, Sampling(len(context) + 1, temperature=0), context, slot.work.priority)
        with self._batch.trial(job) as done:
            while not await wait_for_event(done, _LOOK_AGAIN_S):
                stored = await self._broker.claims.read(claim.id, claim)
                if stored is None or stored.claim.state == "finished":
                    return Found(stored)
        return Warm(prefix)

    async def _ask(self, slot: Slot, effect: fx.Ask) -> Answered:
        async with self._cutovers if isinstance(effect.call, Release) else nullcontext():
            try:
                answer = await self._broker.workers.ask(effect.owner, effect.call)
            except Unavailable:
                if await self._investigate(effect.owner):
                    return Answered(False, dead=True)
                raise
        return Answered(answer.held, answer.tokens)


def is_prefill_only(engine: Engine, role: Role, sampling: Sampling, made: int) -> bool:
    """A grammar that another engine would take up only slowly, or not at all, is finished where it begins."""
    passes_on = role == "prefill" and made + 1 < sampling.max_tokens
    return passes_on and (sampling.constraint is None or engine.resumes_exactly(sampling))
