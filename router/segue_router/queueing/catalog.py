"""The fleet's pools and workers, as a router last saw them, and the pool that serves each name."""

import asyncio
from functools import partial

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.stores.blobs import Blobs
from segue_fleet.tasks import persist, wait_for_event
from segue_schemas.callers import Owner
from segue_schemas.calls import Detokenize, Tokenize, Tokenized
from segue_schemas.errors import NoResponders, RequestError
from segue_schemas.formats import LATEST_FORMAT
from segue_schemas.records import PoolInfo, WorkerInfo

_RELIST_S = 5.0


class Catalog:
    def __init__(self, broker: Broker, blobs: Blobs) -> None:
        self._broker = broker
        self._blobs = blobs
        self._changed = asyncio.Event()
        self._listing = asyncio.Lock()
        self._listed_at = float("-inf")
        self._changed_at = broker.clock()
        self._workers: list[WorkerInfo] = []
        self.pools: dict[str, PoolInfo] = {}

    async def run(self) -> None:
        await self._broker.bus.subscribe(self._broker.subjects.membership, self._note_change)
        while True:
            self._changed.clear()
            await persist(self.refresh)
            await wait_for_event(self._changed, _RELIST_S)  # Word of a change may be lost.

    async def refresh(self, since: float | None = None) -> None:
        """Shows all that was listed before the call, or by `since`. A flood of callers shares one listing at a time."""
        since = self._broker.clock() if since is None else since
        async with self._listing:
            if self._listed_at < since:
                started = self._broker.clock()
                await self._broker.read_tenants()
                pools, self._workers = await self._broker.registry.pools(), await self._broker.registry.workers()
                self.pools = {pool.name: _with_longest_context(pool, self._workers) for pool in pools}
                self._listed_at = started

    async def resolve(self, name: str | None) -> PoolInfo:
        if not self._find(name):
            await persist(self.refresh, within_s=2.0)
        if pool := self._find(name):
            return pool
        served = ", ".join(sorted(self.pools)) or "none yet, as no worker has started"
        if name is None and self.pools:
            raise RequestError("invalid_request", f"give `model`: this fleet serves {served}", "model")
        problem = f"unknown model {name!r}" if name else "there is no model"
        raise RequestError("unknown_model", f"{problem}; this fleet serves {served}")

    async def common_format(self, pool: str) -> int:
        """The latest format of queue messages that all the pool's workers read. Workers yet to come may read any."""
        return min((each.reads for each in await self.workers() if each.pool == pool), default=LATEST_FORMAT)

    async def workers(self) -> list[WorkerInfo]:
        if self._listed_at < self._changed_at:
            await persist(partial(self.refresh, self._changed_at), within_s=2.0)
        return self._workers

    async def ask_tokenizer(self, pool: str, call: Tokenize | Detokenize, owner: Owner) -> Tokenized:
        try:
            result = await self._broker.workers.ask_tokenizer(pool, call, partial(self._blobs.write_body, owner))
        except NoResponders:
            raise RequestError("unavailable", f"no worker of {pool!r} runs that can tokenize for a router") from None
        if result.error:
            raise result.error.as_exception()
        return result

    def _note_change(self, _: object = None) -> None:
        self._changed_at = self._broker.clock()
        self._changed.set()

    def _find(self, name: str | None) -> PoolInfo | None:
        if name is None and len(self.pools) == 1:
            return next(iter(self.pools.values()))
        return self.pools.get(name or "")


def _with_longest_context(pool: PoolInfo, workers: list[WorkerInfo]) -> PoolInfo:
    lengths = (each.context_length for each in workers if each.pool == pool.name)
    return replace(pool, context_length=max(lengths, default=0) or pool.context_length)
