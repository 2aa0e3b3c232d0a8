"""What an answer has gained.

One type carries it from the engine's tokens to every API's encoder and to the client. Journal entries, frames and a
router's columns are only its encodings, so a new part of an answer is a field here and one in each of those.
"""

from typing import Literal

from msgspec import Struct

from segue_schemas.errors import RequestError

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int


class ErrorInfo(Struct, frozen=True):
    code: str
    message: str

    @classmethod
    def of(cls, error: RequestError) -> "ErrorInfo":
        return cls(error.code, error.message)


class Delta(Struct, frozen=True, gc=False):
    id: str
    offset: int
    """The number of generated tokens before it."""
    end: int
    """The number with it."""
    text: str = ""
    tokens: list[int] | None = None
    """A router is spared them."""
    lengths: list[int] | None = None
    """How many characters of the text each token freed. Only the journal needs them, and only for several tokens."""
    finish_reason: FinishReason | None = None
    """Set on the last only, as are the fields below."""
    usage: Usage | None = None
    migrations: int | None = None
    error: ErrorInfo | None = None


def error_delta(request_id: str, error: RequestError) -> Delta:
    return Delta(request_id, 0, 0, finish_reason="error", error=ErrorInfo.of(error))
