"""A process's one budget of bytes, which all its doors and callers share.

Work takes a lease, and counts memory against it before it uses that memory. Idle room is lent to anyone, but a caller
must leave some free in proportion to what it holds. So the more a caller has, the sooner it is refused, and a caller
that holds little always finds room. Among one caller's leases, large ones give way first, then new small ones, and
answers that are under way last.
"""

import asyncio
import itertools
from bisect import insort
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, Self, TypeVar

from segue_fleet.tasks import off_loop
from segue_schemas.census import SLICE_BYTES
from segue_schemas.decoding import checked_census
from segue_schemas.errors import RequestError

WAIT_S = 30.0
_LARGE, _SMALL, _UNDER_WAY = 2, 4, 8
"""A caller leaves free one part in so many of what it holds."""
_LARGE_FROM = 256
"""A lease is large if the budget holds fewer than so many of its size."""
_LAST_PART = 16
"""The last such part of the budget goes only to callers that hold at most such a part of what is free."""
_MOST_WAITING = 128
TEXT_WEIGHT = 5
"""How many copies of a text a call holds at most, as bytes and as strings, between its door and the queue."""
_WIDE_TEXT_WEIGHT = 13
"""One emoji makes a Python string take four bytes for each of its characters."""
_CONTAINER_BYTES, _STRING_BYTES, _VALUE_BYTES = 640, 160, 56
_TINY_BYTES, _TINY_WEIGHT = 1024, 64
_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Waiter(NamedTuple):
    age: int
    turn: int
    lease: "Lease"
    amount: int
    granted: asyncio.Future[bool]


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0
        self._held: dict[str, int] = {}
        self._waiting: dict[str, list[_Waiter]] = {}
        """For each caller, the oldest lease first, so that work which is half done is not overtaken."""
        self._serial = itertools.count()
        self.on_release: Callable[[], None] | None = None

    def lease(self, caller: str) -> "Lease":
        return Lease(self, caller, next(self._serial))

    def keeps_waiting(self, caller: str) -> bool:
        return caller in self._waiting

    def _add(self, lease: "Lease", amount: int) -> None:
        self.taken += amount
        lease.size += amount
        if held := self._held.pop(lease.caller, 0) + amount:
            self._held[lease.caller] = held
        if amount < 0 and self._waiting:
            self._grant()
        if amount < 0 and self.on_release:
            self.on_release()

    def _try(self, lease: "Lease", amount: int, part: int) -> bool:
        held = self._held.get(lease.caller, 0) + amount
        free = self.limit - self.taken - amount
        if fits := free * part >= held and (free * _LAST_PART >= self.limit or free >= held * _LAST_PART):
            self._add(lease, amount)
        return fits

    def _could_fit(self, size: int) -> bool:
        return size * (_LARGE + 1) <= self.limit * _LARGE

    async def _wait(self, lease: "Lease", amount: int, spare: int) -> bool:
        waiting = self._waiting.setdefault(lease.caller, [])
        waiter = _Waiter(lease.age, next(self._serial), lease, amount + spare, asyncio.Future())
        insort(waiting, waiter)
        self._add(lease, -spare)
        self._grant()
        try:
            if not waiter.granted.done():
                await asyncio.wait([waiter.granted], timeout=WAIT_S)
        finally:
            if not waiter.granted.done():
                waiter.granted.set_result(False)
                waiting.remove(waiter)
                self._grant()
                if self.on_release:  # Loans may have given way to it.
                    self.on_release()
        return waiter.granted.result()

    def _grant(self) -> None:
        for caller, waiting in list(self._waiting.items()):
            while waiting and (waiting[0].lease.closed or self._try(waiting[0].lease, waiting[0].amount, _LARGE)):
                waiting.pop(0).granted.set_result(True)
            # What the others hold while they wait must not keep the first waiting for ever.
            while waiting and not (
                len(waiting) <= _MOST_WAITING
                and self._could_fit(waiting[0].amount + sum(each.lease.size for each in waiting))
            ):
                waiting.pop().granted.set_result(False)
            if not waiting:
                del self._waiting[caller]


