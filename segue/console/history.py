"""The last minutes of a fleet, put together from the running totals that its workers give. It does no I/O."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from segue_schemas.activity import Activity, Durations, Move
from segue_schemas.calls import WorkerStatus

PLOTTED_S = 300.0
TRACKED_S = 60.0
_SMOOTHED_S = 5.0
_GAP_S = 10.0
"""After so long without a reading, what the totals have gained says nothing about the present."""
_TRACKS = 8
_SAME_WAVE_S = 3.0
_WAVES_A_CAUSE = 20
"""A limit for each cause keeps routine moves, such as those after a prefill, from pushing out a crash."""
_IDS_A_WAVE = 3


class Point(NamedTuple):
    at: float
    tokens_per_s: float | None = None
    first_token_mean_s: float | None = None
    first_token_p95_s: float | None = None
    inter_token_mean_s: float | None = None
    inter_token_p95_s: float | None = None


class Wave(Struct):
    """Streams that moved between the same two workers, for the same cause and at about the same time."""

    at: float
    source: str
    target: str
    cause: str
    streams: int = 0
    longest_pause_s: float | None = None
    ids: list[str] = []


class Track(Struct):
    worker: str
    state: str
    loads: list[tuple[float, int]]
    """When it was asked, and how many requests it ran."""


@dataclass
class _Worker:
    state: str = "gone"
    activity: Activity | None = None
    heard_at: float = 0.0
    last_move: int = 0
    loads: deque[tuple[float, int]] = field(default_factory=deque)


@dataclass
class _Latency:
    """What all workers have observed in the last few seconds."""

    gains: deque[tuple[float, Counter[float], float]] = field(default_factory=deque)

    def add(self, at: float, pairs: list[tuple[Durations, Durations]]) -> None:
        counts = Counter[float]()
        for before, after in pairs:
            counts.update({bound: count - before.counts.get(bound, 0) for bound, count in after.counts.items()})
        self.gains.append((at, counts, sum(after.total_s - before.total_s for before, after in pairs)))
        while self.gains[0][0] <= at - _SMOOTHED_S:
            self.gains.popleft()

    def mean_and_p95(self) -> tuple[float | None, float | None]:
        """The percentile is interpolated within its bucket, as Prometheus does."""
        counts = Counter[float]()
        for _, gain, _ in self.gains:
            counts.update(gain)
        if not (total := counts.total()):
            return None, None
        rank, lower = 0.95 * total, 0.0
        for upper, count in sorted(counts.items()):
            if count >= rank:
                lower += (upper - lower) * rank / count if upper < math.inf else 0.0
                break
            rank, lower = rank - count, upper
        return round(sum(each for _, _, each in self.gains) / total, 5), round(lower, 5)


_NOTHING = Activity(0, Durations(), Durations(), [])


class History:
    def __init__(self) -> None:
        self.points: deque[Point] = deque()
        self._workers: dict[str, _Worker] = {}
        self._waves: dict[str, list[Wave]] = {}
        self._first_token, self._inter_token = _Latency(), _Latency()
        self._rates: list[tuple[float, float]] = []

    def last_move(self, worker: str) -> int:
        return self._workers[worker].last_move if worker in self._workers else 0

    def add(self, at: float, statuses: Sequence[WorkerStatus]) -> None:
        if self.points and at <= self.points[-1].at:  # The clock has been set back.
            self.points.clear()
        since = self.points[-1].at if self.points else -math.inf
        for worker in self._workers.values():
            worker.state = "gone"
        pairs = [pair for status in statuses if (pair := self._note(at, since, status))]
        self._first_token.add(at, [(before.first_token, after.first_token) for before, after, _ in pairs])
        self._inter_token.add(at, [(before.inter_token, after.inter_token) for before, after, _ in pairs])
        rate = sum((after.generated_tokens - before.generated_tokens) / span_s for before, after, span_s in pairs)
        latencies = *self._first_token.mean_and_p95(), *self._inter_token.mean_and_p95()
        if at - since < _GAP_S:
            # A worker that dies takes its last count along. Unsmoothed, that would look like a stall.
            self._rates = [*(each for each in self._rates if at - _SMOOTHED_S < each[0] < at), (at, rate)]
            self.points.append(Point(at, round(fmean(each for _, each in self._rates), 1), *latencies))
        else:
            self.points.append(Point(at))
        self._forget(at)

    def hear(self, worker: str, move: Move) -> None:
        """Takes a move that was announced. After one was lost, the worker's next answer has that and all later ones."""
        if move.number == self.last_move(worker) + 1:
            self._note_move(worker, move)

    def waves(self) -> list[Wave]:
        """The newest first."""
        return sorted(chain(*self._waves.values()), key=lambda each: -each.at)

    def tracks(self, now: float) -> list[Track]:
        """Those of the workers that streams have just left or reached, and then of the first others."""
        moved = chain(*((each.source, each.target) for each in self.waves() if each.at > now - TRACKED_S))
        live = (name for name, each in self._workers.items() if each.state != "gone")
        chosen = list(dict.fromkeys(chain(moved, live)))[:_TRACKS]
        unseen = [Track(name, "gone", []) for name in chosen if name not in self._workers]
        return unseen + [
            Track(name, each.state, [*each.loads]) for name, each in self._workers.items() if name in chosen
        ]

    def _note(self, at: float, since: float, status: WorkerStatus) -> tuple[Activity, Activity, float] | None:
        """Gives a worker's totals before and now, with the time between them."""
        worker = self._workers.setdefault(status.info.id, _Worker())
        worker.state = status.state
        if status.state != "silent":
            worker.loads.append((at, status.running))
        if (activity := status.activity) is None:
            return None
        for move in activity.moves:
            if move.number > worker.last_move:
                self._note_move(status.info.id, move)
        before, heard_at = worker.activity, worker.heard_at
        if before is None and status.info.loaded_at > since - _GAP_S:  # It is new, so all that it has done is news.
            before, heard_at = _NOTHING, since
        worker.activity, worker.heard_at = activity, at
        return (before, activity, at - heard_at) if before and 0 < at - heard_at < _GAP_S else None

    def _note_move(self, target: str, move: Move) -> None:
        self._workers.setdefault(target, _Worker()).last_move = move.number
        waves = self._waves.setdefault(move.cause, [])
        alike = (each for each in waves if (each.source, each.target) == (move.source, target))
        wave = next((each for each in alike if abs(move.at - each.at) < _SAME_WAVE_S), None)
        if wave is None:
            waves.append(wave := Wave(move.at, move.source, target, move.cause))
            waves[:] = sorted(waves, key=lambda each: each.at)[-_WAVES_A_CAUSE:]
        wave.streams += 1
        if move.pause_s is not None:
            wave.longest_pause_s = max(wave.longest_pause_s or 0.0, round(move.pause_s, 4))
        if len(wave.ids) < _IDS_A_WAVE:
            wave.ids.append(move.id)

    def _forget(self, now: float) -> None:
        while self.points[0].at < now - PLOTTED_S:
            self.points.popleft()
        for name, worker in list(self._workers.items()):
            while worker.loads and worker.loads[0][0] < now - TRACKED_S:
                worker.loads.popleft()
            if worker.state == "gone" and not worker.loads:
                del self._workers[name]
