"""Reads an answer's text as it grows, and says which of it is content, reasoning and calls.

Everything that it knows is in a `Place`, whose size is bounded. So another worker goes on from a stored one, and the
cost of a character does not depend on how many came before.

Models draft calls in their thoughts, and may then reject them. So from such a draft on, a thought is held back. If the
thought closes, all of that was reasoning. If the model ends its answer without closing it, the calls count.
"""

import json
import re
from collections.abc import Callable
from functools import cache, lru_cache

import msgspec
import regex

from segue_schemas.delta import Part
from segue_worker.answers import tags
from segue_worker.answers.cursor import Cursor, Undecided, after_space, compiled, group, rest_of
from segue_worker.answers.formats import THOUGHTS, with_key
from segue_worker.answers.layout import Layout, call_id
from segue_worker.answers.place import Mode, Place
from segue_worker.answers.schemas import parameter_names
from segue_worker.answers.syntax import NEVER, UP_TO, Notation
from segue_worker.answers.values import read_value, value_trigger

Search = Callable[[str], object]

_HEAD_CHARS = 128
_ANYTHING = re.compile("")
_FIELD = r'"(?P<key>\w++)"\s*+:'
_CALL_FIELDS = frozenset(("name", "arguments", "parameters", "type", "id"))
_escape = cache(regex.escape)


