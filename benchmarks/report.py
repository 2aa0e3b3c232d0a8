"""What a scenario found, and how that reads as Markdown."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from benchmarks.bench import Rounds
from benchmarks.measurement import Measurement, ratio

Figure = Callable[[Measurement], float]


@dataclass(frozen=True)
class Target:
    what: str
    wanted: str
    measured: float
    met: bool

    @classmethod
    def at_least(cls, what: str, measured: float, floor: float) -> Self:
        return cls(what, f"at least {floor:g}", measured, measured >= floor)

    @classmethod
    def at_most(cls, what: str, measured: float, ceiling: float) -> Self:
        return cls(what, f"at most {ceiling:g}", measured, measured <= ceiling)


@dataclass(frozen=True)
class Table:
    head: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.head, ["---"] * len(self.head), *self.rows]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


@dataclass
class Section:
    title: str
    method: str
    tables: list[Table]
    targets: list[Target] = field(default_factory=list)
    measurements: Rounds = field(default_factory=dict)

    def markdown(self) -> str:
        tables = [*self.tables, _target_table(self.targets)] if self.targets else self.tables
        return "\n\n".join([f"## {self.title}", self.method, *(table.markdown() for table in tables)])


def _target_table(targets: Sequence[Target]) -> Table:
    rows = [[each.what, each.wanted, number(each.measured), "met" if each.met else "**missed**"] for each in targets]
    return Table(["Target", "Wanted", "Measured", "Result"], rows)


def number(value: float) -> str:
    """At least three significant digits."""
    if math.isnan(value):
        return "none"
    return f"{value:,.{0 if isinstance(value, int) or not value or value >= 100 else 1 if value >= 10 else 2}f}"


def median(runs: Sequence[Measurement], figure: Figure) -> float:
    values = [figure(run) for run in runs]
    return math.nan if any(map(math.isnan, values)) else statistics.median(values)


def median_ratio(runs: Sequence[Measurement], others: Sequence[Measurement], figure: Figure) -> float:
    return ratio(median(runs, figure), median(others, figure))


def spread(runs: Sequence[Measurement], figure: Figure) -> str:
    """The median, and the range if the runs differ."""
    low, high = (number(pick(map(figure, runs))) for pick in (min, max))
    return number(median(runs, figure)) + (f" ({low} to {high})" if low != high else "")


def comparison(rounds: Rounds, figures: dict[str, Figure]) -> Table:
    """A column for each system, then the first one's ratio to each of the others."""
    first, *others = rounds
    rows = []
    for label, figure in figures.items():
        ratios = (median_ratio(rounds[first], rounds[other], figure) for other in others)
        cells = ["" if math.isnan(each) else number(each) for each in ratios]
        rows.append([label, *(spread(runs, figure) for runs in rounds.values()), *cells])
    return Table(["", *rounds, *(f"{first} / {other}" for other in others)], rows)


CPU_FIGURES: dict[str, Figure] = {
    "CPU a token, µs": lambda run: run.us_per_token,
    "… in the router or frontend": lambda run: run.us_per_token_in("router"),
    "… in worker 1": lambda run: run.us_per_token_in("worker-1"),
    "… in worker 2": lambda run: run.us_per_token_in("worker-2"),
    "… in nats-server": lambda run: run.us_per_token_in("nats"),
}
LOAD_FIGURES: dict[str, Figure] = {
    "Tokens an event": lambda run: run.tokens_per_event,
    "Tokens a second": lambda run: run.tokens_per_s,
    "Most answers streaming at once": lambda run: run.most_streaming,
    "Load client, % of a core": lambda run: 100 * run.client_cpu_s / run.seconds,
    "Failed requests": lambda run: run.failures,
}
