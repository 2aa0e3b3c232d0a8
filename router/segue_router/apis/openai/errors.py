"""OpenAI's errors."""

from aiohttp import web

from segue_router.apis.replies import encode, refusal, status_of
from segue_schemas.delta import ErrorInfo
from segue_schemas.errors import ContextOverflow

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_OVERFLOW = ". The request exceeds the context window (context_length_exceeded)"
"""LangChain goes by these words, and not by the code."""


def error_fields(error: ErrorInfo) -> dict[str, str | None]:
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = error.reason or ("model_not_found" if error.code == "unknown_model" else error.code)
    overflow = error.reason == ContextOverflow.reason
    return {"message": error.message + _OVERFLOW * overflow, "type": kind, "param": error.param, "code": code}


def error_body(error: ErrorInfo) -> bytes:
    return encode({"error": error_fields(error)})


def error_response(error: ErrorInfo) -> web.Response:
    return refusal(error, error_body(error))
