"""The grammar of an answer that is more than one JSON document, in llguidance's Lark, which every engine takes."""

import json
import re
from collections.abc import Mapping

from segue_schemas.chat import Function, NamedTool, demands_a_call
from segue_schemas.request import Request
from segue_worker.answers.formats import OBJECT_START, Calls, Parameters, Thoughts
from segue_worker.answers.layout import Layout, Schema, branches_of, properties_of, resolved

_ANY = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,4}/?"
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""As templates print calls. It also leaves a model no way to pad."""
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')
_NEEDS_ESCAPE = re.compile(r"\\.|[/\n\r]", re.DOTALL)
_ESCAPES = {"/": r"\/", "\n": r"\n", "\r": r"\r"}


def grammar_for(request: Request, layout: Layout, token_ids: Mapping[str, int]) -> str | None:
    """None if the answer is free, or only a document of `output_schema`. `token_ids` has the added tokens, by name."""
    structured, schema = request.structured_outputs, request.output_schema
    shaped = structured is not None or schema is not None
    demanded = demands_a_call(request.tool_choice)
    if not (shaped or demanded or any(function.strict for function in layout.functions.values())):
        return None
    if schema is not None and not (layout.thoughts or layout.calls):
        return None
    lark = _Lark(layout, token_ids)
    if layout.calls and demanded:
        one = layout.untrained or isinstance(request.tool_choice, NamedTool)
        body = lark.calls(layout.calls, checks_all=True, one=one)
    elif layout.calls and not shaped:
        body = lark.text_or_calls(layout.calls)
    else:
        body = lark.shaped_content(request)
        body += f" | {lark.calls(layout.calls, beside_json=True)}" if layout.calls else ""
    thought = lark.thought(layout.thoughts) if layout.thoughts else ""
    return "\n".join([f"start: {thought} ({body})", *lark.rules])


class _Lark:
    """Each method gives an expression, and may add rules that it needs."""

    def __init__(self, layout: Layout, token_ids: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._layout = layout
        self._markers = [marker for each in (layout.calls, layout.thoughts) if each for marker in each.markers]
        self._tokens = {marker: f"<[{token_ids[marker]}]>" for marker in self._markers if marker in token_ids}
        self._before_content = self._literal(layout.thoughts.content if layout.thoughts else "")

    def thought(self, thoughts: Thoughts) -> str:
        """No call may open inside it, where nothing would check its arguments."""
        text = self._without(self._layout.calls.markers[0]) if self._layout.calls else _ANY
        rest = f"{self._until(text, thoughts.closing)} {self._literal(thoughts.next_message) or _SPACE}"
        return rest if self._layout.thinking else f"({_SPACE} {self._literal(thoughts.opening)} {rest})?"

    def shaped_content(self, request: Request) -> str:
        structured = request.structured_outputs
        if structured and structured.choice:
            content = self._terminal(" | ".join(map(_string, structured.choice)))
        elif structured and structured.regex is not None:
            content = self._terminal(_regex(structured.regex))
        else:
            content = self._json(request.output_schema or {})
        return f"{self._before_content} {content}"

    def text_or_calls(self, calls: Calls) -> str:
        if self._before_content:
            return f"{self._before_content} {self._terminal(_ANY)} | {self.calls(calls)}"
        if not calls.opening:
            like_a_call = _regex(rf"\s*{OBJECT_START}(?s:.*)")
            return f"{self._terminal(f'{self._without(calls.markers[0])} & ~{like_a_call}')} | {self.calls(calls)}"
        text = self._terminal(self._without(calls.markers[0]))
        return f"{text} | {self.calls(calls, opening=self._until(_ANY, calls.opening))}"

    def calls(
        self, calls: Calls, *, checks_all: bool = False, one: bool = False, opening: str = "", beside_json: bool = False
    ) -> str:
        """Unless it `checks_all`, only strict functions are held to their schemas."""
        options = []
        for function in self._layout.functions.values():
            before, _, after = calls.call.partition("ARGUMENTS")
            before = before.replace("NAME", function.name)
            # The lexer never turns back, so a bare call must begin in the same steps as a document beside it.
            steps = _JSON_LEXEME.findall(before) if beside_json and not calls.opening else [before]
            schema = _schema_of(function) if checks_all or function.strict else {"type": "object"}
            lenient = not function.strict
            arguments = (
                self._tags(calls.parameters, schema, lenient) if calls.parameters else self._json(schema, lenient)
            )
            options.append(f"{' '.join(map(self._literal, steps))} {arguments} {self._literal(after)}")
        call = self._rule(" | ".join(options))
        more = "" if one or calls.between is None else f"({self._literal(calls.between)} {call})*"
        return f"{opening or self._literal(calls.opening)} {call} {more} {self._literal(calls.closing)}"

    def _tags(self, tags: Parameters, root: Schema, lenient: bool) -> str:
        schema = resolved(root, root)
        if "properties" not in schema and schema.get("additionalProperties") is not False:
            heads = [map(self._literal, each.split("KEY")) for each in (tags.before, tags.before_json) if each]
            head = " | ".join(r" /[\w.-]+/ ".join(each) for each in heads)
            return f"(({head}) {self._until(_ANY, tags.after)})*"
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        return " ".join(
            self._parameter(tags, key, branches_of(each, root), root, lenient) + ("" if key in required else "?")
            for key, each in properties_of(root).items()
        )

    def _parameter(self, tags: Parameters, key: str, branches: list[Schema], root: Schema, lenient: bool) -> str:
        before, before_json = (self._literal(each.replace("KEY", key)) for each in (tags.before, tags.before_json))
        strings = [_bare_string(each) for each in branches if each["type"] in ("string", "")]
        options = [self._until(f"({' | '.join(strings)})", tags.after)] if strings else []
        options = [f"{before} {each}" for each in options]
        if others := [each for each in branches if each["type"] not in ("string", "")]:
            definitions: Schema = {name: root[name] for name in ("$defs", "definitions") if name in root}
            value = self._json({"anyOf": others, **definitions}, lenient)
            options.append(f"{before_json or before} {value} {self._literal(tags.after)}")
        return f"({' | '.join(options)})"

    def _json(self, schema: Schema, lenient: bool = False) -> str:
        """A `lenient` schema may have keywords that cannot be enforced."""
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': {**_ONE_LINE, 'lenient': lenient}})}")

    def _until(self, text: str, closing: str) -> str:
        """`text` up to the first marker of `closing`, and all of that."""
        marker = min((each for each in self._markers if each in closing), key=closing.index)
        before, _, after = closing.partition(marker)
        if marker in self._tokens:
            lexeme = self._terminal(f"({text} & {self._without(marker)}) {_string(before) if before else ''}")
            return f"{lexeme} {self._literal(marker + after)}"
        return f"{self._rule(self._terminal(f'({text}) {_string(before + marker)}'), '[lazy]')} {self._literal(after)}"

    def _without(self, marker: str) -> str:
        return f"({_ANY} & ~({_ANY} {_string(marker)} {_ANY}))"

    def _literal(self, text: str) -> str:
        """A marker that has a token must be written with it."""
        pieces = re.split(f"({'|'.join(map(re.escape, self._tokens))})", text) if self._tokens else [text]
        return " ".join(self._tokens.get(piece) or _string(piece) for piece in pieces if piece)

    def _rule(self, expression: str, attributes: str = "") -> str:
        self.rules.append(f"r{len(self.rules)}{attributes}: {expression}")
        return f"r{len(self.rules) - 1}"

    def _terminal(self, expression: str) -> str:
        self.rules.append(f"T{len(self.rules)}: {expression}")
        return f"T{len(self.rules) - 1}"


def _schema_of(function: Function) -> Schema:
    """A function takes the arguments that it lists and no others, unless it says so."""
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def _bare_string(schema: Schema) -> str:
    if "const" in schema:
        return _string(schema["const"])
    least, most, pattern = schema.get("minLength"), schema.get("maxLength"), schema.get("pattern")
    bounds = ",".join(str(each) if type(each) is int else unset for each, unset in ((least, "0"), (most, "")))
    if not isinstance(pattern, str):
        return f"/(?s:.{{{bounds}}})/"
    # A schema's pattern may match anywhere, unless it is anchored.
    inner = pattern.removeprefix("^").removesuffix("$")
    before, after = ("" if anchored else _ANY for anchored in (pattern.startswith("^"), pattern.endswith("$")))
    return f"(/(?s:.{{{bounds}}})/ & ({before} {_regex(inner)} {after}))"


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    return f"/(?:{_NEEDS_ESCAPE.sub(lambda found: _ESCAPES.get(found[0], found[0]), pattern)})/"
