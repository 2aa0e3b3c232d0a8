"""Which workers a cache can move to and from, and when that is cheaper than computing it. No I/O."""

from collections.abc import Callable, Iterator, Mapping, Set

from segue_schemas.subjects import Role
from segue_worker.scheduling.choice import PREFILL_WEIGHT
from segue_worker.scheduling.directory import Directory, Peer
from segue_worker.scheduling.pace import Pace
from segue_worker.scheduling.prefixes import BLOCK_TOKENS, LEAST_TOKENS

LEAST_FETCH_TOKENS = 2 * BLOCK_TOKENS
_GRACE_S, _BLIND_S = 0.25, 2.0
"""A fetch gets so much longer than it should need, and so long if nothing is known of the rates."""
_DEAR_S = 0.25
"""A stream whose prefill takes longer than this is worth keeping where it is."""
_SAFETY = 2
_HAND_OFF_S = 1.0


class Sources:
    def __init__(
        self, kind: str, directory: Directory, pace: Pace, clock: Callable[[], float], held: Callable[[], int]
    ) -> None:
        self.kind = kind
        """Caches move only between workers that have the same. It is empty if this one's engine cannot move them."""
        self._directory, self._pace, self._clock, self._held = directory, pace, clock, held

    def get(self, worker: str) -> Peer | None:
        """The worker, if this one can fetch from it. It may be leaving."""
        peer = self._directory.get(worker)
        if not (peer and self.kind and peer.load.cache_kind == self.kind):
            return None
        self._pace.assume(peer.load.prefill_token_s)
        return peer

    def keepers(self, role: Role) -> Iterator[Peer]:
        """Those that stay, could fetch from this worker, and do the work of this role."""
        return (peer for peer in self._fetchers() if peer.open and peer.load.role in (role, "both"))

    def best(self, longer: Mapping[str, int], cached: int, without: str = "") -> tuple[str, int] | None:
        """Of the workers that have more tokens of a waiting request, the one to fetch from, if any is worth it."""
        offers = (
            (tokens, -peer.backlog_tokens, worker)
            for worker, tokens in longer.items()
            if worker != without and (peer := self.get(worker))
        )
        tokens, _, worker = max(offers, default=(0, 0, ""))
        if (missing := tokens - cached) < LEAST_TOKENS:
            return None
        # A prefill also holds up the other requests here, and a transfer holds up only its own.
        if self.cost_tokens(missing) < min(PREFILL_WEIGHT, self._held()) * missing:
            return worker, tokens
        self._pace.hope()
        return None

    def cost_tokens(self, tokens: int) -> int:
        """As many as could be computed in the time that it takes to fetch so many."""
        pace = self._pace
        return int(pace.fetch_s(tokens) / pace.token_s) if pace.token_s else tokens // 2

    def pays_off(self) -> bool:
        """Whether to fetch what no new request waits for. That may take longer than a prefill, as it spares the GPU."""
        pace = self._pace
        if pace.token_s and pace.fetch_token_s > PREFILL_WEIGHT * pace.token_s:
            pace.hope()
            return False
        return True

    def patience_s(self, tokens: int) -> float:
        """How long a request may wait for so many tokens, before they are computed after all."""
        pace = self._pace
        return _GRACE_S + max(pace.prefill_s(tokens), 2 * pace.fetch_s(tokens)) if pace.token_s else _BLIND_S

    def leisure_s(self, owner: Peer, tokens: int, under_way: int) -> float:
        """The same while a leaving owner still generates. There should be time left to compute them before it goes."""
        left_s = owner.heard_at + owner.load.leaves_in_s - self._clock() - self._hand_off_s(tokens)
        return max(self.patience_s(tokens), min(left_s, self.worth_s(tokens + under_way)))

    def worth_s(self, tokens: int) -> float:
        """The longest that a transfer of so many tokens is worth, even if nobody waits for it."""
        return _BLIND_S + PREFILL_WEIGHT * self._pace.prefill_s(tokens)

    def staying(self, sizes: Mapping[int, int], prefilling: Set[int], left_s: float) -> set[int]:
        """Of a leaving worker's streams, by their contexts' sizes, those that should not be handed off yet.

        Most streams end soon. So one that would cost a dear prefill stays, until its successor needs the time left.
        Where caches move, only a prefill that is under way stays, as it has no cache to take along yet.
        """
        pace, successors = self._pace, [peer for peer in self._directory.peers.values() if peer.load.role != "prefill"]
        # A successor that is yet to start is most likely like this worker.
        if (self.kind and not successors) or any(peer.load.role != "prefill" for peer in self._fetchers()):
            return {key for key in prefilling if sizes[key] >= LEAST_TOKENS and pace.prefill_s(sizes[key]) < left_s}
        dear = {key: size for key, size in sizes.items() if size >= LEAST_TOKENS and pace.prefill_s(size) > _DEAR_S}
        tokens = max(sum(dear.values()) // max(1, len(successors)), *dear.values(), 0)
        return set(dear) if left_s > self._hand_off_s(tokens) else set()

    def _hand_off_s(self, tokens: int) -> float:
        """What to allow a successor for computing so many tokens and taking over."""
        return _HAND_OFF_S + _SAFETY * self._pace.prefill_s(tokens)

    def _fetchers(self) -> Iterator[Peer]:
        for peer in self._directory.peers.values() if self.kind else ():
            load = peer.load
            if load.cache_kind == self.kind and not 0 < PREFILL_WEIGHT * load.prefill_token_s < load.fetch_token_s:
                yield peer
