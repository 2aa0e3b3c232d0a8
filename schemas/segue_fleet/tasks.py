"""Ownership of background tasks, and the one retry policy."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential

from segue_schemas.errors import Conflict, Unavailable

_T = TypeVar("_T")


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


async def persist(
    attempt: Callable[[], Awaitable[_T]],
    *,
    within_s: float | None = None,
    on: tuple[type[Exception], ...] = (Unavailable, Conflict),
) -> _T:
    """Repeats an attempt that is safe to repeat. After `within_s` it raises `Unavailable`.

    Accepted work has no `within_s`: it outwaits any outage, and only a shutdown cancels it.
    """
    started = asyncio.get_running_loop().time()
    try:
        return await attempt()  # Nearly every call ends here, without the cost of a retry controller.
    except on as error:
        last = error
    retrying = AsyncRetrying(retry=retry_if_exception_type(on), wait=wait_random_exponential(0.005, max=0.5))
    try:
        async with asyncio.timeout_at(None if within_s is None else started + within_s):
            async for trial in retrying:
                with trial:
                    return await attempt()
    except TimeoutError:
        pass
    raise Unavailable(str(last)) from last


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> bool:
    """Whether the event was set in time."""
    try:
        async with asyncio.timeout(timeout_s):
            await event.wait()
    except TimeoutError:
        return False
    return True
