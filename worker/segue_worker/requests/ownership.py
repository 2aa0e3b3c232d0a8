"""Drives the own machine for one request: performs its effects on the stream, and gives it the stream's signals."""

import asyncio
import logging
from contextlib import suppress

from segue_fleet.driver import Driver, Result
from segue_fleet.ownership import own, rules
from segue_fleet.ownership.effects import Ack
from segue_fleet.ownership.events import CheckpointDue, Stop
from segue_fleet.ownership.own import Own, Progress, Sealed
from segue_fleet.tasks import wait_for_event
from segue_schemas.calls import Answer
from segue_schemas.records import Cause, Claim, Ending, Versioned
from segue_worker.caches.context import Context
from segue_worker.caches.fetcher import Tally
from segue_worker.requests.generation import Generation
from segue_worker.requests.held import hold_of
from segue_worker.requests.parts import Parts
from segue_worker.requests.preparer import generated_in
from segue_worker.scheduling.prefixes import LEAST_TOKENS

log = logging.getLogger(__name__)

_FLUSH_S = 0.25
_ALIGN_S = 0.05
_MAX_LAG_TOKENS = 16
_MAX_CATCH_UP_TOKENS = 8192


class Ownership(Driver[own.Effect]):
    machine: Own

    def __init__(self, generation: Generation, revision: int, parts: Parts, reconnects: int, tally: Tally) -> None:
        super().__init__(parts.broker.now)
        arrival, claim = generation.prepared.arrival, generation.claim
        self.machine = Own(arrival.work, Versioned(claim, revision), movable=generation.movable)
        self.generation, self.slot, self.priority = generation, arrival.slot, generation.stream.job.priority
        self._parts, self._reconnects, self._stream = parts, reconnects, generation.stream
        self._first_offset, self._first_token_at = self._stream.sent, 0.0
        self._tally, self._uncounted = tally, self._stream.job if claim.cause else None
        """The first job of a request that has moved here, until its prefill has been counted."""
        self._closed = asyncio.Event()
        self._spoke: asyncio.Event | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def sent(self) -> int:
        return self._stream.sent

    @property
    def size(self) -> int:
        """The tokens of its context."""
        claim = self.generation.claim
        return max(claim.prompt_tokens, self._stream.made + claim.prompt_tokens * (not claim.echo))

    @property
    def cached_size(self) -> int:
        return self.size if self._stream.made > self._first_offset else 0

    @property
    def context(self) -> Context:
        """As far as the engine has its cache, which lacks the last token."""
        prepared = self.generation.prepared
        return Context.of(prepared, generated_in(self._stream.output.tokens, prepared.claim, prepared.prompt)[:-1])

    @property
    def displaceable(self) -> bool:
        """A request that was displaced before gets some way first, so that it ends however often this happens."""
        had_its_turn = self._progressed or self.generation.claim.cause != "preempted"
        return self.generation.movable and self.machine.exit is None and had_its_turn

    def displace(self) -> None:
        self._parts.placer.displaced(self._stream.job, self._stream.output.tokens)
        self._parts.metrics.preemptions.inc()
        self.feed(Stop("preempted"))

    async def release(self, have: int | None) -> Answer:
        """Answers a successor that has warmed up with so many tokens."""
        if self.machine.exit is None:
            if not self.machine.leaving:
                return Answer(True)
            if have is not None and self.sent - have > _MAX_LAG_TOKENS:
                return Answer(True, self._stream.output.tokens[have : have + _MAX_CATCH_UP_TOKENS])
            await self._next_frame(_ALIGN_S)  # Just after a token, the move has a whole step to hide in.
            self.feed(Stop("drain"))
        await self._closed.wait()
        return Answer(False)

    def abandon(self) -> None:
        """Frees the engine of a request whose machine was stopped half-way, as the worker exits."""
        if not self._closed.is_set():
            self._parts.batch.abort(self._stream.job)
            self._leave_batch()
            self._closed.set()

    def perform(self, effect: own.Effect) -> Result:
        match effect:
            case own.Generate():
                return self._generate(effect.start)
            case own.Halt():
                if effect.mute:
                    self._stream.mute()
                self._parts.batch.abort(self._stream.job)
            case own.Seal():
                return self._seal(effect.why)
            case own.Snapshot():
                return self._snapshot(effect.checkpoint)
            case own.Closed():
                self._close(effect.claim)
            case Ack():
                self._parts.acknowledge(effect.ack, self._reconnects)
            case own.Follow():
                self._follow(effect)
            case _:
                return self._parts.operations.effects.perform(effect)
        return None

    @property
    def _progressed(self) -> bool:
        return self.sent - self._first_offset >= self._parts.settings.progress_tokens

    def _generate(self, start: bool) -> Stop | None:
        parts, claim, stream, number = self._parts, self.generation.claim, self._stream, self.slot.number
        stream.on_done, stream.on_sent = self._on_done, self._on_sent
        parts.slots.start(self)
        parts.checkpoints.move(number, min(parts.checkpoints.position(number), claim.position))
        parts.metrics.started(claim, parts.broker.now())
        if claim.cause:
            log.debug("resuming request %s at token %d (%s)", claim.id, len(stream.job.prefix), claim.cause)
        if stream.ending or not start:
            if stream.job.kv:
                stream.job.kv.close(used=False)
            return Stop(stream.ending) if stream.ending else None
        if claim.deadline is not None and (late := rules.verdict(claim, claim.deadline)):
            left_s = claim.deadline - parts.broker.now()
            self._deadline = asyncio.get_running_loop().call_later(left_s, self.feed, Stop(late))
        parts.slots.make_room(self.slot)
        parts.placer.began(self.slot)
        parts.lender.began(Context.of(self.generation.prepared, []))
        parts.batch.start(stream)
        return None

    def _follow(self, effect: own.Follow) -> None:
        claim, checkpoints, listeners = effect.claim, self._parts.checkpoints, self.generation.listeners
        if effect.restored:
            log.warning("NATS had lost acknowledged writes of request %s; its claim is restored", claim.id)
        checkpoints.move(self.slot.number, claim.position)
        if effect.new_message:
            checkpoints.note(hold_of(self))
        if not claim.failures:
            self._parts.slots.end_probation(self.slot)
        listeners.update(claim.listeners)
        if listeners.waiting and self._stream.live:
            self._stream.on_sent = self._on_sent

    def _snapshot(self, checkpoint: bool) -> Progress:
        stream, broker, listeners = self._stream, self._parts.broker, self.generation.listeners.for_claim()
        position = self._parts.checkpoints.note(hold_of(self)) if checkpoint else 0
        spoke_at = stream.spoke_at and broker.now() - (broker.clock() - stream.spoke_at)
        cached = stream.cached_tokens
        # An answer's only frame leaves after this.
        first_at = self._first_token_at or (broker.now() if stream.made > self._first_offset else 0.0)
        self._count_recomputed()
        claim, tally = self.generation.claim, self._tally
        costs = cached, first_at, claim.fetched_tokens + tally.fetched, claim.recomputed_tokens + tally.recomputed
        return Progress(stream.output, stream.sent, spoke_at, listeners, position, self._progressed, *costs)

    def _count_recomputed(self) -> None:
        if (job := self._uncounted) and self._stream.made > self._first_offset:
            self._uncounted, source = None, self.generation.source
            if source and source.used:
                self._tally.fetched += source.tokens
            else:
                self._tally.recomputed += job.context_tokens - job.cached_tokens
                self._parts.metrics.recomputed_tokens += job.context_tokens - job.cached_tokens

    async def _seal(self, why: Ending | Cause) -> Sealed:
        stream, transfer = self._stream, None
        if not isinstance(why, Ending):  # Frames that the journal has yet to pass would wait for the next owner.
            with suppress(TimeoutError):
                async with asyncio.timeout(_FLUSH_S):
                    while stream.live and (stream.job.tokens or stream.sent < stream.made):
                        await self._next_frame(_FLUSH_S / 8)
        stream.seal()
        if why == "prefilled" and stream.ending is None and (ticket := stream.job.ticket):
            transfer, stream.job.ticket = self._parts.transfers.offer(stream.id, stream.epoch, ticket), None
        self._leave_batch()
        return Sealed(stream.ending or (stream.completed(why) if isinstance(why, Ending) else None), transfer)

    def _leave_batch(self) -> None:
        self._stream.seal()
        self.generation.listeners.pause()
        if self._deadline:
            self._deadline.cancel()
        batch, job = self._parts.batch, self._stream.job
        batch.forget(self._stream)
        ticket, job.ticket = job.ticket, None
        if ticket is not None:
            batch.engine.free_kv(ticket)

    def _close(self, claim: Claim | None) -> None:
        self._closed.set()
        self._parts.lender.ended(Context.of(self.generation.prepared, []).request, moves=not (claim and claim.ending))
        if self.cached_size >= LEAST_TOKENS:
            job = self._stream.job
            self._parts.bequest.note(self.context, reused=2 * job.cached_tokens > job.context_tokens)
        if claim is None:
            return
        self._parts.metrics.generation_tokens += max(0, len(claim.output.tokens) - self.sent)
        if claim.ending:
            self._parts.transfers.free(claim.id, claim.epoch)
            self._note_output(len(claim.output.tokens))
            self._parts.metrics.finished(claim, self._parts.broker.now())
            log.debug("request %s ended: %s", claim.id, claim.ending.reason)

    async def _next_frame(self, timeout_s: float) -> None:
        """Waits until the stream has published again."""
        if self._stream.live:
            self._spoke = self._spoke or asyncio.Event()
            self._stream.on_sent = self._on_sent
            await wait_for_event(self._spoke, timeout_s)

    def _note_output(self, tokens: int) -> None:
        """So many tokens have gone out in all."""
        if not self._first_token_at and tokens > self._first_offset:
            self._first_token_at = self._parts.broker.now()
            self._count_recomputed()
            self._parts.placer.spoke(self.slot, self._stream.job)
            self._parts.metrics.spoke(self.generation.claim, self._first_token_at)

    def _on_done(self) -> None:
        self.feed(Stop(self._stream.ending or "prefilled"))

    def _on_sent(self) -> None:
        """It takes itself off the token path as soon as nothing waits for a frame."""
        listeners, counts_failures = self.generation.listeners, self.machine.stored.claim.failures
        self._note_output(self.sent)
        if listeners.waiting:
            listeners.catch_up()
        if self._spoke:
            self._spoke.set()
            self._spoke = None
        if counts_failures and self._progressed:
            self.feed(CheckpointDue())
        elif not counts_failures and not listeners.waiting:
            self._stream.on_sent = None
