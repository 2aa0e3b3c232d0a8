"""A worker adds a heartbeat to its step messages, and the router that gets them raises an alert if the next is late.

So the worker that monitors this one learns of a fault within a step, and nobody is woken to hear that all is well.
"""

import math

from segue_schemas.frames import LEAST_HEARTBEAT_S, Heartbeat


class Heartbeats:
    def __init__(self, worker: str, alert_subject: str) -> None:
        self._heartbeat = Heartbeat(worker, alert_subject)
        self._sent_at = -math.inf

    def take(self, now: float) -> Heartbeat | None:
        """Returns a heartbeat if one is due. Of the messages of one step, only the first gets it."""
        if now < self._sent_at + LEAST_HEARTBEAT_S:
            return None
        self._sent_at = now
        return self._heartbeat
