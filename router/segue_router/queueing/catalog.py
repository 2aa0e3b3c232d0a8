"""The fleet's pools and workers, as a router last saw them, and the pool that serves each name."""

import asyncio
from collections.abc import Container, Iterator
from functools import partial

from msgspec.structs import replace
from prometheus_client.core import GaugeMetricFamily, Metric

from segue_fleet.broker import Broker
from segue_fleet.routing import choose_pool, conversation_of
from segue_fleet.stores.blobs import Blobs
from segue_fleet.tasks import persist, wait_for_event
from segue_schemas.callers import Owner
from segue_schemas.calls import Detokenize, Tokenize, Tokenized
from segue_schemas.envelope import Envelope
from segue_schemas.errors import NoResponders, RequestError
from segue_schemas.formats import LATEST_FORMAT
from segue_schemas.records import PoolInfo, WorkerInfo
from segue_schemas.routes import REMOVED, Routes
from segue_schemas.subjects import subject_token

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
        self.models: dict[str, PoolInfo] = {}
        """By each name that callers may give, what all of its pools can serve."""
        self._fractions: dict[str, dict[str, float]] = {}
        self._default: str | None = None
        self.routes = broker.routes
        """The table that `models` was made from."""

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
                await self._broker.registry.read_routes()  # First, so that the listing has every pool that they name.
                pools, self._workers = await self._broker.registry.pools(), await self._broker.registry.workers()
                self.pools = {pool.name: _with_longest_context(pool, self._workers) for pool in pools}
                self._index(self._broker.routes)
                self._listed_at = started

    async def resolve(self, name: str | None, *, or_removed: bool = False) -> PoolInfo:
        """With `or_removed`, it finds an adapter that has been removed too, whose answers can still be joined."""
        if not self._find(name):
            await persist(self.refresh, within_s=2.0)
        if model := self._find(name):
            return model
        if or_removed and name and (pool := self._pool_of_removed(name)):
            return replace(pool, name=name)
        served = ", ".join(sorted(self.models)) or "none yet, as no worker has started"
        if name is None and self.pools:
            raise RequestError("invalid_request", f"give `model`: this fleet serves {served}", "model")
        problem = f"unknown model {name!r}" if name else "there is no model"
        raise RequestError("unknown_model", f"{problem}; this fleet serves {served}")

    def pools_of(self, name: str) -> dict[str, float]:
        """With the fraction of each, the largest first."""
        return self._fractions.get(name) or self._broker.routes.pools_of(name)

    def choose(self, envelope: Envelope) -> str:
        """The pool for a checked request. It raises `unknown_model` if the name has been removed since."""
        request, name = envelope.request, envelope.request.model or ""
        if (pools := self._fractions.get(name)) is None:
            if pool := self._pool_of_removed(name):
                return pool.name
            raise RequestError("unknown_model", f"unknown model {name!r}")
        key = conversation_of(request, envelope.caller, request.id or "") if len(pools) > 1 else ""
        return choose_pool(pools, name, key)

    def adapter_for(self, name: str, pool: str) -> str | None:
        """The digest for a request that is new. It raises `unknown_model` if the adapter has been removed."""
        if (digest := self.routes.digest_for(name, subject_token(pool))) == REMOVED:
            raise RequestError("unknown_model", f"the adapter {name!r} has been removed")
        return digest

    def pool_at(self, token: str) -> str:
        """The pool whose queue has this token in its subjects."""
        return next((name for name in self.pools if subject_token(name) == token), token)

    async def common_format(self, pools: Container[str]) -> int:
        """The latest format of queue messages that all these pools' workers read. Workers yet to come may read any."""
        return min((each.reads for each in await self.workers() if each.pool in pools), default=LATEST_FORMAT)

    async def workers(self) -> list[WorkerInfo]:
        if self._listed_at < self._changed_at:
            await persist(partial(self.refresh, self._changed_at), within_s=2.0)
        return self._workers

    async def ask_tokenizer(self, name: str, call: Tokenize | Detokenize, owner: Owner) -> Tokenized:
        """Of the name's pools that have workers, the one with the largest share answers."""
        served = {each.pool for each in self._workers}
        pool = min(self.pools_of(name), key=lambda each: each not in served)
        try:
            result = await self._broker.workers.ask_tokenizer(pool, call, partial(self._blobs.write_body, owner))
        except NoResponders:
            raise RequestError("unavailable", f"no worker of {pool!r} runs that can tokenize for a router") from None
        if result.error:
            raise result.error.as_exception()
        return result

    def sample(self) -> Iterator[Metric]:
        shares = GaugeMetricFamily(
            "segue_route_share", "The part of a name that a pool gets.", labels=["route", "model"]
        )
        for name, route in self.routes.by_name.items():
            for pool, fraction in route.fractions.items():
                shares.add_metric([name, pool], fraction)
        yield shares

    def _note_change(self, _: object = None) -> None:
        self._changed_at = self._broker.clock()
        self._changed.set()

    def _find(self, name: str | None) -> PoolInfo | None:
        return self.models.get(name or self._default or "")

    def _pool_of_removed(self, name: str) -> PoolInfo | None:
        return self.pools.get(adapter.pool) if (adapter := self.routes.removed_adapters.get(name)) else None

    def _index(self, routes: Routes) -> None:
        """A call may leave out `model` if there is one pool, or one route that every pool has been behind."""
        self.routes = routes
        listed = (
            (name, {pool: part for pool, part in routes.pools_of(name).items() if pool in self.pools})
            for name in (*self.pools, *routes.by_name)
        )
        self._fractions = {name: pools for name, pools in listed if pools}
        self.models = {
            name: _as_one(name, [*map(self.pools.__getitem__, each)]) for name, each in self._fractions.items()
        }
        whole = [name for name in routes.routes if self.pools.keys() <= set(routes.reached.get(name, ()))]
        defaults = list(self.pools) if len(self.pools) == 1 else whole
        self._default = defaults[0] if len(defaults) == 1 else None


def _as_one(name: str, pools: list[PoolInfo]) -> PoolInfo:
    """A pool that no worker has loaded yet sets no limit."""
    known = [each for each in pools if each.vocab_size] or pools
    vocab_size, context_length = min(each.vocab_size for each in known), min(each.context_length for each in known)
    sees = all(each.sees_images for each in known)
    return replace(known[0], name=name, vocab_size=vocab_size, context_length=context_length, sees_images=sees)


def _with_longest_context(pool: PoolInfo, workers: list[WorkerInfo]) -> PoolInfo:
    lengths = (each.context_length for each in workers if each.pool == pool.name)
    return replace(pool, context_length=max(lengths, default=0) or pool.context_length)
