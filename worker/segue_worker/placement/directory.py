"""The other workers of a model, as they last described themselves. It is a hint: bounded, lossy and late."""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from segue_schemas.calls import Load
from segue_worker.placement.prefixes import BLOCK_TOKENS

MAX_PREFIXES = 1 << 19
_MAX_OWN_PREFIXES = 1 << 16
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
    alone: tuple[str]
    """Its id, as the one object that all prefixes share which only it holds."""
    held: int
    backlog_tokens: int
    open: bool
    """These three also count what this worker has done since the report."""


class Directory:
    def __init__(self) -> None:
        self.peers: dict[str, Peer] = {}
        self.held = Counter[tuple[str, str, str]]()
        """By role, tenant and lane."""
        self.holders = Recent[tuple[str, ...]](MAX_PREFIXES)
        self._own = Recent[bool](_MAX_OWN_PREFIXES)

    def hear(self, load: Load, now: float) -> None:
        known = self.peers.get(load.worker)
        alone = known.alone if known else (load.worker,)
        self.forget(load.worker)
        if load.leaving:
            return
        self.peers[load.worker] = Peer(load, now, alone, load.held, load.backlog_tokens, load.open)
        for tenant, lane, count in load.lanes:
            self.held[load.role, tenant, lane] += count
        holders, worker = self.holders, alone[0]
        for prefix in array("Q", load.prefixes):
            others = holders.get(prefix) or alone
            holders.put(prefix, others if worker in others else (worker, *others[: _MAX_HOLDERS - 1]))

    def forget(self, worker: str) -> None:
        if peer := self.peers.pop(worker, None):
            for tenant, lane, count in peer.load.lanes:
                self.held[peer.load.role, tenant, lane] -= count

    def forget_silent(self, since: float) -> None:
        for worker in [worker for worker, peer in self.peers.items() if peer.heard_at < since]:
            self.forget(worker)

    def note_own(self, prefixes: Iterable[int]) -> None:
        for prefix in prefixes:
            self._own.put(prefix, True)

    def matches(self, hashes: list[int]) -> tuple[int, dict[str, int]]:
        """How many of a context's tokens this worker should have cached, and the others that should have more."""
        longer: dict[str, int] = {}
        for blocks in range(len(hashes), 0, -1):
            if self._own.get(prefix := hashes[blocks - 1]):
                return blocks * BLOCK_TOKENS, longer
            for worker in self.holders.get(prefix) or ():
                longer.setdefault(worker, blocks * BLOCK_TOKENS)
        return 0, longer
