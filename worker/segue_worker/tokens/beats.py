"""A beat is the answer to a watcher's ping, sent again unasked with each journal append.

So the watcher knows within a step that this worker has gone quiet, and a busy worker is not woken to say that it lives.
"""

from segue_fleet.nats.bus import Bus

WANTS_BEATS = ".beats"
"""It ends the ping's reply subject, which a worker of format 1 does not look at."""
LEAST_BEAT_S = 0.015


class Beats:
    def __init__(self, worker: str, bus: Bus) -> None:
        self._worker = worker.encode()
        self._bus = bus
        self._watcher = ""
        self._due_at = 0.0

    def pinged(self, reply: str) -> None:
        if reply.endswith(WANTS_BEATS):
            self._watcher = reply

    def send(self, now: float) -> None:
        if self._watcher and now >= self._due_at:
            self._due_at = now + LEAST_BEAT_S
            self._bus.publish(self._watcher, self._worker)
