"""Keeps a fault that one request brings out from ending the process that serves all the others."""

import logging
import traceback
from asyncio import CancelledError
from types import TracebackType

from segue_schemas.errors import Conflict, RequestError, Unavailable, UnknownFormat

log = logging.getLogger(__name__)

_EXPECTED = (RequestError, Unavailable, Conflict, UnknownFormat)
_NO_FAULT = (CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)


class FailingAlone:
    """Turns an unexpected exception into a `RequestError`. That includes a Rust library's panic, which is no Exception.

    An exception's message may quote the prompt, so only its type and its stack are logged.
    """

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, stack: TracebackType | None) -> None:
        if not (error is None or isinstance(error, _EXPECTED + _NO_FAULT)):
            raise self.error_for(error) from None

    def error_for(self, error: BaseException) -> RequestError:
        """For a hot path, where a `try` costs nothing and a `with` does. It raises what is no fault again."""
        if isinstance(error, _NO_FAULT):
            raise error
        cause, stack = f"{self._doing} failed with {type(error).__name__}", traceback.format_tb(error.__traceback__)
        log.error("%s, which ends that request\n%s", cause, "".join(stack).rstrip())
        return RequestError("engine_error", f"{cause}: the worker's log says where")
