"""The router as a process. It holds nothing that another router could not take over."""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web

from segue_fleet.broker import Broker
from segue_fleet.control import Control
from segue_fleet.expiry.service import Expiry
from segue_fleet.forwarding import Forwarder
from segue_fleet.nats.connection import Message
from segue_fleet.operations import Operations
from segue_fleet.process.garbage import collect_garbage
from segue_fleet.process.health import Sampled, add_probes, listen, report_obstacles
from segue_fleet.routers import answer_roll_calls
from segue_fleet.routing import with_declared
from segue_fleet.stores.blobs import Blobs
from segue_fleet.tasks import Tasks, persist, wait_for_event
from segue_fleet.usage import Usage
from segue_router.apis.all import Apis
from segue_router.http.connections import Runner
from segue_router.http.cors import allow_origins
from segue_router.http.gate import Gate
from segue_router.http.server import HttpServer
from segue_router.media.pictures import Pictures
from segue_router.memory import budget_within
from segue_router.metrics import RouterMetrics
from segue_router.queueing.admission import Admission
from segue_router.queueing.backlog import Backlog
from segue_router.queueing.catalog import Catalog
from segue_router.queueing.packing import Packer
from segue_router.queueing.quota import Quota
from segue_router.queueing.sweeper import Sweeper
from segue_router.queueing.tenancy import Tenancy
from segue_router.streaming.relay import Relay
from segue_schemas.activity import RouterStatus
from segue_schemas.bodies import MAX_REQUEST_BYTES
from segue_schemas.delta import ErrorInfo
from segue_schemas.records import FORMAT, PoolInfo
from segue_schemas.routes import Route, Routes

log = logging.getLogger(__name__)

_LAST_WRITES_S = 2.0


@dataclass(frozen=True)
class RouterConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    metrics_port: int | None = None
    api_keys: tuple[str, ...] = ()
    declared_models: tuple[str, ...] = ()
    routes: Mapping[str, Route] | None = None
    max_queue: int = 10_000
    max_body_bytes: int = MAX_REQUEST_BYTES
    max_memory_mib: int = 1024
    keep_alive_s: float = 10.0
    drain_delay_s: float = 0.0
    drain_timeout_s: float = 300.0
    drain_linger_s: float = 6.0
    """The SDKs of OpenAI and Anthropic reuse no connection that has been idle for 5 s."""
    cors_origins: tuple[str, ...] = ()
    allowed_media_domains: tuple[str, ...] = ()
    tenants: Path | None = None
    access_log: bool = False


