"""Performs the ownership machine's effects on the stream of a request that the worker owns."""

import asyncio
import logging
from functools import partial

from segue_fleet.broker import Broker
from segue_fleet.driver import Performers
from segue_fleet.isolation import FailingAlone
from segue_fleet.ownership import effects as fx
from segue_fleet.ownership import rules
from segue_fleet.ownership.events import Progress, Sealed, Serve, Stop
from segue_fleet.replay import Replayer
from segue_schemas.errors import RequestError
from segue_schemas.records import Claim, Ending
from segue_worker.engines.base import Inputs, Job
from segue_worker.metrics import WorkerMetrics
from segue_worker.model.detokenizer import Transcript
from segue_worker.model.prompts import Prepared
from segue_worker.model.vocabulary import Vocabulary
from segue_worker.requests.acquire import is_prefill_only
from segue_worker.requests.generation import Generation
from segue_worker.requests.kv_transfer import Transfers
from segue_worker.requests.listeners import Listeners
from segue_worker.requests.placer import Placer
from segue_worker.requests.slots import Slot, Slots
from segue_worker.tokens.batch import Batch
from segue_worker.tokens.checkpoints import Checkpoints
from segue_worker.tokens.detailed import stream_for
from segue_worker.tokens.stream import Stream

log = logging.getLogger(__name__)


