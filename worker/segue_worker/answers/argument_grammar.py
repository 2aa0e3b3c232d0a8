"""The grammar of one function's arguments. llguidance compiles a schema only to JSON, so the rest is built here."""

import json

from segue_schemas.errors import RequestError
from segue_worker.answers.lark import ANY, Lark, bare_string, string
from segue_worker.answers.schemas import Schema, branches_of, properties_of, required_in
from segue_worker.answers.spelling import in_gemma
from segue_worker.answers.syntax import GEMMA_QUOTE, Calls, Notation, Parameters

_MOST_LEVELS = 64
_MOST_VALUES = 4096
_ANY_KEY = r"/[A-Za-z0-9_.-]+/"
_SINGLE_QUOTED = r"/'([^'\\\n]|\\['\\nrt])*'/"
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_STRING_KEYWORDS = frozenset(("minLength", "maxLength", "pattern", "format"))
_UNENFORCED = frozenset(
    """contains dependentRequired maxProperties minProperties not patternProperties prefixItems propertyNames
    uniqueItems""".split()  # noqa: SIM905
)


def arguments_rule(lark: Lark, calls: Calls, root: Schema, lenient: bool) -> str:
    """What stands for ARGUMENTS in a call. A `lenient` schema may have keywords that cannot be enforced."""
    if calls.parameters:
        shapes = [_tags(lark, calls.parameters, shape, root, lenient) for shape in branches_of(root, root)]
    elif calls.notation is Notation.JSON:
        return lark.json(root, lenient)
    else:
        values = _Values(lark, calls.notation is Notation.GEMMA, root, lenient)
        shapes = [values.members(shape, 0) for shape in branches_of(root, root)]
    options = " | ".join(filter(None, shapes))
    return lark.rule(f"({options}){'' if all(shapes) else '?'}") if options else ""


def _is_open(shape: Schema) -> bool:
    return "properties" not in shape and shape.get("additionalProperties") is not False


def _tags(lark: Lark, tags: Parameters, shape: Schema, root: Schema, lenient: bool) -> str:
    if _is_open(shape):
        heads = [map(lark.literal, each.split("KEY")) for each in (tags.before, tags.before_json) if each]
        head = " | ".join(r" /[\w.-]+/ ".join(each) for each in heads)
        return f"(({head}) {lark.until(ANY, tags.after)})*"
    required = required_in(shape)
    return " ".join(
        _parameter(lark, tags, key, branches_of(each, root), root, lenient) + ("" if key in required else "?")
        for key, each in properties_of(shape).items()
    )


def _parameter(lark: Lark, tags: Parameters, key: str, branches: list[Schema], root: Schema, lenient: bool) -> str:
    before, before_json = (lark.literal(each.replace("KEY", key)) for each in (tags.before, tags.before_json))
    strings = [bare_string(each) for each in branches if each["type"] in ("string", "")]
    options = [lark.until(f"({' | '.join(strings)})", tags.after)] if strings else []
    options = [f"{before} {each}" for each in options]
    if others := [each for each in branches if each["type"] not in ("string", "")]:
        definitions: Schema = {name: root[name] for name in ("$defs", "definitions") if name in root}
        value = lark.json({"anyOf": others, **definitions}, lenient)
        options.append(f"{before_json or before} {value} {lark.literal(tags.after)}")
    return f"({' | '.join(options)})"


