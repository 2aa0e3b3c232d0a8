"""The parts of a worker that every request works with."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from segue_fleet.broker import Broker
from segue_fleet.operations import Operations
from segue_fleet.tasks import Tasks
from segue_schemas.errors import Unavailable
from segue_schemas.records import Claim, Silence, WorkerInfo
from segue_worker.caches.bequest import Bequest
from segue_worker.caches.fetcher import Fetcher
from segue_worker.caches.lender import Lender
from segue_worker.caches.transfers import Transfers
from segue_worker.metrics import WorkerMetrics
from segue_worker.model.prompts import Prompts
from segue_worker.requests.adapters import Adapters
from segue_worker.requests.held import Held
from segue_worker.requests.preparer import Preparer
from segue_worker.scheduling.placer import Placer
from segue_worker.scheduling.slots import Slots
from segue_worker.settings import Settings
from segue_worker.tokens.batch import Batch
from segue_worker.tokens.checkpoints import Checkpoints


@dataclass(frozen=True, kw_only=True)
class Parts:
    info: WorkerInfo
    settings: Settings
    broker: Broker
    operations: Operations
    metrics: WorkerMetrics
    tasks: Tasks
    slots: Slots
    held: Held
    prompts: Prompts
    preparer: Preparer
    placer: Placer
    adapters: Adapters
    batch: Batch
    checkpoints: Checkpoints
    transfers: Transfers
    fetcher: Fetcher
    lender: Lender
    bequest: Bequest
    cutovers: asyncio.Semaphore
    investigate: Callable[[str], Awaitable[bool]]
    """Says whether a worker that has just failed to answer is dead or hung."""
    screen: Callable[[Claim], Awaitable[tuple[Silence, ...]]]
    """Gives those of a claim's silences that still count."""

    def acknowledge(self, ack: str, reconnects: int) -> None:
        """Rule 13. `reconnects` is the connection's count when the message was delivered."""
        if reconnects == self.broker.bus.reconnects:
            self.broker.queue.ack(ack)
        else:
            self.tasks.spawn(self._acknowledge_if_current(ack), "acknowledging")

    async def _acknowledge_if_current(self, ack: str) -> None:
        with suppress(Unavailable):  # As if the acknowledgement were lost: the message comes again.
            await self.broker.queue.ack_if_current(ack)