class Owner:
    def __init__(
        self,
        broker: Broker,
        replayer: Replayer,
        slots: Slots,
        batch: Batch,
        checkpoints: Checkpoints,
        transfers: Transfers,
        placer: Placer,
        vocabulary: Vocabulary,
        metrics: WorkerMetrics,
        progress_tokens: int,
    ) -> None:
        self._broker = broker
        self._replayer = replayer
        self._slots = slots
        self._batch = batch
        self._checkpoints = checkpoints
        self._transfers = transfers
        self._placer = placer
        self._vocabulary = vocabulary
        self._metrics = metrics
        self._progress_tokens = progress_tokens
        self.performers: Performers = {
            fx.Begin: self._begin,
            fx.Abort: lambda slot, _: batch.abort(_generation(slot).stream.job),
            fx.Mute: lambda slot, _: _generation(slot).stream.mute(),
            fx.Listen: lambda slot, e: _generation(slot).listen(e.listeners),
            fx.Snapshot: self._snapshot,
            fx.Checkpointed: self._checkpointed,
            fx.NoteMessage: self._note_message,
            fx.Seal: self._seal,
            fx.Closed: self._closed,
        }

    def abandon(self, generation: Generation) -> None:
        """For a request whose machine was stopped half-way, as the worker exits."""
        self._batch.abort(generation.stream.job)
        self._leave_batch(generation)
        generation.closed.set()

    def _begin(self, slot: Slot, effect: fx.Begin) -> Stop | None:
        claim, prepared = effect.claim, slot.prepared
        if prepared is None:
            raise ValueError(f"request {claim.id} was claimed before it was tokenized")
        job = self._job(slot, prepared, effect)
        try:
            with FailingAlone("setting up an answer"):
                stream = stream_for(claim, job, slot.request, prepared.layout, self._vocabulary)
        except RequestError as error:
            stream = Stream(claim, job, Transcript(self._vocabulary, job.sampling, []))
            stream.ending = Ending.of(error)
        listeners = Listeners(stream, self._replayer, claim)
        on_first_token = partial(self._first_token, slot, job)
        generation = Generation(claim, stream, listeners, self._progress_tokens, slot.feed, on_first_token)
        self._slots.start(slot, generation)
        self._checkpoints.move(slot.number, min(self._checkpoints.position(slot.number), claim.position))
        self._count_start(claim, job)
        if stream.ending or not effect.generate:
            if job.kv:
                job.kv.close(used=False)
            return Stop(stream.ending) if stream.ending else None
        if claim.deadline is not None and (late := rules.verdict(claim, claim.deadline)):
            left_s = claim.deadline - self._broker.now()
            generation.deadline = asyncio.get_running_loop().call_later(left_s, slot.feed, Stop(late))
        self._make_room(slot)
        self._placer.began(slot)
        self._batch.start(stream)
        return None

    def _job(self, slot: Slot, prepared: Prepared, effect: fx.Begin) -> Job:
        claim, role = effect.claim, slot.state.aim(Serve).worker.role
        job = Job(Inputs(prepared.prompt, slot.cache_salt), prepared.sampling, effect.prefix, slot.work.priority)
        job.prefill_only = is_prefill_only(self._batch.engine, role, job.sampling, len(job.prefix))
        if claim.transfer and role != "prefill":
            job.kv = self._transfers.source(claim.id, claim.transfer)
        return job

    def _make_room(self, slot: Slot) -> None:
        """Displaces one request for one that was taken beyond capacity, now that it is sure to run."""
        if slot.borrowed and self._slots.free < 0:
            whose = (slot.delivery.tenant, slot.delivery.lane) if slot.giver is None else (slot.giver, None)
            if victims := list(self._slots.victims(*whose)):
                victim, generation = min(victims, key=lambda each: (each[0].work.priority, each[1].stream.sent))
                self._placer.displaced(victim, generation.stream.job, generation.stream.output.tokens)
                victim.feed(Stop("preempted"))
                self._metrics.preemptions.inc()

    def _snapshot(self, slot: Slot, effect: fx.Snapshot) -> Progress:
        generation, broker = _generation(slot), self._broker
        stream, listeners = generation.stream, generation.listeners.for_claim()
        position = self._checkpoints.note(slot.hold) if effect.checkpoint else 0
        spoke_at = stream.spoke_at and broker.now() - (broker.clock() - stream.spoke_at)
        cached = 0 if stream.job.prefix else stream.job.cached_tokens
        # An answer's only frame leaves after this.
        first_at = slot.first_token_at or (broker.now() if stream.made > len(slot.state.claim.output.tokens) else 0.0)
        progressed = generation.progressed
        return Progress(stream.output, stream.sent, spoke_at, listeners, position, progressed, cached, first_at)

    def _checkpointed(self, slot: Slot, effect: fx.Checkpointed) -> None:
        self._checkpoints.move(slot.number, effect.claim.position)
        if not effect.claim.failures:
            _generation(slot).suspect = False
            self._slots.end_probation(slot)

    def _note_message(self, slot: Slot, _: fx.NoteMessage) -> None:
        self._checkpoints.note(slot.hold)

    async def _seal(self, slot: Slot, effect: fx.Seal) -> Sealed:
        generation, why = _generation(slot), effect.why
        stream, transfer = generation.stream, None
        if not isinstance(why, Ending):
            await generation.flush()
        generation.seal()
        if why == "prefilled" and stream.ending is None and (ticket := stream.job.ticket):
            transfer, stream.job.ticket = self._transfers.offer(stream.id, stream.epoch, ticket), None
        self._leave_batch(generation)
        return Sealed(stream.ending or (stream.completed(why) if isinstance(why, Ending) else None), transfer)

    def _leave_batch(self, generation: Generation) -> None:
        generation.seal()
        self._batch.forget(generation.stream)
        job = generation.stream.job
        ticket, job.ticket = job.ticket, None
        if ticket is not None:
            self._batch.engine.free_kv(ticket)

    def _closed(self, slot: Slot, effect: fx.Closed) -> None:
        generation, claim = _generation(slot), effect.claim
        generation.closed.set()
        if claim is None:
            return
        self._metrics.generation_tokens += max(0, len(claim.output.tokens) - generation.stream.sent)
        if claim.ending:
            self._transfers.free(claim.id, claim.epoch)
            generation.note_output(len(claim.output.tokens))
            self._metrics.total_time.observe(self._broker.now() - claim.queued_at)
            self._metrics.tenants.ended(claim)
            log.debug("request %s ended: %s", claim.id, claim.ending.reason)

    def _count_start(self, claim: Claim, job: Job) -> None:
        metrics = self._metrics
        if claim.cause is None:
            metrics.prompt_tokens += claim.prompt_tokens
            metrics.queue_time.observe(wait_s := self._broker.now() - claim.queued_at)
            metrics.tenants.started(claim, wait_s)
        else:
            log.debug("resuming request %s at token %d (%s)", claim.id, len(job.prefix), claim.cause)
            metrics.handoffs.labels(claim.cause).inc()
            metrics.recomputed_tokens.inc(0 if job.kv else len(job.prompt) + len(job.prefix))

    def _first_token(self, slot: Slot, job: Job, claim: Claim) -> None:
        now = slot.first_token_at = self._broker.now()
        self._placer.spoke(slot, job)
        if claim.output.tokens:
            self._metrics.pause.observe(now - claim.spoke_at)
        else:
            self._metrics.first_token.observe(now - claim.queued_at)


def _generation(slot: Slot) -> Generation:
    if slot.generation is None:
        raise ValueError(f"request {slot.state.id} has not begun")
    return slot.generation
