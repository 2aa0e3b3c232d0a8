"""Reads an answer's text as it grows, and says which of it is content, reasoning and calls.

Everything that it knows is in a `Place`, whose size is bounded. So another worker goes on from a stored one, and the
cost of a character does not depend on how many came before.
"""

import json
import re
from collections.abc import Callable
from enum import IntEnum
from functools import cache, lru_cache
from typing import Any

import regex
from msgspec import Struct

from segue_schemas.delta import Part
from segue_schemas.parts import CONTENT, REASONING, part_in
from segue_worker.answers.formats import CALLS, NEVER, THOUGHTS, with_key
from segue_worker.answers.layout import Layout, branches_of, call_id, properties_of

MAX_HELD_CHARS = 4096
"""What may turn out to be a marker or a call is held back, but no more than this."""

_HEAD_CHARS = 128

Search = Callable[[str], object]
_Match = regex.Match[str]
_compile, _escape = cache(regex.compile), cache(regex.escape)
_SPACE = re.compile(r"\s*")
_ANYTHING = re.compile("")
_QUOTE = re.compile('"')
_IN_STRING = re.compile(r'["\\]')
_OUTSIDE_STRINGS = re.compile(r"[^\s\w,:.+-]")
_IN_BARE_STRING = re.compile(r'[\x00-\x1f"\\<]')
_CONTAINER = r'\s*+(?P<rest>)(?:\{\s*+["}]|\[\s*+["\[{\]\dtfn-])'
_SCALAR = r"\s*+(?P<value>-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][+-]?\d++)?|(?i:true|false|null|none))\s*?"
_WORDS = {
    "true": ("true", "boolean"),
    "false": ("false", "boolean"),
    "null": ("null", "null"),
    "none": ("null", "null"),
}


class Mode(IntEnum):
    """Stored by number."""

    START = 0
    BEFORE_THOUGHT = 1
    THOUGHT = 2
    BEFORE_CONTENT = 3
    CONTENT = 4
    JSON = 5
    BETWEEN_TAGS = 6
    BEFORE_VALUE = 7
    BARE_STRING = 8
    AFTER_CALL = 9
    ENDED = 10


class Place(Struct, array_like=True):
    """Stored in order, so a new field goes last. It names its formats, as a successor's flags may name others."""

    thoughts: str
    calls: str
    mode: Mode
    thinking: bool = False
    """A thought is open, even if a call has interrupted it."""
    held: str = ""
    begun_calls: int = 0
    whole_calls: int = 0
    depth: int = 0
    quoted: bool = False
    escaped: bool = False
    function: str = ""
    key: str = ""
    """The latest parameter of a call in tags."""


class _Undecided(Exception):
    """Only more text can tell."""

    def __init__(self, pattern: str = NEVER, at: int = 0) -> None:
        self.pattern, self.at = pattern, at


def first_place(layout: Layout) -> Place:
    keys = layout.thoughts.key if layout.thoughts else "", layout.calls.key if layout.calls else ""
    return Place(*keys, Mode.BEFORE_THOUGHT if layout.thinking else Mode.START, layout.thinking)


