"""What a function's JSON schema allows, however it is composed.

A schema is flattened into branches. Each is one alternative, has a single `type`, which is empty if it allows any, and
has no reference or combination left at its top.
"""

import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

Schema = dict[str, Any]
ANYTHING: list[Schema] = [{"type": ""}]

_MOST_STEPS = 2048
_MOST_LEVELS = 64
_COMPOSING = frozenset(("$ref", "allOf", "anyOf", "oneOf", "if", "then", "else", "dependentSchemas", "nullable"))
_TYPE_OF_VALUE = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_OTHER_NAMES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_IMPLIED_BY = {
    "properties": "object",
    "items": "array",
    "pattern": "string",
    "minLength": "string",
    "maxLength": "string",
}
_WORDS = {"true": ("true", "boolean"), "false": ("false", "boolean"), "null": ("null", "null")}
_WORDS |= {"True": _WORDS["true"], "False": _WORDS["false"], "None": _WORDS["null"]}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?P<fraction>(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")
_LOOSE_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)")


class _TooComplex(Exception):
    pass


def branches_of(schema: object, root: Schema) -> list[Schema]:
    """What is no schema, leads nowhere or is too complex allows anything."""
    try:
        branches = _Flattener(root).branches(schema, ())
    except _TooComplex:
        return ANYTHING
    return [each if each["type"] else each | {"type": _implied_type(each)} for each in branches] or ANYTHING


def properties_of(branch: Schema) -> Schema:
    properties = branch.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_in(branch: Schema) -> list[str]:
    required = branch.get("required")
    return [each for each in required if isinstance(each, str)] if isinstance(required, list) else []


def parameter_names(root: Schema) -> set[str]:
    return {name for branch in branches_of(root, root) for name in properties_of(branch)}


def parameter_branches(root: Schema, key: str, given: Mapping[str, str]) -> list[Schema]:
    """What one parameter may be. The words that were `given` for others rule out the alternatives that they miss."""
    shapes = branches_of(root, root)
    if len(shapes) > 1:
        shapes = [each for each in shapes if _admits(each, given, root)] or shapes
    options = [properties_of(each)[key] for each in shapes if key in properties_of(each)]
    options = options or [schema for each in shapes for schema in _for_unlisted(each)]
    return branches_of({"anyOf": options}, root)


def may_be_text(branches: list[Schema]) -> bool:
    return any(each["type"] in ("", "string") and "const" not in each for each in branches)


def scalar(word: str, branches: list[Schema]) -> str | None:
    """The JSON of a bare word that stands for a number, a boolean or null. None if it is a string.

    Where the word could also be a string, only an exact spelling of an allowed type counts.
    """
    if any(each.get("const") == word for each in branches):
        return None
    exact = may_be_text(branches)
    if known := _WORDS.get(word if exact else word.capitalize()) or _WORDS.get(word if exact else word.lower()):
        value, fitting = known[0], {known[1]}
    elif number := _NUMBER.fullmatch(word):
        value, fitting = word, {"number"} if number["fraction"] else {"number", "integer"}
    elif not exact and _LOOSE_NUMBER.fullmatch(word):
        value, fitting = format(Decimal(word), "f"), {"number", "integer"}
    else:
        return None
    kinds = {each["type"] for each in branches}
    return value if "string" not in kinds or not kinds.isdisjoint(("", *fitting)) else None


class _Flattener:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0

    def branches(self, schema: object, path: tuple[int, ...]) -> list[Schema]:
        """`path` identifies the schemas that this one is part of. One that refers to itself adds no alternative."""
        if schema is False or id(schema) in path:
            return []
        if not isinstance(schema, dict):
            return ANYTHING
        self._spend(1 if len(path) < _MOST_LEVELS else _MOST_STEPS)
        found = _own_branches(schema)
        for group in self._groups(schema):
            options = [branch for each in group for branch in self.branches(each, (*path, id(schema)))]
            self._spend((len(found) - 1) * len(options))
            found = [both for one in found for other in options if (both := _merged(one, other))]
        return [*found, {"type": "null"}] if schema.get("nullable") is True else found

    def _groups(self, schema: Schema) -> Iterator[list[object]]:
        """A value must fit one schema of each group."""
        if isinstance(reference := schema.get("$ref"), str):
            yield [self._referred(reference)]
        if isinstance(parts := schema.get("allOf"), list):
            yield from ([each] for each in parts)
        for name in ("anyOf", "oneOf"):
            if isinstance(options := schema.get(name), list) and options:
                yield options
        if "if" in schema:
            yield [{"allOf": [schema["if"], schema.get("then")]}, schema.get("else")]
        if isinstance(dependent := schema.get("dependentSchemas"), dict):
            yield from ([each, True] for each in dependent.values())

    def _referred(self, reference: str) -> object:
        target: object = self._root
        for step in reference.split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): each for index, each in enumerate(target)}
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target

    def _spend(self, steps: int) -> None:
        self._steps += max(0, steps)
        if self._steps > _MOST_STEPS:
            raise _TooComplex


def _own_branches(schema: Schema) -> list[Schema]:
    kinds, values = schema.get("type"), [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return [{"type": _TYPE_OF_VALUE.get(type(value), "null"), "const": value} for value in values]
    own = {name: value for name, value in schema.items() if name not in _COMPOSING}
    names = [str(kind or "").lower() for kind in (kinds if isinstance(kinds, list) else [kinds])]
    known = {"null", *_TYPE_OF_VALUE.values()}
    return [own | {"type": name if name in known else _OTHER_NAMES.get(name, "")} for name in names]


def _implied_type(branch: Schema) -> str:
    return next((kind for keyword, kind in _IMPLIED_BY.items() if keyword in branch), "")


def _merged(one: Schema, other: Schema) -> Schema | None:
    """What fits both. None if nothing does."""
    kinds = {one["type"], other["type"]} - {""}
    if kinds == {"integer", "number"}:
        kinds = {"integer"}
    if len(kinds) > 1 or ("const" in one and "const" in other and one["const"] != other["const"]):
        return None
    both = one | other
    for name in one.keys() & other.keys():
        mine, theirs = one[name], other[name]
        if name == "properties":
            mine, theirs = properties_of(one), properties_of(other)
            both[name] = mine | theirs | {key: {"allOf": [mine[key], theirs[key]]} for key in mine if key in theirs}
        elif name == "required":
            both[name] = required_in(one) + required_in(other)
        elif name in ("items", "additionalProperties"):
            both[name] = False if mine is False or theirs is False else {"allOf": [mine, theirs]}
        elif isinstance(mine, int | float) and isinstance(theirs, int | float):
            both[name] = max(mine, theirs) if "min" in name.lower() else min(mine, theirs)
    return both | {"type": kinds.pop() if kinds else ""}


def _admits(shape: Schema, given: Mapping[str, str], root: Schema) -> bool:
    for key, word in given.items():
        if word and key in properties_of(shape):
            branches = branches_of(properties_of(shape)[key], root)
            if all("const" in each and not _spells(word, each["const"]) for each in branches):
                return False
    return True


def _spells(word: str, value: object) -> bool:
    return word in (str(value), json.dumps(value))


def _for_unlisted(shape: Schema) -> list[object]:
    """The patterns are a caller's and could take any time to run, so each counts as if it matched."""
    patterns = shape.get("patternProperties")
    options = [*(patterns.values() if isinstance(patterns, dict) else ()), shape.get("additionalProperties")]
    return [each for each in options if isinstance(each, dict)]