class Reader(Cursor):
    """Each mode has a function that reads from a position, and gives the position up to which it has read."""

    def __init__(self, layout: Layout, request_id: str, place: Place) -> None:
        super().__init__(layout, place)
        self.thoughts = thoughts = with_key(THOUGHTS, place.thoughts)
        calls = self.calls
        self.markers = (*(thoughts.markers if thoughts else ()), *(calls.markers if calls else ()))
        self.offset = 0
        """That of the token whose text is being read."""
        self._request_id = request_id
        self._opening = _either(_escape(thoughts.opening), thoughts.other_opening) if thoughts else NEVER
        self._closing = _either(_escape(thoughts.closing), thoughts.other_closing) if thoughts else NEVER
        self._noise = thoughts.noise if thoughts else NEVER
        self._head = _either(calls.head, NEVER if layout.enforced else calls.unmarked) if calls else NEVER
        self._in_thought = _any_of((*self.markers, calls.opening if calls and not calls.lookalike else ""))
        self._in_content = self._in_thought if calls or self._noise != NEVER else _any_of(())
        self._drafts_count = False
        self._awaited = NEVER, 0
        """The pattern that the held text may yet match, and where. Those before it have failed for good."""

    @property
    def trigger(self) -> Search:
        """A text in which this finds nothing goes into the channel as it is, and need not be read."""
        place = self.place
        if place.held:
            return _ANYTHING.search
        match place.mode:
            case Mode.JSON:
                return value_trigger(place).search
            case Mode.CONTENT:
                return self._in_content.search
            case Mode.THOUGHT:
                return self._in_thought.search
            case Mode.BARE_STRING:
                return tags.IN_BARE_STRING.search
        return _ANYTHING.search

    def read(self, more: str) -> list[Part]:
        place, at = self.place, 0
        text, self.parts = place.held + more, []
        if self._still_awaited(text):
            place.held = text
            return self.parts
        try:
            while at < len(text):
                at = _READERS[place.mode](self, text, at)
            self._awaited = NEVER, 0
        except Undecided as undecided:
            self._awaited = undecided.pattern, undecided.at - at
        place.held = text[at:]
        return self.parts

    def finish(self, *, cut_short: bool, interrupted: bool = False) -> list[Part]:
        """What was held back. An answer that is not `cut_short` ended of itself, or a stop string `interrupted` it."""
        self.last, self.cut_short = True, cut_short
        self._drafts_count = not (cut_short or interrupted) and self.place.draft_at is None
        self.read("")
        if self.place.mode is Mode.BETWEEN_TAGS and not cut_short:
            self.end_call("}")
        return self.parts

    def calls_in_draft(self, draft: str) -> list[Part]:
        """For an answer that has ended inside a thought, whose text since `draft_at` has gone out as reasoning."""
        self.place.held, self.place.draft_at = draft, None
        return [part for part in self.finish(cut_short=False) if part.type == "tool_call"]

    def _still_awaited(self, text: str) -> bool:
        pattern, at = self._awaited
        if pattern is NEVER or not self.may_wait(text, at):
            return False
        return (_has_begun_again if len(text) <= _HEAD_CHARS else _has_begun)(pattern, text, at)

    def _start(self, text: str, at: int) -> int:
        """Space that begins an answer is content, unless a marker follows it."""
        after = after_space(text, at)
        if after == len(text) and self.may_wait(text, at):
            raise Undecided
        return self._preamble(text, after, at, may_think=True)

    def _before_content(self, text: str, at: int) -> int:
        if (after := after_space(text, at)) > at:
            return after
        if self.calls and self.place.begun_calls and (found := self.match(self.calls.end, text, at)):
            return found.end()
        return self._preamble(text, at, at, may_think=bool(self.thoughts and self.thoughts.next_message))

    def _preamble(self, text: str, at: int, content_at: int, *, may_think: bool) -> int:
        if may_think and (found := self.match(self._opening, text, at)):
            self.place.thinking = True
            return self.enter(Mode.BEFORE_THOUGHT, found.end())
        if found := self.match(self._closing, text, at):
            return self._close_thought(found.end())
        if self.calls and (after := self._call(self.calls.bare, text, at, bare=True)):
            return after
        return self._marker(text, at) or self.enter(Mode.CONTENT, content_at)

    def _before_thought(self, text: str, at: int) -> int:
        if (after := after_space(text, at)) > at:
            return after
        found = self.match(self._opening, text, at)
        return found.end() if found else self.enter(Mode.THOUGHT, at)

    def _prose(self, text: str, at: int) -> int:
        found = (self._in_thought if self.place.mode is Mode.THOUGHT else self._in_content).search(text, at)
        if found is None or found.start() > at:
            return self.copy(text, at, found.start() if found else len(text))
        return self._marker(text, at) or self.copy(text, at, at + 1)

    def _marker(self, text: str, at: int) -> int | None:
        in_thought = self.place.mode is Mode.THOUGHT
        if self.place.thinking and (found := self.match(self._closing, text, at)):
            return self._close_thought(found.end())
        if in_thought and not self._drafts_count:
            return self._draft(text, at)
        if after := self._call(self._head, text, at):
            return after
        if not in_thought and (found := self.match(self._noise, text, at)):
            return self.enter(Mode.BEFORE_CONTENT, found.end())
        return None

    def _close_thought(self, at: int) -> int:
        self.place.thinking, self.place.draft_at = False, None
        return self.enter(Mode.BEFORE_CONTENT, at)

    def _draft(self, text: str, at: int) -> int | None:
        if self.place.draft_at is None and self.match(self._head, text, at):
            if found := self.match(f"{UP_TO}(?P<rest>){self._closing}", text, at):
                return self.copy(text, at, rest_of(found))
            self.place.draft_at = self.offset
        return None

    def _call(self, head: str, text: str, at: int, *, bare: bool = False) -> int | None:
        """Begins a call, if one stands here."""
        found, place, calls = self.match(head, text, at, or_begun=self.cut_short), self.place, self.calls
        if found is None or calls is None:
            return None
        whole, functions = group(found, "whole"), self.layout.functions
        name, arguments = _read_whole(whole) if whole else (found["name"], "")
        if not name or not (whole or group(found, "rest") is not None):
            return None
        if name not in functions and name.removeprefix("functions.") in functions:
            name = name.removeprefix("functions.")
        # With no marker and no arguments, an object such as {"name": "Ada"} is just an answer.
        if name not in functions and (self.layout.enforced or (bare and whole and not arguments)):
            return None
        index, place.begun_calls, place.function = place.begun_calls, place.begun_calls + 1, name
        opening = "{" if calls.parameters else arguments or "{}" if whole else ""
        self.parts.append(Part("tool_call", opening, index, call_id(calls, f"{self._request_id}:{index}"), name))
        if whole:
            self.end_call()
            return found.end()
        if calls.notation is Notation.GEMMA:
            place.notation = Notation.GEMMA
        elif text.startswith("(", rest_of(found)):
            place.notation = Notation.PYTHON
        place.key = ""
        return self.enter(Mode.BETWEEN_TAGS if calls.parameters else Mode.JSON, rest_of(found))

    def _after_call(self, text: str, at: int) -> int:
        if (after := after_space(text, at)) > at:
            return after
        if not (calls := self.calls):
            return self.enter(Mode.BEFORE_CONTENT, at)
        if begun := self._call(self._head, text, at) or self._call(calls.again, text, at):
            return begun
        field = self.match(_FIELD, text, at)
        if field and field["key"] not in _CALL_FIELDS and field["key"] in parameter_names(self.schema):
            # A brace too many has left an argument outside the call, which has gone out without it.
            self.place.whole_calls, self.place.function = self.place.whole_calls - 1, ""
        if found := self.match(calls.filler, text, at, or_begun=True):
            return found.end() if found.partial else rest_of(found)
        found = self.match(calls.end, text, at, or_begun=True)
        return self.enter(Mode.BEFORE_CONTENT, found.end() if found else at)