class Reader:
    """Each mode has a method that reads from a position, and gives the position where it has changed the mode."""

    def __init__(self, layout: Layout, request_id: str, place: Place) -> None:
        self.place = place
        self._layout = layout
        self._request_id = request_id
        self._thoughts = thoughts = with_key(THOUGHTS, place.thoughts)
        self._calls = calls = with_key(CALLS, place.calls)
        self.markers = (*(thoughts.markers if thoughts else ()), *(calls.markers if calls else ()))
        self._opening = _escape(thoughts.opening) if thoughts else NEVER
        self._closing = _escape(thoughts.closing) if thoughts else NEVER
        self._noise = thoughts.noise if thoughts else NEVER
        self._head = calls.head if calls else NEVER
        self._in_thought = _any_of((*self.markers, calls.opening if calls else ""))
        self._in_content = self._in_thought if calls or self._noise != NEVER else _any_of(())
        self._parts: list[Part] = []
        self._last = self._cut_short = False
        self._awaited = NEVER, 0
        """The pattern that the held text may yet match, and where. Those before it have failed for good."""

    @property
    def channel(self) -> int:
        mode = self.place.mode
        if Mode.JSON <= mode <= Mode.BARE_STRING:
            return self.place.begun_calls - 1
        return REASONING if Mode.BEFORE_THOUGHT <= mode <= Mode.THOUGHT else CONTENT

    @property
    def trigger(self) -> Search:
        """A text in which this finds nothing goes into the channel as it is, and need not be read.

        Whoever leaves some of a string unread must set `place.escaped` before the next text.
        """
        place = self.place
        if place.held:
            return _ANYTHING.search
        match place.mode:
            case Mode.JSON:
                return (_QUOTE if place.quoted else _OUTSIDE_STRINGS).search
            case Mode.CONTENT:
                return self._in_content.search
            case Mode.THOUGHT:
                return self._in_thought.search
            case Mode.BARE_STRING:
                return _IN_BARE_STRING.search
        return _ANYTHING.search

    def read(self, more: str) -> list[Part]:
        place, at = self.place, 0
        text, self._parts = place.held + more, []
        if self._still_awaited(text):
            place.held = text
            return self._parts
        try:
            while at < len(text):
                at = _READERS[place.mode](self, text, at)
            self._awaited = NEVER, 0
        except _Undecided as undecided:
            self._awaited = undecided.pattern, undecided.at - at
        place.held = text[at:]
        return self._parts

    def finish(self, *, cut_short: bool) -> list[Part]:
        """What was held back. An answer that is not `cut_short` ended of itself."""
        self._last, self._cut_short = True, cut_short
        self.read("")
        if self.place.mode is Mode.BETWEEN_TAGS and not cut_short:
            self._end_call("}")
        return self._parts

    def _still_awaited(self, text: str) -> bool:
        pattern, at = self._awaited
        if pattern is NEVER or not self._may_wait(text, at):
            return False
        return (_has_begun_again if len(text) <= _HEAD_CHARS else _has_begun)(pattern, text, at)

    def _start(self, text: str, at: int) -> int:
        """Space that begins an answer is content, unless a marker follows it."""
        after = _after_space(text, at)
        if after == len(text) and self._may_wait(text, at):
            raise _Undecided
        return self._preamble(text, after, at, may_think=True)

    def _before_content(self, text: str, at: int) -> int:
        if (after := _after_space(text, at)) > at:
            return after
        return self._preamble(text, at, at, may_think=bool(self._thoughts and self._thoughts.next_message))

    def _preamble(self, text: str, at: int, content_at: int, *, may_think: bool) -> int:
        if may_think and (found := self._match(self._opening, text, at)):
            self.place.thinking = True
            return self._enter(Mode.BEFORE_THOUGHT, found.end())
        if self._calls and (after := self._call(self._calls.bare, text, at)):
            return after
        return self._marker(text, at) or self._enter(Mode.CONTENT, content_at)

    def _before_thought(self, text: str, at: int) -> int:
        if (after := _after_space(text, at)) > at:
            return after
        found = self._match(self._opening, text, at)
        return found.end() if found else self._enter(Mode.THOUGHT, at)

    def _prose(self, text: str, at: int) -> int:
        found = (self._in_thought if self.place.mode is Mode.THOUGHT else self._in_content).search(text, at)
        if found is None or found.start() > at:
            return self._copy(text, at, found.start() if found else len(text))
        return self._marker(text, at) or self._copy(text, at, at + 1)

    def _marker(self, text: str, at: int) -> int | None:
        if after := self._call(self._head, text, at):
            return after
        if self.place.thinking and (found := self._match(self._closing, text, at)):
            self.place.thinking = False
            return self._enter(Mode.BEFORE_CONTENT, found.end())
        if self.place.mode is not Mode.THOUGHT and (found := self._match(self._noise, text, at)):
            return self._enter(Mode.BEFORE_CONTENT, found.end())
        return None

    def _call(self, head: str, text: str, at: int) -> int | None:
        """Begins a call, if one of a known function stands here."""
        found, place, calls = self._match(head, text, at, or_begun=self._cut_short), self.place, self._calls
        if found is None or calls is None:
            return None
        whole = found.groupdict().get("whole")
        name, arguments = _read_whole(whole) if whole else (found["name"], "")
        if name not in self._layout.functions or not (whole or _has_rest(found)):
            return None
        index, place.begun_calls = place.begun_calls, place.begun_calls + 1
        opening = "{" if calls.parameters else arguments
        self._parts.append(Part("tool_call", opening, index, call_id(calls, f"{self._request_id}:{index}"), name))
        if whole:
            self._end_call()
            return found.end()
        place.function, place.key = name if calls.parameters else "", ""
        return self._enter(Mode.BETWEEN_TAGS if calls.parameters else Mode.JSON, _rest(found))

    def _json(self, text: str, at: int) -> int:
        """Only brackets and strings are followed. A character that JSON cannot have breaks the call off."""
        place, stop = self.place, at + self.place.escaped
        place.escaped = False
        while found := (_IN_STRING if place.quoted else _OUTSIDE_STRINGS).search(text, stop):
            character, stop = found[0], found.end()
            if character == '"':
                place.quoted = not place.quoted
            elif place.quoted:
                stop += 1
                place.escaped = stop > len(text)
            elif character in "{[":
                place.depth += 1
            elif character not in "}]":
                self._copy(text, at, stop - 1)
                place.depth = 0
                return self._enter(Mode.AFTER_CALL, stop - 1)
            elif place.depth > 1:
                place.depth -= 1
            else:
                self._copy(text, at, stop)
                place.depth = 0
                self._enter(Mode.BETWEEN_TAGS, stop) if place.key else self._end_call()
                return stop
        return self._copy(text, at, len(text))

    def _between_tags(self, text: str, at: int) -> int:
        place, tags = self.place, self._calls and self._calls.parameters
        if (after := _after_space(text, at)) > at or not tags:
            return after
        if found := self._match(tags.key, text, at):
            self._add(f"{', ' if place.key else ''}{_quoted(found['key'])}: ")
            place.key = found["key"]
            if found.groupdict().get("string"):
                self._add('"')
                return self._enter(Mode.BARE_STRING, found.end())
            return self._enter(Mode.BEFORE_VALUE, _rest(found))
        if found := self._match(tags.value_end, text, at, or_begun=True):
            return _rest(found)
        if found := self._match(_escape(tags.end), text, at):
            self._end_call("}")
            return found.end()
        return self._enter(Mode.AFTER_CALL, at)

    def _before_value(self, text: str, at: int) -> int:
        """A value is a string unless its schema allows what it looks like."""
        function, tags = self._layout.functions.get(self.place.function), self._calls and self._calls.parameters
        root = (function and function.parameters) or {}
        kinds = {each["type"] for each in branches_of(properties_of(root).get(self.place.key), root)}
        if not kinds.isdisjoint(("", "object", "array")) and (found := self._match(_CONTAINER, text, at)):
            return self._enter(Mode.JSON, _rest(found))
        if kinds != {"string"} and tags and (found := self._match(_SCALAR + tags.value_end, text, at)):
            value, *fitting = _WORDS.get(found["value"].lower(), (found["value"], "integer", "number"))
            if not kinds.isdisjoint(("", *fitting)):
                self._add(value)
                return self._enter(Mode.BETWEEN_TAGS, _rest(found))
        self._add('"')
        return self._enter(Mode.BARE_STRING, at)

    def _bare_string(self, text: str, at: int) -> int:
        found, tags = _IN_BARE_STRING.search(text, at), self._calls and self._calls.parameters
        stop = found.start() if found else len(text)
        if stop == at and tags and (end := self._match(tags.value_end, text, at, or_begun=not self._cut_short)):
            self._add('"')
            return self._enter(Mode.BETWEEN_TAGS, _rest(end))
        stop = max(stop, at + 1)
        self._add(_quoted(text[at:stop])[1:-1])
        return stop

    def _after_call(self, text: str, at: int) -> int:
        if (after := _after_space(text, at)) > at or not (calls := self._calls):
            return after
        if begun := self._call(calls.head, text, at) or self._call(calls.again, text, at):
            return begun
        if found := self._match(calls.filler, text, at, or_begun=True):
            return found.end()
        found = self._match(calls.end, text, at, or_begun=True)
        return self._enter(Mode.BEFORE_CONTENT, found.end() if found else at)

    def _end_call(self, closing: str = "") -> None:
        self._add(closing)
        self.place.whole_calls += 1
        self.place.function = self.place.key = ""
        self.place.mode = Mode.ENDED if self._layout.one_call else Mode.AFTER_CALL

    def _match(self, pattern: str, text: str, at: int, *, or_begun: bool = False) -> _Match | None:
        """`or_begun`: at the answer's very end, the start of a match is as good as all of it."""
        found = None if pattern is NEVER else _compile(pattern).match(text, at, partial=True)
        if found is None or not found.partial:
            return found
        if self._may_wait(text, at):
            raise _Undecided(pattern, at)
        return found if or_begun and self._last and at < len(text) else None

    def _may_wait(self, text: str, at: int) -> bool:
        return not self._last and len(text) - at <= MAX_HELD_CHARS

    def _enter(self, mode: Mode, at: int) -> int:
        self.place.mode = mode
        return at

    def _copy(self, text: str, start: int, stop: int) -> int:
        self._add(text[start:stop])
        return stop

    def _add(self, text: str) -> None:
        if text:
            self._parts.append(part_in(self.channel, text))