class Lease:
    """What one piece of work holds. As a context manager, it is the lease of the task and of those that it starts."""

    __slots__ = ("_budget", "_outer", "_users", "age", "caller", "size")

    def __init__(self, budget: Budget, caller: str, age: int) -> None:
        self._budget = budget
        self.caller = caller
        self.age = age
        self.size = 0
        self._users = 1

    def __enter__(self) -> Self:
        self._outer = _current.get()
        _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.set(self._outer)
        self._outer = None
        self.close()

    @property
    def closed(self) -> bool:
        return not self._users

    def another(self) -> "Lease":
        """A lease of the same caller, for work that ends at another time."""
        return self._budget.lease(self.caller)

    def take(self, amount: int) -> None:
        """For new work that cannot wait."""
        if not (self.closed or self._budget._try(self, amount, _SMALL)):
            raise self.refusal(amount)

    async def reserve(self, amount: int, *, spare: int = 0) -> None:
        """For new work. A large lease waits up to `WAIT_S`, and meanwhile gives up what it has to `spare`."""
        if (self.size + amount) * _LARGE_FROM <= self._budget.limit or self.closed:
            self.take(amount)
        elif amount and not (
            self._budget._could_fit(self.size + amount) and await self._budget._wait(self, amount, spare)
        ):
            raise self.refusal(amount)

    def grow(self, amount: int) -> bool:
        """For work that is under way. It gives whether there was room."""
        return self.closed or self._budget._try(self, amount, _UNDER_WAY)

    def borrow(self, amount: int) -> bool:
        """For work that gives way as a large call does, but does its own waiting. It gives whether there was room."""
        return self._budget._try(self, amount, _LARGE)

    def retain(self) -> Self:
        """Keeps it open until one more `close`."""
        self._users += 1
        return self

    def shrink_to(self, size: int) -> None:
        if size < self.size:
            self._budget._add(self, size - self.size)

    def close(self) -> None:
        self._users -= 1
        if not self._users:
            self.shrink_to(0)

    def refusal(self, amount: int) -> RequestError:
        if self._budget._could_fit(self.size + amount):
            return RequestError("overloaded", "the router has no memory to spare for this caller just now: try again")
        need = f"the call needs at least {(self.size + amount) >> 20} MiB of the router's memory"
        return RequestError("too_large", f"{need}, which is more than --max-memory-mib leaves for one call")


_current = ContextVar[Lease | None]("lease", default=None)


def current_lease() -> Lease:
    """Work that runs under no lease, as in a worker or a client, gets one that refuses nothing."""
    return _current.get() or Budget(1 << 62).lease("")


async def reserve(amount: int) -> None:
    """Counts memory that the running call is about to use, until the call ends."""
    await current_lease().reserve(amount)


def weigh(data: bytes) -> int:
    """The most memory that a request in this JSON takes on its way to the queue, with the JSON itself."""
    if len(data) <= _TINY_BYTES:
        return len(data) * _TINY_WEIGHT
    found = checked_census(data)
    slices = range(0, len(data), SLICE_BYTES)
    wide = not data.isascii() or any(data.find(b"\\u", at, at + SLICE_BYTES + 1) >= 0 for at in slices)
    objects = found.containers * _CONTAINER_BYTES + found.strings * _STRING_BYTES + found.values * _VALUE_BYTES
    return len(data) * (_WIDE_TEXT_WEIGHT if wide else TEXT_WEIGHT) + objects


async def reserve_json(data: bytes, *, reserved: int = 0) -> None:
    """Counts all that is made of a request's JSON on its way to the queue, in place of what was `reserved` for it."""
    lease, weight = current_lease(), await off_loop(len(data), weigh, data)
    if weight > reserved:
        await lease.reserve(weight - reserved, spare=max(0, reserved - len(data)))
    else:
        lease.shrink_to(lease.size - reserved + weight)


class LeasedThreads(ThreadPoolExecutor):
    """A thread cannot be cancelled, so a call's lease stays open until the call's work on threads has ended."""

    def submit(self, function: Callable[_P, _T], /, *arguments: _P.args, **keywords: _P.kwargs) -> Future[_T]:
        work = super().submit(function, *arguments, **keywords)
        lease, loop = current_lease(), asyncio.get_running_loop()
        if not lease.closed:
            lease.retain()
            work.add_done_callback(lambda _: loop.call_soon_threadsafe(lease.close))
        return work
