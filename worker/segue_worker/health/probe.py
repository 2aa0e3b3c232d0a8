"""The routine check on another worker. It is pinged when its next beat is late, and then less and less often."""

import asyncio
import math
from collections.abc import Callable

from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message
from segue_worker.tokens.beats import LEAST_BEAT_S, WANTS_BEATS

_LATE = 1.2
"""A beat is late after so many times the gap between the last two."""
_PATIENCE = 0.25
"""A ping's answer is late after this share of the wait before it."""


class Probe:
    def __init__(self, broker: Broker, interval_s: float, answered: set[str], *, beats: bool) -> None:
        """Workers that answer are added to `answered`."""
        self._broker = broker
        self._interval_s = self._wait_s = interval_s
        self._answered = answered
        self._inbox = broker.bus.new_inbox() + WANTS_BEATS * beats
        self._worker = ""
        self._beat_at = -math.inf
        self._missed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        await self._broker.bus.subscribe(self._inbox, self._hear)

    async def until_missed(self, worker: str) -> None:
        """Returns when a ping finds nobody, or its answer is late."""
        self._worker = worker
        self._missed.clear()
        try:
            self._ping()
            await self._missed.wait()
        finally:
            if self._timer:
                self._timer.cancel()
            self._timer = None

    def _ping(self) -> None:
        self._broker.bus.publish(self._broker.subjects.worker(self._worker), b"", self._inbox)
        self._after(_PATIENCE * self._wait_s, self._missed.set)

    def _hear(self, message: Message) -> None:
        if message.data == self._worker.encode():
            before, self._beat_at = self._beat_at, self._broker.clock()
            self._expect(_LATE * max(LEAST_BEAT_S, self._beat_at - before))
        elif message.status == b"503":
            self._missed.set()
        elif not message.data:
            self._expect(2 * self._wait_s)

    def _expect(self, within_s: float) -> None:
        """The worker has just been heard."""
        self._wait_s = min(self._interval_s, within_s)
        if self._timer:
            self._answered.add(self._worker)
            self._after(self._wait_s, self._ping)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)