class RouterService:
    def __init__(self, config: RouterConfig, broker: Broker) -> None:
        """Needs a running event loop."""
        self._config = config
        self._broker = broker
        self._metrics = RouterMetrics(broker.bus)
        self._metrics.logs_calls = config.access_log
        self._metrics.on_ending = Usage(broker, self._metrics.registry).record
        tenancy = self._tenancy = Tenancy(broker, config.tenants, config.api_keys)
        budget = budget_within(config.max_memory_mib)
        self._chores = Tasks(self._fail)
        self._errands = Tasks(lambda name, error: log.warning("%s failed: %r", name, error))
        operations, backlog = Operations(broker, self._metrics), Backlog(broker)
        self._backlog, quota = backlog, Quota(broker, tenancy, backlog, config.max_queue)
        self._rates = quota.rates
        blobs = Blobs(broker, lambda: tenancy.callers.total() + tenancy.needs_key)  # Those with no key count as one.
        self._catalog = Catalog(broker, blobs)
        packer = Packer(broker, self._catalog, blobs)
        self._sweeper = Sweeper(broker, operations, self._catalog, backlog, self._errands)
        pictures = Pictures(config.allowed_media_domains)
        self._admission = Admission(
            broker, operations, self._catalog, backlog, self._sweeper, tenancy, quota, packer, self._metrics, pictures
        )
        self._forwarder = Forwarder(broker, operations, preferred=True)
        self._relay = Relay(broker, operations, self._admission, self._errands)
        self._control = Control(broker, operations, budget, stand_in=False)
        self._gate = Gate(broker.bus, self._obstacle)
        self._http = HttpServer(self._relay, budget, self._metrics, self._gate, tenancy, config.keep_alive_s)
        self._apis = Apis(
            broker, self._http, self._relay, self._admission, operations, self._catalog, backlog, tenancy, blobs, budget
        )
        for part in (backlog, tenancy, quota, self._catalog):
            self._metrics.registry.register(Sampled(part.sample))
        self._metrics.open_requests.set_function(lambda: len(self._http.busy))
        self._stopping, self._hurried = asyncio.Event(), asyncio.Event()
        self._ready = False
        self._failure: BaseException | None = None

    async def run(self) -> int:
        config = self._config
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._tenancy.read_again)
        app = web.Application(client_max_size=config.max_body_bytes)
        scraped = web.AppRunner(web.Application(), access_log=None, shutdown_timeout=0.1)
        add_probes(app, self._metrics, self._gate.obstacle, None if config.metrics_port is None else scraped.app)
        app.router.add_get("/servingz", self._gate.servingz)
        app.on_response_prepare.append(self._gate.mark_last_response)
        allow_origins(app, config.cors_origins)
        self._apis.add_routes(app)
        runner = Runner(app, self._http.connections)
        port = await listen(runner, config.host, config.port)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._signalled)
        try:
            if config.metrics_port is not None:
                bound = await listen(scraped, config.host, config.metrics_port, "--metrics-port")
                log.info("metrics are on http://%s:%d/metrics", config.host, bound)
            self._chores.spawn(self._start(port), "starting")
            self._chores.spawn(report_obstacles(self._gate.obstacle), "reporting")
            self._chores.spawn(self._end_calls_when_locked_out(), "watching the login")
            await self._stopping.wait()
            await self._drain(runner)
        finally:
            await asyncio.gather(runner.cleanup(), scraped.cleanup())
            await self._chores.close()
            await self._errands.wait(_LAST_WRITES_S)
            await self._errands.close()
            await self._relay.reattacher.close()
            await asyncio.gather(self._broker.bus.close(), self._metrics.close())
        if self._failure:
            raise self._failure
        return 0

    async def _start(self, port: int) -> None:
        broker = self._broker
        await broker.open()
        await self._declare()
        broker.bus.on_reconnect.append(self._reconnected)
        await persist(self._catalog.refresh)
        await persist(self._backlog.size.recount)
        await self._rates.open()
        await self._relay.open()
        await self._control.open()
        for task, subject in broker.subjects.doors.items():
            await self._control.serve(subject, partial(self._admission.receive, task))
        await self._control.serve(broker.subjects.submit, self._admission.submit)
        await broker.bus.subscribe(broker.subjects.routers, self._present, "routers")
        await answer_roll_calls(broker, partial(self._status, port))
        await broker.bus.flush()
        self._chores.spawn(self._catalog.run(), "listing pools")
        self._chores.spawn(self._tenancy.follow(self._declare), "following the tenants file")
        self._chores.spawn(self._sweeper.run(), "sweeping the queue")
        self._chores.spawn(self._forwarder.run(), "forwarding requests")
        self._chores.spawn(Expiry(broker, preferred=True).run(), "expiring results")
        self._chores.spawn(self._http.keep_time(), "timing streams")
        self._chores.spawn(self._apis.run(), "running batches and background responses")
        self._chores.spawn(collect_garbage(), "collecting garbage")
        self._ready = True
        log.info("router is ready on http://%s:%d", self._config.host, port)

    async def _declare(self) -> None:
        broker = self._broker
        await broker.set_up(broker.ensure_bodies)
        await broker.set_up(self._tenancy.publish)
        await broker.set_up(broker.read_tenants)
        for name in self._config.declared_models:
            await broker.set_up(partial(broker.ensure_pool, PoolInfo(FORMAT, name, int(time.time()))))
        if self._config.routes is not None:
            await broker.set_up(partial(broker.registry.change_routes, self._with_own_routes))

    def _with_own_routes(self, table: Routes, pools: set[str]) -> Routes:
        """Once it runs, a router only restores what NATS has lost. A newer router may have declared other routes."""
        return table if self._ready and table.declared else with_declared(table, self._config.routes or {}, pools)

    def _reconnected(self) -> None:
        async def repair() -> None:
            await persist(self._broker.ensure_stores, within_s=60.0)
            await self._declare()

        self._errands.spawn(repair(), "creating missing streams")

    def _status(self, port: int) -> RouterStatus:
        state = "draining" if self._stopping.is_set() else "starting" if self._obstacle() else "ready"
        return RouterStatus(socket.gethostname(), os.getpid(), port, state, len(self._http.busy))

    def _present(self, message: Message) -> None:
        if message.reply:
            self._broker.bus.publish(message.reply, b"")

    async def _end_calls_when_locked_out(self) -> None:
        """Open calls outwait an outage. But with a login that NATS no longer takes, they would be silent for ever."""
        while True:
            await asyncio.sleep(1.0)
            if self._broker.bus.locked_out:
                self._end_calls("this router's login to NATS is refused")

    async def _drain(self, runner: web.AppRunner) -> None:
        config, busy = self._config, self._http.busy
        self._gate.stopping = True
        if config.drain_delay_s and self._ready and not self._failure:
            await wait_for_event(self._hurried, config.drain_delay_s)
        log.info("draining %d open requests", len(busy))
        self._gate.begin_drain(runner.server.connections if runner.server else [], config.drain_timeout_s)
        if self._ready:
            await self._broker.bus.unsubscribe(self._broker.subjects.routers)
        await self._control.close(_LAST_WRITES_S)
        waits = (self._gate.until_closed(busy, config.drain_linger_s), self._hurried.wait())
        ends = [self._chores.spawn(each, "draining") for each in waits]
        await asyncio.wait(ends, timeout=config.drain_timeout_s, return_when=asyncio.FIRST_COMPLETED)
        self._end_calls("the router is shutting down")

    def _end_calls(self, why: str) -> None:
        for call in self._http.calls:
            call.fail(ErrorInfo("unavailable", why))

    def _signalled(self) -> None:
        (self._hurried if self._stopping.is_set() else self._stopping).set()

    def _fail(self, what: str, error: BaseException) -> None:
        self._failure = error
        self._stopping.set()

    def _obstacle(self) -> str | None:
        if self._failure:
            return "it has failed"
        if not self._broker.bus.connected:
            return self._broker.bus.failure
        return None if self._ready else self._broker.obstacle or "starting"
