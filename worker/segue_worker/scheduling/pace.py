"""What a worker has seen of its own engine's speed."""

from segue_worker.scheduling.prefixes import LEAST_TOKENS

_WEIGHT = 0.1


class Pace:
    def __init__(self) -> None:
        self._token_s = 0.0
        """The prefill of one token. It follows the quickest, as the others have waited behind something."""
        self._request_s = 0.0

    def prefilled(self, tokens: int, seconds: float) -> None:
        if tokens >= LEAST_TOKENS:
            self._token_s = min(seconds / tokens, (1 + _WEIGHT) * self._token_s or seconds)

    def finished(self, seconds: float) -> None:
        self._request_s += (_WEIGHT if self._request_s else 1) * (seconds - self._request_s)

    def prefill_s(self, tokens: int) -> float:
        return tokens * self._token_s

    def left(self, tokens: int, after_s: float) -> int:
        """Of so many that awaited their prefill."""
        return max(0, tokens - int(after_s / self._token_s)) if self._token_s else tokens

    def wait_s(self, ahead: int, slots: int) -> float:
        """How long a full worker may take to free a slot for a request with so many ahead of it."""
        return (ahead + 1) * self._request_s / slots
