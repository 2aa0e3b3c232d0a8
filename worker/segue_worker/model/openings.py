"""The ids of the turns that many chats open with, such as an agent's system prompt and tools.

A tokenizer cuts a text at its added tokens before it does anything else. So a text that is cut just before one gives
the same ids piece by piece, and a piece that keeps coming need only be tokenized once.
"""

import re
import sys
from array import array

from tokenizers import AddedToken

from segue_worker.model.encoder import Encoder

_MOST_PIECES = 16
"""Of one prompt."""
_MOST_BYTES = 16 << 20
_MOST_SIGHTINGS = 4096

_Key = tuple[str | None, str]


class Openings:
    """Threads share it without a lock, as a race can only lose an entry."""

    def __init__(self, encoder: Encoder, template: str) -> None:
        self._encoder = encoder
        added = list(encoder.tokenizer.get_added_tokens_decoder().values())
        markers = [each.content for each in added if each.content in template and _always_cuts(each, added)]
        self._marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._ids: dict[_Key, array[int]] = {}
        self._bytes = 0
        self._seen: set[int] = set()

    def encode(self, text: str, salt: str | None) -> list[int]:
        """With no special tokens added. Only equal salts share, or the time would tell what others have asked."""
        ids: list[int] = []
        start = 0
        for _ in range(_MOST_PIECES):
            found = self._marker.search(text, start + 1)
            if found is None or (known := self._known((salt, text[start : found.start()]))) is None:
                break
            ids += known
            start = found.start()
        return ids + self._encoder.encode(text[start:], add_special_tokens=False)

    def _known(self, key: _Key) -> "array[int] | None":
        """A piece is kept once it comes a second time. Most come only once."""
        if (ids := self._ids.get(key)) is not None:
            return ids
        if hash(key) not in self._seen:
            if len(self._seen) >= _MOST_SIGHTINGS:
                self._seen.clear()
            self._seen.add(hash(key))
            return None
        ids = array("i", self._encoder.encode(key[1], add_special_tokens=False))
        size = sum(map(sys.getsizeof, (key, *key, ids)))
        if size <= _MOST_BYTES:
            if self._bytes + size > _MOST_BYTES:
                self._ids, self._bytes = {}, 0
            self._ids[key], self._bytes = ids, self._bytes + size
        return ids


def _always_cuts(token: AddedToken, added: list[AddedToken]) -> bool:
    """Whether it begins a token of its own wherever it stands, and leaves the text before it alone."""
    text = token.content
    if token.normalized or token.lstrip or token.single_word or re.match(r"[\w\s]", text):
        return False
    others = (each.content for each in added)
    return not any(text[0] in other[1:] or (other != text and other.startswith(text)) for other in others)
