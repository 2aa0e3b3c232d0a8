"""What one chat's answer may consist of."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from segue_schemas.chat import Function
from segue_worker.answers.formats import Calls, Thoughts

Schema = dict[str, Any]
_MOST_REFERENCES = 8
_MOST_BRANCHES = 64
_TYPE_OF_VALUE = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True, slots=True)
class Layout:
    thoughts: Thoughts | None = None
    """None if the model cannot think here."""
    thinking: bool = False
    """The prompt has opened a thought."""
    calls: Calls | None = None
    functions: Mapping[str, Function] = field(default_factory=dict)
    one_call: bool = False
    """The answer ends with its first call."""
    untrained: bool = False
    """The model's template knows no tools. Made to call, such a model tends to repeat itself, so it is made to stop."""


def call_id(calls: Calls, seed: str) -> str:
    digest = hashlib.sha256(seed.encode()).hexdigest()
    return digest[: calls.id_chars] if calls.id_chars else f"call_{digest[:24]}"


def properties_of(root: Schema) -> Schema:
    properties = resolved(root, root).get("properties")
    return properties if isinstance(properties, dict) else {}


def resolved(schema: object, root: Schema) -> Schema:
    """With a reference within `root` followed. What is no schema, or leads nowhere, allows anything."""
    for _ in range(_MOST_REFERENCES):
        if not isinstance(schema, dict):
            break
        if not isinstance(reference := schema.get("$ref"), str):
            return schema
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, dict) else None
    return {}


def branches_of(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type`, or none if it allows any."""
    found, pending = list[Schema](), [schema]
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return found
        each = resolved(pending.pop(), root)
        kinds, values = each.get("type"), [each["const"]] if "const" in each else each.get("enum")
        if isinstance(options := each.get("anyOf") or each.get("oneOf"), list):
            pending += options
        elif isinstance(values, list):
            found += [{"type": _TYPE_OF_VALUE.get(type(value), "null"), "const": value} for value in values]
        else:
            found += [{**each, "type": str(kind or "")} for kind in (kinds if isinstance(kinds, list) else [kinds])]
    return [{"type": ""}]
