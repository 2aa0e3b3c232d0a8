"""A beat goes with a step's deltas to one router, and says whom to tell if the next is late.

So a watcher knows within a step that this worker has gone quiet, and nobody is woken to hear that it has not.
"""

import math

from segue_schemas.frames import LEAST_BEAT_S, MOST_BEAT_S, Beat

FIRST_WATCHER = ".first"
"""It ends the ping's reply subject, which a worker of format 1 does not look at."""
BEATING = b"beating"


class Beats:
    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._beat: Beat | None = None
        self._sent_at = -math.inf

    def answer_ping(self, reply: str, now: float) -> bytes:
        if not reply.endswith(FIRST_WATCHER):
            return b""
        self._beat = Beat(self._worker, reply)
        return BEATING if now < self._sent_at + MOST_BEAT_S else b""

    def take(self, now: float) -> Beat | None:
        """If one is due."""
        if self._beat is None or now < self._sent_at + LEAST_BEAT_S:
            return None
        self._sent_at = now
        return self._beat
