"""The parts of one worker that its requests share."""

from dataclasses import dataclass

from segue_fleet.broker import Broker
from segue_fleet.operations import Ledger
from segue_schemas.records import WorkerInfo
from segue_worker.metrics import WorkerMetrics
from segue_worker.model.prompts import Prompts
from segue_worker.requests.kv_transfer import Transfers
from segue_worker.requests.slots import Slots
from segue_worker.settings import Settings
from segue_worker.tokens.batch import Batch
from segue_worker.tokens.journal import JournalWriter


@dataclass
class Context:
    info: WorkerInfo
    settings: Settings
    broker: Broker
    ledger: Ledger
    metrics: WorkerMetrics
    prompts: Prompts
    slots: Slots
    batch: Batch
    writer: JournalWriter
    transfers: Transfers
    draining: bool = False
    leaving_now: bool = False
    """The drain has run out of time, or the engine has failed: no request may start or go on."""
    reconnected_at: float = float("-inf")

    @property
    def calm(self) -> bool:
        """Whether another process's silence says anything about that process."""
        settled = self.broker.now() - self.reconnected_at >= self.settings.calm_after_reconnect_s
        return self.broker.bus.connected and settled
