"""Has a request's adapter in the engine before the request is claimed, and keeps it there while the request is here.

A request goes by the digest in its claim, and never by its adapter's name. So it keeps its weights on every worker,
whatever has become of the name.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from segue_fleet.adapters import with_declared_adapter
from segue_fleet.broker import Broker
from segue_fleet.operations import Operations
from segue_fleet.ownership import rules
from segue_fleet.ownership.acquire import Postponed
from segue_fleet.ownership.goals import Review
from segue_fleet.tasks import Tasks, complain
from segue_schemas.calls import CheckAdapter, CheckedAdapter
from segue_schemas.errors import ErrorCode, RequestError, SetupError
from segue_schemas.records import WorkerInfo
from segue_schemas.routes import REMOVED, Adapter, Routes
from segue_worker.engines.adapters import AdapterHost, host_of
from segue_worker.engines.threads import on_daemon_thread
from segue_worker.model.adapter_files import AdapterFiles, fetch_adapter, find_adapter
from segue_worker.scheduling.adapter_room import AdapterRoom
from segue_worker.scheduling.directory import Recent
from segue_worker.scheduling.placer import Placer
from segue_worker.steps import Prepared, Slot
from segue_worker.tokens.batch import Batch

log = logging.getLogger(__name__)

_RESERVE_AFTER_S = 2.0
_RETRY_S = 2.0
"""A load that has failed is not tried again any sooner."""
_FETCH_S = 600.0
_NEW_PATIENCE_S, _BEGUN_PATIENCE_S = 10.0, 600.0
"""How long a request waits for a worker that can load its adapter, before its answer has begun and after."""
_REMEMBERED = 4096
_NO_HOST = "this kind of model takes no adapters"


class Adapters:
    def __init__(
        self, info: WorkerInfo, broker: Broker, operations: Operations, batch: Batch, placer: Placer, tasks: Tasks
    ) -> None:
        self._info, self._broker, self._operations = info, broker, operations
        self._batch, self._placer, self._tasks = batch, placer, tasks
        self._host = host = host_of(batch.engine)
        self._room = AdapterRoom(host.options.max_loras if host else 1)
        self._turn = asyncio.Lock()
        self._loading: dict[str, asyncio.Task[bool]] = {}
        self._failed_since = Recent[float](_REMEMBERED)
        """By queue message."""
        self._declared: list[Adapter] = []
        self._loaded = OrderedDict[str, AdapterFiles]()
        """By digest. The one that was used longest ago comes first."""
        self._loads = 0

    async def hold(self, prepared: Prepared) -> Postponed | None:
        """None if the request has no adapter, or has it loaded now. Raises `RequestError` if it never will."""
        slot, claim, now = prepared.arrival.slot, prepared.claim, self._broker.now()
        if not (digest := claim.adapter):
            return None
        if digest == REMOVED:
            raise RequestError("unknown_model", f"the adapter {prepared.request.model!r} has been removed")
        urgent = rules.has_begun(claim) or prepared.arrival.work.priority > 0
        reserves = urgent or now - claim.queued_at >= _RESERVE_AFTER_S
        if not self._room.take(slot.number, digest, self._broker.clock(), reserves=reserves, urgent=urgent):
            return await self._postpone(prepared)
        if digest in self._loaded:
            self._loaded.move_to_end(digest)
            return None
        if digest not in self._loading:
            self._loading[digest] = self._tasks.spawn(self._load_for_requests(digest), "loading an adapter")
        if await asyncio.shield(self._loading[digest]):
            return None
        if not self._gives_up(prepared):
            return await self._postpone(prepared)
        code: ErrorCode = "not_resumable" if rules.has_begun(claim) else "unavailable"
        raise RequestError(code, f"no worker can load the adapter {prepared.request.model!r}: their logs say why")

    def release(self, slot: Slot) -> None:
        self._room.release(slot.number)

    def sample(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("segue_adapters_loaded", "LoRA adapters that the engine has.", len(self._loaded))
        yield CounterMetricFamily("segue_adapter_loads", "Times that it has loaded one.", self._loads)

    async def check(self, call: CheckAdapter) -> CheckedAdapter:
        """It leaves a copy in the cache, so this worker can take over a stream even if the source is gone by then."""
        try:
            files = await self._fetch(call.source)
            if call.load:
                await self._load(files)
        except SetupError as error:
            return CheckedAdapter(error=str(error))
        return CheckedAdapter(files.digest, files.revision, files.rank)

    async def declare(self) -> None:
        """Adds those of `--lora-modules` to the fleet's."""
        for name, source in self._host.options.adapter_sources.items() if self._host else ():
            if (found := await self.check(CheckAdapter(source, load=True))).error:
                raise SetupError(f"the adapter {name!r} from {source} is refused: {found.error}")
            self._declared.append(Adapter(name, self._info.pool, found.digest, source, found.revision, found.rank))
        await self._broker.set_up(partial(self._register, restoring=False))
        for adapter in self._declared:
            if (present := self._broker.routes.adapters.get(adapter.name)) and present != adapter:
                weights = f"{present.source} on {present.pool}"
                log.warning("the adapter %r stays %s: `segue adapter add` changes that", adapter.name, weights)

    async def restore(self) -> None:
        """Adds them again if NATS has come back without them."""
        await self._register(restoring=True)

    async def _register(self, *, restoring: bool) -> None:
        def change(table: Routes, pools: set[str]) -> Routes:
            for adapter in self._declared:
                if not (restoring and adapter.name in table.declared_adapters):
                    table = with_declared_adapter(table, adapter, pools, served)
            return table

        if self._declared:
            served = {each.pool for each in await self._broker.registry.workers()}
            await self._broker.registry.change_routes(change)

    async def _postpone(self, prepared: Prepared) -> Postponed:
        broker, work = self._broker, prepared.arrival.work
        if not rules.may_pass(work, broker.now(), broker.claims.retention_s):  # Rule 5 would soon refuse it.
            await self._operations.review(work.id, Review(register=True, work=work))
        return Postponed()

    def _gives_up(self, prepared: Prepared) -> bool:
        claim, now, message = prepared.claim, self._broker.clock(), prepared.arrival.slot.delivery.sequence
        self._failed_since.put(message, since := self._failed_since.get(message) or now)
        if any(claim.adapter in peer.load.adapters for peer in self._placer.directory.peers.values()):
            return False
        return now - since >= (_BEGUN_PATIENCE_S if rules.has_begun(claim) else _NEW_PATIENCE_S)

    async def _load_for_requests(self, digest: str) -> bool:
        """Whether it has worked."""
        try:
            await self._load(await self._fetch(await self._look_up(digest)))
        except SetupError as error:
            complain(f"cannot load the adapter {digest}, so its requests are left to other workers: {error}")
            asyncio.get_running_loop().call_later(_RETRY_S, self._loading.pop, digest)
            return False
        del self._loading[digest]
        return True

    async def _look_up(self, digest: str) -> Adapter:
        """Only the table says where weights come from, as anyone who may publish can forge a message."""
        if not self._broker.routes.adapter_with(digest, self._info.pool):
            await self._broker.set_up(self._broker.registry.read_routes)
        if (adapter := self._broker.routes.adapter_with(digest, self._info.pool)) is None:
            raise SetupError("this pool has no such adapter")
        return adapter

    async def _fetch(self, wanted: str | Adapter) -> AdapterFiles:
        def fetch() -> AdapterFiles:
            if isinstance(wanted, str):
                return fetch_adapter(wanted, host.model)
            return find_adapter(wanted.digest, wanted.source, wanted.revision, host.model)

        host = self._enabled_host()
        try:
            files = await asyncio.wait_for(asyncio.wrap_future(on_daemon_thread(fetch)), _FETCH_S)
        except SetupError:
            raise
        except Exception as error:  # No file may end the worker.
            raise SetupError(f"its files cannot be read: {error!r}") from error
        host.check(files)
        return files

    async def _load(self, files: AdapterFiles) -> None:
        """For an adapter that no request has, it does nothing while all those that are loaded are in use."""
        host = self._enabled_host()
        async with self._turn:
            while files.digest not in self._loaded and len(self._loaded) >= host.options.loaded_loras:
                if idle := next((each for each in self._loaded if not self._in_use(each)), None):
                    del self._loaded[idle]
                    self._announce()
                    with suppress(Exception):  # Only a dead engine fails to, and its `run` says so.
                        await host.unload(idle)
                elif self._room.in_use(files.digest):
                    await asyncio.sleep(0.05)  # A job that only moves a cache is about to end.
                else:
                    return
            if files.digest not in self._loaded:
                await host.load(files)
                self._loaded[files.digest] = files
                self._loads += 1
                self._announce()

    def _in_use(self, digest: str) -> bool:
        return self._room.in_use(digest) or any(job.inputs.adapter == digest for job in self._batch.trials)

    def _announce(self) -> None:
        self._placer.adapters = list(self._loaded)
        self._placer.reports.soon()

    def _enabled_host(self) -> AdapterHost[Any]:
        if self._host is None:
            raise SetupError(_NO_HOST)
        self._host.check_enabled()
        return self._host


def check_declared(host: AdapterHost[Any] | None, sources: dict[str, str]) -> None:
    """Refuses a wrong `--lora-modules` in seconds, before the engine takes its minutes to load. It blocks."""
    for name, source in sources.items():
        try:
            if host is None:
                raise SetupError(_NO_HOST)
            host.check(fetch_adapter(source, host.model))
        except SetupError as error:
            raise SetupError(f"the adapter {name!r} from {source} is refused: {error}") from None
