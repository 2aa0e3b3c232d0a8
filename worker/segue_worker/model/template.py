"""A chat template, and what it does with histories, tools and thoughts. Nothing declares that, so it is tried out.

A probe is a short history with a distinct marker in every text, call and result. It is named by its shape, such as
"user calls result result". The template shows a shape if every marker comes out, in the order in which it went in.
"""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import count
from typing import Any

Turn = dict[str, Any]
_PROBE = "segue_probe"
_USER = {"role": "user", "content": "Hi"}
_OPTIONAL = {"description": "", "parameters": {"type": "object", "properties": {}}}
_TOOL = {"type": "function", "function": {"name": _PROBE, **_OPTIONAL}}


class Template:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        from segue_worker.model.pretrained import compile_template

        self._compiled = compile_template(source)
        self._named_tokens = named_tokens
        self._shown: dict[tuple[str, bool], bool] = {}
        self._as_parts = self._arguments_as_text = False
        # These two say how any history is handed over, so they are settled before other shapes are tried.
        self._as_parts = not self._probe("user")
        self._as_parts = self._as_parts and self._probe("user")
        self._arguments_as_text = not self._probe("user call result")
        self._arguments_as_text = self._arguments_as_text and self._probe("user call result")
        self.shows_calls = self.shows("user call result assistant user call result")
        self.lists_tools = _PROBE in self.attempt([_USER], [_TOOL])
        function: Turn = {"name": _PROBE, **_OPTIONAL}
        without = {name: {key: each for key, each in function.items() if key != name} for name in _OPTIONAL}
        self.needed_fields = {
            name: value
            for name, value in _OPTIONAL.items()
            if _PROBE not in self.attempt([_USER], [{"type": "function", "function": without[name]}])
        }
        """Values for those of a function that are optional, but not for the template."""
        turns, _ = probe("user call result")
        self.shows_ids = self.attempt(turns).count(turns[-1]["tool_call_id"]) > 1
        """Whether both a call and its result show their id, so that a model can pair them in any order."""
        turns, _ = probe("user thought+call result user")
        kept = [turns[1]["thinking"] in self.attempt([*turns[:-1], last]) for last in (_USER, as_response("Hi"))]
        self.reads_responses = kept == [False, True]
        """Whether a user's turn makes it drop earlier thoughts, and the cache with them, unless it is `as_response`."""
        thinking = self.attempt([_USER], None, switches(True))
        offs = (switches(False) | {"reasoning_effort": "none"}, switches(False))
        self.no_thought = next((off for off in offs if self.attempt([_USER], None, off) not in ("", thinking)), {})
        """The variables that stop it from thinking. Empty if it has no such switch."""

    def render(
        self, turns: list[Turn], tools: list[Turn] | None, variables: Turn, queued_at: float, *, prompting: bool = True
    ) -> str:
        # A template that prints the date must give every owner of the request the same prompt.
        strftime = datetime.fromtimestamp(queued_at, UTC).strftime
        messages = [self._handed_over(turn) for turn in turns]
        inputs = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompting}
        return self._compiled.render({**self._named_tokens, **variables}, **inputs, strftime_now=strftime)

    def attempt(self, turns: list[Turn], tools: list[Turn] | None = None, variables: Turn | None = None) -> str:
        """The prompt, or nothing if the template refuses."""
        try:
            return self.render(turns, tools, variables or {}, 0)
        except Exception:
            return ""

    def shows(self, shape: str, tools: bool = False) -> bool:
        """Whether a history of this shape comes out whole and in order, with or without `tools` beside it."""
        if (shape, tools) not in self._shown:
            self._shown[shape, tools] = self._probe(shape, tools)
        return self._shown[shape, tools]

    def _probe(self, shape: str, tools: bool = False) -> bool:
        turns, markers = probe(shape)
        text = self.attempt(turns, [_TOOL] if tools else None)
        places = [text.find(marker) for marker in markers]
        if not text or -1 in places or places != sorted(places):
            return False
        # Llama's template takes the first turn for the user's, whoever wrote it.
        as_users = [turn | {"role": "user"} if turn["role"] == "assistant" else turn for turn in turns]
        return not shape.startswith("assistant") or text != self.attempt(as_users, [_TOOL] if tools else None)

    def _handed_over(self, turn: Turn) -> Turn:
        if self._as_parts and isinstance(turn["content"], str):
            turn = turn | {"content": [{"type": "text", "text": turn["content"]}]}
        if self._arguments_as_text and "tool_calls" in turn:
            turn = turn | {"tool_calls": [_with_arguments_as_text(call) for call in turn["tool_calls"]]}
        return turn


def switches(thinking: bool) -> Turn:
    """Families differ in the name."""
    return {"enable_thinking": thinking, "thinking": thinking}


def thought_fields(thought: str) -> Turn:
    """Families differ in this name too."""
    return {"reasoning_content": thought, "reasoning": thought, "thinking": thought}


def as_response(text: str) -> Turn:
    return {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}


def probe(shape: str) -> tuple[list[Turn], list[str]]:
    """A history with one turn for each word of the shape, and the markers that must come out of it.

    The words are `system`, `user`, `assistant`, `call`, `calls` and `result`. A turn with calls has no text unless
    `text+` stands before it. `thought+` adds a thought, which need not come out, and `empty+` takes the text away.
    """
    turns: list[Turn] = []
    markers: list[str] = []
    unanswered: list[str] = []
    ids = (f"probe{number:04}" for number in count())

    def marker() -> str:
        markers.append(f"segue{len(markers)}marker")
        return markers[-1]

    for word in shape.split():
        *extras, kind = word.split("+")
        calls = {"call": 1, "calls": 2}.get(kind, 0)
        has_text = "text" in extras if calls else "empty" not in extras
        role = "assistant" if calls else "tool" if kind == "result" else kind
        turn: Turn = {"role": role, "content": marker() if has_text else ""}
        if "thought" in extras:
            turn |= thought_fields("Let me see.")
        if calls:
            unanswered = [next(ids) for _ in range(calls)]
            turn["tool_calls"] = [
                {"id": each, "type": "function", "function": {"name": "look_up", "arguments": {"key": marker()}}}
                for each in unanswered
            ]
        if kind == "result":
            turn["tool_call_id"] = unanswered.pop(0) if unanswered else next(ids)
        turns.append(turn)
    return turns, markers


def _with_arguments_as_text(call: Turn) -> Turn:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
