"""Everything that a process reaches through NATS, in one place."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.jetstream import version_of
from segue_fleet.stores.claims import Claims
from segue_fleet.stores.journals import Journals
from segue_fleet.stores.queue import Queue
from segue_fleet.stores.registry import Registry
from segue_fleet.tasks import persist
from segue_fleet.workers import Workers
from segue_schemas.errors import SetupError, Unavailable
from segue_schemas.records import ModelInfo
from segue_schemas.subjects import Subjects, subject_token

log = logging.getLogger(__name__)

_SETUP_S = 60.0


@dataclass(frozen=True)
class StoreOptions:
    """They apply to the process that creates a stream or consumer. Later ones use what they find."""

    replicas: int | None = None
    """Three on a cluster, else one."""
    retention_s: float = 3600.0
    ack_wait_s: float = 8.0
    storage_days: float = 30.0
    """For responses, files and batches."""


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
        self.workers = Workers(bus, subjects)
        self._reconnected_at = -math.inf
        bus.on_reconnect.append(self._reconnected)

    @property
    def replicas(self) -> int:
        return self.options.replicas or (3 if self.bus.clustered else 1)

    def steady_for(self, seconds: float) -> bool:
        """Whether the connection has held for so long, so that another process's silence says something of it."""
        return self.bus.connected and self.clock() - self._reconnected_at >= seconds

    async def open(self) -> None:
        """Waits for NATS, and creates what is missing."""
        await self.bus.connect(patient=True)
        try:
            await persist(self.ensure_stores, within_s=_SETUP_S)
        except Unavailable as error:
            raise SetupError(
                f"cannot set up the streams: {error}. NATS needs JetStream on (`nats-server -js`), "
                "and a cluster of fewer than three servers needs --replicas 1"
            ) from None
        if self.bus.clustered and version_of(self.bus.server_version) < (2, 11):
            log.warning(
                "a cluster of nats-server %s can lose acknowledged writes, and so streams, when its servers are "
                "killed in turn: upgrade to 2.15.1 or later",
                self.bus.server_version,
            )

    async def ensure_stores(self) -> None:
        replicas = self.replicas
        await self.claims.ensure(replicas, self.options.retention_s)
        await self.journals.ensure(replicas, min(self.claims.retention_s, 1e9))
        await self.registry.ensure(replicas)
        await self.queue.ensure(replicas)

    async def ensure_model(self, model: ModelInfo) -> float:
        """Gives the model a queue and lists it. Returns the `ack_wait` of its lanes."""
        ack_wait_s = await self.queue.ensure_lanes(subject_token(model.name), self.options.ack_wait_s)
        await self.registry.add_model(model)
        return ack_wait_s

    def _reconnected(self) -> None:
        self._reconnected_at = self.clock()
