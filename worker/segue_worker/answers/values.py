"""Turns arguments in brackets into JSON as they come, from JSON itself, Python's notation or Gemma's.

Only strings, words and brackets are followed, and slips are mended where their meaning is plain. Whatever else is wrong
stays wrong, and the splitter finds it when it checks the whole arguments.
"""

import codecs
import re

import msgspec

from segue_worker.answers.cursor import Cursor, after_space, quoted, rest_of
from segue_worker.answers.place import Mode, Place
from segue_worker.answers.schemas import ANYTHING, Schema, scalar
from segue_worker.answers.syntax import GEMMA_QUOTE, Notation

_IN_JSON_STRING = re.compile(r'["\\\x00-\x1f]')
_IN_OTHER_STRING = re.compile(r"""["'\\\x00-\x1f]""")
_IN_GEMMA_STRING = re.compile(r'["\\\x00-\x1f<}]')
_OUTSIDE_STRINGS = re.compile(r"[^ \t\r\n0-9:.+-]")
_ANY = re.compile("")
_SOUND_STRING = re.compile(r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt])*+(\\)?')

_HEX = "[0-9a-fA-F]"
_PYTHON_ESCAPE = (
    rf"""(?P<json>\\u{_HEX}{{4}})|\\(?:[\\'"abfnrtv\n]|x{_HEX}{{2}}|U00(?:0{_HEX}|10){_HEX}{{4}}"""
    r"|[0-3][0-7]{2}|[0-7]{1,2}+(?P<rest>)[^0-7])"
)
_PYTHON_QUOTE = r"""'''|\"\"\"|'(?P<rest>)'?+[^']|"(?P<rest>)"?+[^"]"""
_NEXT_VALUE = r"""\s++(?:['"]|\w++=)|\s*+[,+]"""
_AFTER_STRING = rf"['\"](?:{_NEXT_VALUE}|\s*+[:)\]}}])"
_AFTER_ARGUMENT = rf"['\"](?:{_NEXT_VALUE}|\s*+\)\s*+(?:NEXT_CALL|[,;]?+\s*+(?:<|\]\s*+[^'\"\])])))"
"""Models leave the quotes inside a Python string unescaped, so one closes it only if one of these follows."""
_GEMMA_QUOTE = re.escape(GEMMA_QUOTE)
_GEMMA_STRING_END = rf"{_GEMMA_QUOTE}|(?P<rest>)\}}<tool_call\|>"

_JSON_WORD = r"(?P<word>\w++)(?P<rest>)\s*+(?P<next>\S)"
_KEY_OR_ITEM = r"(?P<word>[^:=,(){}\[\]<]++)(?P<rest>)(?P<next>.)"
_BARE_VALUE = r"(?P<word>[^,(){}\[\]<]++)(?P<rest>)(?P<next>.)"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_NO_STRING: list[Schema] = [{"type": "number"}]
_ZERO_PADDED = re.compile(r"0[0-9]+")


def is_json(text: str, kind: type = msgspec.Raw) -> bool:
    try:
        msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError):
        return False
    return True


def value_trigger(place: Place) -> re.Pattern[str]:
    """Finds what `read_value` would not just copy."""
    if place.quoted:
        return _ANY if place.escaped else _IN_JSON_STRING
    if place.quote:
        return _IN_GEMMA_STRING if place.quote == GEMMA_QUOTE else _IN_OTHER_STRING
    return _OUTSIDE_STRINGS if place.notation is Notation.JSON else _ANY


def skim(place: Place, text: str) -> bool:
    """A short way for a piece of a JSON string that is sound as it is. Escapes are too common for the long one."""
    if found := place.quoted and not place.held and _SOUND_STRING.fullmatch("\\" + text if place.escaped else text):
        place.escaped = bool(found[1])
    return bool(found)


def read_value(cursor: Cursor, text: str, at: int) -> int:
    place = cursor.place
    if place.escaped:
        return _after_backslash(cursor, text, at)
    found = value_trigger(place).search(text, at)
    if found is None or found.start() > at:
        return cursor.copy(text, at, found.start() if found else len(text))
    if place.quoted:
        return _in_json_string(cursor, text, at)
    if place.quote:
        return (_in_gemma_string if place.quote == GEMMA_QUOTE else _in_python_string)(cursor, text, at)
    if (after := after_space(text, at)) > at:
        return after
    stop = _between_strings(cursor, text, at)
    place.after_key = text[at] in ":="
    return stop


def _after_backslash(cursor: Cursor, text: str, at: int) -> int:
    """A backslash that begins no escape, as in a regular expression, stands for itself."""
    sound = text[at] in '"\\/bfnrt' or cursor.match(f"u{_HEX}{{4}}", text, at)
    cursor.place.escaped = False
    cursor.add(text[at] if sound else "\\")
    return at + bool(sound)


def _in_json_string(cursor: Cursor, text: str, at: int) -> int:
    if (character := text[at]) < " ":
        return _as_text(cursor, text, at)
    cursor.place.escaped, cursor.place.quoted = character == "\\", character != '"'
    return cursor.copy(text, at, at + 1)


