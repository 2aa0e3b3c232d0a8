"""One worker's parts, and its life from its first canary to its last release."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.control import Control
from segue_fleet.expiry.service import Expiry
from segue_fleet.forwarding import Forwarder
from segue_fleet.operations import Operations
from segue_fleet.ownership.events import Drain, Stop
from segue_fleet.process.health import Sampled
from segue_fleet.tasks import Tasks, persist
from segue_schemas.errors import SetupError, Unavailable
from segue_schemas.records import Cause, PoolInfo, WorkerInfo
from segue_worker.caches.bequest import Bequest
from segue_worker.caches.fetcher import Fetcher
from segue_worker.caches.lender import Lender
from segue_worker.caches.standby import Standby
from segue_worker.caches.transfers import Transfers
from segue_worker.engines.base import Engine
from segue_worker.health.engine import EngineChecks, EngineFailure
from segue_worker.health.peers import Peers
from segue_worker.health.routers import Routers
from segue_worker.health.suspects import Suspects
from segue_worker.health.watchdog import Watchdog
from segue_worker.metrics import WorkerMetrics
from segue_worker.model.prompts import Prompts
from segue_worker.requests.adapters import Adapters
from segue_worker.requests.held import Held
from segue_worker.requests.life import Lives
from segue_worker.requests.parts import Parts
from segue_worker.requests.preparer import Preparer
from segue_worker.requests.rpc import Rpc
from segue_worker.requests.tokenizer import TokenizerService
from segue_worker.scheduling.fairness import Fairness
from segue_worker.scheduling.intake import Intake
from segue_worker.scheduling.placer import Placer
from segue_worker.scheduling.slots import Slots
from segue_worker.settings import Settings
from segue_worker.tokens.batch import Batch
from segue_worker.tokens.checkpoints import Checkpoints
from segue_worker.tokens.journal import JournalWriter

log = logging.getLogger(__name__)

RELEASE_S = 2.0
"""The end of a drain that is kept for releasing what is left, and the time allowed for that."""
_EXIT_S = 0.5
"""The very end of a drain, which is kept for exiting. Caches may go to other workers until then."""
_STREAMS_FIRST_S = 0.5
"""For so long, the caches of running requests have the link to themselves."""
_POLL_S = 0.02
_CUTOVERS_AT_ONCE = 8
"""Few enough that each is quick. The rest lose nothing by waiting, as their owner goes on generating."""


class Worker:
    def __init__(
        self,
        info: WorkerInfo,
        model: PoolInfo,
        settings: Settings,
        broker: Broker,
        engine: Engine,
        prompts: Prompts,
        metrics: WorkerMetrics,
    ) -> None:
        self.info = info
        self.ready = self.failed = self.draining = False
        self._hurried = False
        """The drain has run out of time, or the engine has failed: no request may start or go on."""
        self._cut_short = False
        """By a second signal or a failure: no cache is handed on either."""
        self._release_at = self._exit_at = 0.0
        self._model, self._settings, self._broker, self._metrics = model, settings, broker, metrics
        self._chores, self._requests = Tasks(self.fail), Tasks(self.fail)
        self._stopping, self._repair_due, self._roster_read = asyncio.Event(), asyncio.Event(), asyncio.Event()

        self.slots, self._held = slots, held = Slots(info.max_concurrency, engine.stats), Held()
        batch, operations = Batch(engine, self.fail), Operations(broker, metrics)
        by_cache = settings.placement == "cache" and model.task == "generate"
        transport = engine.stats().kv_transport
        placer = Placer(info, broker, slots, metrics, enabled=by_cache, transport=transport)
        transfers = Transfers(info.id, broker, engine, slots, metrics, settings.transfer_timeout_s)
        self._journal = JournalWriter(info.id, broker, batch, metrics, placer.reports.step, held.revoke)
        self._peers = Peers(info, broker, operations, settings, metrics, self._chores, self._roster_read.set)
        self._parts = Parts(
            info=info,
            settings=settings,
            broker=broker,
            operations=operations,
            metrics=metrics,
            tasks=self._requests,
            slots=slots,
            held=held,
            prompts=prompts,
            preparer=Preparer(info, broker, prompts, self._chores),
            placer=placer,
            adapters=Adapters(info, broker, operations, batch, placer, self._chores),
            batch=batch,
            checkpoints=Checkpoints(broker, self._journal, settings),
            transfers=transfers,
            fetcher=Fetcher(broker, batch, placer, metrics, settings, self._chores),
            lender=Lender(placer.sources.kind, slots.capacity, batch, transfers),
            bequest=Bequest(info.id, broker, placer, self._chores),
            cutovers=asyncio.Semaphore(max(_CUTOVERS_AT_ONCE, slots.capacity // 16)),
            investigate=self._peers.investigate,
            screen=Suspects(info, broker, settings).screen,
        )
        metrics.registry.register(Sampled(self._parts.adapters.sample))
        self._lives = Lives(self._parts)
        fairness = Fairness(info, broker, slots, placer.directory, placer.reports)
        self._intake = Intake(info, broker, slots, self._lives, fairness, settings, self._repair_due.set)
        self._checks, self.watchdog = EngineChecks(batch, settings, metrics), Watchdog(settings)
        self._tokenizer, self._control = TokenizerService(broker, prompts), Control(broker, operations, stand_in=True)
        metrics.watch_directory(lambda: (placer.reports.heard, len(placer.directory.holders)))
        metrics.watch(engine, slots.capacity, lambda: (sum(1 for _ in slots.running()), len(slots)))

    def drain(self) -> None:
        if self.draining:
            return
        self.draining = True
        self._metrics.draining.set(1)
        self._intake.close()
        timeout_s, now = self._settings.drain_timeout_s, self._broker.clock()
        self._release_at, self._exit_at = now + timeout_s - min(RELEASE_S, timeout_s / 2), now + timeout_s - _EXIT_S
        self._parts.placer.leave(self._release_at)
        self._stopping.set()
        log.info("draining %d requests", sum(1 for _ in self.slots.running()))
        self._hand_off()

    def hurry(self, cause: Cause = "drain") -> None:
        """Releases every request now, and leaves."""
        self._cut_short = True
        self._release(cause)

    def fail(self, what: str, error: BaseException) -> None:
        """Anything that a task did not expect is fatal. Releasing needs no help from the engine."""
        log.critical(
            "%s failed: %s", what, error, exc_info=None if isinstance(error, EngineFailure | SetupError) else error
        )
        self.failed = True
        self.hurry("fatal")

    async def run(self) -> None:
        """Serves until the worker has drained or failed."""
        try:
            self._chores.spawn(self._parts.batch.run(), "the engine")
            self._chores.spawn(self._checks.watch_for_stall(), "the engine")
            starting = self._chores.spawn(self._start(), "starting")
            await self._stopping.wait()
            starting.cancel()
            self._chores.spawn(self._keep_handing_off(), "handing off")
            self._chores.spawn(self._bequeath(), "handing on caches")
            await self._until(lambda: self._idle() or self._hurried, self._release_at - self._broker.clock())
            self._release("drain")
            await self._leave()
        finally:
            await self._control.close(0)
            await self._tokenizer.close()
            await self._requests.close()
            await self._chores.close()

    async def _start(self) -> None:
        info, broker, spawn = self.info, self._broker, self._chores.spawn
        await self._checks.pass_canary()
        self._model = replace(self._model, dimensions=self._parts.batch.engine.stats().dimensions)
        await broker.set_up(broker.read_tenants)
        ack_wait_s = await broker.set_up(lambda: broker.ensure_pool(self._model))
        await self._parts.adapters.declare()
        await broker.bus.for_bulk()
        rpc = Rpc(self._parts, self._lives, self._chores, self.drain, lambda: self.draining, self.watchdog.blocked_at)
        await broker.bus.subscribe(broker.subjects.worker(info.id), rpc.receive)
        broker.bus.on_reconnect.append(self._repair_due.set)
        spawn(self._journal.run(), "the journal")
        await self._journal.anchored.wait()
        await persist(lambda: broker.registry.add_worker(info))
        await self._control.open()
        await self._tokenizer.open(broker.subjects.tokenizer(info.pool))
        spawn(self._peers.run(), "watching other workers")
        spawn(self._held.keep_alive(broker.queue, ack_wait_s), "keeping messages alive")
        spawn(self._parts.checkpoints.run(self._lives.checkpoint), "checkpointing")
        spawn(self._parts.checkpoints.trim(), "trimming the journal")
        spawn(Expiry(broker, preferred=False).run(), "expiring results")
        spawn(Forwarder(broker, self._parts.operations, preferred=False).run(), "forwarding requests")
        spawn(Routers(broker, self._lives, self._settings).watch(), "watching routers")
        spawn(self._checks.keep_canary(lambda: self.draining), "the engine")
        spawn(self._repair(), "repairing the streams")
        spawn(self._parts.placer.reports.run(), "reporting to other workers")
        spawn(self.slots.follow_engine(), "the engine")
        spawn(self._intake.follow_tenants(self._roster_read), "opening lanes")
        spawn(self._intake.run(), "pulling from the queue")
        if least_tokens := self._settings.standby_tokens:
            standby = Standby(info.id, broker, self._parts.placer, self._settings, self._chores)
            spawn(standby.run(least_tokens, self._lives.running), "keeping standbys")
        self.ready = True
        log.info("worker %s is ready: %s on %s", info.id, info.pool, info.engine)

    def _hand_off(self) -> None:
        sizes = {each.slot.number: each.size for each in self._lives.running()}
        prefilling = {each.slot.number for each in self._lives.running() if not each.cached_size}
        left_s = self._release_at - self._broker.clock() - self._settings.tick_s
        staying = self._parts.placer.sources.staying(sizes, prefilling, left_s)
        for holder in self._held:
            if holder.slot.number not in staying:
                holder.feed(Drain())

    async def _keep_handing_off(self) -> None:
        """For the streams that have stayed so far, and the hand-offs that the broker could not store at once."""
        while True:
            await asyncio.sleep(self._settings.tick_s)
            self._hand_off()

    async def _bequeath(self) -> None:
        await self._until(lambda: not self.slots, _STREAMS_FIRST_S)
        if not self._cut_short:
            await self._parts.bequest.run(self._exit_at)

    def _release(self, cause: Cause) -> None:
        self._hurried = True
        self._peers.stay_unlisted()
        self._held.signal(Stop(cause))
        self.drain()

    async def _leave(self) -> None:
        await self._until(lambda: not self._requests and not self._intake.pulling, RELEASE_S)
        if self.slots:
            log.warning("could not release %d requests; other workers will recover them", len(self.slots))
            return
        lender, bequest = self._parts.lender, self._parts.bequest
        await self._until(
            lambda: self._cut_short or not (lender.busy or bequest.busy), self._exit_at - self._broker.clock()
        )
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(RELEASE_S / 4):
                await self._broker.registry.remove_worker(self.info.id)
                await self._broker.journals.trim(self.info.id, self._journal.position)

    def _idle(self) -> bool:
        return not self.slots and not self._parts.transfers

    async def _until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        deadline = self._broker.clock() + timeout_s
        while not condition() and self._broker.clock() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    async def _repair(self) -> None:
        """Creates the streams again, in case NATS has come back without them."""
        broker = self._broker
        while True:
            await self._repair_due.wait()
            await persist(broker.ensure_stores)
            await persist(lambda: broker.ensure_pool(self._model))
            await persist(self._parts.adapters.restore)
            await asyncio.sleep(1)
            self._repair_due.clear()