_READERS: dict[Mode, Callable[[Reader, str, int], int]] = {
    Mode.START: Reader._start,
    Mode.BEFORE_THOUGHT: Reader._before_thought,
    Mode.THOUGHT: Reader._prose,
    Mode.BEFORE_CONTENT: Reader._before_content,
    Mode.CONTENT: Reader._prose,
    Mode.JSON: Reader._json,
    Mode.BETWEEN_TAGS: Reader._between_tags,
    Mode.BEFORE_VALUE: Reader._before_value,
    Mode.BARE_STRING: Reader._bare_string,
    Mode.AFTER_CALL: Reader._after_call,
    Mode.ENDED: lambda _, text, at: len(text),
}


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Finds the characters that they begin with."""
    firsts = "".join({marker[:1] for marker in markers})
    return re.compile(f"[{re.escape(firsts)}]" if firsts else NEVER)


def _has_begun(pattern: str, text: str, at: int) -> bool:
    found = _compile(pattern).match(text, at, partial=True)
    return found is not None and found.partial


_has_begun_again = lru_cache(maxsize=4096)(_has_begun)
"""Every call of one function begins with the same tokens, and the patterns for those are the slowest."""


def _after_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def _has_rest(found: _Match) -> bool:
    return found.groupdict().get("rest") is not None


def _rest(found: _Match) -> int:
    return found.start("rest") if _has_rest(found) else found.end()


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_whole(text: str) -> tuple[str, str]:
    """The name and the arguments. The name is empty if the object is no call."""
    try:
        call = json.loads(text)
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        name, spelt = call["name"], _quoted(arguments).encode(errors="replace").decode()
    except (ValueError, KeyError, RecursionError):
        return "", ""
    only_a_call = call.keys() <= {"name", "arguments", "parameters", "type", "id"}
    return (name, spelt) if only_a_call and isinstance(name, str) and isinstance(arguments, dict) else ("", "")
