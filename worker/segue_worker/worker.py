"""One worker's life, from its first canary to its last release."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from segue_fleet.broker import Broker
from segue_fleet.control import Desk
from segue_fleet.operations import Ledger
from segue_fleet.tasks import Tasks, persist
from segue_schemas.errors import Unavailable, UnknownFormat
from segue_schemas.records import Cause, ModelInfo, WorkerInfo
from segue_worker.context import Context
from segue_worker.engines.base import Engine
from segue_worker.health import engine as vitals
from segue_worker.health.peers import Watcher
from segue_worker.health.routers import Orphans
from segue_worker.metrics import WorkerMetrics
from segue_worker.model.prompts import Prompts
from segue_worker.requests.acquire import Taker
from segue_worker.requests.checkpoints import Upkeep
from segue_worker.requests.intake import Intake
from segue_worker.requests.kv_transfer import Transfers
from segue_worker.requests.rpc import Answers
from segue_worker.requests.slots import Slot, Slots
from segue_worker.settings import Settings
from segue_worker.tokens.batch import Batch
from segue_worker.tokens.journal import JournalWriter

log = logging.getLogger(__name__)

RELEASE_S = 2.0
"""The end of a drain that is kept for releasing what is left, and the time allowed for that."""
_POLL_S = 0.02


class Worker:
    def __init__(
        self,
        info: WorkerInfo,
        model: ModelInfo,
        settings: Settings,
        broker: Broker,
        engine: Engine,
        prompts: Prompts,
        metrics: WorkerMetrics,
    ) -> None:
        slots, batch = Slots(info.max_concurrency), Batch(engine, self.fail)
        writer = JournalWriter(info.id, broker, batch, slots, metrics)
        transfers = Transfers(broker, engine, slots, metrics, settings.transfer_timeout_s)
        ledger = Ledger(broker, metrics)
        self.context = Context(info, settings, broker, ledger, metrics, prompts, slots, batch, writer, transfers)
        self._model = model
        self._chores = Tasks(self.fail)
        self._requests = Tasks(self.fail)
        self._watcher = Watcher(self.context, self._chores)
        self._taker = Taker(self.context, self._watcher)
        self._desk = Desk(broker, ledger, stand_in=True)
        self._repair_due = asyncio.Event()
        self._intake = Intake(self.context, self._admit, self._repair_due.set)
        self._stopping = asyncio.Event()
        self.ready = False
        self.failed = False
        metrics.watch(slots, engine)

    def drain(self) -> None:
        context = self.context
        if context.draining:
            return
        context.draining = True
        context.metrics.draining.set(1)
        self._stopping.set()
        log.info("draining %d requests", len(context.slots.owned))
        for slot in context.slots:
            if slot.run:
                slot.run.hand_off()
            elif slot.task and not slot.epoch:
                slot.task.cancel()

    def hurry(self, cause: Cause = "drain") -> None:
        """Releases every request now."""
        self.context.leaving_now = True
        for run in self.context.slots.runs():
            run.stop(cause)
        self.drain()

    def fail(self, what: str, error: BaseException) -> None:
        """Anything that a task did not expect is fatal. Releasing needs no help from the engine."""
        log.critical("%s failed: %s", what, error, exc_info=None if isinstance(error, vitals.EngineFailure) else error)
        self.failed = True
        self.hurry("fatal")

    async def run(self) -> None:
        """Serves until the worker has drained or failed."""
        context = self.context
        try:
            self._chores.spawn(context.batch.run(), "the engine")
            self._chores.spawn(vitals.watch_for_stall(context), "the engine")
            starting = self._chores.spawn(self._start(), "starting")
            await self._stopping.wait()
            starting.cancel()
            self._chores.spawn(self._retry_hand_offs(), "handing off")
            timeout_s = context.settings.drain_timeout_s
            await self._until(lambda: self._idle() or context.leaving_now, timeout_s - min(RELEASE_S, timeout_s / 2))
            self.hurry()
            await self._leave()
        finally:
            await self._desk.close(0)
            await self._requests.close()
            await self._chores.close()

    async def _start(self) -> None:
        context, broker, spawn = self.context, self.context.broker, self._chores.spawn
        await vitals.pass_canary(context)
        upkeep = Upkeep(context, await persist(lambda: broker.ensure_model(self._model)))
        answers = Answers(context, self._chores, self.drain)
        await broker.bus.subscribe(broker.subjects.worker(context.info.id), answers.receive)
        broker.bus.on_reconnect.append(self._reconnected)
        spawn(context.writer.run(), "the journal")
        await context.writer.anchored.wait()
        await persist(lambda: broker.registry.add_worker(context.info))
        await self._desk.open()
        spawn(self._watcher.run(), "watching other workers")
        spawn(upkeep.tend_slots(), "tending requests")
        spawn(upkeep.trim_journal(), "trimming the journal")
        spawn(Orphans(context).watch(), "watching routers")
        spawn(vitals.keep_canary(context), "the engine")
        spawn(self._repair(), "repairing the streams")
        spawn(self._intake.run(), "pulling from the queue")
        self.ready = True
        log.info("worker %s is ready: %s on %s", context.info.id, context.info.model, context.info.engine)

    async def _retry_hand_offs(self) -> None:
        """For those that the broker could not store at once."""
        while True:
            await asyncio.sleep(self.context.settings.tick_s)
            for run in self.context.slots.runs():
                run.hand_off()

    async def _leave(self) -> None:
        context = self.context
        await self._until(lambda: not context.slots and not self._intake.pulling, RELEASE_S)
        if context.slots:
            log.warning("could not release %d requests; other workers will recover them", len(context.slots))
            return
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(RELEASE_S / 4):
                await context.broker.registry.remove_worker(context.info.id)
                await context.broker.journals.trim(context.info.id, context.writer.position)

    def _idle(self) -> bool:
        return not self.context.slots and not self.context.transfers

    async def _until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        deadline = self.context.broker.now() + timeout_s
        while not condition() and self.context.broker.now() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    def _admit(self, slot: Slot) -> None:
        slot.task = self._requests.spawn(self._serve(slot), f"queue message {slot.message}")
        # A callback, as a task that is cancelled before it starts runs none of its own clean-up.
        slot.task.add_done_callback(lambda task: self._vacate(slot, task))

    async def _serve(self, slot: Slot) -> None:
        if run := await self._taker.claim(slot):
            self.context.slots.start(run)
            self._intake.make_room(run)
            with suppress(UnknownFormat):  # A later release has taken the request.
                await run.live()

    def _vacate(self, slot: Slot, task: asyncio.Task[None]) -> None:
        if task.cancelled() and slot.ack and not slot.epoch:
            self.context.broker.queue.nak(slot.ack)
        self.context.writer.drop(slot)
        self.context.slots.remove(slot)

    def _reconnected(self) -> None:
        self.context.reconnected_at = self.context.broker.now()
        self._repair_due.set()

    async def _repair(self) -> None:
        """Creates the streams again, in case NATS has come back without them."""
        broker = self.context.broker
        while True:
            await self._repair_due.wait()
            await persist(broker.ensure_stores)
            await persist(lambda: broker.ensure_model(self._model))
            await asyncio.sleep(1)
            self._repair_due.clear()
