"""The figures of one load on one system."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from benchmarks.answers import Answer
from benchmarks.meter import Window


@dataclass(frozen=True)
class Measurement:
    requests: int
    failures: int
    tokens: float
    """Those that arrived within the window, in answers that passed the check."""
    events: int
    seconds: float
    cpu_s: dict[str, float]
    client_cpu_s: float
    peak_bytes: int
    most_streaming: int
    """The most answers that were between their first and last token at one time."""
    first_token_ms: float
    first_token_p99_ms: float
    gap_p99_ms: float
    longest_gap_ms: float

    @property
    def total_cpu_s(self) -> float:
        return sum(self.cpu_s.values())

    @property
    def us_per_token(self) -> float:
        return ratio(1e6 * self.total_cpu_s, self.tokens)

    @property
    def tokens_per_cpu_s(self) -> float:
        return ratio(self.tokens, self.total_cpu_s)

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds

    @property
    def tokens_per_event(self) -> float:
        return ratio(self.tokens, self.events)

    def us_per_token_in(self, role: str) -> float:
        """`role` is the start of a process's name."""
        return ratio(1e6 * sum(cpu_s for name, cpu_s in self.cpu_s.items() if name.startswith(role)), self.tokens)


def summarize(right: Sequence[Answer], requests: int, window: Window) -> Measurement:
    tokens, events = 0.0, 0
    gaps: list[float] = []
    spoken = [answer for answer in right if answer.times]
    for answer in spoken:
        first, last = bisect_left(answer.times, window.start), bisect_right(answer.times, window.end)
        events += last - first
        # Events do not say how many tokens they hold, so an answer that the window cuts is counted in proportion.
        tokens += answer.question.max_tokens * (last - first) / len(answer.times)
        gaps += (later - earlier for earlier, later in pairwise(answer.times[max(0, first - 1) : last]))
    waits = [answer.times[0] - answer.sent_at for answer in spoken]
    edges = sorted([(answer.times[0], 1) for answer in spoken] + [(answer.times[-1], -1) for answer in spoken])
    return Measurement(
        requests=requests,
        failures=requests - len(right),
        tokens=tokens,
        events=events,
        seconds=window.end - window.start,
        cpu_s=window.cpu_s,
        client_cpu_s=window.client_cpu_s,
        peak_bytes=window.peak_bytes,
        most_streaming=max(accumulate(change for _, change in edges), default=0),
        first_token_ms=1000 * _percentile(waits, 50),
        first_token_p99_ms=1000 * _percentile(waits, 99),
        gap_p99_ms=1000 * _percentile(gaps, 99),
        longest_gap_ms=1000 * max(gaps, default=math.nan),
    )


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


def _percentile(values: list[float], percent: int) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1] if values else math.nan
