"""A chat's tools that are no functions. Hosted ones are left out, and custom ones are functions to the model."""

from msgspec import Struct
from msgspec.structs import replace

from segue_router.apis.bodies import Ignored, read
from segue_router.apis.replies import Json
from segue_router.apis.tools import custom_arguments, custom_function, custom_input, hosted_demanded, is_hosted
from segue_schemas.delta import Delta, Part


class _Custom(Struct):
    name: str
    description: str | None = None
    format: Json | None = None
    input: str = ""


def read_tools(fields: Json, ignored: Ignored) -> frozenset[str]:
    """Leaves only functions in a body's `tools` and `tool_choice`, and gives the names of the custom tools."""
    names = set()
    if isinstance(tools := fields.get("tools"), list):
        fields["tools"] = kept = []
        for index, tool in enumerate(tools):
            if (kind := _kind(tool)) == "custom":
                custom = _custom(tool, f"tools[{index}]", ignored)
                names.add(custom.name)
                function = custom_function(custom.name, custom.description, custom.format)
                kept.append({"type": "function", "function": function})
            elif kind != "function" and is_hosted(kind):
                ignored.withhold(f"tools[].{kind}")
            else:
                kept.append(tool)
    if isinstance(choice := fields.get("tool_choice"), dict):
        if is_hosted(_kind(choice)):
            raise hosted_demanded(_kind(choice))
        if isinstance(allowed := choice.get("allowed_tools"), dict) and isinstance(allowed.get("tools"), list):
            allowed["tools"] = [_named(each, ignored) for each in allowed["tools"] if not is_hosted(_kind(each))]
        fields["tool_choice"] = _named(choice, ignored)
    return frozenset(names)


def read_past_calls(calls: list[Json], at: str, ignored: Ignored) -> None:
    for index, call in enumerate(calls):
        if _kind(call) == "custom":
            custom = _custom(call, f"{at}[{index}]", ignored)
            function = {"name": custom.name, "arguments": custom_arguments(custom.input)}
            calls[index] = {"id": call.get("id"), "type": "function", "function": function}


class CustomCalls:
    """Holds back each call of a custom tool in one choice's stream, until its input can be read from its arguments."""

    def __init__(self, names: frozenset[str]) -> None:
        self._names = names
        self._first: Part | None = None
        self._arguments = bytearray()

    def pass_on(self, delta: Delta) -> Delta:
        parts = []
        for part in delta.parts if delta.parts is not None else [Part("content", delta.text)] * bool(delta.text):
            if self._first and part.index != self._first.index:
                parts += self._release()
            if self._first or part.name in self._names:
                self._first = self._first or part
                self._arguments += part.text.encode()
            else:
                parts.append(part)
        return replace(delta, parts=parts + self._release() if delta.finish_reason else parts)

    def _release(self) -> list[Part]:
        first, arguments, self._first, self._arguments = self._first, self._arguments, None, bytearray()
        return [replace(first, text=arguments.decode())] if first else []


def call_fields(name: str | None, arguments: str, custom: frozenset[str]) -> Json:
    """A call in the form of its tool."""
    if name in custom:
        return {"type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _kind(value: object) -> object:
    return value.get("type") if isinstance(value, dict) else None


def _custom(value: Json, at: str, ignored: Ignored) -> _Custom:
    """Some clients write its fields beside its type, as in the Responses API."""
    inner = value.get("custom") or {name: each for name, each in value.items() if name != "type"}
    return read(inner, _Custom, f"{at}.custom", ignored)


def _named(choice: Json, ignored: Ignored) -> Json:
    if _kind(choice) != "custom":
        return choice
    return {"type": "function", "function": {"name": _custom(choice, "tool_choice", ignored).name}}
