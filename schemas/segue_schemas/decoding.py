"""From users' JSON to typed values, with one style of error."""

import codecs
import re
from typing import Any, TypeVar

import msgspec

from segue_schemas.census import MAX_DIGITS, Census, count
from segue_schemas.errors import InvalidField, RequestError

_MAX_CONTAINERS = 250_000
_MAX_STRINGS = 500_000
_MAX_VALUES = 4_250_000
_T = TypeVar("_T")
_PLACE = re.compile(r"(.*) - at (?:`key` in )?`\$(.*)`", re.DOTALL)
_BYTE = re.compile(r"\(byte (\d+)\)")
_NOT_FINITE = re.compile(rb"NaN|Infinity")
_SURROGATES = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))", re.IGNORECASE)


def decode(data: bytes, kind: type[_T]) -> _T:
    if len(data) > _MAX_CONTAINERS:
        checked_census(data)
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind)
    except msgspec.ValidationError as error:
        raise _refusal(error) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError("invalid_request", f"not valid JSON: {_cause(data, error)}") from None
    except RecursionError:
        raise RequestError("invalid_request", "the JSON is nested too deeply") from None


def convert(value: Any, kind: type[_T], *, at: str = "", lax: bool = False) -> _T:
    """For a value that is already decoded, and stands `at` that field. `lax` reads `8.0` and `"8"` as 8."""
    try:
        return msgspec.convert(value, kind, strict=not lax)
    except msgspec.ValidationError as error:
        raise _refusal(error, at) from None


def checked_census(data: bytes) -> Census:
    """Building more than these limits allow would hold up every stream of the process."""
    found = count(data, _MAX_VALUES)
    if found.containers > _MAX_CONTAINERS:
        raise RequestError("too_large", f"the JSON has more than {_MAX_CONTAINERS} opening brackets")
    if found.strings > _MAX_STRINGS:
        raise RequestError("invalid_request", f"the JSON has more than {_MAX_STRINGS} strings")
    if found.values > _MAX_VALUES:
        raise RequestError("invalid_request", f"the JSON has more than {_MAX_VALUES} values")
    if found.has_long_number:
        raise RequestError("invalid_request", f"the JSON has a number of more than {MAX_DIGITS} digits")
    return found


def _refusal(error: msgspec.ValidationError, at: str = "") -> RequestError:
    """msgspec gives the place only within its message."""
    located = _PLACE.fullmatch(str(error))
    cause, place = located.groups() if located else (str(error), "")
    place, cause = (at + place).lstrip("."), cause[0].lower() + cause[1:]
    return InvalidField.because(place, cause) if place else RequestError("invalid_request", cause)


def _cause(data: bytes, error: Exception) -> object:
    """Python's `json` writes `NaN` and `Infinity`, which msgspec calls an invalid character at some byte."""
    at = int(found[1]) if (found := _BYTE.search(str(error))) else len(data)
    if word := _NOT_FINITE.search(data, at, at + len(codecs.BOM_UTF8) + len("Infinity")):
        return f"`{word[0].decode()}` at byte {word.start()} is not a JSON number: write a number or null"
    return _lone_surrogate(data) or error


def _lone_surrogate(data: bytes) -> str | None:
    """msgspec takes one for the end of the input."""
    lone = next((each for each in _SURROGATES.finditer(data) if each[1]), None)
    if lone is None:
        return None
    escape = lone[0].decode(errors="replace")
    return f"{escape} at byte {lone.start()} is a lone surrogate, which is half of a character that was cut in two"
