"""Everything that a process reaches through NATS, in one place."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from segue_fleet.keeper import QueueKeeper
from segue_fleet.nats.bus import Bus
from segue_fleet.nats.jetstream import Missing, StreamInfo
from segue_fleet.nats.releases import check_release, is_cluster_member
from segue_fleet.routing import with_aliases
from segue_fleet.stores.bodies import Bodies
from segue_fleet.stores.claims import Claims
from segue_fleet.stores.journals import Journals
from segue_fleet.stores.queue import Queue
from segue_fleet.stores.registry import Registry
from segue_fleet.tasks import complain, persist
from segue_fleet.workers import Workers
from segue_schemas.errors import NoResponders, OverLimit, SetupError, Unavailable
from segue_schemas.records import PoolInfo
from segue_schemas.routes import Routes
from segue_schemas.subjects import Subjects, subject_token
from segue_schemas.tenants import Tenant

log = logging.getLogger(__name__)

_SETUP_S = 60.0
_SAFE_PAYLOAD = 63_000
_NO_JETSTREAM = (
    "NATS needs JetStream on (`nats-server -js`). Through a leaf node, name the hub's domain with --nats-js-domain"
)
_T = TypeVar("_T")


@dataclass(frozen=True)
class StoreOptions:
    """They apply to the process that creates a stream or consumer. Later ones use what they find."""

    replicas: int | None = None
    """Three on a cluster, else one."""
    retention_s: float = 3600.0
    ack_wait_s: float = 8.0
    storage_days: float = 30.0
    """For responses, files and batches."""
    allow_unsafe_nats: bool = False
    """Unlike the others, it is needed by every process that starts on such a cluster."""


class Broker:
    def __init__(
        self,
        bus: Bus,
        subjects: Subjects,
        options: StoreOptions,
        now: Callable[[], float] = time.time,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.now = now
        """The time of day. It can jump, so it is only for times that are stored, or compared with stored ones."""
        self.clock = clock
        """For durations and order within this process."""
        self.bus = bus
        self.subjects = subjects
        self.options = options
        self.queue = Queue(bus, subjects)
        self.claims = Claims(bus, subjects, now)
        self.journals = Journals(bus, subjects)
        self.registry = Registry(bus, subjects)
        self.bodies = Bodies(bus, subjects)
        self.workers = Workers(bus, subjects, self.bodies)
        self.tenants: dict[str, Tenant] = {}
        """As `read_tenants` last found them."""
        self.journal_shard = 0
        """The journal's stream that this process writes to, which `ensure_stores` sees to as well."""
        self.obstacle = ""
        """What `open` is waiting for."""
        self.keeper = QueueKeeper(self)
        self._reconnected_at = -math.inf
        bus.on_reconnect.append(self._reconnected)

    @property
    def outage(self) -> str:
        """Why no work can pass through NATS, or nothing if it can."""
        return self.keeper.outage if self.bus.connected else self.bus.failure

    @property
    def routes(self) -> Routes:
        return self.registry.routes

    def steady_for(self, seconds: float) -> bool:
        """Whether the connection has held for so long, so that another process's silence says something of it."""
        return self.bus.connected and self.clock() - self._reconnected_at >= seconds

    async def open(self) -> None:
        """Waits for NATS, and creates what is missing."""
        await self.bus.connect(patient=True, probe=self.queue.probe())
        try:
            await self.set_up(self._ensure_within_limits, _SETUP_S)
        except Unavailable as error:
            raise SetupError(
                f"cannot set up the streams: {error}. A cluster of fewer than three servers needs --replicas 1"
            ) from None
        self.bus.tasks.spawn(self.keeper.run(), "keeping the queue")
        if self.bus.max_payload < _SAFE_PAYLOAD:
            log.warning("NATS's `max_payload` may not hold the claim of a long answer: raise it to 64KB or more")

    async def set_up(self, attempt: Callable[[], Awaitable[_T]], within_s: float | None = None) -> _T:
        """Repeats a step of the start. A limit or a permission that is in its way is a `SetupError`."""

        async def step() -> _T:
            try:
                return await attempt()
            except OverLimit as error:
                raise SetupError(str(error)) from None
            except Unavailable as error:
                if self.bus.denial:
                    raise SetupError(f"NATS denies this user something that it needs: {self.bus.denial}") from None
                self.obstacle = f"{error}. {_NO_JETSTREAM}" if isinstance(error, NoResponders) else str(error)
                raise Unavailable(self.obstacle) from None

        result, self.obstacle = await persist(step, within_s=within_s), ""
        return result

    async def ensure_stores(self) -> StreamInfo:
        """Gives the queue's settings."""
        replicas = self.options.replicas
        queue = await self.queue.ensure(replicas)
        await self.claims.ensure(replicas, self.options.retention_s)
        for shard in {0, self.journal_shard}:
            await self.journals.ensure(replicas, shard)
        await self.registry.ensure(replicas)
        return queue

    async def ensure_bodies(self) -> None:
        """A fleet can do without."""
        try:
            await self.bodies.ensure(self.options.replicas)
            self.bodies.lacking = ""
        except OverLimit as error:
            self.bodies.lacking = str(error)
            complain(f"a request must fit one NATS message, as there is no stream for larger ones: {error}")

    async def read_tenants(self) -> None:
        roster, _ = await self.registry.roster()
        known = {each.name: each for each in roster.tenants}
        self.tenants.update(known)  # Threads read it, so it is never empty in between.
        for name in self.tenants.keys() - known.keys():
            del self.tenants[name]

    async def ensure_pool(self, pool: PoolInfo) -> float:
        """Gives the pool a queue and lists it. Returns the `ack_wait` of its lanes."""
        ack_wait_s = await self.queue.ensure_lanes(subject_token(pool.name), self.options.ack_wait_s)
        for tenant in filter(None, list(self.tenants)):
            await self.queue.ensure_lanes(subject_token(pool.name), self.options.ack_wait_s, tenant)
        await self.registry.add_pool(pool)
        if pool.vocab_size:  # A router that only declares the pool knows none of its aliases.
            await self._claim_names(pool.name, pool.aliases)
        return ack_wait_s

    async def _claim_names(self, pool: str, aliases: Sequence[str]) -> None:
        served = {each.pool for each in await self.registry.workers()}
        await self.registry.change_routes(lambda table, pools: with_aliases(table, pool, aliases, pools, served))
        for name in aliases:
            if pool not in (others := self.routes.pools_of(name)):
                complain(f"{name!r} still points to {', '.join(others)}: `segue route` gives this pool a share of it")

    async def _ensure_within_limits(self) -> None:
        try:
            existing = await self.queue.info()
        except Missing:
            existing = None
        account, server = await self.queue.account(), self.bus.server_info
        check = partial(check_release, server, account, allow_unsafe=self.options.allow_unsafe_nats)
        if not existing and self.options.replicas != 1 and is_cluster_member(server, account):
            check()  # New streams would be replicated, and a refusal is to leave none behind.
        replicas = (await self.ensure_stores()).config["num_replicas"]
        if replicas > 1:
            check()
        await self.queue.check_limits(replicas)

    def _reconnected(self) -> None:
        self._reconnected_at = self.clock()
