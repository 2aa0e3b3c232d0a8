"""Alerts the worker that monitors another when that one's heartbeat is late. It is a hint, which the monitor checks."""

import asyncio
import math
from dataclasses import dataclass

from segue_fleet.nats.bus import Bus
from segue_schemas.frames import LEAST_HEARTBEAT_S, MOST_HEARTBEAT_S, Heartbeat
from segue_schemas.subjects import is_printable

_LATE = 1.2
"""A heartbeat is late after so many times the usual gap."""
_SHORTER, _LONGER = 0.97, 1.15
"""How far one heartbeat moves the usual gap. It stays near the longest recent gap, and one stall counts little."""
_REMEMBERED = 4096


@dataclass(slots=True)
class _Timing:
    heard_at: float = -math.inf
    gap_s: float = LEAST_HEARTBEAT_S
    timer: asyncio.TimerHandle | None = None


class HeartbeatTimers:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._loop = asyncio.get_running_loop()
        self._workers: dict[str, _Timing] = {}

    def hear(self, heartbeat: Heartbeat) -> None:
        now, timing = self._loop.time(), self._workers.get(heartbeat.worker) or self._add(heartbeat.worker)
        if timing.timer:
            timing.timer.cancel()
        usual_s, gap_s = timing.gap_s, min(now - timing.heard_at, MOST_HEARTBEAT_S)
        timing.gap_s = min(max(gap_s, _SHORTER * usual_s), _LONGER * usual_s)
        timing.heard_at = now
        timing.timer = self._loop.call_later(min(_LATE * timing.gap_s, MOST_HEARTBEAT_S), self._alert, heartbeat)

    def _add(self, worker: str) -> _Timing:
        if len(self._workers) >= _REMEMBERED:
            del self._workers[next(iter(self._workers))]
        return self._workers.setdefault(worker, _Timing())

    def _alert(self, heartbeat: Heartbeat) -> None:
        if is_printable(heartbeat.alert_subject):
            self._bus.publish(heartbeat.alert_subject, heartbeat.worker.encode())
