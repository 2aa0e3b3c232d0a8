"""What waits in each pool's queue and whose it is, for the quota and for the demand that autoscalers read."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from prometheus_client.core import GaugeMetricFamily, Metric

from segue_fleet.broker import Broker
from segue_fleet.quota import Tally
from segue_fleet.stores.queue import LaneDepth
from segue_schemas.envelope import Delivery
from segue_schemas.subjects import LANES, ROLE_LANES, Lane, subject_token
from segue_schemas.tenants import DEFAULT_NAME

BYTES = "bytes"
_STALE_S = 30.0
"""The last count is reported through a leader election. After this long, no figure is better than an old one."""
_MOST_NOTED = 100_000
_NO_LIMIT = 1 << 62


@dataclass
class _Lane:
    """The messages that this router has stored or read, until a worker is delivered them."""

    order: list[int] = field(default_factory=list)
    """A heap of their sequences."""
    messages: dict[int, tuple[str, int]] = field(default_factory=dict)
    """Each one's caller and size."""


@dataclass
class _Pool:
    waiting: Tally[str]
    """New work, by tenant. Hand-offs are never refused, and so not counted."""
    lanes: dict[tuple[str, Lane], LaneDepth] = field(default_factory=dict)
    """By tenant and lane."""
    oldest: dict[Lane, float] = field(default_factory=dict)
    noted: dict[tuple[str, Lane], _Lane] = field(default_factory=dict)
    places: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    """These two are by caller."""


class Backlog:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._pools: dict[str, _Pool] = {}
        self.size = Tally(self._measure, broker.clock)
        """That of the whole queue, under the key `BYTES`."""
        self.max_bytes = _NO_LIMIT
        self.unsent: Counter[str] = Counter()
        """By the name that they ask for, the lines of batches that have yet to enter the `low` lane."""

    def waiting(self, name: str) -> Tally[str]:
        return self._pool(name).waiting

    def places_of(self, caller: str, name: str) -> int:
        return self._pool(name).places[caller]

    def bytes_of(self, caller: str) -> int:
        return sum(pool.bytes[caller] for pool in self._pools.values())

    def note(self, name: str, delivery: Delivery, caller: str) -> None:
        """NATS counts by subject, and so knows no callers."""
        if (pool := self._pools.get(name)) is None or delivery.lane == "resume":
            return
        if (lane := pool.noted.get(key := (delivery.tenant, delivery.lane))) is None:
            lane = pool.noted[key] = _Lane()
        if delivery.sequence not in lane.messages and len(lane.messages) < _MOST_NOTED:
            heapq.heappush(lane.order, delivery.sequence)
            lane.messages[delivery.sequence] = caller, len(delivery.data)
            pool.places[caller] += 1
            pool.bytes[caller] += len(delivery.data)

    async def count(self, name: str) -> dict[tuple[str, Lane], LaneDepth]:
        await (pool := self._pool(name)).waiting.recount()
        return pool.lanes

    def note_oldest(self, name: str, stored_at: dict[Lane, float]) -> None:
        self._pool(name).oldest = stored_at

    def keep_only(self, names: set[str]) -> None:
        for name in self._pools.keys() - names:
            del self._pools[name]

    def sample(self) -> Iterator[Metric]:
        now, by_lane = self._broker.now(), ["model", "lane", "pool"]
        demand = GaugeMetricFamily("segue_demand_requests", "Queued plus running, fleet-wide.", labels=["model"])
        lanes = GaugeMetricFamily("segue_lane_demand_requests", "Queued plus running, by lane.", labels=by_lane)
        queued = GaugeMetricFamily("segue_queued_requests", "Requests that no worker has taken.", labels=by_lane)
        oldest = GaugeMetricFamily("segue_oldest_waiting_seconds", "How long the oldest has waited.", labels=by_lane)
        tenants = GaugeMetricFamily("segue_tenant_demand_requests", "Queued plus running.", labels=["model", "tenant"])
        unsent = self._broker.routes.by_pool(self.unsent)
        for name, pool in self._pools.items():
            if self._broker.clock() - pool.waiting.counted_at > _STALE_S:
                continue
            wanted, waiting = Counter[str](low=unsent[name]), Counter[str]()
            by_tenant = dict.fromkeys(self._broker.tenants, 0)
            for (tenant, lane), depth in pool.lanes.items():
                wanted[lane] += depth.waiting + depth.taken
                waiting[lane] += depth.waiting
                if tenant in by_tenant:
                    by_tenant[tenant] += depth.waiting + depth.taken
            demand.add_metric([name], wanted.total())
            for lane in LANES:
                labels = [name, lane, "decode" if lane in ROLE_LANES["decode"] else "prefill"]
                lanes.add_metric(labels, wanted[lane])
                queued.add_metric(labels, waiting[lane])
                oldest.add_metric(labels, max(0.0, now - pool.oldest.get(lane, now)))
            for tenant, count in by_tenant.items():
                tenants.add_metric([name, tenant or DEFAULT_NAME], count)
        yield from (demand, lanes, queued, oldest, tenants)

    def _pool(self, name: str) -> _Pool:
        if name not in self._pools:
            self._pools[name] = _Pool(Tally(partial(self._count, name), self._broker.clock))
        return self._pools[name]

    async def _count(self, name: str) -> Counter[str]:
        pool, waiting = self._pool(name), Counter[str]()
        newest = {key: max(lane.messages, default=0) for key, lane in pool.noted.items()}
        pool.lanes = await self._broker.queue.depths(subject_token(name))
        for (tenant, lane), depth in pool.lanes.items():
            waiting[tenant] += depth.waiting * (lane != "resume")
        for key, noted in pool.noted.items():
            behind = pool.lanes.get(key)
            gone = behind.delivered if behind and behind.waiting else newest.get(key, 0)
            while noted.order and noted.order[0] <= gone:
                caller, size = noted.messages.pop(heapq.heappop(noted.order))
                pool.places[caller] -= 1
                pool.bytes[caller] -= size
        pool.places, pool.bytes = +pool.places, +pool.bytes
        return waiting

    async def _measure(self) -> Counter[str]:
        """An eighth of the queue is left for hand-offs."""
        info = await self._broker.queue.info()
        self.max_bytes = info.config["max_bytes"] * 7 // 8 if info.config["max_bytes"] > 0 else _NO_LIMIT
        return Counter({BYTES: info.state.bytes})
