"""Finds stop strings in a growing text. A character costs two binary searches, however many and long the stops are."""

from bisect import bisect_right


class StopStrings:
    def __init__(self, stops: list[str]) -> None:
        self.longest = max(map(len, stops))
        self._stops = sorted(stops)
        self._firsts = frozenset(stop[0] for stop in stops)
        self._lasts = frozenset(stop[-1] for stop in stops)
        self._backwards: list[str] = []
        """No entry starts with another, so a text can only start with the entry that sorts just before it."""
        for backwards in sorted(stop[::-1] for stop in stops):
            if not (self._backwards and backwards.startswith(self._backwards[-1])):
                self._backwards.append(backwards)

    def find(self, text: str, old: int) -> tuple[int, int] | None:
        """The start and the end of the earliest stop string that ends after the first `old` characters."""
        if self._lasts.isdisjoint(text[old:]):
            return None
        backwards, entries = text[::-1], self._backwards
        for at in range(len(text) - old):
            if backwards[at] in self._lasts:
                rest = backwards[at:]
                if rest.startswith(entries[bisect_right(entries, rest) - 1]):
                    starts = ((text.find(stop, max(0, old - len(stop) + 1)), len(stop)) for stop in self._stops)
                    return min((start, start + length) for start, length in starts if start >= 0)
        return None

    def overlap(self, text: str) -> int:
        """Where the longest end of `text` begins that more text could turn into a stop string."""
        stops = self._stops
        if not self._firsts.isdisjoint(text):
            for at in range(max(0, len(text) - self.longest + 1), len(text)):
                if text[at] in self._firsts:
                    after = bisect_right(stops, rest := text[at:])
                    if after < len(stops) and stops[after].startswith(rest):
                        return at
        return len(text)
