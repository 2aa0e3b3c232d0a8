"""What an API gives the HTTP layer: the bytes for one call's answers, and for errors."""

from collections.abc import Callable
from typing import Protocol

from aiohttp import web

from segue_schemas.delta import Delta, ErrorInfo

ErrorResponse = Callable[[ErrorInfo], web.Response]


class Encoder(Protocol):
    """A call has one request for each choice, and `index` counts those."""

    def event(self, index: int, delta: Delta, *, first: bool) -> bytes: ...

    def template(self, index: int) -> bytes:
        """The event for a delta of nothing but text, with `%b` for that text as a JSON string."""

    def summary_event(self, endings: list[Delta]) -> bytes:
        """What follows the last choice's end. It may be empty."""

    def end_event(self) -> bytes: ...

    def error_event(self, error: ErrorInfo) -> bytes: ...

    def whole(self, answers: list[list[Delta]]) -> bytes: ...

    def error_response(self, error: ErrorInfo) -> web.Response: ...
