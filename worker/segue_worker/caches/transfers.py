"""KV caches that have a ticket: a prefill worker's for its decoder, and those that are lent to another worker.

The receiver pulls. Each read is answered with data or with word that the cache is gone, and has a time limit, so
neither side can hang. A cache is freed when it is collected, when its request ends, or when it expires.
"""

import asyncio

from segue_fleet.broker import Broker
from segue_fleet.nats.bus import BULK_BYTES
from segue_schemas.calls import Answer, FreeKv, ReadKv
from segue_schemas.errors import Unavailable
from segue_schemas.records import Transfer
from segue_worker.engines.base import Engine, TransferError
from segue_worker.metrics import WorkerMetrics
from segue_worker.scheduling.slots import Slots

LOAN = 0
"""In place of an epoch, for a cache that belongs to no request. No owner has this one."""
_CHUNK_BYTES = 512 << 10
_READ_TIMEOUT_S = 2.0


class Transfers:
    """The sending side, and the way to the receiving one."""

    def __init__(
        self, worker: str, broker: Broker, engine: Engine, slots: Slots, metrics: WorkerMetrics, timeout_s: float
    ) -> None:
        self._broker = broker
        self._engine = engine
        self._worker = worker
        self._slots = slots
        self._metrics = metrics
        self._timeout_s = timeout_s
        self._held: dict[tuple[str, int], tuple[bytes, asyncio.TimerHandle]] = {}
        self.loans = 0

    def __len__(self) -> int:
        return len(self._held)

    def offer(self, request_id: str, epoch: int, ticket: bytes) -> Transfer:
        self._hold(request_id, epoch, ticket, self._timeout_s)
        self._slots.lend(1)
        return Transfer(self._worker, epoch, ticket)

    def lend(self, name: str, ticket: bytes, within_s: float) -> None:
        """A loan takes no slot, as its tokens were in the cache already."""
        self._hold(name, LOAN, ticket, min(within_s, self._timeout_s))
        self.loans += 1

    def source(self, request_id: str, transfer: Transfer, tokens: int) -> "RemoteKv":
        return RemoteKv(self._broker, self._metrics, transfer, request_id, self._timeout_s, tokens)

    async def read(self, call: ReadKv) -> Answer:
        held = self._held.get((call.id, call.epoch))
        if held is None:
            return Answer(False)
        try:
            limit = min(_CHUNK_BYTES, self._broker.bus.max_payload - 64)
            return Answer(True, data=await self._engine.read_kv(held[0], call.offset, limit))
        except TransferError:
            return Answer(False)

    def free(self, request_id: str, epoch: int) -> None:
        if held := self._held.pop((request_id, epoch), None):
            ticket, expiry = held
            expiry.cancel()
            self._engine.free_kv(ticket)
            if epoch == LOAN:
                self.loans -= 1
            else:
                self._slots.lend(-1)

    def _hold(self, name: str, epoch: int, ticket: bytes, timeout_s: float) -> None:
        self.free(name, epoch)
        self._held[name, epoch] = ticket, asyncio.get_running_loop().call_later(timeout_s, self._expire, name, epoch)

    def _expire(self, request_id: str, epoch: int) -> None:
        self._metrics.kv_transfers.labels("expired").inc()
        self.free(request_id, epoch)


class RemoteKv:
    """The receiving side, as an engine's `KvSource`."""

    def __init__(
        self, broker: Broker, metrics: WorkerMetrics, transfer: Transfer, name: str, timeout_s: float, tokens: int
    ) -> None:
        self._broker = broker
        self._metrics = metrics
        self._worker = transfer.worker
        self._key = name, transfer.epoch
        self._deadline = broker.clock() + timeout_s
        self._open = True
        self.ticket = transfer.ticket
        self.tokens = tokens
        """How many it spares this worker."""
        self.used = False

    async def read(self, offset: int) -> bytes:
        if self._broker.clock() > self._deadline:
            raise TransferError("the transfer took too long")
        try:
            call = ReadKv(*self._key, offset)
            answer = await self._broker.workers.ask(self._worker, call, _READ_TIMEOUT_S, BULK_BYTES)
        except Unavailable as error:
            raise TransferError(f"its holder does not answer: {error}") from None
        if not answer.held:
            raise TransferError("its holder no longer has the cache")
        return answer.data

    def refused(self) -> None:
        """In place of `close`, if the holder gives no ticket. That is no fault, as it may have evicted the cache."""
        self._open = False
        self._metrics.kv_transfers.labels("refused").inc()

    def close(self, *, used: bool) -> None:
        if self._open:
            self._open, self.used = False, used
            self._metrics.fetched_tokens += self.tokens * used
            self._metrics.kv_transfers.labels("ok" if used else "failed").inc()
            self._broker.workers.tell(self._worker, FreeKv(*self._key))
