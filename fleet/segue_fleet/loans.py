"""Memory for work that has no caller waiting, such as a batch's lines. It is never refused for a passing lack.

Such work never waits for memory while it holds any, so it cannot deadlock. Where it finds none it gives up all that it
has, waits until as much as it needed can be had at once, and starts again.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from segue_fleet.budget import Budget, Lease

_SHARE = 8
"""A loan opens while the others of its account take at most one part in so many of the budget."""
_GROWTH = 2
"""It grows while they take at most so many shares. Else new work would leave no room for the answers of old work."""
_URGENT = "urgent"
_LARGEST = 5 / 8
"""A little less than a call may have, so that a router's idle connections cannot keep a loan waiting for ever."""
_T = TypeVar("_T")


class Shortage(Exception):
    """Ends an attempt, which `Loan.run` makes again. It is no `RequestError`, so nothing takes it for a failure."""


class _Account(NamedTuple):
    """Its loans have one share, and wait in one line."""

    caller: str
    purpose: str


class Lender:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.share = budget.limit // _SHARE
        self.largest = int(budget.limit * _LARGEST)
        self._lent: dict[_Account, Lease] = {}
        self._waiting: dict[_Account, deque[tuple[Loan, asyncio.Future[None]]]] = {}
        budget.on_release = self._grant

    def _lend(self, loan: "Loan", size: int, shares: int) -> bool:
        """Brings a loan up to `size`, unless the others of its account take more than so many `shares`."""
        if size > loan.lent:
            account = loan.drawn_on if loan.lent else loan.account
            lease = self._lent.get(account) or self.budget.lease(account.caller)
            if lease.size - loan.lent > shares * self.share or not lease.borrow(size - loan.lent):
                return False
            self._lent[account], loan.drawn_on, loan.lent = lease, account, size
        return True

    def _take_back(self, loan: "Loan", size: int) -> None:
        """Brings a loan down to `size`."""
        if size < loan.lent:
            lease = self._lent[loan.drawn_on]
            left, loan.lent = lease.size - loan.lent + size, size
            if not left:
                del self._lent[loan.drawn_on]
            lease.shrink_to(left)

    def _open(self, loan: "Loan") -> bool:
        """A caller's calls that wait for memory go first, unless the loan is urgent."""
        gives_way = loan.account.purpose != _URGENT and self.budget.keeps_waiting(loan.account.caller)
        if opened := not gives_way and self._lend(loan, loan.needed, 1):
            loan.promised = loan.needed
        return opened

    async def _wait(self, loan: "Loan") -> None:
        """Until the loan is open, or is hurried."""
        loan.turn = turn = asyncio.Future[None]()
        self._waiting.setdefault(loan.account, deque()).append((loan, turn))
        self._grant()
        try:
            await turn
        finally:
            if not loan.promised:  # Those behind it move up.
                self._grant()

    def _grant(self) -> None:
        for account, waiting in list(self._waiting.items()):
            while waiting and (waiting[0][1].done() or self._open(waiting[0][0])):
                if not (turn := waiting.popleft()[1]).done():
                    turn.set_result(None)
            if not waiting:
                del self._waiting[account]


class Loan(Budget):
    """The budget of one piece of work, which its lender fills as it is used. Its leases never wait."""

    def __init__(self, lender: Lender, caller: str, needed: int, purpose: str = "") -> None:
        """A caller's loans for one `purpose` do not wait behind those for another."""
        super().__init__(lender.budget.limit)
        self._lender = lender
        self._refused = 0
        self.account = self.drawn_on = _Account(caller, purpose)
        self.turn: asyncio.Future[None] | None = None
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
        return self.account not in self._lender._waiting and self._lender._open(self)

    def hurry(self, needed: int) -> None:
        """For work that only has to wind up, with what is `needed` for that. It no longer waits behind other work."""
        self.account, self.needed = self.account._replace(purpose=_URGENT), min(needed, self._lender.largest)
        if self.turn and not self.turn.done():
            self.turn.set_result(None)

    async def run(self, attempt: Callable[[], Awaitable[_T]], on_wait: Callable[[bool], None] = lambda _: None) -> _T:
        """Makes attempts, each under a lease of its own. `on_wait` hears when a wait begins, and when it ends."""
        while True:
            try:
                while not (self.promised or self.open_now()):
                    on_wait(True)
                    await self._lender._wait(self)
                    on_wait(False)
                with self.lease(self.account.caller):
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
        self.promised = self._refused = 0
        self._lender._take_back(self, self.taken)

    def _cover(self, size: int) -> bool:
        self._refused = size if size > self._lender.largest else 0
        if not (self._refused or self._lender._lend(self, size, _GROWTH)):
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
