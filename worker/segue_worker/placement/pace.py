"""What a worker has seen of its own engine, for deciding how long a passed request may wait for a slot."""

from segue_worker.placement.prefixes import LEAST_TOKENS

_WEIGHT = 0.1


class Pace:
    def __init__(self) -> None:
        self._token_s = 0.0
        """The prefill of one token. It follows the quickest, as the others have waited behind something."""
        self._trust = 1.0
        """How much of what the directory promised was found. It is 0 for an engine that caches nothing."""
        self._request_s = 0.0

    def prefilled(self, tokens: int, seconds: float, *, promised: int, found: int) -> None:
        if tokens >= LEAST_TOKENS:
            self._token_s = min(seconds / tokens, (1 + _WEIGHT) * self._token_s or seconds)
        if promised >= LEAST_TOKENS:
            self._trust += _WEIGHT * (min(1, found / promised) - self._trust)

    def finished(self, seconds: float) -> None:
        self._request_s += (_WEIGHT if self._request_s else 1) * (seconds - self._request_s)

    def saved_s(self, tokens: int) -> float:
        return tokens * self._token_s * self._trust

    def wait_s(self, ahead: int, slots: int) -> float:
        """How long a full worker may take to free a slot for a request with so many ahead of it."""
        return (ahead + 1) * self._request_s / slots
