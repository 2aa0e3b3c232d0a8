"""Lets Codex compact a conversation that has overflowed.

Codex compacts only when a response's `total_tokens` nears the context window that it assumes, which for a model that it
does not know is 272,000 tokens. An overflow error ends its turn, and every later turn too. So such a turn gets an empty
response that says that the context is full and that the turn goes on. Codex then compacts, and asks again.
"""

from contextlib import suppress

from aiohttp import web

from segue_router.apis.replies import Json
from segue_router.apis.responses.wire import ResponseEncoder
from segue_schemas.decoding import decode
from segue_schemas.delta import ErrorInfo
from segue_schemas.errors import ContextOverflow, RequestError
from segue_schemas.request import Request

_TURN_HEADER = "X-Codex-Turn-Metadata"
_FULL = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 100_000_000}
"""Nothing was used, and the total is above any window."""


def can_compact(http: web.Request, request: Request) -> bool:
    """Codex's request for a summary needs the error, as it then drops its oldest items.

    Compaction removes all of the assistant's messages. With none, it would not help, and Codex would try for ever.
    """
    if _TURN_HEADER in http.headers:
        with suppress(RequestError):
            turn = decode(http.headers[_TURN_HEADER].encode(errors="replace"), Json).get("request_kind") == "turn"
            return turn and any(message.role == "assistant" for message in request.messages or ())
    return False


class CompactingEncoder(ResponseEncoder):
    def error_response(self, error: ErrorInfo) -> web.Response:
        if error.reason != ContextOverflow.reason:
            return super().error_response(error)
        return web.Response(body=self.error_event(error), content_type="text/event-stream")

    def error_event(self, error: ErrorInfo) -> bytes:
        if error.reason != ContextOverflow.reason:
            return super().error_event(error)
        self._announce()
        full = self.body() | {"status": "completed", "end_turn": False, "usage": _FULL}
        self._emit("response.completed", {"response": full})
        return self._take()
