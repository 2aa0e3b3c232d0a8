"""From an engine's log-probabilities to those that clients get."""

import math
from collections.abc import Iterable

from segue_schemas.delta import Logprob
from segue_worker.engines.base import Scores
from segue_worker.model.vocabulary import Vocabulary

_IMPOSSIBLE = -9999.0
"""As at OpenAI. JSON has no infinity."""


class Scorer:
    def __init__(self, vocabulary: Vocabulary, pieces: list[str]) -> None:
        """It goes on after the `pieces` of text so far."""
        self._texts, self._data = vocabulary.shown.texts, vocabulary.shown.data
        self._chars = sum(map(len, pieces))

    def score(self, tokens: list[int], pieces: list[str], scores: Iterable[Scores | None]) -> list[Logprob]:
        logprobs = []
        for token, piece, each in zip(tokens, pieces, scores, strict=True):
            top = [self._logprob(*other) for other in each.top] if each else None
            logprobs.append(self._logprob(token, each.logprob if each else None, top, self._chars))
            self._chars += len(piece)
        return logprobs

    def _logprob(
        self, token: int, value: float | None, top: list[Logprob] | None = None, at: int | None = None
    ) -> Logprob:
        value = value if value is None or math.isfinite(value) else _IMPOSSIBLE
        if (text := self._texts[token]) is not None:
            return Logprob(token, text, value, None, top, at)
        return Logprob(token, self._data[token].decode(errors="replace"), value, list(self._data[token]), top, at)
