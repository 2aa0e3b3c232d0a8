"""What a worker has seen of its own engine's speed, and of its link to other workers."""

from segue_worker.scheduling.prefixes import LEAST_TOKENS

_WEIGHT = 0.1
_TELLING_TOKENS = 1024
_FIRST_ROUND_TRIP_S = 0.025
_HOPE = 0.98


class Pace:
    def __init__(self) -> None:
        self.token_s = self.fetch_token_s = 0.0
        """The prefill and the transfer of one token. Each follows the quickest, as the others have had to wait."""
        self._assumed = False
        self._round_trip_s = _FIRST_ROUND_TRIP_S
        """A call to another worker, and a step of its engine."""
        self._request_s = 0.0

    def prefilled(self, tokens: int, seconds: float) -> None:
        if tokens >= LEAST_TOKENS:
            known_s, self._assumed = 0.0 if self._assumed else self.token_s, False
            self.token_s = min(seconds / tokens, (1 + _WEIGHT) * known_s or seconds)

    def assume(self, token_s: float) -> None:
        """Until it has computed something, a worker goes by what another has measured."""
        if not self.token_s:
            self.token_s, self._assumed = token_s, True

    def fetched(self, tokens: int, round_trip_s: float, seconds: float, *, whole: bool) -> None:
        """`seconds` is the time after the round trip. It includes a step here, which hides a short transfer."""
        self._round_trip_s += _WEIGHT * (round_trip_s - self._round_trip_s)
        token_s = max(seconds - self._round_trip_s, seconds / 2) / tokens
        if not whole:
            self.fetch_token_s = max(self.fetch_token_s, 2 * token_s * (seconds > 4 * self._round_trip_s))
        elif tokens >= _TELLING_TOKENS or seconds > 4 * self._round_trip_s or token_s < self.fetch_token_s:
            self.fetch_token_s = min(token_s, (1 + 2 * _WEIGHT) * self.fetch_token_s or token_s)

    def hope(self) -> None:
        """For a fetch that seemed too slow to try. Without this, one bad spell would rule out all later ones."""
        self.fetch_token_s *= _HOPE
        self._round_trip_s *= _HOPE

    def fetch_s(self, tokens: int) -> float:
        """Until it has been measured, a transfer is taken to be twice as quick as a prefill."""
        return 2 * self._round_trip_s + tokens * (self.fetch_token_s or self.token_s / 2)

    def finished(self, seconds: float) -> None:
        self._request_s += (_WEIGHT if self._request_s else 1) * (seconds - self._request_s)

    def prefill_s(self, tokens: int) -> float:
        return tokens * self.token_s

    def left(self, tokens: int, after_s: float) -> int:
        """Of so many that awaited their prefill."""
        return max(0, tokens - int(after_s / self.token_s)) if self.token_s else tokens

    def wait_s(self, ahead: int, slots: int) -> float:
        """How long a full worker may take to free a slot for a request with so many ahead of it."""
        return (ahead + 1) * self._request_s / slots
