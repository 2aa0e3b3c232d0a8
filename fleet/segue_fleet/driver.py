"""Runs one machine: has its effects performed, and feeds their results back to it."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from segue_fleet.ownership.effects import Effect
from segue_fleet.ownership.events import Event, Failed, Unreadable
from segue_fleet.ownership.machine import Machine
from segue_fleet.tasks import Backoff
from segue_schemas.errors import Conflict, Unavailable, UnknownFormat

_Fx = TypeVar("_Fx", bound=Effect)
Result = Awaitable[Event | None] | Event | None
"""Only a slow effect may give something to await."""


class Driver(ABC, Generic[_Fx]):
    machine: Machine[_Fx]

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._events: list[Event] = []
        self._slow: Sequence[_Fx] = ()
        """A slow effect and those after it, until `run` takes them."""
        self._idle: asyncio.Future[None] | None = None
        self._backoff: Backoff | None = None

    @abstractmethod
    def perform(self, effect: _Fx) -> Result: ...

    def feed(self, event: Event) -> None:
        """Anyone may call it at any time, even an effect: events then take turns."""
        events = self._events
        events.append(event)
        if len(events) > 1:
            return
        try:
            for each in events:
                self._perform_quick(self.machine.step(each, self._now()))
        finally:
            events.clear()
        if self._idle and (self._slow or self.machine.done) and not self._idle.done():
            self._idle.set_result(None)

    async def run(self, within_s: float = math.inf) -> None:
        """Returns when the machine rests. A failure that comes after `within_s` raises `Unavailable`.

        Accepted work has no `within_s`: it outwaits any outage, and only a shutdown cancels it.
        """
        loop, machine = asyncio.get_running_loop(), self.machine
        give_up_at = loop.time() + within_s
        while self._slow or machine.phase not in machine.rests:
            if not self._slow:
                self._idle, self._backoff = loop.create_future(), None
                await self._idle
                continue
            effects, self._slow = self._slow, ()
            try:
                for effect in effects:
                    result = self.perform(effect)
                    if (event := result if result is None or isinstance(result, Event) else await result) is not None:
                        self.feed(event)
            except (Conflict, Unavailable, UnknownFormat) as error:
                if not (machine.done or isinstance(error, UnknownFormat)) and loop.time() >= give_up_at:
                    raise Unavailable(str(error)) from error
                await self.fail(error)

    async def fail(self, error: Conflict | Unavailable | UnknownFormat) -> None:
        """Tells the machine of a failure, after a pause that grows while they go on."""
        if isinstance(error, UnknownFormat):
            self.feed(Unreadable())
            return
        self._backoff = self._backoff or Backoff()
        await self._backoff.after(error)
        self.feed(Failed(isinstance(error, Conflict)))

    def _perform_quick(self, effects: Sequence[_Fx]) -> None:
        for index, effect in enumerate(effects):
            if effect.slow:
                self._slow = effects[index:]
                return
            if isinstance(event := self.perform(effect), Event):
                self._events.append(event)
