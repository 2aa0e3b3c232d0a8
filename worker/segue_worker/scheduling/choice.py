"""Where a request is best run: the longest cached prefix and the shortest wait, under a bound on load."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from segue_worker.scheduling.directory import Peer

PREFILL_WEIGHT = 4
"""A token to prefill counts as so many to wait behind, as it also delays every other request."""
_PASS_TOKENS = 128
_PASS_SHARE = 64
"""A pass counts as that many tokens of waiting, or as this part of the context, which is read again."""
_LOAD_FACTOR = 1.25


class Here(NamedTuple):
    slots: int
    held: int
    """Without the request in hand."""
    backlog_tokens: int
    cached_tokens: int
    """With those that it could fetch, less what that would cost."""


class Choice(NamedTuple):
    peer: Peer
    cached_tokens: int
    worth_tokens: int
    """The peer's backlog at which the request would be as well off here."""


def room_for_waiting(slots: int) -> int:
    return max(2, slots // 8)


def with_adapter(here: Here, peers: Collection[Peer], cached: Mapping[str, int]) -> Peer | None:
    """For a worker that lacks a request's adapter, the best of the `peers` that have it.

    None if all are full or far busier than this one. The adapter is then worth having here too.
    """
    busy = (here.held + sum(each.held for each in peers)) / (here.slots + sum(each.load.slots for each in peers))

    def has_room(peer: Peer) -> bool:
        slots = peer.load.slots
        return peer.open and peer.held < min(slots, _LOAD_FACTOR * busy * slots + room_for_waiting(slots))

    return max(filter(has_room, peers), key=lambda each: (cached.get(each.load.worker, 0), -each.held), default=None)


def choose(tokens: int, here: Here, peers: Collection[Peer], longer: Mapping[str, int]) -> Choice | None:
    """`longer` has the cached tokens of those peers that hold more than this worker."""
    busy = (here.held + sum(each.held for each in peers)) / (here.slots + sum(each.load.slots for each in peers))
    best, margin = None, 0
    for peer in peers:
        slots, cached = peer.load.slots, longer.get(peer.load.worker, 0)
        most = min(
            _LOAD_FACTOR * busy * slots + room_for_waiting(slots), slots + (room_for_waiting(slots) if cached else 0)
        )
        worth = PREFILL_WEIGHT * (cached - here.cached_tokens) + here.backlog_tokens
        worth -= max(_PASS_TOKENS, tokens // _PASS_SHARE)
        gain = worth - peer.backlog_tokens
        better = gain > margin or (best and gain == margin and peer.held < best.peer.held)
        if better and peer.open and peer.held + 1 <= most:
            best, margin = Choice(peer, cached, worth), gain
    return best
