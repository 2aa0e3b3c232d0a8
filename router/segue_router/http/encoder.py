"""What an API gives the HTTP layer: a call's requests, and the bytes for their answers and for errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from aiohttp import web

from segue_router.queueing.packing import later_choices
from segue_router.streaming.subscription import Template
from segue_schemas.delta import Delta, ErrorInfo
from segue_schemas.request import Request

ErrorResponse = Callable[[ErrorInfo], web.Response]
Receiver = Callable[[Delta], None]


class Encoder(Protocol):
    """It serves one call, which has one request for each choice. `index` counts those."""

    size: int
    """The memory that it needs for what it keeps of the request and of the deltas so far, and for its last events."""

    @property
    def offsets(self) -> Sequence[int]:
        """For each choice, the token from which it wants deltas."""

    def opening(self) -> bytes:
        """Events that need not wait for the first delta. With any, a refusal can no longer be an HTTP status."""

    def keep_alive(self) -> bytes:
        """An event for a stream that is silent, if clients of the API would not count a comment."""

    def event(self, index: int, delta: Delta) -> bytes:
        """The events for a delta, if any."""

    def template(self, index: int, meaning: int | None) -> Template | None:
        """The event for deltas that are only text with that meaning, if it need not see those."""

    async def settle(self) -> None:
        """Awaited when it has seen every ending, and before the client learns of the last."""

    def tail(self) -> bytes:
        """What follows the last choice's end."""

    def error_event(self, error: ErrorInfo) -> bytes: ...

    def whole(self, answers: list[list[Delta]]) -> bytes:
        """In place of all the events. It may be called on another thread."""

    def error_response(self, error: ErrorInfo) -> web.Response: ...


@dataclass(frozen=True, slots=True)
class Call:
    """A body, translated and checked."""

    id: str
    requests: list[Request]
    """Only their outlines are left once they are queued."""
    encoder: Encoder
    stream: bool
    size: int
    """Roughly how many bytes a request has."""
    headers: dict[str, str] = field(default_factory=dict)
    intercept: Callable[[Receiver], Receiver] | None = None
    """Stands between the deltas and the response."""
    _later: set[str | None] = field(init=False)

    def __post_init__(self) -> None:
        """Outlines no longer show which requests share a prompt."""
        object.__setattr__(self, "_later", later_choices(self.requests))

    def prompts_in(self, endings: Sequence[Delta]) -> tuple[int, int]:
        """The prompt tokens of the requests that have ended, and the cached ones. Choices count their prompt once."""
        later = self._later
        firsts = [
            (each.usage.prompt_tokens, each.cached_tokens) for each in endings if each.usage and each.id not in later
        ]
        return sum(prompt for prompt, _ in firsts), sum(cached for _, cached in firsts)
