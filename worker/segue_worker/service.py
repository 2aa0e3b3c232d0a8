"""The worker as a process: its port, its signals, loading the model, and its exit status."""

import asyncio
import logging
import os
import random
import secrets
import signal
import socket
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace

from aiohttp import web

from segue_fleet.broker import Broker
from segue_fleet.process.garbage import collect_garbage, collect_rarely, limit_heaps
from segue_fleet.process.health import add_probes, listen, report_obstacles
from segue_fleet.usage import Usage
from segue_schemas.errors import SetupError
from segue_schemas.formats import LATEST_FORMAT
from segue_schemas.records import FORMAT, PoolInfo, WorkerInfo, pack
from segue_schemas.subjects import SHARD_MARK, Role, shard_of, subject_token
from segue_worker.engines import EngineOptions, choose_engine, create_engine
from segue_worker.engines.adapters import for_adapters_of, host_of
from segue_worker.engines.base import Engine
from segue_worker.engines.threads import on_daemon_thread
from segue_worker.metrics import WorkerMetrics
from segue_worker.model import Model, ModelOptions, load_model
from segue_worker.model.prompts import Prompts
from segue_worker.requests.adapters import check_declared
from segue_worker.settings import Settings
from segue_worker.worker import Worker

log = logging.getLogger(__name__)

_CLOSE_ENGINE_S = 2.0
_HEAP_BLOCK_BYTES = 4 << 20
"""An engine on the CPU makes smaller tensors at every step, so their memory is worth keeping."""


@dataclass(frozen=True)
class WorkerConfig:
    model: str
    pool: str
    aliases: tuple[str, ...]
    engine: str | None
    role: Role
    host: str
    port: int
    settings: Settings
    engine_options: EngineOptions
    model_options: ModelOptions
    fastokens: bool = False
    resume_across_revisions: bool = True
    journal_shards: int = 1
    access_log: bool = False


