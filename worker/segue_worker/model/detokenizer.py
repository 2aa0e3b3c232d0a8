"""From token ids to text, and the decision that an answer has ended.

All state here follows from the length of the output so far and its last few thousand bytes, so a new owner rebuilds
it at the same cost anywhere in an answer. The prompt plays no part and therefore cannot leak into the answer.
"""

import codecs
import json
import re
from itertools import islice

from tokenizers import Tokenizer

from segue_schemas.frames import FinishReason
from segue_worker.engines.base import Sampling
from segue_worker.model.stops import StopStrings

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_CHARACTER_BYTES = 4


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level vocabularies write printable bytes as themselves and the rest as characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(printable))
    return {byte: byte for byte in printable} | {256 + index: byte for index, byte in enumerate(others)}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        decoder = json.dumps(json.loads(tokenizer.to_str())["decoder"])
        self._alphabet = _byte_level_alphabet() if '"ByteLevel"' in decoder else {}
        self._byte_fallback = '"ByteFallback"' in decoder
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_text = tokenizer.decode(self._anchor)
        self.data = [self._bytes_of(token) for token in range(size)]
        self.texts = list(map(whole_characters, self.data))
        """Each token's text. None for a token that holds only part of a character."""

    def _bytes_of(self, token: int) -> bytes:
        name = self._tokenizer.id_to_token(token)
        if name is None or (token in self._added and self._added[token].special):
            return b""
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if self._alphabet and token not in self._added:
            return str(name).translate(self._alphabet).encode("latin-1", "replace")
        # Other decoders strip a space at the start of a text, so the token is decoded behind another.
        return str(self._tokenizer.decode([*self._anchor, token])).removeprefix(self._anchor_text).encode()


def whole_characters(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


class Transcript:
    """One answer's text. It holds back half a character, and whatever may be the start of a stop string."""

    def __init__(self, vocabulary: Vocabulary, sampling: Sampling, stops: list[str]) -> None:
        self._vocabulary = vocabulary
        self._sampling = sampling
        self._stops = StopStrings(stops) if stops else None
        self._utf8 = _Utf8Decoder("replace")
        self._partial = False
        self._held = ""
        self._count = 0
        self.texts = vocabulary.texts
        self.reason: FinishReason | None = None
        self.plain_below = 0 if stops else sampling.max_tokens
        """Below this count, a token that has a text and is no stop token simply frees that text."""

    def resume(self, tokens: list[int]) -> None:
        """Takes a new transcript to where feeding it `tokens` would. Only the last of them may have ended it."""
        if not tokens:
            return
        # UTF-8 finds its footing within a character, and no more than a stop string's length is ever held back.
        reach = _CHARACTER_BYTES * (1 + (self._stops.longest if self._stops else 0))
        backwards = map(self._vocabulary.data.__getitem__, islice(reversed(tokens), 1, None))
        tail = list(islice(filter(None, backwards), reach))
        text = self._utf8.decode(b"".join(reversed(tail)))
        self._partial = bool(self._utf8.getstate()[0])
        self._held = text[self._stops.overlap(text) :] if self._stops else ""
        self._count = len(tokens) - 1
        self.plain_below = 0
        self.feed(tokens[-1:])

    def feed(self, tokens: list[int]) -> list[str]:
        """The text that each token frees. Shorter than `tokens` if the answer ends before the last."""
        count = self._count + len(tokens)
        if count < self.plain_below:
            texts = list(map(self.texts.__getitem__, tokens))
            if all(texts) and self._sampling.stop_token_ids.isdisjoint(tokens):
                self._count = count
                return texts  # type: ignore[return-value]
            if len(tokens) > 2:  # Most of a long frame is still plain.
                return self.feed(tokens[: len(tokens) // 2]) + self.feed(tokens[len(tokens) // 2 :])
        pieces = [self._step(token) for token in tokens if not self.reason]
        self.plain_below = 0 if self._stops or self._partial or self.reason else self._sampling.max_tokens
        return pieces

    def flush(self) -> str:
        """What is still held back when the answer ends."""
        return self._held + self._utf8.decode(b"", final=True)

    def _step(self, token: int) -> str:
        may_stop = self._count >= self._sampling.min_tokens
        self._count += 1
        if may_stop and token in self._sampling.stop_token_ids:
            self.reason = "stop"
            return ""
        if self._count >= self._sampling.max_tokens:
            self.reason = "length"
        text = self.texts[token]
        if text is None or self._partial:
            text = self._utf8.decode(self._vocabulary.data[token])
            self._partial = bool(self._utf8.getstate()[0])
        return self._screen(self._stops, text, may_stop) if self._stops and text else text

    def _screen(self, stops: StopStrings, new: str, may_stop: bool) -> str:
        text = self._held + new
        if may_stop and (start := stops.find(text, len(self._held))) is not None:
            self.reason, self._held = "stop", ""
            self._utf8.reset()
            return text[:start]
        keep = stops.overlap(text)
        self._held = text[keep:]
        return text[:keep]
