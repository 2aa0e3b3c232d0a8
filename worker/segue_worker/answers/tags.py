"""Turns arguments that stand in tags into JSON as they come. A function's schema gives each value its type."""

import re

from segue_worker.answers.cursor import Cursor, Match, after_space, group, quoted, rest_of
from segue_worker.answers.place import Mode
from segue_worker.answers.schemas import may_be_text, parameter_names, scalar
from segue_worker.answers.syntax import NEVER, UP_TO
from segue_worker.answers.values import is_json

IN_BARE_STRING = re.compile(r'[\x00-\x1f"\\<]')
_CONTAINER = r"""\s*+(?P<rest>)(?:\{\s*+["'}]|\[\s*+["'\[{\]\dtfnTFN-])"""
_WORD = r"\s*+(?P<value>[^\s<]{1,400}+)\s*?"
_MOST_GIVEN = 32
_MOST_GIVEN_CHARS = 64
"""These two bound what a place keeps of a call's parameters."""


def between_tags(cursor: Cursor, text: str, at: int) -> int:
    place, tags = cursor.place, cursor.calls and cursor.calls.parameters
    if (after := after_space(text, at)) > at:
        return after
    found = cursor.match(tags.between if tags else NEVER, text, at, or_begun=True)
    if found is None or found.partial:
        return cursor.break_off(found.end() if found else at)
    if key := found["key"]:
        cursor.add(f"{', ' if place.key else ''}{quoted(key)}: ")
        place.key = key
        _note(cursor, "")
        if group(found, "string"):
            return _begin_string(cursor, found.end())
        return cursor.enter(Mode.BEFORE_VALUE, rest_of(found))
    if found["end"] is not None:
        cursor.end_call("}")
    return rest_of(found)


def before_value(cursor: Cursor, text: str, at: int) -> int:
    """A value is a string unless its schema allows what it looks like."""
    branches, value_end = cursor.branches(), _value_end(cursor)
    kinds = {each["type"] for each in branches}
    if not kinds.isdisjoint(("", "object", "array")) and (found := cursor.match(_CONTAINER, text, at)):
        # Where a string would do as well, only the whole value tells "[1]" from "[1] Smith, 2020".
        whole = cursor.match(f"(?P<value>{UP_TO}){value_end}", text, at) if may_be_text(branches) else None
        if whole is None or is_json(whole["value"]):
            return cursor.enter(Mode.JSON, rest_of(found))
    is_choice = all("const" in each for each in branches)
    if (is_choice or kinds != {"string"}) and (found := cursor.match(_WORD + value_end, text, at)):
        _note(cursor, found["value"] if is_choice else "")
        if value := scalar(found["value"], branches):
            cursor.add(value)
            return cursor.enter(Mode.BETWEEN_TAGS, rest_of(found))
    return _begin_string(cursor, at)


def bare_string(cursor: Cursor, text: str, at: int) -> int:
    found = IN_BARE_STRING.search(text, at)
    stop = found.start() if found else len(text)
    if stop == at and (end := cursor.match(_value_end(cursor), text, at)) and _really_ends(cursor, end):
        cursor.add('"')
        return cursor.enter(Mode.BETWEEN_TAGS, rest_of(end))
    stop = max(stop, at + 1)
    cursor.add(quoted(text[at:stop])[1:-1])
    return stop


def _begin_string(cursor: Cursor, at: int) -> int:
    cursor.add('"')
    return cursor.enter(Mode.BARE_STRING, at)


def _value_end(cursor: Cursor) -> str:
    if not (tags := cursor.calls and cursor.calls.parameters):
        return NEVER
    return tags.last_value_end if cursor.last and not cursor.cut_short else tags.value_end


def _really_ends(cursor: Cursor, end: Match) -> bool:
    """With no closing tag before it, a parameter's tag is text unless the function still lacks that parameter."""
    if end["closed"] or not (key := end["key"]):
        return True
    names = parameter_names(cursor.schema)
    return key not in cursor.place.given and (key in names or not names) and not cursor.layout.enforced


def _note(cursor: Cursor, word: str) -> None:
    place = cursor.place
    if len(place.given) < _MOST_GIVEN and len(place.key) + len(word) <= _MOST_GIVEN_CHARS:
        place.given[place.key] = word
