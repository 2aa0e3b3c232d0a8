"""Ownership of background tasks, the one retry policy, and ways to keep long work from holding the event loop."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar, TypeVarTuple

from tenacity import AsyncRetrying, AttemptManager, wait_chain, wait_none, wait_random_exponential

from segue_schemas.errors import Conflict, Unavailable

log = logging.getLogger(__name__)

QUIET_S = 2.0
"""How long something may fail before that is logged."""

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")
_INLINE_BYTES = 256 << 10
_COMPLAIN_EVERY_S = 15.0
_complaints: dict[str, float] = {}


class Tasks:
    """Holds tasks until they end. Unlike a task group, one that fails leaves the others running."""

    def __init__(self, on_error: Callable[[str, BaseException], None]) -> None:
        self._on_error = on_error
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def spawn(self, coroutine: Coroutine[Any, Any, _T], name: str) -> asyncio.Task[_T]:
        task = asyncio.create_task(coroutine, name=name)
        self._tasks[task] = None
        task.add_done_callback(self._reap)
        return task

    async def wait(self, timeout_s: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)

    async def close(self, timeout_s: float = 1.0) -> None:
        for task in self._tasks:
            task.cancel()
        await self.wait(timeout_s)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            self._on_error(task.get_name(), error)


class Allowance:
    """A semaphore for amounts, first come first served. One that exceeds the whole waits until it is alone."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()
        self.taken = 0

    @asynccontextmanager
    async def take(self, amount: int) -> AsyncIterator[None]:
        async with self._turn:
            while self.taken and self.taken + amount > self._limit:
                self._freed.clear()
                await self._freed.wait()
            self.taken += amount
        try:
            yield
        finally:
            self.taken -= amount
            self._freed.set()


def complain(message: str, kind: str = "") -> None:
    """Logs a warning, unless one of its `kind`, or the same one, was logged lately."""
    now = time.monotonic()
    for stale in [each for each, at in _complaints.items() if now - at >= _COMPLAIN_EVERY_S]:
        del _complaints[stale]
    if (kind or message) not in _complaints:
        _complaints[kind or message] = now
        log.warning("%s", message)


class Backoff:
    """The one retry policy, for one run of failures. The first has no pause, and later ones up to half a second."""

    def __init__(self) -> None:
        wait = wait_chain(wait_none(), wait_random_exponential(multiplier=0.0025, max=0.5))
        self._trials = aiter(AsyncRetrying(wait=wait))
        self._trial: AttemptManager | None = None

    async def after(self, error: Exception) -> None:
        """Waits until the next attempt is due, and logs why once that has lasted."""
        trial = self._trial or await anext(self._trials)
        # Not the error itself: tenacity's state is a cycle, which would keep all that the error's frames hold.
        trial.retry_state.set_exception((Unavailable, Unavailable(), None))
        if (trial.retry_state.seconds_since_start or 0) >= QUIET_S and not isinstance(error, Conflict):
            complain(f"{error}; still trying")
        self._trial = await anext(self._trials)


async def persist(
    attempt: Callable[[], Awaitable[_T]],
    *,
    within_s: float | None = None,
    attempts: int | None = None,
    on: tuple[type[Exception], ...] = (Unavailable, Conflict),
) -> _T:
    """Repeats an attempt that is safe to repeat. After `within_s`, or so many `attempts`, it raises `Unavailable`.

    Accepted work has no `within_s`: it outwaits any outage, and only a shutdown cancels it. The log says why it waits.
    """
    give_up_at = None if within_s is None else asyncio.get_running_loop().time() + within_s
    try:
        return await attempt()  # Nearly every call ends here. Setting up for retries would add 3% to a token's CPU.
    except on as error:
        last, backoff = error, Backoff()
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(give_up_at):
                for _ in range(attempts - 1) if attempts else itertools.count():
                    await backoff.after(last)
                    try:
                        return await attempt()
                    except on as error:
                        last = error
        raise Unavailable(str(last)) from last
    finally:
        del last  # Its traceback has this frame, so the two would keep each other and the attempt's data.


async def finish_all(calls: Iterable[Awaitable[_T]]) -> list[_T]:
    """Side by side. It raises the first failure only when all have ended."""
    if len(calls := list(calls)) == 1:
        return [await calls[0]]
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


async def in_turns(items: Iterable[_T], a_turn: int) -> AsyncIterator[_T]:
    """Lets the event loop run after every so many items."""
    for count, item in enumerate(items, 1):
        yield item
        if count % a_turn == 0:
            await asyncio.sleep(0)


async def off_loop(size: int, function: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T:
    """Calls a function whose cost grows with `size`, in bytes. For a large one it does so on a thread."""
    return function(*arguments) if size <= _INLINE_BYTES else await asyncio.to_thread(function, *arguments)


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> bool:
    """Whether the event was set in time."""
    try:
        async with asyncio.timeout(timeout_s):
            await event.wait()
    except TimeoutError:
        return False
    return True
