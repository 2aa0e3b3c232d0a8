"""A model knows only functions with JSON arguments. This is how the APIs' other kinds of tool become those."""

import re
from collections.abc import Iterable

from segue_router.apis.replies import Json, encode
from segue_schemas.decoding import decode
from segue_schemas.errors import InvalidField, RequestError

_HOSTED = re.compile(
    r"(web_search|computer)\w*|file_search|code_interpreter|image_generation|mcp|mcp_toolset|(local_)?shell"
    r"|apply_patch|programmatic_tool_calling|tool_search\w*|\w+_\d{8}",
    re.ASCII,
)
"""OpenAI's by name, and Anthropic's by the date that their types end in."""
_INPUT = "input"


def is_hosted(kind: object) -> bool:
    """Whether a tool of this type is run by a maker's own servers, or known only to that maker's models."""
    return isinstance(kind, str) and len(kind) <= 64 and bool(_HOSTED.fullmatch(kind))


def hosted_demanded(name: object) -> RequestError:
    return InvalidField("tool_choice", f"demands {name!r:.80}, but Segue runs no hosted tools")


def custom_function(name: str, description: str | None, form: Json | None) -> Json:
    """A custom tool takes free text, which becomes the one argument. Its grammar is shown, but not enforced."""
    grammar = (form or {}).get("grammar") or form
    about = "The tool's whole input, as plain text."
    if isinstance(grammar, dict) and isinstance(grammar.get("definition"), str):
        about += f" It must match this {as_text(grammar.get('syntax', 'lark'))} grammar:\n{grammar['definition']}"
    parameters = {"type": "object", "properties": {_INPUT: {"type": "string", "description": about}}}
    return {"name": name, "description": description, "parameters": parameters | {"required": [_INPUT]}}


def custom_arguments(text: str) -> Json:
    return {_INPUT: text}


def custom_input(arguments: str | Json) -> str:
    """The text that a model meant for a custom tool. Unless that is one string, the tool gets all that it wrote."""
    fields = as_object(arguments)
    if len(fields) == 1 and isinstance(text := next(iter(fields.values())), str):
        return text
    return as_text(arguments)


def as_object(arguments: str | Json) -> Json:
    """Those of a call that was cut short are no JSON."""
    try:
        return decode(arguments.encode(), Json) if isinstance(arguments, str) else arguments
    except RequestError:
        return {}


def as_text(value: object) -> str:
    try:
        return value if isinstance(value, str) else encode(value).decode()
    except RecursionError:
        raise RequestError("invalid_request", "the JSON is nested too deeply") from None


def announcement(functions: Iterable[Json]) -> str:
    """Describes functions at the place in a conversation where they were loaded."""
    lines = [as_text({name: value for name, value in each.items() if value}) for each in functions]
    return "\n".join(["These functions can now be called:", *lines]) if lines else "No tools were found."


def chat_tools(listed: list[Json], loaded: Iterable[Json]) -> list[Json]:
    """Functions that were loaded later stay out of the list at the prompt's start, so that the prefix cache holds.

    A template explains how to call only beside its list, so with an empty one they are listed after all.
    """
    names, mark = {each["name"] for each in listed}, {"defer_loading": True} if listed else {}
    later = {each["name"]: each for each in loaded if each["name"] not in names}
    tools: list[Json] = [{"type": "function", "function": each} for each in listed]
    return tools + [{"type": "function", "function": each, **mark} for each in later.values()]
