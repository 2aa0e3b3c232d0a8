"""Anthropic's messages, events and errors."""

import re

from aiohttp import web

from segue_router.apis.blocks import Block, BlockEncoder
from segue_router.apis.replies import Json, encode, refusal, revision_fields, status_of
from segue_router.apis.tools import as_object
from segue_schemas.delta import Delta, ErrorInfo, Usage
from segue_schemas.errors import ContextOverflow
from segue_schemas.request import Request

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_LENGTHS = re.compile(r"maximum context length is (?P<most>\d+) tokens: the prompt has (?P<has>\d+) tokens")


def error_response(error: ErrorInfo) -> web.Response:
    return refusal(error, _error_body(error))


class MessageEncoder(BlockEncoder):
    error_response = staticmethod(error_response)

    def __init__(self, request: Request, after: int, *, ids: bool) -> None:
        super().__init__(after, ids=ids)
        self._head = {"id": request.id, "type": "message", "role": "assistant", "model": request.model}
        self._max_tokens = request.max_tokens or 0
        self.prompt_tokens = 0

    def keep_alive(self) -> bytes:
        return b'event: ping\ndata: {"type": "ping"}\n\n'

    def event(self, index: int, delta: Delta) -> bytes:
        if delta.usage:
            self.prompt_tokens = delta.usage.prompt_tokens
        return super().event(index, delta)

    def tail(self) -> bytes:
        self._emit("message_delta", {"delta": self._stop(), **self._totals()})
        self._emit("message_stop", {})
        return self._take()

    def error_event(self, error: ErrorInfo) -> bytes:
        return b"event: error\ndata: %b\n\n" % _error_body(error)

    def body(self) -> Json:
        content = [self._content(block, block.text) for block in self._blocks]
        return {**self._head, "content": content, **self._stop(), **self._totals()}

    def _totals(self) -> Json:
        """How much of the prompt was cached is known only with the ending."""
        ending = self._ending
        usage, cached = (ending and ending.usage) or Usage(self.prompt_tokens, 0), ending.cached_tokens if ending else 0
        counts = {"input_tokens": usage.prompt_tokens - cached, "cache_read_input_tokens": cached}
        counts |= {"cache_creation_input_tokens": 0, "output_tokens": usage.completion_tokens}
        return {"usage": counts, **revision_fields([ending])}

    def _begin(self) -> None:
        self._emit("message_start", {"message": self.body()})

    def _open(self, block: Block) -> None:
        self._emit("content_block_start", {"index": block.index, "content_block": self._content(block, "")})

    def _grow(self, block: Block, text: str) -> None:
        kind, field = _DELTAS[block.first.type]
        self._emit("content_block_delta", {"index": block.index, "delta": {"type": kind, field: text}})

    def _close(self, block: Block) -> None:
        if block.first.type == "reasoning":
            signature = {"type": "signature_delta", "signature": self._head["id"]}
            self._emit("content_block_delta", {"index": block.index, "delta": signature})
        self._emit("content_block_stop", {"index": block.index})

    def _content(self, block: Block, text: str) -> Json:
        part = block.first
        if part.type == "content":
            return {"type": "text", "text": text}
        if part.type == "reasoning":  # Nothing checks a signature, but clients drop a thought that has none.
            return {"type": "thinking", "thinking": text, "signature": text and self._head["id"]}
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": as_object(text)}

    def _stop(self) -> Json:
        ending = self._ending
        reason = ending and _REASONS.get(ending.finish_reason or "", ending.finish_reason)
        if ending and reason == "max_tokens" and ending.usage and ending.usage.completion_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        stop = ending.stop if ending and reason == "end_turn" else None
        return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}


def _error_body(error: ErrorInfo) -> bytes:
    message = error.message
    if error.reason == ContextOverflow.reason:  # From these words Claude Code reads how much it must shed.
        lengths = f"{found['has']} tokens > {found['most']} maximum: " if (found := _LENGTHS.search(message)) else ""
        message = f"prompt is too long: {lengths}{message}"
    kind = _ERROR_TYPES.get(status_of(error), "invalid_request_error")
    return encode({"type": "error", "error": {"type": kind, "message": message}})
