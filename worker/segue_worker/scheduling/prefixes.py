"""Hashes of a context's prefixes, by which workers tell each other what their caches hold."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence

from segue_worker.engines.base import Image, image_keys

BLOCK_TOKENS = 32
LEAST_TOKENS = 192
"""A shorter context is prefilled sooner than it is passed on."""

_BLOCK_BYTES = 4 * BLOCK_TOKENS


def prefix_hashes(tokens: Sequence[int], salt: str | None, images: Iterable[Image] = ()) -> list[int]:
    """One for the first block, one for the first two, and so on."""
    data, hashes = memoryview(array("i", tokens)).cast("B"), []
    state = hashlib.blake2b((salt or "").encode(errors="replace") + b"\xff", digest_size=8)
    keys = image_keys(images, BLOCK_TOKENS)
    for block, end in enumerate(range(_BLOCK_BYTES, len(data) + 1, _BLOCK_BYTES)):
        state.update(data[end - _BLOCK_BYTES : end])
        if block in keys:
            state.update(keys[block])
        hashes.append(int.from_bytes(state.digest()))
    return hashes


def landmarks(hashes: list[int]) -> list[int]:
    """The few that are announced: dense at the start, where prompts part ways, and at the end, where chats go on.

    A request looks up all of its own, so it finds a shared prefix to within a third, and its last turn exactly.
    """
    steps = [1 << power for power in range(len(hashes).bit_length())]
    places = {*(step - 1 for step in steps), *(step * 3 // 2 - 1 for step in steps), *(len(hashes) - s for s in steps)}
    return [hashes[place] for place in sorted(places) if place < len(hashes)]
