"""Turns the stored vectors of a finished request into deltas. Offsets count inputs here, and not tokens."""

from collections.abc import Iterator

from msgspec.structs import replace

from segue_schemas.delta import Delta
from segue_schemas.pooling import FLOAT_BYTES, JSON_FLOAT_BYTES, floats_of
from segue_schemas.records import Ending

_FRAME_BYTES = 1024
"""For all of a frame but its vectors."""
_MOST_BYTES = 1 << 20
"""Writing more floats at once would hold up the event loop."""


def vector_deltas(vectors: list[bytes], ending: Ending, last: Delta, start: int, max_payload: int) -> Iterator[Delta]:
    """As few as fit in messages. `last` has the fields that end the request."""
    size = len(vectors[0])
    size = size * 4 // 3 + 8 if ending.encoding == "base64" else size // FLOAT_BYTES * JSON_FLOAT_BYTES + 4
    step = max(1, (min(max_payload, _MOST_BYTES) - _FRAME_BYTES) // size)
    start = min(start, len(vectors))
    for offset in range(start, len(vectors), step) or [start]:
        some = vectors[offset : offset + step]
        end = offset + len(some)
        delta = replace(last, offset=offset, end=end) if end == len(vectors) else Delta(last.id, offset, end)
        if ending.encoding == "score":
            yield replace(delta, scores=floats_of(b"".join(some)))
        else:
            yield replace(delta, embeddings=[each if ending.encoding == "base64" else floats_of(each) for each in some])
