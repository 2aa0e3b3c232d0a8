"""The routine check on another worker: frequent knocks, which find it dead, and a few pings, which find it hung.

Waking up costs more than a message does, in both workers and in NATS. So a knock has no answer, and a busy worker's
probes leave with its journal appends.
"""

import asyncio
import math

from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message
from segue_schemas.calls import KNOCK

_EARLIEST, _LATEST = 0.9, 1.3
"""When the next probe may and must leave, in intervals."""


class Probe:
    def __init__(self, broker: Broker, interval_s: float, knocks: int, answered: set[str]) -> None:
        """`knocks` come between two pings. Workers that answer are added to `answered`."""
        self._broker = broker
        self._interval_s = interval_s
        self._knocks = knocks
        self._answered = answered
        self._inbox = broker.bus.new_inbox()
        self._worker = ""
        self._count = 0
        self._unanswered = False
        self._missed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._may_leave_at = math.inf

    async def open(self) -> None:
        await self._broker.bus.subscribe(self._inbox, self._hear)

    async def until_missed(self, worker: str) -> None:
        """Returns when a probe finds nobody, or a ping is unanswered when the next probe is due."""
        self._worker, self._count, self._unanswered = worker, 0, False
        self._missed.clear()
        try:
            self._send()
            await self._missed.wait()
        finally:
            self._stop()

    def ride_along(self, now: float) -> None:
        if now >= self._may_leave_at:
            self._send()

    def _send(self) -> None:
        self._stop()
        if self._unanswered:
            self._missed.set()
            return
        broker, self._unanswered = self._broker, self._count % (self._knocks + 1) == 0
        self._count += 1
        broker.bus.publish(broker.subjects.worker(self._worker), b"" if self._unanswered else KNOCK, self._inbox)
        self._may_leave_at = broker.clock() + _EARLIEST * self._interval_s
        self._timer = asyncio.get_running_loop().call_later(_LATEST * self._interval_s, self._send)

    def _stop(self) -> None:
        self._may_leave_at = math.inf
        if self._timer:
            self._timer.cancel()

    def _hear(self, message: Message) -> None:
        if message.status == b"503":
            self._missed.set()
        else:
            self._unanswered = False
            self._answered.add(self._worker)
