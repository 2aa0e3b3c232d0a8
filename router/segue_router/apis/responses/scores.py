"""Finds the logprobs of an answer's content among those of all its tokens.

One delta may hold a thought, content and a call, and text that was held back comes later than its tokens. So each part
is looked up in the text as the model wrote it, where every logprob has its place.
"""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from msgspec import Raw

from segue_router.apis.openai.wire import chat_logprob
from segue_router.apis.replies import encode
from segue_schemas.delta import Delta


class _Token(NamedTuple):
    at: int
    text: str
    """Empty if it holds part of a character."""
    logprob: Raw


class ContentScores:
    def __init__(self) -> None:
        self._tokens: list[_Token] = []
        self._text = ""
        """These two are what no part has accounted for yet."""
        self._at = 0
        """Where that text begins in the answer."""
        self._last_kind = ""
        self.size = 0
        """The bytes of all the logprobs so far."""

    def add(self, delta: Delta) -> None:
        """It must get every delta, in order, and `take` must then get each of that delta's parts."""
        if self._last_kind == "tool_call":  # A call's arguments need not be as the model wrote them.
            self._take(len(self._text))
            self._last_kind = ""
        for each in delta.logprobs or ():
            self.size += len(data := encode(chat_logprob(each)))
            self._tokens.append(_Token(each.text_offset or 0, "" if each.bytes else each.token.strip(), Raw(data)))
        self._text += delta.text

    def take(self, kind: str, text: str) -> list[Raw]:
        """The encoded logprobs of a part, if it is content."""
        is_new, self._last_kind = kind != self._last_kind, kind
        if kind == "content":
            return self._take_through(self._find_new(text) if is_new else self._text.find(text), text)
        if kind == "reasoning":
            self._take_through(self._text.find(text), text)
        return []

    def _find_new(self, text: str) -> int:
        """The markers before new content may hold the same text, as may a call after it."""
        start = self._text.rfind(text) if self._text.rstrip().endswith(text.rstrip()) else self._text.find(text)
        if start >= 0:
            self._skip_to(start)
        return start

    def _skip_to(self, start: int) -> None:
        """Drops the tokens before the text that begins here. A marker that decodes to nothing shares its place."""
        tokens = self._tokens
        if (freeing := bisect_right(tokens, self._at + start, key=_place) - 1) > 0:
            first = bisect_left(tokens, tokens[freeing].at, key=_place)
            del tokens[: next((n for n in range(first, freeing) if tokens[n].text in self._text), freeing)]

    def _take_through(self, start: int, text: str) -> list[Raw]:
        """A part is not found if a stray marker has been cut out of its middle."""
        return self._take(start + len(text) if start >= 0 else len(self._text))

    def _take(self, chars: int) -> list[Raw]:
        self._text, self._at = self._text[chars:], self._at + chars
        count = bisect_left(self._tokens, self._at, key=_place)
        taken, self._tokens = self._tokens[:count], self._tokens[count:]
        return [each.logprob for each in taken]


def _place(token: _Token) -> int:
    return token.at
