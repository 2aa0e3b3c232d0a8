"""The contexts that a worker has finished, and how it hands their caches to its peers when it leaves."""

import asyncio
from array import array
from bisect import insort
from collections import Counter
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from segue_fleet.broker import Broker
from segue_fleet.tasks import Tasks, off_loop, wait_for_event
from segue_schemas.calls import KeepKv
from segue_schemas.errors import Unavailable
from segue_worker.caches.context import Context
from segue_worker.caches.fetcher import ask_to_keep, most_tokens
from segue_worker.scheduling.directory import Peer
from segue_worker.scheduling.placer import Placer
from segue_worker.scheduling.prefixes import BLOCK_TOKENS, LEAST_TOKENS, prefix_hashes

_SHELF_BYTES = 16 << 20
_REUSED_BONUS_S = 60.0
"""A context that has been continued once is likelier than others to be continued again. It counts as so much newer."""
_CALLS_AN_HEIR = 6
_FAILURES_AN_HEIR = 12
"""After so many in a row, an heir has no room or no good link, or all that is left here has been evicted."""
_LOOK_AGAIN_S = 0.05


class _Entry(NamedTuple):
    worth: float
    tokens: bytes
    salt: str | None


class Bequest:
    def __init__(self, worker: str, broker: Broker, placer: Placer, tasks: Tasks) -> None:
        self._worker, self._broker, self._placer, self._tasks = worker, broker, placer, tasks
        self._shelf: list[_Entry] = []
        """The most useful comes last."""
        self._bytes = 0
        self._sent: dict[int, str] = {}
        """By the hash of each prefix that has gone out, its heir."""
        self._calls, self._failures, self._given = Counter[str](), Counter[str](), Counter[str]()
        self._answered = asyncio.Event()
        self._choosing = False

    @property
    def busy(self) -> bool:
        """An heir that has fallen silent, or is leaving too, is not waited for."""
        awaited = any(self._calls[worker] for worker in self._placer.directory.peers)
        return bool(self._choosing or awaited or (self._shelf and self._heirs()))

    def note(self, context: Context, *, reused: bool) -> None:
        """For a request that has ended here, or has left."""
        if self._placer.enabled and self._placer.sources.kind and context.size >= LEAST_TOKENS and context.plain:
            self._put(_Entry(self._broker.clock() + _REUSED_BONUS_S * reused, context.packed(), context.salt))

    def inherit(self, call: KeepKv) -> None:
        if call.age_s is not None:
            self._put(_Entry(self._broker.clock() - call.age_s, call.tokens, call.salt))

    async def run(self, until: float) -> None:
        """Hands on the most useful context that is left, whenever an heir is free."""
        while True:
            self._answered.clear()
            if self._shelf and self._free_heirs():
                self._choosing = True
                await self._hand_on(self._shelf.pop(), until)
                self._choosing = False
                await asyncio.sleep(0)
            else:
                await wait_for_event(self._answered, _LOOK_AGAIN_S)

    def _put(self, entry: _Entry) -> None:
        insort(self._shelf, entry, key=attrgetter("worth"))
        self._bytes += len(entry.tokens)
        while self._bytes > _SHELF_BYTES:
            self._bytes -= len(self._shelf.pop(0).tokens)

    def _heirs(self) -> list[Peer]:
        """No heir gets more than half of what its cache holds, as that would push out all of its own."""
        return [
            peer
            for peer in self._placer.sources.keepers("prefill")
            if self._failures[peer.load.worker] < _FAILURES_AN_HEIR
            and not 0 < peer.cache_tokens < 2 * self._given[peer.load.worker]
        ]

    def _free_heirs(self) -> list[str]:
        """The one that has computed least comes first. It has the most room, and is likely to stay longest."""
        free = (peer.load for peer in self._heirs() if self._calls[peer.load.worker] < _CALLS_AN_HEIR)
        return [load.worker for load in sorted(free, key=attrgetter("cache_clock"))]

    async def _hand_on(self, entry: _Entry, until: float) -> None:
        self._bytes -= len(entry.tokens)
        tokens = entry.tokens[: 4 * most_tokens(self._broker)]
        hashes = await off_loop(4 * len(tokens), prefix_hashes, array("i", tokens), entry.salt)
        held = self._holders(hashes)
        size = len(hashes) * BLOCK_TOKENS
        if size - max(held.values(), default=0) < LEAST_TOKENS or not (heirs := self._free_heirs()):
            return
        heir, now = max(heirs, key=lambda each: held.get(each, 0)), self._broker.clock()
        self._calls[heir] += 1
        self._given[heir] += size - held.get(heir, 0)
        self._sent.update(dict.fromkeys(hashes, heir))
        call = KeepKv(self._worker, tokens, entry.salt, max(0.0, until - now), now - entry.worth)
        self._tasks.spawn(self._ask(heir, call), "handing on a cache")

    def _holders(self, hashes: list[int]) -> dict[str, int]:
        """How much of a context each worker that stays has, or is being sent."""
        directory = self._placer.directory
        held = {worker: tokens for worker, tokens in directory.longer(hashes, 0).items() if worker in directory.peers}
        for blocks, prefix in enumerate(hashes, 1):
            if (heir := self._sent.get(prefix)) is None:
                break
            held[heir] = max(held.get(heir, 0), blocks * BLOCK_TOKENS)
        return held

    async def _ask(self, heir: str, call: KeepKv) -> None:
        failures = _FAILURES_AN_HEIR
        with suppress(Unavailable):
            kept = await ask_to_keep(self._broker, heir, call)
            failures = 0 if kept else self._failures[heir] + 1
        self._failures[heir] = failures
        self._calls[heir] -= 1
        self._answered.set()
