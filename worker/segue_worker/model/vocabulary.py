"""What each token adds to a text. The tokenizer decodes them all at the start, so that a stream only looks them up."""

import copy
import re
from collections.abc import Collection

from tokenizers import Tokenizer

_BROKEN = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, special_tokens: Collection[str] = ()) -> None:
        from segue_worker.model.pretrained import byte_level_alphabet

        self._tokenizer = tokenizer
        self._alphabet = byte_level_alphabet()
        added = tokenizer.get_added_tokens_decoder()
        marked = [token.content for token in added.values() if token.special]
        ids = {name: tokenizer.token_to_id(name) for name in (*marked, *special_tokens)}
        self.special_ids: dict[str, int] = {name: at for name, at in ids.items() if at is not None and at < size}
        self.added_ids = {token.content: at for at, token in added.items() if at < size} | self.special_ids
        self.hidden_ids = self.special_ids
        """Those that add no text."""
        # Some decoders strip a space at the start of a text, so each token is decoded behind another.
        anchor = tokenizer.encode("a", add_special_tokens=False).ids
        before = len(tokenizer.decode(anchor))
        self.texts: list[str | None] = [tokenizer.decode([*anchor, token])[before:] for token in range(size)]
        """Each token's text. None for a token that holds only part of a character."""
        for token in self.special_ids.values():
            self.texts[token] = ""
        self.data = [self._bytes(token, text or "") for token, text in enumerate(self.texts)]
        for token, text in enumerate(self.texts):
            if text and _BROKEN in text and self.data[token] != text.encode():
                self.texts[token] = None
        self.shown = self._with_special_tokens()
        """The same, but a special token adds its name."""

    def encode(self, text: str) -> list[int]:
        """For a few tokens that the worker writes into an answer."""
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])

    def names(self, tokens: list[int]) -> list[str]:
        return [self._tokenizer.id_to_token(token) or "" for token in tokens]

    def opening(self, token: int) -> bytes:
        """The token's bytes at the very start of a text."""
        if not self.texts[token]:
            return self.data[token]
        return str(self._tokenizer.decode([token], skip_special_tokens=False)).encode()

    def _with_special_tokens(self) -> "Vocabulary":
        shown = copy.copy(self)
        shown.texts, shown.data, shown.hidden_ids, shown.shown = self.texts[:], self.data[:], {}, shown
        for name, token in self.special_ids.items():
            shown.texts[token], shown.data[token] = name, name.encode()
        return shown

    def _bytes(self, token: int, text: str) -> bytes:
        """The library gives no bytes for part of a character. They are spelt in the token's name."""
        if _BROKEN not in text or _BROKEN in (name := str(self._tokenizer.id_to_token(token))):
            return text.encode()
        byte = _BYTE_TOKEN.fullmatch(name)
        return bytes.fromhex(byte[1]) if byte else name.translate(self._alphabet).encode("latin-1", "replace")
