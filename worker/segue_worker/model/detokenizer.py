"""From token ids to text, and the decision that an answer has ended.

All state here follows from the length of the output so far and its last few thousand bytes, so a new owner rebuilds
it at the same cost anywhere in an answer. The prompt plays no part and therefore cannot leak into the answer.
"""

import codecs
from collections.abc import Collection
from itertools import islice, takewhile

from segue_schemas.delta import FinishReason
from segue_worker.engines.base import Sampling
from segue_worker.model.stops import StopStrings
from segue_worker.model.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_CHARACTER_BYTES = 4


class Transcript:
    """One answer's text. It holds back half a character, and whatever may be the start of a stop string."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        sampling: Sampling,
        stops: list[str],
        *,
        chat: bool = False,
        keep_stop: bool = False,
        breaks: Collection[int] = (),
    ) -> None:
        """A `chat` answer is a text of its own. Any other continues its prompt, and keeps a space that joins them.

        No stop string reaches across the tokens in `breaks`, which mark the answer's parts and have no text.
        """
        self._keep_stop = keep_stop
        self._breaks = breaks if stops else ()
        self._vocabulary = vocabulary
        self._sampling = sampling
        self._stops = StopStrings(stops) if stops else None
        self._utf8 = _Utf8Decoder("replace")
        self._partial = False
        self._held = ""
        self._count = 0
        self._opening = chat
        self.texts = vocabulary.texts
        self.reason: FinishReason | None = None
        self.stop: str | None = None
        self.plain_below = 0 if stops or chat else sampling.max_tokens
        """Below this count, a token that has a text and is no stop token simply frees that text."""

    @property
    def mid_character(self) -> bool:
        return self._partial

    def resume(self, tokens: list[int]) -> None:
        """Takes a new transcript to where feeding it `tokens` would. Only the last of them may have ended it."""
        if not tokens:
            return
        # UTF-8 finds its footing within a character, and no more than a stop string's length is ever held back.
        reach = _CHARACTER_BYTES * (1 + (self._stops.longest if self._stops else 0))
        data = self._vocabulary.data
        # Tokens with no text leave the state as it is, so a run of them is skipped, at no cost in Python.
        recent = list(islice(filter(data.__getitem__, islice(reversed(tokens), 1, None)), reach))
        tail = list(map(data.__getitem__, reversed(recent)))
        if self._opening and recent:
            self._opening = False
            if len(recent) < reach:
                tail[0] = self._vocabulary.opening(recent[-1])
        text = self._utf8.decode(b"".join(tail))
        self._partial = bool(self._utf8.getstate()[0])
        if self._breaks:
            unbroken = takewhile(lambda token: token not in self._breaks, islice(reversed(tokens), 1, None))
            since = list(islice(filter(data.__getitem__, unbroken), reach))
            text = _Utf8Decoder("replace").decode(b"".join(tail[len(tail) - len(since) :]))
        self._held = text[self._stops.overlap(text) :] if self._stops else ""
        self._count = len(tokens) - 1
        self.plain_below = 0
        self.feed(tokens[-1:])

    def feed(self, tokens: list[int]) -> list[str]:
        """The text that each token frees. Shorter than `tokens` if the answer ends before the last."""
        count = self._count + len(tokens)
        if count < self.plain_below:
            table, stop_ids = self.texts, self._sampling.stop_token_ids
            texts = [table[token] for token in tokens]
            if all(texts) and (not stop_ids or stop_ids.isdisjoint(tokens)):
                self._count = count
                return texts  # type: ignore[return-value]
            if len(tokens) > 2:  # Most of a long frame is still plain.
                return self.feed(tokens[: len(tokens) // 2]) + self.feed(tokens[len(tokens) // 2 :])
        pieces = [self._step(token) for token in tokens if not self.reason]
        plain = not (self._stops or self._partial or self._opening or self.reason)
        self.plain_below = self._sampling.max_tokens if plain else 0
        return pieces

    def feed_plain(self, tokens: list[int]) -> list[str]:
        """For those that are known to simply free their texts."""
        self._count += len(tokens)
        return list(map(self.texts.__getitem__, tokens))  # type: ignore[arg-type]

    def flush(self) -> str:
        """What is still held back when the answer ends."""
        return self._held + self._utf8.decode(b"", final=True)

    def _step(self, token: int) -> str:
        may_stop = self._count >= self._sampling.min_tokens
        self._count += 1
        if may_stop and token in self._sampling.stop_token_ids:
            self.reason = "stop"
            return self._release() + (self.texts[token] or "") if self._keep_stop else ""
        if self._count >= self._sampling.max_tokens:
            self.reason = "length"
        if token in self._breaks:
            return self._release()
        text = self.texts[token]
        if text is None or (text and (self._partial or self._opening)):
            data = self._vocabulary.opening(token) if self._opening else self._vocabulary.data[token]
            text, self._opening = self._utf8.decode(data), False
            self._partial = bool(self._utf8.getstate()[0])
        return self._screen(self._stops, text, may_stop) if self._stops and text else text

    def _release(self) -> str:
        held, self._held = self._held, ""
        return held

    def _screen(self, stops: StopStrings, new: str, may_stop: bool) -> str:
        text = self._held + new
        if may_stop and (span := stops.find(text, len(self._held))):
            self.reason, self.stop, self._held = "stop", text[span[0] : span[1]], ""
            self._utf8.reset()
            return text[: span[self._keep_stop]]
        keep = stops.overlap(text)
        self._held = text[keep:]
        return text[:keep]
