"""What an answer has gained.

One type carries it to every API's encoder and to the client. Journal entries, frames and a router's columns are only
its encodings, so a new part of an answer is a field here and one in each of those.
"""

from typing import Literal, cast

from msgspec import Struct

from segue_schemas.errors import ErrorCode, RequestError

FinishReason = Literal["stop", "length", "tool_calls", "cancelled", "error"]
_TOKEN_BYTES = 64
_SCORED_TOKEN_BYTES = 1024
_EMBEDDING_GROWTH = 6


class Usage(Struct, frozen=True, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
    """They are among the `completion_tokens`."""


class ErrorInfo(Struct, frozen=True, omit_defaults=True):
    code: str
    message: str
    reason: str | None = None
    """Narrows the code down."""
    param: str | None = None
    """The field at fault."""
    retry_after_s: int | None = None

    @classmethod
    def of(cls, error: RequestError) -> "ErrorInfo":
        return cls(error.code, error.message, error.reason, error.param, error.retry_after_s)

    def as_exception(self) -> RequestError:
        error = RequestError(cast(ErrorCode, self.code), self.message, self.param)
        error.reason, error.retry_after_s = self.reason, self.retry_after_s
        return error


class Part(Struct, frozen=True, omit_defaults=True, gc=False):
    """Some more of an answer's content, of its reasoning, or of the arguments of one of its calls."""

    type: Literal["content", "reasoning", "tool_call"]
    text: str
    index: int | None = None
    """Counts an answer's calls from 0."""
    id: str | None = None
    name: str | None = None
    """These two come with a call's first part only."""


class Logprob(Struct, frozen=True, omit_defaults=True, gc=False):
    id: int
    token: str
    logprob: float | None
    """None for the first token of an echoed prompt."""
    bytes: list[int] | None = None
    """Only for a token that holds part of a character."""
    top: "list[Logprob] | None" = None
    """The likeliest tokens at this position, the likeliest first."""
    text_offset: int | None = None
    """How many characters of text came before this token."""


class Delta(Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    offset: int
    """The number of tokens before it."""
    end: int
    """The number with it."""
    text: str = ""
    """As the model wrote it, with the markers of thoughts and calls."""
    tokens: list[int] | None = None
    """A router is spared them."""
    parts: list[Part] | None = None
    """What the text means. None: all of it is content."""
    logprobs: list[Logprob] | None = None
    """One for each token, if they were asked for."""
    finish_reason: FinishReason | None = None
    """Set on the last only, as are the fields below."""
    usage: Usage | None = None
    migrations: int | None = None
    error: ErrorInfo | None = None
    stop: str | None = None
    """The stop string that ended the answer."""
    cached_tokens: int = 0
    """Those of the prompt that were in a prefix cache. Unlike the usage, this depends on where the request ran."""
    revision_changed: bool = False
    """The answer went on under other weights."""
    pool: str | None = None
    revision: str | None = None
    """These two are of the last worker that ran the request, if any did."""
    embeddings: list[bytes | list[float]] | None = None
    scores: list[float] | None = None
    """Any delta of a request for these has one for each input, and its `offset` and `end` then count inputs."""


def error_delta(request_id: str, error: RequestError) -> Delta:
    return Delta(request_id, 0, 0, finish_reason="error", error=ErrorInfo.of(error))


def size_of(deltas: list[Delta]) -> int:
    """Roughly how many bytes an answer takes, for the choice of a thread."""
    if deltas and (embeddings := deltas[0].embeddings):
        return deltas[-1].end * len(embeddings[0]) * _EMBEDDING_GROWTH
    return (deltas[-1].end if deltas else 0) * (_SCORED_TOKEN_BYTES if deltas and deltas[0].logprobs else _TOKEN_BYTES)
