"""What waits in each model's queue: the bound on it, and the demand that autoscalers read."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from segue_fleet.broker import Broker
from segue_fleet.stores.queue import LaneDepth
from segue_fleet.tasks import persist
from segue_schemas.errors import RequestError
from segue_schemas.subjects import LANES, ROLE_LANES, Lane, subject_token
from segue_schemas.tenants import DEFAULT_NAME

_RECOUNTS = 50
_STALE_S = 30.0
"""The last count is reported through a leader election. After this long, no figure is better than an old one."""


@dataclass
class _Model:
    lanes: dict[tuple[str, Lane], LaneDepth] = field(default_factory=dict)
    """By tenant and lane."""
    oldest: dict[Lane, float] = field(default_factory=dict)
    counted_at: float = float("-inf")
    counting: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: Counter[str] = field(default_factory=Counter)
    """By tenant, new work at the last count. Hand-offs are never refused, and so not counted."""
    added: Counter[str] = field(default_factory=Counter)
    adding: Counter[str] = field(default_factory=Counter)


class _Room(NamedTuple):
    model: _Model
    tenant: str
    requests: int

    def __enter__(self) -> None:
        self.model.adding[self.tenant] += self.requests

    def __exit__(self, *_: object) -> None:
        self.model.adding[self.tenant] -= self.requests
        self.model.added[self.tenant] += self.requests


class Backlog:
    def __init__(self, broker: Broker, limit: int) -> None:
        self._broker = broker
        self._limit = limit
        self._models: defaultdict[str, _Model] = defaultdict(_Model)
        self.unsent: Counter[str] = Counter()
        """By model, the lines of batches that have yet to enter the `low` lane."""

    async def room(self, name: str, tenant: str, count: int, share: float = 1.0) -> _Room:
        """For queueing so many within a `share` of the limit. NATS is asked only near that. Enter it at once."""
        model, most = self._models[name], max(0, int(share * self._limit) - count)
        for _ in range(_RECOUNTS):
            if model.waiting[tenant] + model.added[tenant] + model.adding[tenant] <= most:
                return _Room(model, tenant, count)
            await persist(lambda: self.count(name), within_s=2.0)
            if model.waiting[tenant] > most:
                break
        raise RequestError("overloaded", f"the queue for {name!r} is at its limit of {self._limit}: try again later")

    async def count(self, name: str) -> dict[tuple[str, Lane], LaneDepth]:
        model, asked_at = self._models[name], self._broker.clock()
        async with model.counting:
            if model.counted_at < asked_at:
                started, added, waiting = self._broker.clock(), model.added.copy(), Counter[str]()
                model.lanes = await self._broker.queue.depths(subject_token(name))
                for (tenant, lane), depth in model.lanes.items():
                    waiting[tenant] += depth.waiting * (lane != "resume")
                model.counted_at, model.waiting, model.added = started, waiting, model.added - added
        return model.lanes

    def note_oldest(self, name: str, stored_at: dict[Lane, float]) -> None:
        self._models[name].oldest = stored_at

    def keep_only(self, names: set[str]) -> None:
        for name in self._models.keys() - names:
            del self._models[name]

    def sample(self) -> Iterator[Metric]:
        now, by_lane = self._broker.now(), ["model", "lane", "pool"]
        demand = GaugeMetricFamily("segue_demand_requests", "Queued plus running, fleet-wide.", labels=["model"])
        lanes = GaugeMetricFamily("segue_lane_demand_requests", "Queued plus running, by lane.", labels=by_lane)
        queued = GaugeMetricFamily("segue_queued_requests", "Requests that no worker has taken.", labels=by_lane)
        oldest = GaugeMetricFamily("segue_oldest_waiting_seconds", "How long the oldest has waited.", labels=by_lane)
        tenants = GaugeMetricFamily("segue_tenant_demand_requests", "Queued plus running.", labels=["model", "tenant"])
        for name, model in self._models.items():
            if self._broker.clock() - model.counted_at > _STALE_S:
                continue
            wanted, waiting = Counter[str](low=self.unsent[name]), Counter[str]()
            by_tenant = dict.fromkeys(self._broker.tenants, 0)
            for (tenant, lane), depth in model.lanes.items():
                wanted[lane] += depth.waiting + depth.taken
                waiting[lane] += depth.waiting
                if tenant in by_tenant:
                    by_tenant[tenant] += depth.waiting + depth.taken
            demand.add_metric([name], wanted.total())
            for lane in LANES:
                labels = [name, lane, "decode" if lane in ROLE_LANES["decode"] else "prefill"]
                lanes.add_metric(labels, wanted[lane])
                queued.add_metric(labels, waiting[lane])
                oldest.add_metric(labels, max(0.0, now - model.oldest.get(lane, now)))
            for tenant, count in by_tenant.items():
                tenants.add_metric([name, tenant or DEFAULT_NAME], count)
        yield from (demand, lanes, queued, oldest, tenants)
