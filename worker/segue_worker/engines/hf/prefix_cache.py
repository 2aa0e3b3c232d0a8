"""Keys and values of recent contexts, in blocks, for later jobs that begin the same way.

A block is named by a hash of its tokens, its pictures and all before them. The hash is cryptographic because a
collision would show one user another's context. Every block is more recent than those that follow it, so eviction
shortens a context from its end and leaves nothing unreachable.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import takewhile

from torch import Tensor

from segue_worker.engines.base import Image, image_keys
from segue_worker.engines.hf.attention import KvBuffer

BLOCK_TOKENS = 16


class PrefixCache:
    def __init__(self, max_tokens: int) -> None:
        self._max_blocks = max_tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[bytes, Tensor] = OrderedDict()

    @property
    def tokens(self) -> int:
        return len(self._blocks) * BLOCK_TOKENS

    def restore(self, tokens: list[int], kv: KvBuffer, salt: str | None = None, images: Iterable[Image] = ()) -> int:
        """Extends `kv` with what is known of `tokens`. Returns how many tokens it gained."""
        # The last token is always computed, as its logits are not kept.
        names = list(takewhile(self._blocks.__contains__, _names(tokens, len(tokens) - 1, salt, images)))
        self._touch(names)
        before = kv.length
        kv.reserve(len(names) * BLOCK_TOKENS)
        for name in names[before // BLOCK_TOKENS :]:
            kv.append(self._blocks[name][..., kv.length % BLOCK_TOKENS :, :])
        return kv.length - before

    def store(self, tokens: list[int], kv: KvBuffer, salt: str | None = None, images: Iterable[Image] = ()) -> None:
        names = list(_names(tokens, min(kv.length, self._max_blocks * BLOCK_TOKENS), salt, images))
        known = list(takewhile(self._blocks.__contains__, names))
        self._touch(known)
        while len(self._blocks) + len(names) - len(known) > self._max_blocks:
            self._blocks.popitem(last=False)
        for index in range(len(known), len(names)):
            self._blocks[names[index]] = kv.view(index * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS).clone()
        self._touch(names)

    def clear(self) -> None:
        self._blocks.clear()

    def _touch(self, names: list[bytes]) -> None:
        for name in reversed(names):
            self._blocks.move_to_end(name)


def _names(tokens: list[int], length: int, salt: str | None, images: Iterable[Image]) -> Iterator[bytes]:
    """The name of each whole block in `tokens[:length]`."""
    digest = hashlib.sha256(hashlib.sha256((salt or "").encode()).digest())
    keys = image_keys(images, BLOCK_TOKENS)
    for block, end in enumerate(range(BLOCK_TOKENS, length + 1, BLOCK_TOKENS)):
        digest.update(array("I", tokens[end - BLOCK_TOKENS : end]))
        digest.update(keys.get(block, b""))
        yield digest.digest()
