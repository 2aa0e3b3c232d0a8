"""What waits in each model's queue: the bound on it, and the demand that autoscalers read."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client.core import GaugeMetricFamily, Metric

from segue_fleet.broker import Broker
from segue_fleet.stores.queue import LaneDepth
from segue_fleet.tasks import persist
from segue_schemas.envelope import Delivery, Envelope
from segue_schemas.errors import RequestError
from segue_schemas.subjects import LANES, ROLE_LANES, Lane, subject_token

_RECOUNTS = 50
_STALE_S = 30.0
"""The last count is reported through a leader election. After this long, no figure is better than an old one."""


@dataclass
class _Model:
    lanes: dict[Lane, LaneDepth] = field(default_factory=dict)
    oldest: dict[Lane, float] = field(default_factory=dict)
    counted_at: float = float("-inf")
    counting: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: int = 0
    """New work at the last count. Hand-offs are never refused, and so not counted."""
    added: int = 0
    adding: int = 0


class Backlog:
    def __init__(self, broker: Broker, limit: int) -> None:
        self._broker = broker
        self._limit = limit
        self._models: defaultdict[str, _Model] = defaultdict(_Model)
        self.unsent: Counter[str] = Counter()
        """By model, the lines of batches that have yet to enter the `low` lane."""

    async def put(self, name: str, lane: Lane, envelope: Envelope, within_s: float, share: float = 1.0) -> Delivery:
        """Queues a request if there is room within a `share` of the limit. NATS is asked about that only near it."""
        model, limit = self._models[name], max(1, int(share * self._limit))
        for _ in range(_RECOUNTS):
            if model.waiting + model.added + model.adding < limit:
                break
            await persist(lambda: self.count(name), within_s=2.0)
            if model.waiting >= limit:
                raise self._overloaded(name)
        else:
            raise self._overloaded(name)
        model.adding += 1
        try:
            delivery = await self._broker.queue.put(subject_token(name), lane, envelope, within_s)
            model.added += 1
            return delivery
        finally:
            model.adding -= 1

    async def count(self, name: str) -> dict[Lane, LaneDepth]:
        model, asked_at = self._models[name], self._broker.clock()
        async with model.counting:
            if model.counted_at < asked_at:
                started, added = self._broker.clock(), model.added
                depths = await asyncio.gather(*(self._broker.queue.depth(subject_token(name), lane) for lane in LANES))
                model.lanes = dict(zip(LANES, depths, strict=True))
                model.waiting = sum(depth.waiting for lane, depth in model.lanes.items() if lane != "resume")
                model.counted_at, model.added = started, model.added - added
        return model.lanes

    def note_oldest(self, name: str, lane: Lane, stored_at: float | None) -> None:
        self._models[name].oldest[lane] = stored_at or float("inf")

    def keep_only(self, names: set[str]) -> None:
        for name in self._models.keys() - names:
            del self._models[name]

    def sample(self) -> Iterator[Metric]:
        now, by_lane = self._broker.now(), ["model", "lane", "pool"]
        demand = GaugeMetricFamily("segue_demand_requests", "Queued plus running, fleet-wide.", labels=["model"])
        lanes = GaugeMetricFamily("segue_lane_demand_requests", "Queued plus running, by lane.", labels=by_lane)
        queued = GaugeMetricFamily("segue_queued_requests", "Requests that no worker has taken.", labels=by_lane)
        oldest = GaugeMetricFamily("segue_oldest_waiting_seconds", "How long the oldest has waited.", labels=by_lane)
        for name, model in self._models.items():
            if self._broker.clock() - model.counted_at > _STALE_S:
                continue
            wanted = {lane: depth.waiting + depth.taken for lane, depth in model.lanes.items()}
            wanted["low"] += self.unsent[name]
            demand.add_metric([name], sum(wanted.values()))
            for lane, depth in model.lanes.items():
                labels = [name, lane, "decode" if lane in ROLE_LANES["decode"] else "prefill"]
                lanes.add_metric(labels, wanted[lane])
                queued.add_metric(labels, depth.waiting)
                oldest.add_metric(labels, max(0.0, now - model.oldest.get(lane, now)))
        yield from (demand, lanes, queued, oldest)

    def _overloaded(self, name: str) -> RequestError:
        return RequestError("overloaded", f"the queue for {name!r} is at its limit of {self._limit}: try again later")
