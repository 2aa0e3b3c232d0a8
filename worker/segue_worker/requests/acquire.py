"""Taking one queue message: does what `rules.decide` says, until the request is owned or the message dealt with."""

import asyncio
import logging

from msgspec.structs import replace

from segue_fleet.stores.claims import Versioned
from segue_fleet.tasks import persist, wait_for_event
from segue_schemas.calls import Answer, Call, Offer, Release
from segue_schemas.envelope import Work, read_work
from segue_schemas.errors import Conflict, RequestError, Unavailable, UnknownFormat
from segue_schemas.frames import error_frame
from segue_schemas.records import Claim, Ending
from segue_schemas.subjects import ROLE_LANES
from segue_schemas.transitions import claim_for, finished, not_resumable, verdict
from segue_worker.context import Context
from segue_worker.engines.base import Job, Sampling
from segue_worker.health.peers import Watcher
from segue_worker.model.prompts import Prepared
from segue_worker.requests.kv_transfer import RemoteKv
from segue_worker.requests.owner import Run
from segue_worker.requests.slots import Slot
from segue_worker.rules import PROBATION_CRASHES, Step, decide

log = logging.getLogger(__name__)

_WARM_UP_ROUNDS = 3
_CUTOVERS_AT_ONCE = 8
"""Few enough that each is quick. The rest lose nothing by waiting, as their owner goes on generating."""
_LOOK_AGAIN_S = 0.25
_LEAVE_FOR_OTHERS_S = 0.5
_NEWER_FORMAT_S = 600.0


