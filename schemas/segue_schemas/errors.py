"""Errors, split by the response that they need."""

from typing import Literal

ErrorCode = Literal[
    "invalid_request",
    "unknown_model",
    "not_found",
    "id_conflict",
    "too_large",
    "overloaded",
    "unavailable",
    "deadline_exceeded",
    "engine_error",
    "too_many_crashes",
    "not_resumable",
]

HttpErrorCode = Literal["invalid_api_key", "method_not_allowed"]

MAX_MESSAGE_CHARS = 1000


class RequestError(Exception):
    """One request ends with this code and message. Nothing else is affected."""

    reason: str | None = None
    """Narrows the code down."""
    retry_after_s: int | None = None

    def __init__(self, code: ErrorCode | HttpErrorCode, message: str, param: str | None = None) -> None:
        """`param` is the field at fault."""
        self.code, self.message, self.param = code, _fit_to_send(message), param and _fit_to_send(param)
        super().__init__(f"{code}: {self.message}")


class InvalidField(RequestError):
    """Its message is the field's name, and then the `fault` as the rest of that sentence."""

    def __init__(self, field: str, fault: str) -> None:
        super().__init__("invalid_request", f"`{field}` {fault}", field)

    @staticmethod
    def because(field: str, cause: str) -> RequestError:
        """For a cause that is a sentence of its own."""
        return RequestError("invalid_request", f"`{field}`: {cause}", field)


class ContextOverflow(RequestError):
    """Clients know it by its words, and shorten their history."""

    reason = "context_length_exceeded"

    def __init__(self, need: str, context_length: int, param: str) -> None:
        limit = f"this model's maximum context length is {context_length} tokens"
        message = f"{limit}: {need}, but the model's context holds {context_length}"
        super().__init__("invalid_request", message, param)


class NoRoom(RequestError):
    """A store cannot take what a caller wants to put there."""

    size = 0
    """How many bytes that was, if the quota refused them."""


class SetupError(Exception):
    """The process cannot start as configured. The message says what to change."""


class Unavailable(Exception):
    """A call over NATS failed or went unanswered. A write may still have happened: retry, or read."""


class NoResponders(Unavailable):
    """The server knows of no subscriber for the subject."""


class StoreFull(Unavailable):
    """JetStream refused a write for lack of room."""


class OverLimit(Unavailable):
    """A setting of the server or the account is in the way, so trying again will not help."""


class Conflict(Exception):
    """A conditional write lost to another write. Read, then decide."""


class UnknownFormat(Exception):
    """A stored record comes from a later release than this one."""


def _fit_to_send(text: str) -> str:
    """Errors quote names and values that users chose, so they are cut and made encodable."""
    return text[:MAX_MESSAGE_CHARS].encode(errors="replace").decode()
