"""Tools, calls and results as ordinary messages, for a chat template that knows none of them."""

import json
from itertools import groupby
from typing import Any

from segue_worker.answers.formats import Calls, Parameters
from segue_worker.model.template import Turn

_INSTRUCTIONS = """You can call these functions:

<tools>
{tools}
</tools>

To call one, write its name and its arguments in this form:

{example}"""
_json = json.JSONEncoder(ensure_ascii=False).encode


def with_tools_described(turns: list[Turn], tools: list[Turn], calls: Calls) -> list[Turn]:
    """At the end of the system prompt."""
    example = _spelt(calls, [{"name": "function_name", "arguments": {"argument_name": "value"}}])
    text = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools), example=example)
    first, *rest = turns
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *turns]


def with_calls_as_text(turns: list[Turn], calls: Calls) -> list[Turn]:
    """The results of one turn's calls become one message, as many templates insist that roles alternate."""
    plain: list[Turn] = []
    for results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if results:
            content = "\n".join(f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            plain.append({"role": "user", "content": content})
        else:
            plain += (_without_calls(turn, calls) if "tool_calls" in turn else turn for turn in run)
    return plain


def _without_calls(turn: Turn, calls: Calls) -> Turn:
    spelt = _spelt(calls, [call["function"] for call in turn["tool_calls"]])
    rest = {name: value for name, value in turn.items() if name != "tool_calls"}
    return rest | {"content": f"{turn['content']}\n{spelt}" if turn["content"] else spelt}


def _spelt(calls: Calls, functions: list[Turn]) -> str:
    before, _, after = calls.call.partition("ARGUMENTS")
    each = [before.replace("NAME", one["name"]) + _arguments(calls, one["arguments"]) + after for one in functions]
    between = f"{calls.closing}\n{calls.opening}" if calls.between is None else calls.between
    return calls.opening + between.join(each) + calls.closing


def _arguments(calls: Calls, arguments: dict[str, Any]) -> str:
    if (tags := calls.parameters) is None:
        return _json(arguments)
    return "".join(_parameter(tags, key, value) for key, value in arguments.items())


def _parameter(tags: Parameters, key: str, value: object) -> str:
    before, text = (tags.before, value) if isinstance(value, str) else (tags.before_json or tags.before, _json(value))
    return before.replace("KEY", key) + text + tags.after
