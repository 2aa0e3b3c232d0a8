"""The other workers of a model, as they last described themselves. It is a hint: bounded, lossy and late."""

import sys
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from segue_schemas.calls import Load
from segue_worker.scheduling.prefixes import BLOCK_TOKENS

MAX_PREFIXES = 1 << 19
_MAX_HOLDERS = 8
_V = TypeVar("_V")


class Recent(Generic[_V]):
    """Keeps the latest half of `limit` keys for sure, and never more than all. Old ones go in one stroke."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._new: dict[int, _V] = {}
        self._old: dict[int, _V] = {}

    def __len__(self) -> int:
        return len(self._new) + len(self._old)

    def get(self, key: int) -> _V | None:
        return self._new.get(key) or self._old.get(key)

    def put(self, key: int, value: _V) -> None:
        if len(self._new) >= self._limit // 2:
            self._old, self._new = self._new, {}
        self._new[key] = value


@dataclass(eq=False, slots=True)
class Peer:
    load: Load
    heard_at: float
    held: int
    backlog_tokens: int
    open: bool
    """These three also count what this worker has done since the report."""
    backlog_at: float

    @property
    def cache_tokens(self) -> int:
        """How many its cache holds. 0 until it has seen an eviction."""
        return self.load.evicted_until and self.load.cache_clock - self.load.evicted_until


class _Holder(NamedTuple):
    worker: str
    cache_clock: int


class Directory:
    def __init__(self) -> None:
        self.peers: dict[str, Peer] = {}
        self._leavers: dict[str, Peer] = {}
        """They take no more work, but their caches can still be fetched."""
        self.held = Counter[tuple[str, str, str]]()
        """By role, tenant and lane."""
        self.holders = Recent[tuple[_Holder, ...]](MAX_PREFIXES)

    def get(self, worker: str) -> Peer | None:
        return self.peers.get(worker) or self._leavers.get(worker)

    def hear(self, load: Load, now: float) -> None:
        self.forget(load.worker)
        peer = Peer(load, now, load.held, load.backlog_tokens, load.open, now)
        (self._leavers if load.leaving else self.peers)[load.worker] = peer
        for tenant, lane, count in () if load.leaving else load.lanes:
            self.held[load.role, tenant, lane] += count
        holders, alone = self.holders, (_Holder(sys.intern(load.worker), load.cache_clock),)
        for prefix in array("Q", load.prefixes):
            others = [each for each in holders.get(prefix) or () if each.worker != load.worker]
            holders.put(prefix, (*alone, *others[: _MAX_HOLDERS - 1]) if others else alone)

    def forget(self, worker: str) -> None:
        self._leavers.pop(worker, None)
        if peer := self.peers.pop(worker, None):
            for tenant, lane, count in peer.load.lanes:
                self.held[peer.load.role, tenant, lane] -= count

    def forget_silent(self, since: float) -> None:
        for worker in [worker for worker, peer in (self.peers | self._leavers).items() if peer.heard_at < since]:
            self.forget(worker)

    def longer(self, hashes: list[int], than_tokens: int) -> dict[str, int]:
        """The workers that should have more of a context cached, with their tokens."""
        found: dict[str, int] = {}
        for blocks in range(len(hashes), than_tokens // BLOCK_TOKENS, -1):
            for worker, cache_clock in self.holders.get(hashes[blocks - 1]) or ():
                if (peer := self.get(worker)) and cache_clock > peer.load.evicted_until:
                    found.setdefault(worker, blocks * BLOCK_TOKENS)
        return found
