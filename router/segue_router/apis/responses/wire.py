"""A response's body and its events."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

import msgspec
from aiohttp import web
from msgspec import Raw
from msgspec.structs import replace

from segue_fleet.budget import current_lease
from segue_fleet.tasks import off_loop
from segue_router.apis.blocks import REPEATS, Block, BlockEncoder
from segue_router.apis.openai.errors import error_fields, error_response
from segue_router.apis.replies import Json, encode, revision_fields
from segue_router.apis.responses.items import call_item, item_id, thought_item
from segue_router.apis.responses.scores import ContentScores
from segue_schemas.delta import Delta, ErrorInfo
from segue_schemas.errors import RequestError
from segue_schemas.stored import ResponseHead

Unfinished = Literal["queued", "in_progress"]
_STATUS = {"stop": "completed", "tool_calls": "completed", "length": "incomplete", "error": "failed"}
_DECODED_WEIGHT = 10
_decode_delta = msgspec.json.Decoder(Delta).decode
_EVENTS = {"message": "output_text", "reasoning": "reasoning_text", "function_call": "function_call_arguments"}
"""By the type of an item that grows. The input of any other call can be read only from its whole arguments."""


class ResponseEncoder(BlockEncoder):
    def __init__(self, given: ResponseHead, after: int = -1, *, ids: bool = False, at_once: bool = False) -> None:
        """`at_once`: its first events do not wait for a worker."""
        super().__init__(after, ids=ids)
        self._given = given
        self.size = REPEATS * len(given.settings)
        self._settings = msgspec.json.decode(given.settings, type=dict[str, Raw])
        self._at_once = at_once or given.background
        self._announced = self.settled = False
        self._kind = ""
        """The type of the item that is open."""
        self._kept = bytearray()
        """The deltas as lines of JSON, which take a fifth of the memory."""
        self._content_scores = ContentScores()
        self.status: Unfinished = "queued" if given.background else "in_progress"
        self.keep: Callable[[list[Delta]], Awaitable[None]] | None = None

    def opening(self) -> bytes:
        if self._at_once:
            self._announce()
        return self._take()

    def keep_alive(self) -> bytes:
        """Codex sends its request again after five minutes with no event. This one takes no number of its own."""
        self._announce()
        fields = {"type": "keepalive", "sequence_number": max(self._number - 1, self._after)}
        return self._take() or b"event: keepalive\ndata: %b\n\n" % encode(fields)

    def event(self, index: int, delta: Delta) -> bytes:
        if self.keep:
            self._kept += (line := encode(replace(delta, id="", tokens=None)) + b"\n")
            self.size += len(line)
        if (before := self._content_scores.size) or delta.logprobs:
            self._content_scores.add(delta)
            self.size += REPEATS * (self._content_scores.size - before)
        return super().event(index, delta)

    async def settle(self) -> None:
        if self.keep:
            with suppress(RequestError), current_lease().another() as lease:  # Else its claim still has the answer.
                await lease.reserve(_DECODED_WEIGHT * len(self._kept))
                await self.keep(await off_loop(len(self._kept), _decoded, self._kept))
        self.settled = True

    def tail(self) -> bytes:
        body = self.body()
        self._emit(f"response.{'incomplete' if body['status'] == 'cancelled' else body['status']}", {"response": body})
        return self._take()

    def error_response(self, error: ErrorInfo) -> web.Response:
        return error_response(error)

    def error_event(self, error: ErrorInfo) -> bytes:
        if error.code == "unavailable":  # The response may well go on, so this has no place among its events.
            fields = error_fields(error)
            return b"event: error\ndata: %b\n\n" % encode({**fields, "type": "error", "error": fields})
        return self.event(0, Delta("", 0, 0, finish_reason="error", error=error)) + self.tail()

    def body(self) -> Json:
        ending, given = self._ending, self._given
        status = _STATUS.get(ending.finish_reason or "", ending.finish_reason) if ending else self.status
        return {
            "id": given.id,
            "object": "response",
            "created_at": given.created_at,
            "status": status,
            "error": _error(ending.error) if ending and ending.error else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block, block.text) for block in self._blocks],
            "usage": _usage(ending) if ending else None,
            **self._settings,
            **revision_fields([ending]),
        }

    def _announce(self) -> None:
        if not self._announced:
            self._announced = True
            for kind in ("created", "queued") if self._given.background else ("created",):
                self._emit(f"response.{kind}", {"response": self.body()})

    def _begin(self) -> None:
        self._announce()
        self.status = "in_progress"
        self._emit("response.in_progress", {"response": self.body()})

    def _open(self, block: Block) -> None:
        item = self._item(block, "")
        item["status"], self._kind = "in_progress", item["type"]
        part = item["content"].pop() if "content" in item else None
        self._emit("response.output_item.added", {"output_index": block.index, "item": item})
        if part:
            self._emit("response.content_part.added", self._place(block) | {"part": part})

    def _grow(self, block: Block, text: str) -> None:
        scores = self._content_scores.take(block.first.type, text) if self._content_scores.size else []
        block.logprobs += scores
        if event := _EVENTS.get(self._kind):
            self._emit(f"response.{event}.delta", self._place(block) | {"delta": text} | _scores(block, scores))

    def _close(self, block: Block) -> None:
        text, place = block.text, self._place(block)
        item = self._item(block, text)
        if event := _EVENTS.get(self._kind):
            said = {"text": text} if "content" in item else {"name": item["name"], "arguments": text}
            self._emit(f"response.{event}.done", place | said | _scores(block, block.logprobs))
        elif "input" in item:
            self._emit("response.custom_tool_call_input.delta", place | {"delta": item["input"]})
            self._emit("response.custom_tool_call_input.done", place | {"input": item["input"]})
        if "content" in item:
            self._emit("response.content_part.done", place | {"part": item["content"][0]})
        self._emit("response.output_item.done", {"output_index": block.index, "item": item})

    def _emit(self, kind: str, fields: Json) -> None:
        super()._emit(kind, {"sequence_number": self._number, **fields})

    def _place(self, block: Block) -> Json:
        place = {"item_id": item_id(self._kind, self._given.id, block.index), "output_index": block.index}
        return place if block.first.type == "tool_call" else place | {"content_index": 0}

    def _item(self, block: Block, text: str) -> Json:
        part, given = block.first, self._given
        if part.type == "tool_call":
            item = call_item(given.forms, part.id, part.name or "", text)
        elif part.type == "reasoning":
            item = thought_item(text, carried=given.carries_thoughts and bool(text))
        else:
            content = {"type": "output_text", "text": text, "annotations": [], **_scores(block, block.logprobs)}
            item = {"type": "message", "role": "assistant", "content": [content]}
        status = "incomplete" if block.cut_short else "completed"
        return {"id": item_id(item["type"], given.id, block.index), "status": status, **item}


def _decoded(lines: bytearray) -> list[Delta]:
    return [_decode_delta(line) for line in lines.splitlines()]


def _scores(block: Block, logprobs: list[Raw]) -> Json:
    return {"logprobs": logprobs} if block.first.type == "content" else {}


def _usage(ending: Delta) -> Json | None:
    if ending.usage is None:
        return None
    return {
        "input_tokens": ending.usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": ending.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": ending.usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": ending.usage.reasoning_tokens},
        "total_tokens": ending.usage.prompt_tokens + ending.usage.completion_tokens,
    }


def _error(error: ErrorInfo) -> Json:
    return {"code": error.reason or error.code, "message": error.message}