_READERS: dict[Mode, Callable[[Reader, str, int], int]] = {
    Mode.START: Reader._start,
    Mode.BEFORE_THOUGHT: Reader._before_thought,
    Mode.THOUGHT: Reader._prose,
    Mode.BEFORE_CONTENT: Reader._before_content,
    Mode.CONTENT: Reader._prose,
    Mode.JSON: read_value,
    Mode.BETWEEN_TAGS: tags.between_tags,
    Mode.BEFORE_VALUE: tags.before_value,
    Mode.BARE_STRING: tags.bare_string,
    Mode.AFTER_CALL: Reader._after_call,
    Mode.ENDED: lambda _, text, at: len(text),
}


@cache
def _either(one: str, other: str) -> str:
    return one if other is NEVER else f"(?:{one}|{other})"


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Finds the characters that they begin with."""
    firsts = "".join({marker[:1] for marker in markers})
    return re.compile(f"[{re.escape(firsts)}]" if firsts else NEVER)


def _has_begun(pattern: str, text: str, at: int) -> bool:
    found = compiled(pattern).match(text, at, partial=True)
    return found is not None and found.partial


_has_begun_again = lru_cache(maxsize=4096)(_has_begun)
"""Every call of one function begins with the same tokens, and the patterns for those are the slowest."""


def _read_whole(text: str) -> tuple[str, str]:
    """The name, which is empty if the object is no call, and the arguments, which are empty if it gives none."""
    try:
        call = msgspec.json.decode(_mended(text), type=dict[str, msgspec.Raw])
        name = msgspec.json.decode(call["name"], type=str)
        arguments = bytes(call.get("arguments") or call.get("parameters") or b"").decode()
        if arguments.startswith('"'):
            arguments = _mended(json.loads(arguments).strip()) or "{}"
        arguments = "{}" if arguments in ("null", "[]") else arguments
        msgspec.json.decode(arguments or "{}", type=dict[str, msgspec.Raw])
    except (ValueError, KeyError, RecursionError):
        return "", ""
    return (name, arguments) if call.keys() <= _CALL_FIELDS else ("", "")


def _mended(text: str) -> str:
    """An object with its slips mended, as if it had been read as it came. Any other text stays as it is."""
    cursor, at = Cursor(Layout(), Place("", "", Mode.JSON, begun_calls=1)), 0
    cursor.last = True
    while at < len(text) and cursor.place.mode is Mode.JSON:
        at = read_value(cursor, text, at)
    return "".join([part.text for part in cursor.parts]) + text[at:]
