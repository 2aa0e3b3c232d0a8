"""OpenAI's response bodies, stream events and errors."""

import re
import time
from typing import Any

import msgspec
from aiohttp import web

from segue_schemas.delta import Delta, ErrorInfo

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
_PARAM = re.compile(r"at `\$\.([^`]+)`|`([\w.]+)`")
_TEXT = "\0"


def error_body(error: ErrorInfo) -> bytes:
    status = _STATUS.get(error.code, 500)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    named = _PARAM.findall(error.message) if status == 400 else []
    param = next((path for path, _ in named if path), named[0][1] if named else None)
    code = "model_not_found" if error.code == "unknown_model" else error.code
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


def json_response(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")


class OpenAiEncoder:
    """The shapes of one call's responses."""

    error_response = staticmethod(error_response)

    def __init__(self, call_id: str, model: str, n: int, *, chat: bool, usage: bool) -> None:
        self._with_usage = usage
        self._chat = chat
        self._n = n
        kind = "chat.completion.chunk" if chat else "text_completion"
        self._head = {"id": call_id, "object": kind, "created": int(time.time()), "model": model}

    def event(self, index: int, delta: Delta, *, first: bool) -> bytes:
        role = {"role": "assistant"} if first else {}
        content = {"delta": {**role, "content": delta.text}} if self._chat else {"text": delta.text}
        choice = {"index": index, **content, "logprobs": None, "finish_reason": delta.finish_reason}
        return b"data: %b\n\n" % encode({**self._head, "choices": [choice]})

    def template(self, index: int) -> bytes:
        before, _, after = self.event(index, Delta("", 0, 0, _TEXT), first=False).rpartition(encode(_TEXT))
        return before.replace(b"%", b"%%") + b"%b" + after

    def end_event(self) -> bytes:
        return b"data: [DONE]\n\n"

    def error_event(self, error: ErrorInfo) -> bytes:
        return b"event: error\ndata: %b\n\n" % error_body(error)

    def summary_event(self, endings: list[Delta]) -> bytes:
        if not self._with_usage:
            return b""
        return b"data: %b\n\n" % encode({**self._head, "choices": [], "usage": self._usage(endings)})

    def whole(self, answers: list[list[Delta]]) -> bytes:
        choices, endings = [], [deltas[-1] for deltas in answers]
        for index, (deltas, ending) in enumerate(zip(answers, endings, strict=True)):
            text = "".join([delta.text for delta in deltas])
            content: dict[str, Any] = (
                {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
            )
            choices.append({"index": index, **content, "logprobs": None, "finish_reason": ending.finish_reason})
        kind = "chat.completion" if self._chat else "text_completion"
        return encode({**self._head, "object": kind, "choices": choices, "usage": self._usage(endings)})

    def _usage(self, endings: list[Delta]) -> dict[str, int]:
        prompt = sum(each.usage.prompt_tokens for each in endings[:: self._n] if each.usage)
        completion = sum(each.usage.completion_tokens for each in endings if each.usage)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