class WorkerService:
    def __init__(self, config: WorkerConfig, broker: Broker) -> None:
        self._config = config
        self._broker = broker
        if config.settings.standby_tokens and config.settings.placement != "cache":
            raise SetupError("--standby-tokens needs --placement cache, which sends a request to its standby")
        self._engine_name = choose_engine(config.engine)
        self._metrics = WorkerMetrics(broker.bus, config.pool, config.role, broker.tenants)
        self._metrics.logs_endings = config.access_log
        self._metrics.on_ending = Usage(broker, self._metrics.registry).record
        self._engine: Engine | None = None
        self._worker: Worker | None = None

    async def run(self) -> int:
        """Gives the exit status. The caller should exit at once: an engine may have left threads behind."""
        limit_heaps(_HEAP_BLOCK_BYTES)
        collect_rarely()
        app = web.Application()
        add_probes(app, self._metrics, self._obstacle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        port = await listen(runner, self._config.host, self._config.port)
        log.info("health and metrics on http://%s:%d", self._config.host, port)
        loading = asyncio.create_task(self._load(port), name="loading")
        reporting = asyncio.create_task(report_obstacles(self._obstacle), name="reporting")
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._signalled, loading)
        try:
            await asyncio.wait([loading])
            return 0 if loading.cancelled() else await self._serve(loading.result())
        finally:
            reporting.cancel()
            await asyncio.gather(
                self._broker.bus.close(), self._close_engine(), runner.cleanup(), self._metrics.close()
            )

    async def _serve(self, worker: Worker) -> int:
        async with asyncio.TaskGroup() as tasks:
            guard = tasks.create_task(worker.watchdog.run(), name="watchdog")
            collecting = tasks.create_task(collect_garbage(), name="collecting garbage")
            await worker.run()
            guard.cancel()
            collecting.cancel()
        log.info("worker %s has stopped", worker.info.id)
        return int(worker.failed)

    async def _load(self, port: int) -> Worker:
        config, broker = self._config, self._broker
        await broker.open()
        await broker.set_up(broker.registry.read_routes)
        log.info("loading %s on the %s engine", config.model, self._engine_name)
        model, prompts, engine = await asyncio.wrap_future(on_daemon_thread(self._load_model))
        host, shard = socket.gethostname(), await broker.set_up(self._choose_shard)
        info = WorkerInfo(
            FORMAT,
            id=f"{subject_token(host)[-40:]}-{secrets.token_hex(4)}" + (f"{SHARD_MARK}{shard}" if shard else ""),
            pool=config.pool,
            model_revision=model.revision,
            engine=self._engine_name,
            role=config.role,
            max_concurrency=engine.stats().max_jobs or config.engine_options.max_concurrency,
            host=host,
            pid=os.getpid(),
            port=port,
            reads=LATEST_FORMAT,
            output_revision=model.output_revision,
            tokenizer_revision=model.tokenizer_revision,
            resumes_across_revisions=config.resume_across_revisions,
            context_length=model.context_length,
            revision_with_defaults=model.revision_with_defaults,
            loaded_at=broker.now(),
        )
        self._metrics.label_with(info.revision)
        self._metrics.on_move = lambda move: broker.bus.publish(broker.subjects.moves(info.id), pack(move))
        # The worker lists it once the engine has made a token. Any sooner, calls could wait for a load that fails.
        listing = PoolInfo(
            FORMAT,
            info.pool,
            int(time.time()),
            model.vocab_size,
            model.context_length,
            config.aliases,
            prompts.sees_images,
            task=model.task,
        )
        self._worker = Worker(info, listing, config.settings, broker, engine, prompts, self._metrics)
        return self._worker

    async def _choose_shard(self) -> int:
        """The journal's stream with the fewest workers."""
        broker, shards = self._broker, self._config.journal_shards
        workers = await broker.registry.workers() if shards > 1 else []
        writers = Counter(shard_of(each.id) for each in workers)
        broker.journal_shard = min(random.sample(range(shards), shards), key=writers.__getitem__)
        if broker.journal_shard:
            await broker.ensure_stores()
        return broker.journal_shard

    def _load_model(self) -> tuple[Model, Prompts, Engine]:
        config, simulated = self._config, self._engine_name == "sim"
        if simulated:
            _keep_torch_out()
        model = load_model(config.model, weights=not simulated, options=config.model_options)
        if simulated and not config.engine_options.sim_scripted:
            model = replace(model, eos_token_ids=frozenset())
        prompts = Prompts(model, fastokens=config.fastokens)  # First, as it fails in seconds and an engine in minutes.
        options = for_adapters_of(self._broker.routes, replace(config.engine_options, pool=config.pool))
        engine = create_engine(self._engine_name, model, options)
        check_declared(host_of(engine), options.adapter_sources)
        engine.load()
        if not (simulated or model.pooler):
            from segue_worker.engines.grammar import preload

            preload(model)
        self._engine = engine
        if config.settings.standby_tokens and not engine.stats().kv_transport:
            raise SetupError("--standby-tokens needs an engine that moves its KV cache: see docs/caches.md")
        prompts.limit_context(engine.context_length)
        prompts.limit_sight(image_options := getattr(engine, "image_options", None))
        return model.as_run(engine.context_length, image_options), prompts, engine

    def _signalled(self, loading: asyncio.Task[Worker]) -> None:
        if self._worker is None:
            loading.cancel()
        elif self._worker.draining:
            log.info("second signal: releasing every request now")
            self._worker.hurry()
        else:
            self._worker.drain()

    def _obstacle(self) -> str | None:
        worker = self._worker
        if worker and worker.draining:
            return "draining"
        if not self._broker.bus.connected:
            return self._broker.bus.failure
        return None if worker and worker.ready else self._broker.obstacle or "loading"

    async def _close_engine(self) -> None:
        if self._engine is None:
            return
        try:
            async with asyncio.timeout(_CLOSE_ENGINE_S):
                await asyncio.wrap_future(on_daemon_thread(self._engine.close))
        except TimeoutError:
            log.warning("the engine did not shut down within %g s", _CLOSE_ENGINE_S)
        except Exception:
            log.exception("the engine failed to shut down")


def _keep_torch_out() -> None:
    """transformers imports torch wherever it is installed, which takes seconds and 200 MB."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
