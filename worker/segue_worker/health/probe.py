"""The routine check on another worker. One whose beats a router follows is pinged less often."""

import asyncio
from collections.abc import Callable
from functools import partial

from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message
from segue_worker.tokens.beats import BEATING, FIRST_WATCHER

SELDOM_S = 0.5
_PATIENCE = 0.25
"""A ping's answer is late after this share of the interval."""


class Probe:
    def __init__(self, broker: Broker, interval_s: float, answered: set[str], *, first: bool) -> None:
        """Workers that answer are added to `answered`."""
        self._broker = broker
        self._interval_s = interval_s
        self._answered = answered
        self._inbox = broker.bus.new_inbox() + FIRST_WATCHER * first
        self._worker = ""
        self._routine = False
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

    def _ping(self, *, routine: bool = False) -> None:
        self._routine = routine
        self._broker.bus.publish(self._broker.subjects.worker(self._worker), b"", self._inbox)
        self._after(_PATIENCE * self._interval_s, self._missed.set)

    def _hear(self, message: Message) -> None:
        if self._timer is None:
            return
        if message.status == b"503":
            self._missed.set()
        elif message.data == self._worker.encode():  # A router says that its beat is late.
            self._ping()
            self._after(_PATIENCE**2 * self._interval_s, self._missed.set)
        elif message.data in (b"", BEATING):
            self._answered.add(self._worker)
            # Only then is it sure to speak of a beat whose router still waits for the next.
            followed = message.data and self._routine
            self._after(SELDOM_S if followed else self._interval_s, partial(self._ping, routine=True))

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)