class _Values:
    """Gemma's notation, or Python's. In that, models write the words and quotes of JSON too, so both are allowed."""

    def __init__(self, lark: Lark, gemma: bool, root: Schema, lenient: bool) -> None:
        self._lark = lark
        self._gemma = gemma
        self._root = root
        self._lenient = lenient
        self._comma = string("," if gemma else ", ")
        self._rules: dict[str, str] = {}
        """By schema, so that one which refers to itself comes to an end."""

    def members(self, shape: Schema, level: int) -> str:
        """Those of an object, without its brackets. At level 0 they are the arguments."""
        self._check(shape)
        required = required_in(shape)
        if _is_open(shape) and not required:
            member = f"{self._key(None, level)} {self._value(shape.get('additionalProperties'), level + 1)}"
            return f"({member} ({self._comma} {member})*)?"
        properties: Schema = properties_of(shape) | {key: {} for key in required if key not in properties_of(shape)}
        # Gemma's template sorts the keys, so that is the order which the model has learnt.
        keys = sorted(properties) if self._gemma else list(properties)
        firsts, later = list[str](), ""
        for key in reversed(keys):
            member = f"{self._key(key, level)} {self._value(properties[key], level + 1)}"
            firsts = [f"{member} {later}", *(() if key in required else firsts)]
            later = self._lark.rule(f"({self._comma} {member}){'' if key in required else '?'} {later}")
        return f"({' | '.join(firsts)}){'' if required else '?'}" if firsts else ""

    def _key(self, key: str | None, level: int) -> str:
        """None stands for any."""
        if self._gemma or level == 0:
            sign = ":" if self._gemma else "="
            return f"{_ANY_KEY} {string(sign)}" if key is None else string(key + sign)
        name = self._value({"type": "string"} if key is None else {"const": key}, level)
        return f'{name} ": "'

    def _value(self, schema: object, level: int) -> str:
        if level > _MOST_LEVELS or len(self._rules) > _MOST_VALUES:
            self._refuse("it has too many values or levels")
            schema = None
        if (rule := self._rules.get(known_as := json.dumps(schema))) is None:
            rule = self._rules[known_as] = self._lark.rule("")
            branches = branches_of(schema, self._root)
            typed = [
                {**each, "type": kind} for each in branches for kind in ([each["type"]] if each["type"] else _TYPES)
            ]
            self._lark.redefine(rule, " | ".join(self._branch(each, level) for each in typed))
        return rule

    def _branch(self, branch: Schema, level: int) -> str:
        self._check(branch)
        if "const" in branch:
            return self._constants(branch["const"])
        match branch["type"]:
            case "object":
                return f'"{{" {self.members(branch, level)} "}}"'
            case "array":
                return f'"[" {self._items(branch, level)} "]"'
            case "boolean":
                return self._constants(True, False)
            case "null":
                return self._constants(None)
            case "string" if self._gemma:
                return f"{self._lark.literal(GEMMA_QUOTE)} {self._lark.until(bare_string(branch), GEMMA_QUOTE)}"
            case "string" if _STRING_KEYWORDS.isdisjoint(branch):
                return f"{self._lark.json(branch)} | {_SINGLE_QUOTED}"
        return self._lark.json(branch, self._lenient)

    def _items(self, branch: Schema, level: int) -> str:
        least, most = (each if type(each := branch.get(name)) is int else None for name in ("minItems", "maxItems"))
        if most == 0:
            return ""
        item = self._value(branch.get("items"), level + 1)
        bounds = f"{max(0, (least or 0) - 1)},{most - 1 if most else ''}"
        more = "" if most == 1 else f"({self._comma} {item}){{{bounds}}}"
        return f"({item} {more}){'' if least else '?'}"

    def _constants(self, *values: object) -> str:
        spellers = (in_gemma,) if self._gemma else (repr, lambda value: json.dumps(value, ensure_ascii=False))
        spellings = dict.fromkeys(spell(value) for value in values for spell in spellers)
        return " | ".join(map(self._lark.literal, spellings))

    def _check(self, branch: Schema) -> None:
        if keywords := sorted(name for name in _UNENFORCED & branch.keys() if branch[name] is not False):
            self._refuse(f"`{keywords[0]}` is not supported")

    def _refuse(self, why: str) -> None:
        if not self._lenient:
            raise RequestError("invalid_request", f"a strict tool's schema cannot be enforced for this model: {why}")
