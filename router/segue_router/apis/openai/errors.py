"""OpenAI's errors."""

import re

import msgspec
from aiohttp import web

from segue_schemas.delta import ErrorInfo

encode = msgspec.json.Encoder().encode

_STATUS = {
    "invalid_request": 400,
    "invalid_api_key": 401,
    "unknown_model": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "id_conflict": 409,
    "too_large": 413,
    "overloaded": 429,
    "unavailable": 503,
    "deadline_exceeded": 504,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_NO_RETRY = ("id_conflict", "deadline_exceeded", "too_many_crashes")
"""The SDKs would repeat these by themselves, and a poison request would take more workers each time."""
_FIELD = re.compile(r"`([\w.\[\]]+)`")
"""A message names the field at fault first."""


def error_body(error: ErrorInfo) -> bytes:
    status = _STATUS.get(error.code, 500)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    named = _FIELD.search(error.message) if status == 400 else None
    param = error.param or (named and named[1])
    code = error.reason or ("model_not_found" if error.code == "unknown_model" else error.code)
    return encode({"error": {"message": error.message, "type": kind, "param": param, "code": code}})


def error_response(error: ErrorInfo) -> web.Response:
    status = _STATUS.get(error.code, 500)
    response = json_response(error_body(error), status)
    if status in (429, 503):
        response.headers["Retry-After"] = "1"
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if error.code in _NO_RETRY:
        response.headers["X-Should-Retry"] = "false"
    return response


def json_response(body: bytes, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")
