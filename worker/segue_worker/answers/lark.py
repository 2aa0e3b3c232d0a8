"""The pieces of a grammar in llguidance's Lark, which every engine takes."""

import json
import re
from collections.abc import Mapping, Sequence

from segue_worker.answers.schemas import Schema
from segue_worker.answers.string_formats import STRING_FORMATS

ANY = "/(?s:.*)/"
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""As templates print calls. It also leaves a model no way to pad."""
_NEEDS_ESCAPE = re.compile(r"\\.|[/\n\r]", re.DOTALL)
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?", re.DOTALL)
_ESCAPES = {"/": r"\/", "\n": r"\n", "\r": r"\r"}


class Lark:
    """Each method gives an expression, and may add rules that it needs."""

    def __init__(self, markers: Sequence[str], token_ids: Mapping[str, int]) -> None:
        """`token_ids` has the added tokens, by name."""
        self.rules: list[str] = []
        self._markers = markers
        self._tokens = {marker: f"<[{token_ids[marker]}]>" for marker in markers if marker in token_ids}

    def json(self, schema: Schema, lenient: bool = False) -> str:
        """A `lenient` schema may have keywords that cannot be enforced."""
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': {**_ONE_LINE, 'lenient': lenient}})}")

    def until(self, text: str, closing: str) -> str:
        """`text` up to the first marker of `closing`, and all of that."""
        marker = min((each for each in self._markers if each in closing), key=closing.index)
        before, _, after = closing.partition(marker)
        if marker in self._tokens:
            lexeme = self.terminal(f"({text} & {without(marker)}) {string(before) if before else ''}")
            return f"{lexeme} {self.literal(marker + after)}"
        return f"{self.rule(self.terminal(f'({text}) {string(before + marker)}'), '[lazy]')} {self.literal(after)}"

    def literal(self, text: str) -> str:
        """A marker that has a token must be written with it."""
        pieces = re.split(f"({'|'.join(map(re.escape, self._tokens))})", text) if self._tokens else [text]
        return " ".join(self._tokens.get(piece) or string(piece) for piece in pieces if piece)

    def rule(self, expression: str, attributes: str = "") -> str:
        self.rules.append(f"r{len(self.rules)}{attributes}: {expression}")
        return f"r{len(self.rules) - 1}"

    def redefine(self, rule: str, expression: str) -> None:
        """For a rule that refers to itself, and so needs its name first."""
        self.rules[int(rule[1:])] = f"{rule}: {expression}"

    def terminal(self, expression: str) -> str:
        self.rules.append(f"T{len(self.rules)}: {expression}")
        return f"T{len(self.rules) - 1}"


def without(marker: str) -> str:
    return f"({ANY} & ~({ANY} {string(marker)} {ANY}))"


def bare_string(schema: Schema) -> str:
    if "const" in schema:
        return string(schema["const"])
    least, most, pattern = schema.get("minLength"), schema.get("maxLength"), schema.get("pattern")
    bounds = ",".join(str(each) if type(each) is int else unset for each, unset in ((least, "0"), (most, "")))
    text = f"/(?s:.{{{bounds}}})/"
    if known := STRING_FORMATS.get(str(schema.get("format"))):
        text = f"({text} & {regex(known)})"
    if not isinstance(pattern, str):
        return text
    # A schema's pattern may match anywhere, unless it is anchored. llguidance skips anchors, so one that holds for only
    # some alternatives is applied to all. That admits fewer strings than the schema does, and no wrong one.
    syntax = _ESCAPE_OR_CLASS.sub("", pattern)
    before, after = ("" if anchor in syntax else ANY for anchor in "^$")
    return f"({text} & ({before} {regex(pattern)} {after}))"


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/(?:{_NEEDS_ESCAPE.sub(lambda found: _ESCAPES.get(found[0], found[0]), pattern)})/"
