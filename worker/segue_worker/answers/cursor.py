"""What all parts of the reader share: matching a text that still grows, and collecting the parts."""

import json
import re
from functools import cache

import regex

from segue_schemas.delta import Part
from segue_schemas.parts import CONTENT, REASONING, part_in
from segue_worker.answers.formats import CALLS, with_key
from segue_worker.answers.layout import Layout
from segue_worker.answers.place import Mode, Place
from segue_worker.answers.schemas import Schema, parameter_branches
from segue_worker.answers.syntax import NEVER, Notation

MAX_HELD_CHARS = 4096
"""What may turn out to be a marker or a call is held back, but no more than this."""

Match = regex.Match[str]
compiled = cache(regex.compile)
quoted = json.JSONEncoder(ensure_ascii=False).encode
_SPACE = re.compile(r"\s*")


class Undecided(Exception):
    """Only more text can tell. Whoever raises it has changed nothing since the position that it was given."""

    def __init__(self, pattern: str = NEVER, at: int = 0) -> None:
        self.pattern, self.at = pattern, at


class Cursor:
    def __init__(self, layout: Layout, place: Place) -> None:
        self.layout = layout
        self.place = place
        self.calls = with_key(CALLS, place.calls)
        self.parts: list[Part] = []
        self.last = False
        """No more text will come."""
        self.cut_short = False
        """The model did not end the answer itself."""

    @property
    def channel(self) -> int:
        mode = self.place.mode
        if Mode.JSON <= mode <= Mode.BARE_STRING:
            return self.place.begun_calls - 1
        return REASONING if Mode.BEFORE_THOUGHT <= mode <= Mode.THOUGHT else CONTENT

    @property
    def schema(self) -> Schema:
        """That of the latest call's function."""
        function = self.layout.functions.get(self.place.function)
        return (function and function.parameters) or {}

    def branches(self) -> list[Schema]:
        """What the latest parameter may be."""
        return parameter_branches(self.schema, self.place.key, self.place.given)

    def match(self, pattern: str, text: str, at: int, *, or_begun: bool = False) -> Match | None:
        """`or_begun`: at the answer's very end, the start of a match is as good as all of it."""
        found = None if pattern is NEVER else compiled(pattern).match(text, at, partial=True)
        if found is None or not found.partial:
            return found
        if self.may_wait(text, at):
            raise Undecided(pattern, at)
        return found if or_begun and self.last and at < len(text) else None

    def may_wait(self, text: str, at: int) -> bool:
        return not self.last and len(text) - at <= MAX_HELD_CHARS

    def enter(self, mode: Mode, at: int) -> int:
        self.place.mode = mode
        return at

    def copy(self, text: str, start: int, stop: int) -> int:
        self.add(text[start:stop])
        return stop

    def add(self, text: str) -> None:
        if text:
            self.parts.append(part_in(self.channel, text))

    def end_call(self, closing: str = "") -> None:
        self.add(closing)
        self.break_off(0)
        self.place.whole_calls += 1
        self.place.mode = Mode.ENDED if self.layout.one_call else Mode.AFTER_CALL

    def break_off(self, at: int) -> int:
        """Leaves a call that is not whole."""
        place = self.place
        place.depth, place.key, place.given, place.after_key, place.notation = 0, "", {}, False, Notation.JSON
        return self.enter(Mode.AFTER_CALL, at)


def after_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def group(found: Match, name: str) -> str | None:
    """None also if the pattern has no such group."""
    return found[name] if name in found.re.groupindex else None


def rest_of(found: Match) -> int:
    return found.end() if group(found, "rest") is None else found.start("rest")
