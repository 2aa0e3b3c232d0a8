"""Finds the lines of a batch's input. A line can be read again from its place, so one that waits need not be held."""

import codecs
from collections.abc import AsyncIterator
from dataclasses import dataclass

from segue_fleet.stores.files import Files
from segue_fleet.tasks import in_turns
from segue_schemas.bodies import MAX_REQUEST_BYTES
from segue_schemas.stored import Content

MAX_LINE_BYTES = MAX_REQUEST_BYTES + (64 << 10)
_LINES_A_TURN = 256
_CHUNK_COPIES = 4
"""A chunk as it arrives and as it is kept, a line that has begun in an earlier one, and that line once it is whole."""
_LINE_COPIES = 2


@dataclass(slots=True)
class Place:
    number: int = 1
    chunk: int = 0
    start: int = 0
    """Where the line begins in that chunk."""
    size: int = 0
    data: bytes | None = None
    """A line that is no longer than a chunk comes with its bytes."""


class Input:
    def __init__(self, files: Files, content: Content) -> None:
        self._files = files
        self._content = content
        self._chunk_bytes = files.objects.chunk_bytes
        self.weight = _CHUNK_COPIES * min(self._chunk_bytes, content.size)
        """The memory that going through it takes."""

    async def places(self, first: Place | None = None) -> AsyncIterator[Place]:
        """Those of the lines that are not blank."""
        place = Place(first.number, first.chunk, first.start) if first else Place()
        number, at, begun, filled = place.chunk, place.start, b"", False
        async for chunk in self._files.read(self._content, 1, first=number):
            async for _ in in_turns(range(chunk.count(b"\n", at) + 1), _LINES_A_TURN):
                end = chunk.find(b"\n", at)
                piece = chunk[at:] if end < 0 else chunk[at:end]
                begun, place.size, at = begun + piece, place.size + len(piece), end + 1
                if place.size > self._chunk_bytes:
                    begun, filled = b"", filled or place.size > MAX_LINE_BYTES or bool(_trimmed(begun))
                if end >= 0:
                    place.data = _trimmed(begun) or None
                    if filled or place.data:
                        yield place
                    place, begun, filled = Place(place.number + 1, number, at), b"", False
            number += 1
        place.data = _trimmed(begun) or None
        if filled or place.data:
            yield place

    def weight_of(self, place: Place) -> int:
        """The memory that reading and decoding a line takes."""
        return _LINE_COPIES * place.size + (0 if place.data else self.weight)

    async def take(self, place: Place) -> bytes:
        """The place no longer holds the line afterwards."""
        data, place.data = place.data, None
        return data or _trimmed(await self._read(place))

    async def _read(self, place: Place) -> bytes:
        pieces, at, left = [], place.start, place.size
        async for chunk in self._files.read(self._content, 1, first=place.chunk):
            pieces.append(chunk[at : at + left])
            if not (left := left - len(pieces[-1])):
                break
            at = 0
        return b"".join(pieces)


def _trimmed(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()
