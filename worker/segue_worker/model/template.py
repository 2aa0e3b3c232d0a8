"""A chat template, and what it does with tools and thoughts. Nothing declares that, so it is tried out."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

Turn = dict[str, Any]
_PROBE = "segue_probe"
_USER = {"role": "user", "content": "Hi"}
_OPTIONAL = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Template:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        from segue_worker.model.pretrained import compile_template

        self._compiled = compile_template(source)
        self._named_tokens = named_tokens
        function: Turn = {"name": _PROBE, **_OPTIONAL}
        self.lists_tools = self._shows([_USER], function)
        self.needed_fields = {
            name: value
            for name, value in _OPTIONAL.items()
            if not self._shows([_USER], {key: each for key, each in function.items() if key != name})
        }
        """Values for those of a function that are optional, but not for the template."""
        takes_objects = self._shows(_history({}, 1))
        self.arguments_as_text = not takes_objects and self._shows(_history("{}", 1))
        self.shows_calls = takes_objects or self.arguments_as_text
        self.one_call_a_turn = not self._shows(_history("{}" if self.arguments_as_text else {}, 2))
        self.takes_system = self._shows([{"role": "system", "content": _PROBE}, _USER])
        thinking = self._try([_USER], None, switches(True))
        offs = (switches(False) | {"reasoning_effort": "none"}, switches(False))
        self.no_thought = next((off for off in offs if self._try([_USER], None, off) not in ("", thinking)), {})
        """The variables that stop it from thinking. Empty if it has no such switch."""

    def render(
        self, turns: list[Turn], tools: list[Turn] | None, variables: Turn, queued_at: float, *, prompting: bool = True
    ) -> str:
        # A template that prints the date must give every owner of the request the same prompt.
        strftime = datetime.fromtimestamp(queued_at, UTC).strftime
        inputs = {"messages": turns, "tools": tools, "documents": None, "add_generation_prompt": prompting}
        return self._compiled.render({**self._named_tokens, **variables}, **inputs, strftime_now=strftime)

    def _shows(self, turns: list[Turn], function: Turn | None = None) -> bool:
        return _PROBE in self._try(turns, [{"type": "function", "function": function}] if function else None, {})

    def _try(self, turns: list[Turn], tools: list[Turn] | None, variables: Turn) -> str:
        try:
            return self.render(turns, tools, variables, 0)
        except Exception:
            return ""


def switches(thinking: bool) -> Turn:
    """Families differ in the name."""
    return {"enable_thinking": thinking, "thinking": thinking}


def _history(arguments: object, calls: int) -> list[Turn]:
    call = {"id": "a" * 9, "type": "function", "function": {"name": _PROBE, "arguments": arguments}}
    result = {"role": "tool", "content": "Done", "tool_call_id": "a" * 9}
    return [_USER, {"role": "assistant", "content": "", "tool_calls": [call] * calls}, *[result] * calls]
