"""OpenAI's response bodies and stream events, for chat and for completions."""

import time

from msgspec import Raw

from segue_router.apis.blocks import REPEATS
from segue_router.apis.openai.cursor import Cursor
from segue_router.apis.openai.custom import CustomCalls, call_fields
from segue_router.apis.openai.errors import error_body, error_response
from segue_router.apis.replies import Json, encode, revision_fields
from segue_router.streaming.subscription import Template
from segue_schemas.delta import Delta, ErrorInfo, Logprob, Part
from segue_schemas.parts import calls_in, joined, parts_in, spelt_out, text_in

_TEXT = "\0"
_DONE = b"data: [DONE]\n\n"


class OpenAiEncoder:
    """The shapes of one call's responses."""

    error_response = staticmethod(error_response)
    size = 0

    def __init__(
        self,
        call_id: str,
        model: str,
        n: int,
        cursor: Cursor,
        *,
        chat: bool,
        usage: bool,
        ids: bool,
        custom: frozenset[str] = frozenset(),
    ) -> None:
        """Events have `ids` only for a caller that can come back. `custom` has the names of the custom tools."""
        self._custom = custom
        self._custom_calls = [CustomCalls(custom) for _ in cursor.counts] if custom else []
        self._with_usage = usage
        self._with_ids = ids
        self._chat = chat
        self._n = n
        self._cursor = cursor
        self._endings: dict[int, Delta] = {}
        kind = "chat.completion.chunk" if chat else "text_completion"
        self._head = {"id": call_id, "object": kind, "created": int(time.time()), "model": model}

    @property
    def offsets(self) -> list[int]:
        """A stream may have been cut while a custom call was held back, so with those it reads from the start."""
        return [0] * len(self._custom_calls) or self._cursor.counts

    def keep_alive(self) -> bytes:
        return b""

    def opening(self) -> bytes:
        return b""

    def event(self, index: int, delta: Delta) -> bytes:
        cursor = self._cursor
        if self._custom:
            self.size += REPEATS * len(delta.text)
            delta = self._custom_calls[index].pass_on(delta)
            if delta.end <= cursor.counts[index] and not delta.finish_reason:
                return b""
        if delta.finish_reason:
            self._endings[index] = delta
            if cursor.ended[index]:
                return b""
            cursor.ended[index] = True
        elif not (delta.logprobs or (delta.text if delta.parts is None else delta.parts)):
            return b""
        event = self._chunk(index, delta, first=not cursor.counts[index])
        cursor.counts[index] = delta.end
        return cursor.line() + event if self._with_ids else event

    def template(self, index: int, meaning: int | None) -> Template | None:
        if self._with_ids or self._custom or not self._cursor.counts[index]:
            return None
        event = self._chunk(index, Delta("", 0, 0, _TEXT, parts=parts_in(meaning, _TEXT)), first=False)
        head, key, choices = event.rpartition(b'"choices":')
        first, *rest = choices.split(encode(_TEXT))
        return head + key + first, *rest

    async def settle(self) -> None:
        """Nothing is stored."""

    def tail(self) -> bytes:
        if self._cursor.past_usage or not self._with_usage:
            return _DONE
        self._cursor.past_usage = True
        usage = self._usage(endings := [delta for _, delta in sorted(self._endings.items())])
        summary = b"data: %b\n\n" % encode({**self._head, "choices": [], "usage": usage, **revision_fields(endings)})
        return (self._cursor.line() if self._with_ids else b"") + summary + _DONE

    def error_event(self, error: ErrorInfo) -> bytes:
        return b"event: error\ndata: %b\n\n" % error_body(error)

    def whole(self, answers: list[list[Delta]]) -> bytes:
        choices, endings = [], [deltas[-1] for deltas in answers]
        for index, (deltas, ending) in enumerate(zip(answers, endings, strict=True)):
            text = "" if self._chat else "".join([delta.text for delta in deltas])
            content = {"message": _message(deltas, self._custom)} if self._chat else {"text": text}
            logprobs = self._logprobs([each for delta in deltas for each in delta.logprobs or ()])
            choices.append({"index": index, **content, "logprobs": logprobs, "finish_reason": ending.finish_reason})
        kind = "chat.completion" if self._chat else "text_completion"
        body = {**self._head, "object": kind, "choices": choices, "usage": self._usage(endings)}
        return encode(body | revision_fields(endings))

    def _chunk(self, index: int, delta: Delta, *, first: bool) -> bytes:
        content = {"delta": _chat_delta(delta, first, self._custom)} if self._chat else {"text": delta.text}
        logprobs = self._logprobs(delta.logprobs) if delta.logprobs else None
        choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        ending = revision_fields([delta]) if delta.finish_reason else {}
        return b"data: %b\n\n" % encode({**self._head, "choices": [choice], **ending})

    def _logprobs(self, logprobs: list[Logprob]) -> Json | None:
        """Each token's are encoded by themselves, so that a thread with a long answer's lets go of the interpreter."""
        if not logprobs:
            return None
        if self._chat:
            return {"content": [Raw(encode(chat_logprob(each))) for each in logprobs]}
        return {
            "tokens": [each.token for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [Raw(encode(_alternatives(each))) for each in logprobs],
            "text_offset": [each.text_offset for each in logprobs],
        }

    def _usage(self, endings: list[Delta]) -> Json:
        prompt = cached = completion = reasoning = 0
        for index, ending in enumerate(endings):
            if used := ending.usage:
                completion, reasoning = completion + used.completion_tokens, reasoning + used.reasoning_tokens
                if index % self._n == 0:
                    prompt, cached = prompt + used.prompt_tokens, cached + ending.cached_tokens
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        if reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage


def _chat_delta(delta: Delta, first: bool, custom: frozenset[str]) -> Json:
    fields: Json = {"role": "assistant"} if first else {}
    if delta.parts is None:
        return fields | {"content": delta.text}
    for part in delta.parts:
        if part.type == "tool_call":
            fields.setdefault("tool_calls", []).append(_call_delta(part, custom))
        elif part.type == "content":
            fields["content"] = fields.get("content", "") + part.text
        else:
            fields["reasoning_content"] = fields["reasoning"] = fields.get("reasoning", "") + part.text
    return fields


def _call_delta(part: Part, custom: frozenset[str]) -> Json:
    if part.id is None:
        return {"index": part.index, "function": {"arguments": part.text}}
    return {"index": part.index, "id": part.id, **call_fields(part.name, part.text, custom)}


def _message(deltas: list[Delta], custom: frozenset[str]) -> Json:
    parts = joined([part for delta in deltas for part in spelt_out(delta.text, delta.parts)])
    content, reasoning, calls = text_in(parts, "content"), text_in(parts, "reasoning"), calls_in(parts)
    message: Json = {"role": "assistant", "content": content if content or not calls else None}
    if reasoning:
        message |= {"reasoning_content": reasoning, "reasoning": reasoning}
    if calls:
        message["tool_calls"] = [{"id": call.id, **call_fields(call.name, call.arguments, custom)} for call in calls]
    return message


def chat_logprob(each: Logprob) -> Json:
    fields = {"token": each.token, "logprob": each.logprob, "bytes": each.bytes or list(each.token.encode())}
    return fields if each.top is None else fields | {"top_logprobs": list(map(chat_logprob, each.top))}


def _alternatives(each: Logprob) -> dict[str, float | None] | None:
    """They include the chosen token. Of several with the same text, the likeliest counts."""
    if each.top is None:
        return None
    alternatives: dict[str, float | None] = {}
    for other in (*each.top, each):
        alternatives.setdefault(other.token, other.logprob)
    return alternatives