class Taker:
    def __init__(self, context: Context, watcher: Watcher) -> None:
        self.context = context
        self.watcher = watcher
        self.cutovers = asyncio.Semaphore(max(_CUTOVERS_AT_ONCE, context.slots.capacity // 16))

    async def claim(self, slot: Slot) -> Run | None:
        """The request's run, if this worker has become its owner."""
        broker, delivery = self.context.broker, slot.delivery
        try:
            work = read_work(delivery, broker.subjects, broker.bus.max_payload)
            slot.id = work.id
            self.context.writer.pin(slot)
            return await persist(_Take(self, slot, work).attempt)
        except RequestError as error:
            refusal = error
        except UnknownFormat as error:
            if broker.now() - delivery.stored_at < _NEWER_FORMAT_S:  # A newer worker may be there to take it.
                broker.queue.nak(slot.ack, 5.0)
                return None
            refusal = RequestError("not_resumable", str(error))
        await persist(lambda: self.context.ledger.refuse(delivery, refusal))
        broker.queue.ack(slot.ack)
        return None


class _Take:
    """Each attempt starts from a fresh read of the claim. `Conflict` asks for another."""

    def __init__(self, taker: Taker, slot: Slot, work: Work) -> None:
        self._taker = taker
        self._context = taker.context
        self._broker = taker.context.broker
        self._slot = slot
        self._work = work
        self._skip_read = work.envelope.fresh and work.delivery.count == 1
        self._prepared: Prepared | None = None
        self._waited_for_ending = False
        self._absent: tuple[str, int, bool] | None = None
        """An owner and epoch that turned out not to run the request, and whether that worker is dead."""

    async def attempt(self) -> Run | None:
        work, slot, context = self._work, self._slot, self._context
        skip_read, self._skip_read = self._skip_read, False
        stored = None if skip_read else await self._broker.claims.read(work.id)
        known, revision = stored or (None, 0)
        claim = claim_for(work, known)
        if slot.epoch and (claim.state, claim.owner, claim.epoch) == ("running", context.info.id, slot.epoch):
            # The last attempt's write was stored, though its answer said otherwise or never came.
            return self._run(Versioned(claim, revision), await self._prepare(claim))
        step = decide(work, known, self._broker.now(), self._broker.claims.retention_s)
        if step is Step.START:
            return await self._start(claim, revision)
        context.slots.disown(slot)
        if step in (Step.TAKE_OVER, Step.ASK_OWNER):
            await self._contest(Versioned(claim, revision), step)
        else:
            await self._dispose(Versioned(claim, revision), step)
        return None

    async def _dispose(self, stored: Versioned, step: Step) -> None:
        claim, ledger, work = stored.claim, self._context.ledger, self._work
        if step is Step.ABANDON:
            await self._end(claim, stored.revision, not_resumable("the request's saved state has expired"))
            return
        if step is Step.END and (ending := verdict(claim, self._broker.now())):
            await self._end(claim, stored.revision, ending)
            return
        if step is Step.CONFLICT:
            self._refuse(RequestError("id_conflict", f"a different request has the id {work.id!r}"))
        elif step is Step.DISOWN:
            self._refuse(RequestError("not_resumable", "no worker has handed off a request with this id"))
        elif step is Step.JOIN:
            present = {(each.subject, each.stream) for each in claim.listeners if claim.state != "finished"}
            for listener in work.envelope.listeners[:1]:
                if (listener.subject, listener.stream) not in present:
                    await ledger.join(stored, listener)
        elif step is Step.REPEAT_ENDING:
            if not self._waited_for_ending:
                # Whoever finished it may be about to note that the ending is out.
                self._waited_for_ending = True
                await asyncio.sleep(_LOOK_AGAIN_S)
                raise Conflict
            ledger.replayer.announce(claim)
        self._broker.queue.ack(self._slot.ack)

    def _refuse(self, error: RequestError) -> None:
        """Tells this message's sender, and leaves the id's claim as it is."""
        for listener in self._work.envelope.listeners:
            self._context.ledger.replayer.send(listener.subject, [error_frame(self._work.id, error)])

    async def _end(self, claim: Claim, revision: int, ending: Ending) -> None:
        await self._context.ledger.settle(finished(claim, ending), revision)
        self._broker.queue.ack(self._slot.ack)

    async def _start(self, claim: Claim, revision: int) -> Run | None:
        context, slot = self._context, self._slot
        if claim.output.tokens and claim.model_revision != context.info.model_revision:
            await self._leave_to_its_revision(claim, revision)
            return None
        try:
            prepared = await self._prepare(claim)
        except RequestError as error:
            await self._end(claim, revision, Ending.of(error))
            return None
        if claim.crashes >= PROBATION_CRASHES and not slot.on_probation:
            await context.slots.begin_probation(slot)
            raise Conflict
        await context.writer.anchored.wait()
        if slot.position < context.writer.floor:
            context.writer.pin(slot)
        if not context.slots.own(slot, claim.epoch + 1):
            raise Conflict
        running = replace(
            claim,
            state="running",
            owner=context.info.id,
            epoch=slot.epoch,
            slot=slot.number,
            position=slot.position,
            message=slot.message,
            model_revision=context.info.model_revision,
            migrations=claim.migrations + (claim.cause not in (None, "prefilled")),
            prompt_tokens=claim.prompt_tokens if claim.output.tokens else len(prepared.prompt),
        )
        # Until the answer is certain: a write that was given up on could still make this worker the owner.
        stored = await persist(lambda: self._broker.claims.write(running, revision), on=(Unavailable,))
        return self._run(stored, prepared)

    def _run(self, stored: Versioned, prepared: Prepared) -> Run:
        context, claim, metrics = self._context, stored.claim, self._context.metrics
        self._slot.position = min(self._slot.position, claim.position)
        job = Job(prepared.prompt, prepared.sampling, claim.output.tokens, self._work.priority)
        if context.info.role == "prefill" and len(job.prefix) + 1 < job.sampling.max_tokens:
            # A grammar that no other engine could take up is finished here.
            job.prefill_only = job.sampling.json_schema is None or context.batch.engine.resumes_exactly(job.sampling)
        if claim.transfer and context.info.role != "prefill":
            timeout_s = context.settings.transfer_timeout_s
            job.kv = RemoteKv(self._broker, metrics, claim.transfer, claim.id, timeout_s)
        if claim.cause is None:
            metrics.prompt_tokens.inc(claim.prompt_tokens)
            metrics.queue_time.observe(self._broker.now() - claim.queued_at)
        else:
            log.debug("resuming request %s at token %d (%s)", claim.id, len(job.prefix), claim.cause)
            metrics.handoffs.labels(claim.cause).inc()
            metrics.recomputed_tokens.inc(0 if job.kv else len(job.prompt) + len(job.prefix))
        return Run(context, self._slot, self._work, stored, job)

    async def _prepare(self, claim: Claim) -> Prepared:
        self._prepared = self._prepared or await self._context.prompts.prepare(self._work.request, claim.queued_at)
        return self._prepared

    async def _leave_to_its_revision(self, claim: Claim, revision: int) -> None:
        wanted = self._context.info.model, claim.model_revision
        workers = await self._broker.registry.workers()
        takers = (each for each in workers if self._work.delivery.lane in ROLE_LANES[each.role])
        if any((each.model, each.model_revision) == wanted for each in takers):
            self._broker.queue.nak(self._slot.ack, _LEAVE_FOR_OTHERS_S)
        else:
            await self._end(claim, revision, not_resumable("no worker serves the model revision that began the answer"))

    async def _contest(self, stored: Versioned, step: Step) -> None:
        """Deals with the worker that the claim names. Returns only if the message is left to somebody else."""
        claim, slot, context = stored.claim, self._slot, self._context
        if self._absent and self._absent[:2] == (claim.owner, claim.epoch):
            await context.ledger.evict(claim.owner, [stored], "crash" if self._absent[2] else "revoked")
            raise Conflict
        if step is Step.TAKE_OVER and claim.owner != context.info.id:
            if claim.model_revision != context.info.model_revision:
                await self._ask(claim, Offer(claim.id, claim.epoch, 0, ""))
                self._broker.queue.nak(slot.ack, _LEAVE_FOR_OTHERS_S)
                return
            await self._take_over(claim)
        await self._ask(claim, Offer(claim.id, claim.epoch, slot.message, slot.ack))

    async def _take_over(self, claim: Claim) -> None:
        """Warms up, and has the owner release. Returns only if the owner is not leaving after all."""
        try:
            prepared = await self._prepare(claim)
        except RequestError:
            return
        prefix = self._warm_up_prefix(claim)
        for rounds_left in reversed(range(_WARM_UP_ROUNDS)):
            await self._warm_up(prepared, prefix[: prepared.sampling.max_tokens - 1])
            async with self._taker.cutovers:
                answer = await self._ask(claim, Release(claim.id, claim.epoch, len(prefix) if rounds_left else None))
            if not answer.tokens:
                return
            prefix = prefix + answer.tokens

    def _warm_up_prefix(self, claim: Claim) -> list[int]:
        hand_off = self._work.envelope.hand_off
        prefix = hand_off.prefix if hand_off else []
        usable = len(prefix) > len(claim.output.tokens) and self._context.prompts.knows(prefix)
        return prefix if usable else claim.output.tokens

    async def _warm_up(self, prepared: Prepared, prefix: list[int]) -> None:
        job = Job(prepared.prompt, Sampling(len(prefix) + 1, temperature=0), prefix, self._work.priority)
        with self._context.batch.trial(job) as done:
            while not await wait_for_event(done, 2 * _LOOK_AGAIN_S):
                stored = await self._broker.claims.read(self._work.id)
                if stored is None or stored.claim.state == "finished":
                    raise Conflict

    async def _ask(self, claim: Claim, call: Call) -> Answer:
        """The answer of an owner that still runs the request. Otherwise the claim is to be read again."""
        try:
            answer = await self._broker.workers.ask(claim.owner, call)
        except Unavailable:
            if await self._taker.watcher.investigate(claim.owner):
                self._absent = claim.owner, claim.epoch, True
            raise
        if not answer.held:
            self._absent = claim.owner, claim.epoch, False
            raise Conflict
        return answer
