"""Whose turn it is among tenants, and whose requests a full worker should displace.

Every worker works this out for itself, from the queue's counts and the others' reports. They all come to nearly the
same plan, and each carries out only its own part of that.
"""

from collections import Counter
from collections.abc import Iterator

from segue_fleet.broker import Broker
from segue_fleet.shares import shares
from segue_schemas.records import WorkerInfo
from segue_schemas.subjects import ROLE_LANES, subject_token
from segue_schemas.tenants import DEFAULT_TENANT
from segue_worker.scheduling.directory import Directory, Peer
from segue_worker.scheduling.reports import Reports
from segue_worker.scheduling.slots import Slots

_TOLERANCE = 10
"""A tenant that lacks less than one in so many of its slots, and wants more still, gets them as they come free."""


class Fairness:
    def __init__(self, info: WorkerInfo, broker: Broker, slots: Slots, directory: Directory, reports: Reports) -> None:
        self._reports = reports
        self._info = info
        self._broker = broker
        self._slots = slots
        self._directory = directory
        self._pool = ("decode",) if info.role == "decode" else ("both", "prefill")
        self._short: set[str] = set()
        """The tenants that were below their share at the last look."""
        self._served: dict[str, float] = {}
        self._clock = 0.0
        self.waiting = Counter[tuple[str, str]]()
        """By tenant and lane."""

    async def count(self) -> None:
        waiting = Counter[tuple[str, str]]()
        waiting.update(await self._broker.queue.census(subject_token(self._info.pool)))
        waiting.subtract(self._slots.by_lane)
        for (_, tenant, lane), held in self._directory.held.items():
            waiting[tenant, lane] -= held
        self.waiting = +waiting

    def turns(self) -> dict[str, tuple[float, float]]:
        """The lowest goes next. Where tenants outnumber the slots, they take turns by weight."""
        running, tenants = self._running(), self._broker.tenants.items()
        return {name: (each.rank(running[name] + 1), self._served.get(name, 0.0)) for name, each in tenants}

    def batch_for(self, tenant: str, contenders: set[str]) -> int:
        """How many free slots it may fill in one turn. Among others, that is half of its share of them."""
        if len(contenders) == 1:
            return self._slots.free
        weights = {name: self._broker.tenants.get(name, DEFAULT_TENANT).weight for name in contenders}
        return max(1, int(self._slots.free * weights[tenant] / sum(weights.values()) / 2))

    def served(self, tenant: str) -> None:
        self._reports.soon()
        self._clock = max(self._clock, self._served.get(tenant, 0.0))
        self._served[tenant] = self._clock + 1 / self._broker.tenants.get(tenant, DEFAULT_TENANT).weight

    def swaps(self) -> Counter[tuple[str, str]]:
        """How many slots should go to which tenant from which, here."""
        running, waiting, peers = self._running(), Counter[str](), self._peers()
        for (tenant, lane), count in self.waiting.items():
            waiting[tenant] += count * (lane in ROLE_LANES[self._info.role])
        own = max(self._slots.capacity, len(self._slots))
        slots = own + sum(max(each.load.slots, each.load.held) for each in peers)
        share = shares(self._broker.tenants, slots, running, waiting)
        short = {name: due - running[name] for name, due in share.items() if due > running[name]}
        was_short, self._short = self._short, set(short)
        takers = [
            name
            for name, lack in short.items()
            if (name in was_short or not running[name]) and (lack * _TOLERANCE > share[name] or lack == waiting[name])
            for _ in range(lack)
        ]
        givers = (giver for name, due in share.items() for giver in self._part(name, running[name] - due, peers))
        return Counter((taker, giver) for taker, giver in zip(takers, givers, strict=False) if giver is not None)

    def _part(self, tenant: str, surplus: int, peers: list[Peer]) -> Iterator[str | None]:
        """For each slot that the tenant is to give up: its name if that is to be one of this worker's."""
        mine = self._slots.displaceable().get(tenant, 0) if surplus > 0 else 0
        theirs = {each.load.worker: each.load.displaceable.get(tenant, 0) for each in peers if surplus > 0}
        before, total = sum(n for worker, n in theirs.items() if worker < self._info.id), mine + sum(theirs.values())
        for index in range(surplus := min(surplus, total)):
            yield tenant if before <= index * total // surplus < before + mine else None

    def _running(self) -> Counter[str]:
        running = Counter[str]()
        for (tenant, _), held in self._slots.by_lane.items():
            running[tenant] += held
        for (role, tenant, _), held in self._directory.held.items():
            running[tenant] += held * (role in self._pool)
        return running

    def _peers(self) -> list[Peer]:
        return [each for each in self._directory.peers.values() if each.load.role in self._pool]
