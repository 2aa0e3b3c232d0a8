"""Tells a worker's watcher when that worker's next step is late. It is a hint, which the watcher checks."""

import asyncio
import math
from dataclasses import dataclass

from segue_fleet.nats.bus import Bus
from segue_schemas.frames import LEAST_BEAT_S, MOST_BEAT_S, Beat
from segue_schemas.subjects import is_printable

_LATE = 1.2
"""A beat is late after so many times the usual gap."""
_SHORTER, _LONGER = 0.97, 1.15
"""How far one beat moves the usual gap. So it stays near the longest of the latest, but one stall changes little."""
_REMEMBERED = 4096


@dataclass(slots=True)
class _Rhythm:
    heard_at: float = -math.inf
    gap_s: float = LEAST_BEAT_S
    timer: asyncio.TimerHandle | None = None


class LateBeats:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._loop = asyncio.get_running_loop()
        self._workers: dict[str, _Rhythm] = {}

    def hear(self, beat: Beat) -> None:
        now, rhythm = self._loop.time(), self._workers.get(beat.worker) or self._add(beat.worker)
        if rhythm.timer:
            rhythm.timer.cancel()
        usual_s, gap_s = rhythm.gap_s, min(now - rhythm.heard_at, MOST_BEAT_S)
        rhythm.gap_s = min(max(gap_s, _SHORTER * usual_s), _LONGER * usual_s)
        rhythm.heard_at = now
        rhythm.timer = self._loop.call_later(min(_LATE * rhythm.gap_s, MOST_BEAT_S), self._tell, beat)

    def _add(self, worker: str) -> _Rhythm:
        if len(self._workers) >= _REMEMBERED:
            del self._workers[next(iter(self._workers))]
        return self._workers.setdefault(worker, _Rhythm())

    def _tell(self, beat: Beat) -> None:
        if is_printable(beat.watcher):
            self._bus.publish(beat.watcher, beat.worker.encode())
