"""What workers and routers tell `segue status` and the console about themselves. None of it is stored."""

from msgspec import Struct


class Move(Struct, frozen=True):
    """A request has made its first token on a new worker."""

    number: int
    """Counts the moves to that worker, from 1."""
    id: str
    source: str
    cause: str
    at: float
    pause_s: float | None
    """None if the request had made no token before."""


class Durations(Struct, frozen=True):
    """A histogram of all that a worker has observed since it started."""

    counts: dict[float, int] = {}
    """By each bucket's upper bound, in order. They are not cumulative."""
    total_s: float = 0.0


class Activity(Struct, frozen=True):
    generated_tokens: int
    first_token: Durations
    inter_token: Durations
    moves: list[Move]


class RouterStatus(Struct, frozen=True):
    host: str
    pid: int
    port: int
    state: str
    calls: int
    """The HTTP calls that it is answering."""
