"""For a template that refuses what a tool's schema or a text holds, which no probe can foresee.

Each tool and turn is tried alone, and only those that are refused change. They change the same way on every later
request, so the conversation keeps its prefix.
"""

import json
import re

from segue_worker.model.template import Template, Turn

_USER = {"role": "user", "content": "Hi"}
_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_TAG = re.compile(r"<(?=[|\uff5c]|/?tool_response>)")
_TEXTS = ("content", "reasoning_content", "reasoning", "thinking")


def acceptable_tool(template: Template, tool: Turn) -> Turn:
    """A schema that the template fails on moves into the description. Only its names and plain types stay behind."""
    function = tool["function"]
    if not (schema := function.get("parameters")) or template.attempt([_USER], [tool]):
        return tool
    stated = f"Its arguments follow this JSON schema: {json.dumps(schema, ensure_ascii=False)}"
    description = f"{function.get('description') or ''}\n{stated}".lstrip()
    properties, required = schema.get("properties"), schema.get("required")
    plain = {name: _plain(each) for name, each in properties.items()} if isinstance(properties, dict) else {}
    needed = [name for name in plain if isinstance(required, list) and name in required]
    parameters = {"type": "object", "properties": plain, "required": needed}
    return tool | {"function": function | {"description": description, "parameters": parameters}}


def acceptable_turn(template: Template, turn: Turn) -> Turn:
    """A text that quotes one of the template's own tags, where it forbids that, gets a space inside each."""
    texts = {name: turn[name] for name in _TEXTS if isinstance(turn.get(name), str) and _TAG.search(turn[name])}
    if not texts:
        return turn
    role = "assistant" if turn["role"] == "assistant" else "user"
    alone = {"role": role, "content": "Hi", **texts}
    if template.attempt([_USER, alone, _USER] if role == "assistant" else [alone]):
        return turn
    return turn | {name: _TAG.sub("< ", text) for name, text in texts.items()}


def _plain(schema: object) -> Turn:
    kind = schema.get("type") if isinstance(schema, dict) else None
    return {"type": kind if kind in _TYPES else "any"}
