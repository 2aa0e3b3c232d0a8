"""HTTP responses as every API makes them."""

from collections.abc import Iterable
from typing import Any

import msgspec
from aiohttp import web

from segue_schemas.delta import Delta, ErrorInfo

Json = dict[str, Any]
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
_NO_RETRY = ("id_conflict", "deadline_exceeded", "too_many_crashes")
"""The SDKs would repeat these by themselves, and a poison request would take more workers each time."""


def status_of(error: ErrorInfo) -> int:
    return _STATUS.get(error.code, 500)


def refusal(error: ErrorInfo, body: bytes) -> web.Response:
    response = json_response(body, status := status_of(error))
    if status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after_s or 1)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if error.code in _NO_RETRY:
        response.headers["X-Should-Retry"] = "false"
    return response


def revision_fields(endings: Iterable[Delta | None]) -> Json:
    """What a body, or the event that ends an answer, says of the weights that made it."""
    ended = [each for each in endings if each and each.finish_reason]
    fields: Json = {"system_fingerprint": ended[0].revision, "pool": ended[0].pool} if ended else {}
    fields["revision_changed"] = any(each.revision_changed for each in ended)
    return {name: value for name, value in fields.items() if value}


def json_response(body: bytes, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")
