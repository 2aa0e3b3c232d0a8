"""Where a reader stands in an answer. It is stored with the answer, so that another worker can go on from it."""

from enum import IntEnum

import msgspec
from msgspec import Struct

from segue_schemas.errors import UnknownFormat
from segue_worker.answers.formats import CALLS, THOUGHTS, with_key
from segue_worker.answers.layout import Layout
from segue_worker.answers.syntax import Notation


class Mode(IntEnum):
    """Stored by number."""

    START = 0
    BEFORE_THOUGHT = 1
    THOUGHT = 2
    BEFORE_CONTENT = 3
    CONTENT = 4
    JSON = 5
    """In arguments or a value with brackets, whatever their notation."""
    BETWEEN_TAGS = 6
    BEFORE_VALUE = 7
    BARE_STRING = 8
    AFTER_CALL = 9
    ENDED = 10


class Place(Struct, array_like=True):
    """Stored in order, so a new field goes last. It names its formats, as a successor's flags may name others.

    A worker drops the fields that it does not know, so each must be safe to lose.
    """

    thoughts: str
    calls: str
    mode: Mode
    thinking: bool = False
    """A thought is open."""
    held: str = ""
    begun_calls: int = 0
    whole_calls: int = 0
    depth: int = 0
    quoted: bool = False
    """In a string of JSON's."""
    escaped: bool = False
    """The backslash before this has been sent. Unless text is held, the stored value may be stale."""
    function: str = ""
    key: str = ""
    """The latest parameter of a call that is not JSON."""
    notation: Notation = Notation.JSON
    quote: str = ""
    """What opened the string, if that is not one of JSON's."""
    after_key: bool = False
    given: dict[str, str] = {}
    """The first parameters of a call in tags, each with its value if that may select among a schema's alternatives."""
    draft_at: int | None = None
    """The token with which a call inside the open thought went out as reasoning, being too long to hold back."""


pack_place = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(Place).decode


def first_place(layout: Layout) -> Place:
    keys = layout.thoughts.key if layout.thoughts else "", layout.calls.key if layout.calls else ""
    return Place(*keys, Mode.BEFORE_THOUGHT if layout.thinking else Mode.START, layout.thinking)


def open_place(stored: bytes) -> Place | None:
    """None if nothing is stored. Raises `UnknownFormat` if this worker could not go on from it."""
    if not stored:
        return None
    try:
        place = _unpack(stored)
    except msgspec.DecodeError as error:
        raise UnknownFormat(f"cannot read where an answer stands: {error}") from None
    if (place.thoughts and not with_key(THOUGHTS, place.thoughts)) or (
        place.calls and not with_key(CALLS, place.calls)
    ):
        raise UnknownFormat(f"an answer has the formats {place.thoughts!r} and {place.calls!r}, and one is unknown")
    return place
