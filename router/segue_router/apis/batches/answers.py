"""Gathers the answers of a line's choices, within the line's loan."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from segue_fleet.budget import current_lease
from segue_fleet.loans import Shortage
from segue_router.http.whole import weight_of
from segue_schemas.delta import Delta, ErrorInfo


class Answers:
    """Those that find no room are only weighed. Their claims keep them, so they can be had again."""

    def __init__(self) -> None:
        self.lease = current_lease().another()
        self.deltas: list[list[Delta]] = []
        self.errors: dict[int, ErrorInfo] = {}
        self.lost = False
        """The router has lost track of a request, which may well go on."""
        self.cancelled = self.dropped = False
        self.weight = 0
        self._open = 0
        self._changed = asyncio.Event()

    def add_choice(self) -> Callable[[Delta], None]:
        """Gives the receiver of its deltas."""
        self._open += 1
        self.deltas.append([])
        return partial(self._deliver, len(self.deltas) - 1)

    async def wait(self) -> None:
        while self._open:
            self._changed.clear()
            await self._changed.wait()

    def _deliver(self, index: int, delta: Delta) -> None:
        self.weight += (weight := weight_of(delta))
        if not self.dropped and self._has_room_for(weight):
            self.deltas[index].append(delta)
        elif not self.dropped:
            self.dropped, self.deltas = True, [[] for _ in self.deltas]
            self.lease.shrink_to(0)
        if error := delta.error:
            self.errors[index] = error
            self.lost |= delta.usage is None and error.code in ("unavailable", "not_resumable")
        if delta.finish_reason:
            self.cancelled |= delta.finish_reason == "cancelled"
            self._open -= 1
            self._changed.set()

    def _has_room_for(self, weight: int) -> bool:
        with suppress(Shortage):
            return self.lease.grow(weight)
        return False
