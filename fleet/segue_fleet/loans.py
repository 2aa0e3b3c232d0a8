"""Memory for work that has no caller waiting, such as a batch's lines. It is never refused for a passing lack.

Such work never waits for memory while it holds any, so it cannot deadlock. Where it finds none it gives up all that it
has, waits until as much as it needed can be had at once, and starts again.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from segue_fleet.budget import Budget, Lease

_SHARE = 8
"""A caller's loans take one part in so many of the budget. One of them may go beyond that."""
_LARGEST = 5 / 8
"""A little less than a call may have, so that a router's idle connections cannot keep a loan waiting for ever."""
_T = TypeVar("_T")


class Shortage(Exception):
    """Ends an attempt, which `Loan.run` makes again. It is no `RequestError`, so nothing takes it for a failure."""


class Lender:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.share = budget.limit // _SHARE
        self.largest = int(budget.limit * _LARGEST)
        self._lent: dict[str, Lease] = {}
        self._waiting: dict[str, deque[tuple[Loan, asyncio.Future[None]]]] = {}
        budget.on_release = self._grant

    def _lend(self, loan: "Loan", size: int) -> bool:
        """Brings a loan up to `size`."""
        if size > loan.lent:
            lease = self._lent.get(loan.caller) or self.budget.lease(loan.caller)
            if lease.size - loan.lent > self.share or not lease.borrow(size - loan.lent):
                return False
            self._lent[loan.caller], loan.lent = lease, size
        return True

    def _take_back(self, loan: "Loan", size: int) -> None:
        """Brings a loan down to `size`."""
        if size < loan.lent:
            lease = self._lent[loan.caller]
            left, loan.lent = lease.size - loan.lent + size, size
            if not left:
                del self._lent[loan.caller]
            lease.shrink_to(left)

    def _open(self, loan: "Loan") -> bool:
        """A caller's calls that wait for memory go first."""
        if opened := not self.budget.keeps_waiting(loan.caller) and self._lend(loan, loan.needed):
            loan.promised = loan.needed
        return opened

    async def _wait(self, loan: "Loan") -> None:
        granted = asyncio.Future[None]()
        self._waiting.setdefault(loan.caller, deque()).append((loan, granted))
        self._grant()
        try:
            await granted
        finally:
            if granted.cancelled():
                self._grant()

    def _grant(self) -> None:
        for caller, waiting in list(self._waiting.items()):
            while waiting and (waiting[0][1].cancelled() or self._open(waiting[0][0])):
                if not (granted := waiting.popleft()[1]).cancelled():
                    granted.set_result(None)
            if not waiting:
                del self._waiting[caller]


class Loan(Budget):
    """The budget of one piece of work, which its lender fills as it is used. Its leases never wait."""

    def __init__(self, lender: Lender, caller: str, needed: int) -> None:
        super().__init__(lender.budget.limit)
        self._lender = lender
        self._refused = 0
        self.caller = caller
        self.needed = min(needed, lender.largest)
        """What the next attempt starts with."""
        self.lent = 0
        self.promised = 0
        """So much stays lent, even while it is not used."""

    @property
    def left(self) -> int:
        """The most that it could ever take besides."""
        return self._lender.largest - self.taken

    @property
    def is_large(self) -> bool:
        return self.lent > self._lender.share

    def open_now(self) -> bool:
        """Whether the first attempt need not wait. If so, `run` or `settle` must follow."""
        return self.caller not in self._lender._waiting and self._lender._open(self)

    async def run(self, attempt: Callable[[], Awaitable[_T]], on_wait: Callable[[bool], None] = lambda _: None) -> _T:
        """Makes attempts, each under a lease of its own. `on_wait` hears when a wait begins, and when it ends."""
        while True:
            try:
                if not (self.promised or self.open_now()):
                    on_wait(True)
                    await self._lender._wait(self)
                    on_wait(False)
                with self.lease(self.caller):
                    return await attempt()
            except Shortage:
                pass
            finally:
                self.settle()

    def promise(self, amount: int) -> bool:
        """Keeps so much more ready, or raises `Shortage`. It gives False if that could never be."""
        if fits := self._cover(self.taken + amount):
            self.promised = max(self.promised, self.taken + amount)
        return fits

    def settle(self) -> None:
        """Gives back what is not in use."""
        self.promised = 0
        self._lender._take_back(self, self.taken)

    def _cover(self, size: int) -> bool:
        self._refused = size if size > self._lender.largest else 0
        if not (self._refused or self._lender._lend(self, size)):
            # With some to spare, as work that grows in small steps would otherwise start again for each.
            self.needed = max(self.needed, size, min(2 * size, self._lender.share))
            raise Shortage
        return not self._refused

    def _add(self, lease: Lease, amount: int) -> None:
        super()._add(lease, amount)
        self._lender._take_back(self, max(self.taken, self.promised))

    def _try(self, lease: Lease, amount: int, part: int) -> bool:
        if fits := self._cover(self.taken + amount):
            self._add(lease, amount)
        return fits

    def _could_fit(self, size: int) -> bool:
        return max(size, self._refused) <= self._lender.largest

    async def _wait(self, lease: Lease, amount: int, spare: int) -> bool:
        return self._try(lease, amount, 0)