def _in_gemma_string(cursor: Cursor, text: str, at: int) -> int:
    found = cursor.match(_GEMMA_STRING_END, text, at)
    return _toggle_string(cursor, "", rest_of(found)) if found else _as_text(cursor, text, at)


def _in_python_string(cursor: Cursor, text: str, at: int) -> int:
    place = cursor.place
    if text[at] == "\\" and (found := cursor.match(_PYTHON_ESCAPE, text, at)):
        stop = rest_of(found)
        meant = found["json"] or quoted(codecs.decode(text[at:stop], "unicode_escape"))[1:-1]
        # Half a character cannot be stored or sent, so it becomes JSON's escape for the same.
        cursor.add(meant.encode(errors="backslashreplace").decode())
        return stop
    if text[at] == place.quote[0]:
        closing = place.quote if len(place.quote) > 1 else _AFTER_STRING
        if closing is _AFTER_STRING and place.notation is Notation.PYTHON and place.depth == 1 and cursor.calls:
            closing = _AFTER_ARGUMENT.replace("NEXT_CALL", cursor.calls.again)
        if cursor.match(closing, text, at, or_begun=len(place.quote) == 1):
            return _toggle_string(cursor, "", at + len(place.quote))
    return _as_text(cursor, text, at)


def _as_text(cursor: Cursor, text: str, at: int) -> int:
    cursor.add(quoted(text[at])[1:-1])
    return at + 1


def _toggle_string(cursor: Cursor, quote: str, at: int) -> int:
    cursor.place.quote = quote
    cursor.add('"')
    return at


def _between_strings(cursor: Cursor, text: str, at: int) -> int:
    place, character = cursor.place, text[at]
    is_json = place.notation is Notation.JSON
    if character == '"' and place.notation is not Notation.PYTHON:
        place.quoted = True
        return cursor.copy(text, at, at + 1)
    if character in "'\"":
        stop = rest_of(found) if (found := cursor.match(_PYTHON_QUOTE, text, at)) else at + 1
        return _toggle_string(cursor, text[at:stop], stop)
    if character in ("{[}]" if is_json else "{[(}])"):
        return _bracket(cursor, character, at + 1)
    if character == ",":
        found = cursor.match(r",\s*+(?P<next>\S)", text, at)
        cursor.add("" if found and found["next"] in "}])" else "," if is_json else ", ")
        return at + 1
    if is_json:
        return _json_word(cursor, text, at)
    if character in ":=":
        cursor.add(": ")
        return at + 1
    return _marker(cursor, text, at) if character == "<" else _word(cursor, text, at)


def _bracket(cursor: Cursor, character: str, stop: int) -> int:
    """Python's outer parentheses hold the arguments, and any others a tuple."""
    place, opens = cursor.place, character in "{[("
    place.depth += opens
    if character in "()":
        character = ("{}" if place.depth == 1 else "[]")[not opens]
    cursor.add(character)
    place.depth -= not opens
    if place.depth <= 0:
        cursor.enter(Mode.BETWEEN_TAGS, stop) if cursor.calls and cursor.calls.parameters else cursor.end_call()
    return stop


def _json_word(cursor: Cursor, text: str, at: int) -> int:
    """A character that JSON cannot have breaks the call off."""
    if (found := cursor.match(_JSON_WORD, text, at, or_begun=True)) is None:
        return cursor.break_off(at)
    if found.partial:
        return cursor.copy(text, at, len(text))
    word = found["word"]
    cursor.add(quoted(word) if found["next"] == ":" else _PYTHON_WORDS.get(word, word))
    return rest_of(found)


def _marker(cursor: Cursor, text: str, at: int) -> int:
    place = cursor.place
    if place.notation is Notation.GEMMA and (found := cursor.match(_GEMMA_QUOTE, text, at)):
        return _toggle_string(cursor, GEMMA_QUOTE, found.end())
    if place.depth == 1 and cursor.calls and cursor.match(cursor.calls.end, text, at):
        cursor.end_call("}")
        return at
    return cursor.break_off(at)


def _word(cursor: Cursor, text: str, at: int) -> int:
    place = cursor.place
    found = cursor.match(_BARE_VALUE if place.after_key else _KEY_OR_ITEM, text, at, or_begun=True)
    if found is None or found.partial:
        return cursor.break_off(found.end() if found else at)
    word = found["word"].strip()
    if found["next"] in ":=":
        place.key = word if place.depth == 1 else place.key
        cursor.add(quoted(word))
    elif place.notation is Notation.GEMMA or _ZERO_PADDED.fullmatch(word):
        cursor.add(scalar(word, cursor.branches() if place.depth == 1 else ANYTHING) or quoted(word))
    elif value := scalar(word, _NO_STRING):
        cursor.add(value)
    else:  # A variable or an expression has no value here.
        return cursor.break_off(at)
    return rest_of(found)
