"""How anything that is limited is shared: the queue's places and bytes, a tenant's requests, and each store's room.

Idle room is lent to whoever asks first. But a part is kept back for every caller, so that one who has taken all that
it can leaves each of the others able to begin. Nothing is ever taken away again: a caller's excess is refused.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

_KEPT = 0.25
"""The part of the room that is divided among the callers, and not lent."""
_K = TypeVar("_K", bound=Hashable)


class Room(NamedTuple):
    capacity: int
    callers: int = 1

    @property
    def share(self) -> int:
        """What each caller can always have."""
        return int(self.capacity * _KEPT / max(1, self.callers))

    def lends(self, total: int) -> bool:
        """Whether so much may be in use, whoever has it."""
        return total <= self.capacity - self.share * max(0, self.callers - 1)

    def allows(self, total: int, own: int) -> bool:
        """Whether so much may be in use, of which the caller who asks would have `own`."""
        return self.lends(total) or (own <= self.share and total <= self.capacity)


class Tally(Generic[_K]):
    """How much is in use across the fleet: what NATS said when it was last asked, and what this process has added."""

    def __init__(self, count: Callable[[], Awaitable[Counter[_K]]], clock: Callable[[], float]) -> None:
        self._count = count
        self._clock = clock
        self._counting = asyncio.Lock()
        self._added, self._adding = Counter[_K](), Counter[_K]()
        self.counted = Counter[_K]()
        self.counted_at = -math.inf

    def __getitem__(self, key: _K) -> int:
        return self.counted[key] + self._added[key] + self._adding[key]

    async def recount(self) -> None:
        """Calls that come together share one count."""
        asked_at = self._clock()
        async with self._counting:
            if self.counted_at < asked_at:
                started, added = self._clock(), self._added.copy()
                self.counted = await self._count()
                self._added, self.counted_at = self._added - added, started

    @contextmanager
    def adding(self, amount: int, *keys: _K) -> Iterator[None]:
        """Around a write. One that fails may have happened all the same, so it counts until the next count."""
        for key in keys:
            self._adding[key] += amount
        try:
            yield
        finally:
            for key in keys:
                self._adding[key] -= amount
                self._added[key] += amount
