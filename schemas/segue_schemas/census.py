"""Tells what a JSON text will cost before it is parsed.

A parser builds all of a text's values without letting another thread run, and a value of two bytes can take a hundred
in memory. Counting goes a slice at a time, so other threads run in between.
"""

from collections.abc import Iterator
from typing import NamedTuple

SLICE_BYTES = 64 << 10
MAX_DIGITS = 400
"""The time to read or to write an integer grows with the square of its length."""
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_TOO_MANY_DIGITS = b"0" * (MAX_DIGITS + 1)


class Census(NamedTuple):
    containers: int = 0
    strings: int = 0
    values: int = 0
    """Of every kind, without the keys of objects."""
    has_long_number: bool = False


def count(data: bytes, most_values: int) -> Census:
    """It stops early once it has seen more than `most_values`. The text need not be valid."""
    containers = quotes = commas = 0
    has_long_number = False
    for piece in _without_escapes(data):
        parts = piece.split(b'"')
        outside = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        containers += outside.count(b"[") + outside.count(b"{")
        commas += outside.count(b",")
        has_long_number |= len(outside) > MAX_DIGITS and _TOO_MANY_DIGITS in outside.translate(_DIGITS_AS_ZEROS)
        if max(containers + commas, quotes // 4) > most_values:
            break
    return Census(containers, quotes // 2, containers + commas, has_long_number)


def _without_escapes(data: bytes) -> Iterator[bytes]:
    """Slices in which every quote opens or closes a string."""
    start = 0
    while start < len(data):
        piece = data[start : start + SLICE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        start += SLICE_BYTES + piece.endswith(b"\\")
        yield piece
