"""Tools, calls and results as ordinary messages, for a chat template that has no known format for them."""

import json
from itertools import groupby

from segue_worker.answers.formats import Calls
from segue_worker.answers.spelling import spelt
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
    example = spelt(calls, [{"name": "function_name", "arguments": {"argument_name": "value"}}])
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
    text = spelt(calls, [call["function"] for call in turn["tool_calls"]])
    rest = {name: value for name, value in turn.items() if name != "tool_calls"}
    return rest | {"content": f"{turn['content']}\n{text}" if turn["content"] else text}
