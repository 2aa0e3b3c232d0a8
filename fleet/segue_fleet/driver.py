"""Runs one ownership machine: performs its effects, and feeds their results back to it."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Any

from segue_fleet.ownership.effects import Effect
from segue_fleet.ownership.events import Event, Failed, Unreadable
from segue_fleet.ownership.machine import step
from segue_fleet.ownership.state import Phase, State
from segue_fleet.tasks import backoff_s, complain_of_retry
from segue_schemas.errors import Conflict, Unavailable, UnknownFormat

Performers = Mapping[type[Effect], Callable[[Any, Any], Any]]
"""Each takes the driver and the effect, and gives an event or None. That of a slow effect is a coroutine."""


class Driver:
    def __init__(self, state: State, performers: Performers, now: Callable[[], float]) -> None:
        self.state = state
        self._performers = performers
        self._now = now
        self._events: list[Event] = []
        self._slow: tuple[Effect, ...] = ()
        """A slow effect and those after it, until `run` takes them."""
        self._idle: asyncio.Future[None] | None = None

    def feed(self, event: Event) -> None:
        """Anyone may call it at any time, even an effect: events then take turns."""
        events = self._events
        events.append(event)
        if len(events) > 1:
            return
        try:
            for each in events:
                self.state, effects = step(self.state, each, self._now())
                self._perform_quick(effects)
        finally:
            events.clear()
        if self._idle and (self._slow or self.state.phase is Phase.DONE) and not self._idle.done():
            self._idle.set_result(None)

    async def run(self, within_s: float = math.inf) -> State:
        """Returns when the machine is done. A failure that comes after `within_s` raises `Unavailable`.

        Accepted work has no `within_s`: it outwaits any outage, and only a shutdown cancels it.
        """
        loop, failures, failing_since = asyncio.get_running_loop(), 0, 0.0
        give_up_at = loop.time() + within_s
        while self._slow or self.state.phase is not Phase.DONE:
            if not self._slow:
                self._idle, failures = loop.create_future(), 0
                await self._idle
                continue
            effects, self._slow = self._slow, ()
            try:
                for effect in effects:
                    result = self._performers[type(effect)](self, effect)
                    if (event := await result if effect.slow else result) is not None:
                        self.feed(event)
            except UnknownFormat:
                self.feed(Unreadable())
            except (Conflict, Unavailable) as error:
                if self.state.phase is not Phase.DONE and loop.time() >= give_up_at:
                    raise Unavailable(str(error)) from error
                failing_since = failing_since if failures else loop.time()
                complain_of_retry(error, loop.time() - failing_since)
                await asyncio.sleep(backoff_s(failures))
                failures += 1
                self.feed(Failed(isinstance(error, Conflict)))
        return self.state

    def _perform_quick(self, effects: tuple[Effect, ...]) -> None:
        for index, effect in enumerate(effects):
            if effect.slow:
                self._slow = effects[index:]
                return
            if (event := self._performers[type(effect)](self, effect)) is not None:
                self._events.append(event)
