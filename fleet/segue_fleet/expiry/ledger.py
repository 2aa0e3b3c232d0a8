"""Who holds how much of the claims' stream in finished results, and who holds more than a fair share."""

from array import array
from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

MAX_RESULTS = 4_000_000
"""Each takes 8 bytes."""
_MAX_HOLDERS = 10_000
_UNIT_BYTES = 64
_SIZES = 1 << 22
"""A result is one number: its sequence times this, plus its size in units."""


class Holder(NamedTuple):
    tenant: str
    caller: str


class Result(NamedTuple):
    sequence: int
    size: int


class Ledger:
    def __init__(self) -> None:
        self._results: dict[Holder, array[int]] = {}
        self._held = Counter[Holder]()
        self.count = 0

    def add(self, holder: Holder, result: Result) -> None:
        if holder not in self._results and len(self._results) >= _MAX_HOLDERS:
            holder = Holder("", "")
        units = min(-(-result.size // _UNIT_BYTES), _SIZES - 1)
        self._results.setdefault(holder, array("Q")).append(result.sequence * _SIZES + units)
        self._held[holder] += units * _UNIT_BYTES
        self.count += 1

    def oldest(self, holder: Holder, after: int, most: int) -> list[Result]:
        results = self._results[holder]
        start = bisect_left(results, (after + 1) * _SIZES)
        return [Result(each // _SIZES, each % _SIZES * _UNIT_BYTES) for each in results[start : start + most]]

    def remove(self, holder: Holder, sequence: int) -> None:
        start = bisect_left(self._results[holder], sequence * _SIZES)
        self._drop(holder, slice(start, start + 1))

    def forget_before(self, sequence: int, most: int) -> bool:
        """False if there may be more to forget."""
        for holder, results in list(self._results.items()):
            if count := min(most, bisect_left(results, sequence * _SIZES)):
                self._drop(holder, slice(count))
                if (most := most - count) == 0:
                    return False
        return True

    def above_share(self, room: float) -> list[Holder]:
        """The furthest above comes first. Tenants share the room evenly, and a tenant's callers share its part."""
        callers = Counter(holder.tenant for holder in self._held)
        excess = {each: held - room / len(callers) / callers[each.tenant] for each, held in self._held.items()}
        return sorted((each for each in excess if excess[each] > 0), key=excess.__getitem__, reverse=True)

    def _drop(self, holder: Holder, span: slice) -> None:
        results = self._results[holder]
        self._held[holder] -= sum(each % _SIZES for each in results[span]) * _UNIT_BYTES
        self.count -= len(results[span])
        del results[span]
        if not results:
            del self._results[holder], self._held[holder]
