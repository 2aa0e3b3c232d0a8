"""A request while this worker owns it.

One task makes all of the request's claim writes, one after another. Everyone else only sets a flag and wakes it.
The last frame goes out only after the claim is finished, and the queue message is acknowledged only then, or once
a hand-off is stored in its place.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from segue_fleet.stores.claims import Versioned
from segue_fleet.tasks import persist, wait_for_event
from segue_schemas.calls import Offer
from segue_schemas.envelope import Work
from segue_schemas.errors import Conflict, RequestError, Unavailable
from segue_schemas.records import Cause, Claim, Ending, Transfer
from segue_schemas.subjects import Lane, lane_for
from segue_schemas.transitions import finished, released, verdict
from segue_worker.context import Context
from segue_worker.engines.base import Job
from segue_worker.model.detokenizer import Transcript
from segue_worker.requests.listeners import Audience
from segue_worker.requests.slots import Slot
from segue_worker.tokens.stream import Stream

log = logging.getLogger(__name__)

_FLUSH_S = 0.25
_HAND_OFF_S = 1.0


class Run:
    def __init__(self, context: Context, slot: Slot, work: Work, stored: Versioned, job: Job) -> None:
        claim = stored.claim
        self._context = context
        self._broker = context.broker
        self._stored = stored
        self._lost = False
        self._exit: Ending | Cause | None = None
        self._wake = asyncio.Event()
        self._spoke: asyncio.Event | None = None
        self._checkpoint_due = False
        self._offer: Offer | None = None
        self._hand_off = 0
        """The sequence of the hand-off message, once it is stored."""
        self._silent = True
        transcript = Transcript(
            context.prompts.vocabulary, job.sampling, work.request.stops, chat=bool(work.request.messages)
        )
        self.slot = slot
        self.work = work
        self.stream = Stream(claim, job, transcript)
        self.audience = Audience(self.stream, context.ledger.replayer, claim)
        self.leaving = False
        self.closed = asyncio.Event()
        self._first_offset = self.stream.sent

    @property
    def progressed(self) -> bool:
        return self.stream.sent - self._first_offset >= self._context.settings.progress_tokens

    @property
    def stopping(self) -> bool:
        return self._exit is not None

    @property
    def movable(self) -> bool:
        job = self.stream.job
        return self._exit is None and not job.prefill_only and self._context.batch.engine.resumes_exactly(job.sampling)

    @property
    def displaceable(self) -> bool:
        """A request that was displaced before gets some way first, so that it ends however often this happens."""
        spared = self.slot.protected or (self._stored.claim.cause == "preempted" and not self.progressed)
        return not spared and self.movable

    def stop(self, why: Ending | Cause) -> None:
        """Finishes or releases the request. The first reason counts."""
        if self._exit is None:
            self._exit = why
            self._context.batch.abort(self.stream.job)
            self._wake.set()

    def revoke(self) -> None:
        self.stream.live = False
        self.stop("revoked")

    def hand_off(self) -> None:
        """Puts the request on the `resume` lane, and goes on generating until a successor asks for it."""
        if self.movable and not self._hand_off:
            self.leaving = True
            self._wake.set()

    def sync(self) -> None:
        self.slot.stale = True
        self._wake.set()

    def checkpoint(self) -> None:
        self._checkpoint_due = True
        self._wake.set()

    def offer(self, offer: Offer) -> None:
        if offer.message > self.slot.message and not self.leaving:
            self._offer = offer
            self._wake.set()

    async def next_frame(self, timeout_s: float) -> bool:
        """Waits until the stream has published again."""
        if not self.stream.live:
            return False
        self._spoke = self._spoke or asyncio.Event()
        self.stream.on_sent = self._sent
        return await wait_for_event(self._spoke, timeout_s)

    async def live(self) -> None:
        deadline = self._stored.claim.deadline
        left_s = None if deadline is None else deadline - self._broker.now()
        timer = None if left_s is None else asyncio.get_running_loop().call_later(left_s, self._judge, deadline)
        try:
            self._begin()
            while (why := self._exit) is None:
                self._wake.clear()
                if not await self._attend():
                    await self._wake.wait()
            await self._close(why)
        finally:
            if timer:
                timer.cancel()
            self.stop("revoked")
            self._leave_batch()
            self.closed.set()

    def _begin(self) -> None:
        stream, context = self.stream, self._context
        stream.on_done, stream.on_sent = self._done, self._sent
        if self.slot.revoked:
            self.revoke()
        elif stream.ending:
            self.stop(stream.ending)
        elif context.leaving_now:
            self.stop("drain")
        else:
            self._judge()
        if self._exit is None:
            context.batch.start(stream)
        elif stream.job.kv:
            stream.job.kv.close(used=False)
        if context.draining:
            self.hand_off()

    def _judge(self, now: float | None = None) -> None:
        if ending := verdict(self._stored.claim, now or self._broker.now()):
            self.stop(ending)

    def _done(self) -> None:
        self.stop(self.stream.ending or "prefilled")

    def _sent(self) -> None:
        self._note_first_token()
        if self.audience.waiting:
            self.audience.catch_up()
        if self._spoke:
            self._spoke.set()
            self._spoke = None
        suspect = self._stored.claim.crashes > 0
        if suspect and self.progressed:
            self.checkpoint()
        elif not suspect and not self.audience.waiting:
            self.stream.on_sent = None

    def _note_first_token(self) -> None:
        if self._silent:
            self._silent = False
            claim, metrics = self._stored.claim, self._context.metrics
            if self._first_offset:
                metrics.pause.observe(self._broker.now() - claim.spoke_at)
            else:
                metrics.first_token.observe(self._broker.now() - claim.queued_at)

    async def _attend(self) -> bool:
        """Does one thing that was asked for. False if there was none."""
        if self.slot.stale:
            await persist(self._refresh)
        elif self.leaving and not self._hand_off:
            self.leaving = await self._requeue("resume")
        elif self._offer:
            await self._adopt(self._offer)
        elif self._checkpoint_due:
            await self._checkpoint()
        else:
            return False
        return True

    async def _checkpoint(self) -> None:
        position, cleared = self._context.writer.hold(self.slot), self.progressed
        if await self._write(lambda claim: replace(claim, position=position, crashes=0 if cleared else claim.crashes)):
            self.slot.position = position
            if cleared:
                self._context.slots.end_probation(self.slot)
        self._checkpoint_due = False

    async def _adopt(self, offer: Offer) -> None:
        """Makes a later hand-off the request's message: whoever stored it may have acknowledged the present one."""
        slot, self._offer = self.slot, None
        if offer.message > slot.message and await self._write(lambda claim: replace(claim, message=offer.message)):
            self._acknowledge()
            slot.message, slot.ack = offer.message, offer.ack
            self._context.writer.hold(slot)

    async def _close(self, why: Ending | Cause) -> None:
        stream, metrics = self.stream, self._context.metrics
        if not isinstance(why, Ending):
            # Frames that the journal has yet to pass would otherwise wait for the next owner.
            with suppress(TimeoutError):
                async with asyncio.timeout(_FLUSH_S):
                    while stream.live and (stream.job.tokens or stream.sent < stream.made):
                        await self.next_frame(_FLUSH_S / 8)
        stream.seal()
        ending = stream.ending or (replace(why, text=stream.transcript.flush()) if isinstance(why, Ending) else None)
        transfer = self._export() if why == "prefilled" and ending is None else None
        self._leave_batch()

        def conclusion(claim: Claim) -> Claim:
            claim = replace(claim, message=max(claim.message, self._hand_off), transfer=transfer)
            if ending:
                return finished(claim, ending)
            assert not isinstance(why, Ending)
            return released(replace(claim, crashes=0) if self.progressed else claim, why, self._broker.now())

        if await self._write(conclusion):
            metrics.generation_tokens.inc(stream.made - stream.sent)
        # Also after a write that seemed to fail: it may have been stored, with only its answer lost.
        claim = self._stored.claim
        mine = (claim.owner, claim.epoch) == (self._context.info.id, stream.epoch)
        if mine and claim.state == "released":
            await self._pass_on(claim.cause)
        elif mine and claim.ending:
            self._context.transfers.free(claim.id, claim.epoch)
            await self._announce(claim, claim.ending)

    def _export(self) -> Transfer | None:
        job, context = self.stream.job, self._context
        ticket, job.ticket = job.ticket, None
        if ticket is None:
            return None
        context.transfers.offer(self.stream.id, self.stream.epoch, ticket)
        return Transfer(context.info.id, self.stream.epoch, ticket)

    def _leave_batch(self) -> None:
        job, batch = self.stream.job, self._context.batch
        self.stream.seal()
        batch.forget(self.stream)
        ticket, job.ticket = job.ticket, None
        if ticket is not None:
            batch.engine.free_kv(ticket)

    async def _announce(self, claim: Claim, ending: Ending) -> None:
        context = self._context
        if not claim.announced:
            context.ledger.replayer.announce(claim)
            if len(claim.output.tokens) > self._first_offset:
                self._note_first_token()
            context.metrics.ended(ending)
            context.metrics.total_time.observe(self._broker.now() - claim.queued_at)
            log.debug("request %s ended: %s", claim.id, ending.reason)
        self._acknowledge()
        if self._hand_off:
            await context.ledger.retire(self._stored, self._hand_off)

    async def _pass_on(self, cause: Cause | None) -> None:
        if self._hand_off:
            return
        lane = lane_for(self.work.priority) if cause == "preempted" else "resume"
        # A NAK puts a message back at the head of its lane. It is also what is left if the store is full.
        in_place = cause in ("revoked", "crash") or (cause == "preempted" and lane == self.work.delivery.lane)
        if in_place or not await self._requeue(lane):
            if self.slot.ack:
                self._broker.queue.nak(self.slot.ack)
        elif cause != "prefilled":
            # It may wait long now, and this lets a cancel take it out of the queue. A taker may be quicker.
            with suppress(Conflict, Unavailable):
                claim, revision = self._stored
                await self._broker.claims.write(replace(claim, message=self._hand_off), revision)

    async def _requeue(self, lane: Lane) -> bool:
        stream = self.stream
        envelope = self.work.handed_off(stream.epoch, stream.output.tokens[:], self._stored.claim.listeners)
        try:
            stored = await self._broker.queue.put(self.work.delivery.model, lane, envelope, _HAND_OFF_S)
        except (RequestError, Unavailable) as error:
            log.warning("could not hand off request %s: %s", stream.id, error)
            return False
        self._hand_off = stored.sequence
        self._acknowledge()
        return True

    def _acknowledge(self) -> None:
        ack, self.slot.ack = self.slot.ack, ""
        if ack:
            self._broker.queue.ack(ack)

    async def _write(self, change: Callable[[Claim], Claim]) -> bool:
        """Writes the claim with all output so far. False if it is no longer this run's to write."""

        async def attempt() -> bool:
            if self.slot.stale:
                await self._refresh()
            if self._lost:
                return False
            stream, (claim, revision) = self.stream, self._stored
            spoke_at, listeners = stream.spoke_at or claim.spoke_at, self.audience.for_claim()
            claim = replace(claim, output=stream.output, sent=stream.sent, spoke_at=spoke_at, listeners=listeners)
            try:
                self._stored = await self._broker.claims.write(change(claim), revision)
            except Exception:
                self.slot.stale = True
                raise
            self.audience.update(self._stored.claim.listeners)
            return True

        return await persist(attempt)

    async def _refresh(self) -> None:
        self.slot.stale = False
        try:
            stored = await self._broker.claims.read(self.stream.id)
            if stored and stored.revision < self._stored.revision:
                stored = await self._restore(stored)
        except Unavailable:
            self.slot.stale = True
            raise
        self._stored = stored or self._stored
        claim = self._stored.claim
        if stored and (claim.state, claim.owner, claim.epoch) == ("running", self._context.info.id, self.stream.epoch):
            self.audience.update(claim.listeners)
            if self.audience.waiting and self.stream.live:
                self.stream.on_sent = self._sent
            self._judge()
        else:
            self._lost = True
            self.revoke()

    async def _restore(self, older: Versioned) -> Versioned:
        """Deals with a claim from before one that was acknowledged, and gives the one that stands.

        Either a deposed leader has answered, and the real one refuses this write. Or a cluster has lost writes.
        """
        claim, found = self._stored.claim, older.claim
        if self._lost:
            return self._stored
        ours = (found.state, found.owner, found.epoch) == ("running", claim.owner, claim.epoch)
        if not ours and (found.state == "finished" or found.epoch >= claim.epoch):
            return older  # No forerunner of this run's claim: someone has taken the request since the loss.
        claim = replace(claim, listeners=found.listeners, cancelled=claim.cancelled or found.cancelled)
        try:
            restored = await self._broker.claims.write(claim, older.revision)
        except Conflict:
            raise Unavailable("a deposed leader answered") from None
        log.warning("NATS had lost acknowledged writes of request %s; its claim is restored", claim.id)
        return restored
