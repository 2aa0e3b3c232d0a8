"""Drives the acquire machine for one message, and performs its effects."""

import random
from collections.abc import Callable
from contextlib import nullcontext

from segue_fleet.driver import Driver, Result
from segue_fleet.ownership import acquire, rules
from segue_fleet.ownership.acquire import Acquire, Alone, Answered, Crowded, Passed, Ready, Screened, Warm
from segue_fleet.ownership.effects import Ack
from segue_fleet.tasks import wait_for_event
from segue_schemas.calls import Release
from segue_schemas.errors import Conflict, Unavailable
from segue_schemas.records import Claim
from segue_worker.caches.context import Context
from segue_worker.caches.fetcher import Tally
from segue_worker.engines.base import Job, Sampling
from segue_worker.requests.held import hold_of
from segue_worker.requests.parts import Parts
from segue_worker.requests.preparer import generated_in
from segue_worker.steps import Prepared, Slot

_LOOK_AGAIN_S = 0.5
_CLAIMED_PROMPT_BYTES = 8 << 10
"""Each checkpoint writes them again. A longer prompt's prefill outweighs its tokenizing by far."""


class Acquisition(Driver[acquire.Effect]):
    machine: Acquire
    _prepared: Prepared

    def __init__(self, slot: Slot, parts: Parts, interrupt: Callable[[Slot], None]) -> None:
        super().__init__(parts.broker.now)
        claims, passed = parts.broker.claims, slot.admission.passed
        # Rule 16: a pass may come after its message has left the queue.
        memory_s = claims.retention_s if passed else claims.memory_s
        self.machine = Acquire(slot.delivery, parts.info, memory_s, passed.sender if passed else "")
        self.slot, self.reconnects = slot, parts.broker.bus.reconnects
        self.tally = Tally()
        self._parts, self._interrupt = parts, interrupt
        self._verdict: acquire.Prepare | acquire.Begin | None = None

    async def next(self) -> acquire.Prepare | acquire.Begin | None:
        """Runs the machine until the request is to be prepared, or is owned. None if the message is dealt with."""
        await self.run()
        return None if self.machine.done else self._verdict

    async def claim(self, prepared: Prepared) -> None:
        """Has the machine take the request. If another worker still runs it, that begins with a warm-up."""
        parts, prompt, self._prepared = self._parts, prepared.prompt, prepared
        position = await parts.checkpoints.anchor(hold_of(self))
        if not parts.held.register(self):
            raise Conflict
        tracer, budget = parts.metrics.tracer, prompt.sampling.max_tokens
        trace = prepared.claim.trace or prepared.arrival.work.envelope.trace or (tracer.published() if tracer else "")
        ids = prompt.packed(prepared.request, min(_CLAIMED_PROMPT_BYTES, parts.broker.bus.max_payload // 16))
        limited = len(prompt.prompt) + budget == parts.info.context_length and prepared.request.max_tokens != budget
        tokens, needed = len(prompt.prompt), prompt.layout.format
        self.feed(Ready(tokens, self.slot.number, position, limited, trace, ids, prompt.defaults, needed))

    def perform(self, effect: acquire.Effect) -> Result:
        match effect:
            case acquire.Prepare() | acquire.Begin():
                self._verdict = effect
            case Ack():
                self._parts.acknowledge(effect.ack, self.reconnects)
            case acquire.Interrupt():
                self._interrupt(self.slot)
            case acquire.Screen():
                return self._screen(effect.claim)
            case acquire.PassOn():
                return self._pass_on(effect)
            case acquire.WarmUp():
                return self._warm_up(effect.prefix)
            case acquire.Ask():
                return self._ask(effect)
            case _:
                return self._parts.operations.effects.perform(effect)
        return None

    async def _screen(self, claim: Claim) -> Screened:
        silences = await self._parts.screen(claim)
        if rules.PROBATION_CRASHES <= claim.crashes + len(silences) < rules.MAX_CRASHES:
            await self._parts.slots.begin_probation(self.slot)
        return Screened(silences)

    async def _pass_on(self, effect: acquire.PassOn) -> Passed | Crowded | Alone:
        """The registry also lists workers that drain, and dead ones until their requests have been freed."""
        parts, needs_room = self._parts, effect.lack == "context"
        workers = await parts.broker.registry.workers()
        workers = random.sample(workers, len(workers))  # Or the first of several equals would get every pass.
        for worker in rules.better_workers(workers, parts.info, self.machine.work, effect.claim, needs_room=needs_room):
            state = (await parts.broker.workers.describe(worker)).state
            if state == "ready":
                return await parts.placer.pass_to(self.slot, worker.id)
            if state == "silent" and not await parts.investigate(worker.id):
                return Crowded()
        return Alone(effect)

    async def _warm_up(self, prefix: list[int]) -> Warm:
        parts, prepared, claim = self._parts, self._prepared, self._prepared.claim
        prefix = parts.preparer.checked(prefix, claim)
        generated = generated_in(prefix, claim, prepared.prompt)
        await parts.fetcher.from_owner(Context.of(prepared, generated), claim.owner, self.tally)
        job = Job(prepared.inputs, Sampling(len(generated) + 1, temperature=0), generated, self.machine.work.priority)
        with parts.batch.trial(job) as done:
            while not await wait_for_event(done, _LOOK_AGAIN_S):
                stored = await parts.broker.claims.read(claim.id, claim)
                if stored is None or stored.claim.state == "finished" or stored.claim.epoch != claim.epoch:
                    raise Conflict
        if job.error is None:
            computed = job.context_tokens - job.cached_tokens
            parts.metrics.recomputed_tokens += computed
            self.tally.recomputed, self.tally.warm = self.tally.recomputed + computed, job.context_tokens
        return Warm(prefix)

    async def _ask(self, effect: acquire.Ask) -> Answered:
        async with self._parts.cutovers if isinstance(effect.call, Release) else nullcontext():
            try:
                answer = await self._parts.broker.workers.ask(effect.owner, effect.call)
            except Unavailable:
                if await self._parts.investigate(effect.owner):
                    return Answered(effect.call, False, dead=True)
                raise
        return Answered(effect.call, answer.held, answer.tokens)
