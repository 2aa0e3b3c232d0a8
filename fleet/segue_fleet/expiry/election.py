"""Picks one process of the fleet for a job that is safe, but wasteful, to do twice.

The leader announces its rank at each beat, and a process that hears no better rank for a few beats announces its own.
Nothing is stored, so this also works while the store is full.
"""

import asyncio
import math
import random

from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message

_SILENT_BEATS = 3


class Election:
    def __init__(self, broker: Broker, subject: str, *, preferred: bool) -> None:
        self._broker = broker
        self._subject = subject
        self._rank = b"%d%016x" % (preferred, random.getrandbits(64))
        self._outranked_at = -math.inf
        self.leading = asyncio.Event()

    async def run(self, beat_s: float) -> None:
        broker = self._broker
        await broker.bus.subscribe(self._subject, self._hear)
        while True:
            began = broker.clock()
            standing = began - self._outranked_at > _SILENT_BEATS * beat_s
            if standing:
                broker.bus.publish(self._subject, self._rank)
            await asyncio.sleep(beat_s)
            if standing and self._outranked_at < began and broker.bus.connected:
                self.leading.set()

    def _hear(self, message: Message) -> None:
        if message.data > self._rank:
            self._outranked_at = self._broker.clock()
            self.leading.clear()
        elif message.data < self._rank and self.leading.is_set():  # A newcomer must hear of it within its first beat.
            self._broker.bus.publish(self._subject, self._rank)
