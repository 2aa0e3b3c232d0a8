"""From users' JSON to typed values, with one style of error."""

import codecs
import re
from typing import Any, TypeVar

import msgspec

from segue_schemas.errors import RequestError

_MAX_BRACKETS = 250_000
_T = TypeVar("_T")
_PLACE = re.compile(r"(.*) - at (?:`key` in )?`\$(.*)`", re.DOTALL)
_SURROGATES = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))", re.IGNORECASE)


def decode(data: bytes, kind: type[_T]) -> _T:
    # Building millions of lists would hold up every stream of the process.
    if len(data) > _MAX_BRACKETS and data.count(b"[") + data.count(b"{") > _MAX_BRACKETS:
        raise RequestError("too_large", f"the JSON has more than {_MAX_BRACKETS} opening brackets")
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind)
    except msgspec.ValidationError as error:
        raise _refusal(error) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError("invalid_request", f"not valid JSON: {_lone_surrogate(data) or error}") from None
    except RecursionError:
        raise RequestError("invalid_request", "the JSON is nested too deeply") from None


def convert(value: Any, kind: type[_T], *, at: str = "", lax: bool = False) -> _T:
    """For a value that is already decoded, and stands `at` that field. `lax` reads `8.0` and `"8"` as 8."""
    try:
        return msgspec.convert(value, kind, strict=not lax)
    except msgspec.ValidationError as error:
        raise _refusal(error, at) from None


def _refusal(error: msgspec.ValidationError, at: str = "") -> RequestError:
    """msgspec gives the place only within its message."""
    located = _PLACE.fullmatch(str(error))
    cause, place = located.groups() if located else (str(error), "")
    place, cause = (at + place).lstrip("."), cause[0].lower() + cause[1:]
    return RequestError("invalid_request", f"`{place}`: {cause}" if place else cause)


def _lone_surrogate(data: bytes) -> str | None:
    """msgspec takes one for the end of the input."""
    lone = next((each for each in _SURROGATES.finditer(data) if each[1]), None)
    if lone is None:
        return None
    escape = lone[0].decode(errors="replace")
    return f"{escape} at byte {lone.start()} is a lone surrogate, which is half of a character that was cut in two"
