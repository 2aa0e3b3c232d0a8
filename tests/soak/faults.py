"""Strikes one process at a time. It recovers in the background, so that faults overlap.

A model has one struck worker at a time, as three failures within 16 tokens of each other rightly end a request.
"""

import asyncio
import signal
from collections import Counter

from segue.local.nats_cluster import rejoin

WEIGHTS = {
    "drain": 24,
    "kill": 24,
    "freeze": 18,
    "slow link": 12,
    "cut link": 12,
    "kill router": 7,
    "restart broker": 3,
    "partition": 3,
}
_OF_SERVERS = ("restart broker", "partition")
_PARTITION_S = 2, 15
_GAP_S = 0.3, 0.6


class Faults:
    def __init__(self, kinds, rng, links, models, routers, servers, partitions):
        """`links` has the proxy of each worker that may be struck, and `models` its model.

        A single server has no `partitions`.
        """
        self._kinds = [kind for kind in kinds if partitions or kind != "partition"]
        self._rng, self._links, self._servers, self._partitions = rng, links, servers, partitions
        self._victims = {"kill router": routers} | dict.fromkeys(_OF_SERVERS, servers)
        self._models, self._struck = models, set()
        self.counts = Counter()

    async def strike(self, tasks):
        rng = self._rng
        await asyncio.sleep(rng.uniform(*_GAP_S))
        [kind] = rng.choices(self._kinds, [WEIGHTS[kind] for kind in self._kinds])
        pools = {each: self._models.get(each, each) for each in self._victims.get(kind, self._links)}
        candidates = [each for each, pool in pools.items() if pool not in self._struck]
        if not candidates:
            return
        self.counts[kind] += 1
        self._struck.add(pool := pools[victim := rng.choice(candidates)])
        blow = tasks.create_task(self._inflict(kind, victim, rng.uniform(0.1, 3.5)))
        blow.add_done_callback(lambda _: self._struck.remove(pool))
        if kind in _OF_SERVERS:  # A cluster outlasts the loss of only one server.
            await blow

    async def _inflict(self, kind, victim, seconds):
        if kind == "freeze":
            victim.signal(signal.SIGSTOP)
            await asyncio.sleep(seconds)
            victim.signal(signal.SIGCONT)
        elif kind == "slow link":
            link = self._links[victim]
            link.bytes_a_s, link.lag_s = 500_000, 0.03
            await asyncio.sleep(seconds)
            link.bytes_a_s = link.lag_s = 0
        elif kind == "cut link":
            link = self._links[victim]
            link.passing.clear()
            await asyncio.sleep(seconds / 2)
            await link.cut()
            await asyncio.sleep(seconds / 2)
            await link.open()
            await victim.ready()
        elif kind == "partition":
            await self._partitions.isolate(self._servers.index(victim), silently=self._rng.random() < 0.5)
            await asyncio.sleep(self._rng.uniform(*_PARTITION_S))
            self._partitions.heal()
            await victim.ready("/healthz")
        else:
            victim.signal(signal.SIGTERM if kind == "drain" else signal.SIGKILL)
            await victim.exited()
            victim.start()
            await (rejoin(victim) if kind == "restart broker" else victim.ready())
