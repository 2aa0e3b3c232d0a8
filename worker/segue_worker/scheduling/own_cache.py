"""What this worker's engine should have cached.

Engines do not say what they evict, but all evict what was used longest ago. So time is counted in computed tokens, and
hits and misses show how long a prefix lasts.
"""

from collections.abc import Iterable
from typing import NamedTuple

from segue_worker.scheduling.directory import Recent
from segue_worker.scheduling.prefixes import BLOCK_TOKENS, LEAST_TOKENS

_MAX_PREFIXES = 1 << 16
_CORRECTION = 4
"""A surprise moves the lifetime by this part of the way, as a prefix may be missing for another reason."""
_HOPE = 256
"""A hit adds this part to the lifetime. One that is too short brings few surprises, as no request is sent there."""


class Match(NamedTuple):
    """The longest prefix of a context that has been here, evicted or not."""

    tokens: int = 0
    used_at: int = 0


class OwnCache:
    def __init__(self) -> None:
        self.clock = 1
        self._lifetime: int | None = None
        self._used_at = Recent[int](_MAX_PREFIXES)

    @property
    def evicted_until(self) -> int:
        """A prefix that was last used then, or earlier, is gone."""
        return 0 if self._lifetime is None else max(0, self.clock - self._lifetime)

    def match(self, hashes: list[int]) -> tuple[int, Match]:
        """First, how many of the context's tokens should be cached."""
        longest, evicted_until = Match(), self.evicted_until
        for blocks in range(len(hashes), 0, -1):
            if used_at := self._used_at.get(hashes[blocks - 1]):
                longest = max(longest, Match(blocks * BLOCK_TOKENS, used_at))
                if used_at > evicted_until:
                    return blocks * BLOCK_TOKENS, longest
        return 0, longest

    def note(self, prefixes: Iterable[int], computed_tokens: int) -> None:
        self.clock += computed_tokens
        for prefix in prefixes:
            self._used_at.put(prefix, self.clock)

    def learn(self, match: Match, asked_at: int, found_tokens: int) -> None:
        if match.tokens < LEAST_TOKENS:
            return
        age, lifetime = asked_at - match.used_at, self._lifetime
        if found_tokens + LEAST_TOKENS <= match.tokens:
            lifetime = self.clock if lifetime is None else lifetime
            self._lifetime = min(lifetime, lifetime + (age - lifetime) // _CORRECTION)
        elif lifetime is not None:
            self._lifetime = lifetime + 1 + max(lifetime // _HOPE, (age - lifetime) // _CORRECTION)
