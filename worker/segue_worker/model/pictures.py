"""Pictures on their way through a chat template.

While a history is rewritten, each picture is one character of its turn's text, so it stays with that text wherever
it goes. The character is a lone surrogate, which no request can hold, and says which of the request's pictures it is.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from segue_schemas.chat import Message, TextPart
from segue_worker.model.template import Template, Turn, probe

_FIRST_MARK = 0xD800
_MARK = re.compile("([\ud800-\udbff])")
_IMAGE = {"type": "image"}
_SHAPES = {"system": "system user", "user": "user", "assistant": "user assistant user", "tool": "user call result"}


def marked_text(message: Message, numbers: Iterator[int]) -> str:
    """A line break goes between two texts. What stands around a picture is the template's choice."""
    if not isinstance(message.content, list):
        return message.text
    pieces, after_text = [], False
    for part in message.content:
        pieces.append("\n" * after_text + part.text if isinstance(part, TextPart) else chr(_FIRST_MARK + next(numbers)))
        after_text = isinstance(part, TextPart)
    return "".join(pieces)


class Placeholders:
    """How one template shows a picture. `tokens` are those that the model's processor gives a meaning."""

    def __init__(self, template: Template, tokens: Sequence[str]) -> None:
        shown = template.attempt([{"role": "user", "content": [_text("segue0marker"), _IMAGE, _text("segue1marker")]}])
        self.token = next((token for token in tokens if token in shown), tokens[0])
        """The processor expands it."""
        between = shown.partition("segue0marker")[2].rpartition("segue1marker")[0]
        self._markup = between if between.count(self.token) == 1 else f"{self.token}\n"
        self._roles = {role for role in _SHAPES if self._shows_in(template, role)}
        self._tokens = re.compile("|".join(map(re.escape, tokens)))

    def placed(self, turns: list[Turn]) -> tuple[list[Turn], list[int]]:
        """The turns as the template takes them, and the pictures' numbers in the order in which they now stand."""
        order = [ord(mark) - _FIRST_MARK for turn in turns for mark in _MARK.findall(turn["content"])]
        return [self._placed(turn) if _MARK.search(turn["content"]) else turn for turn in turns], order

    def disarmed(self, value: Any) -> Any:
        """A text may quote a placeholder, as SVG's `<image>` does. A space in it keeps it from counting as one."""
        if isinstance(value, str):
            return self._tokens.sub(lambda found: f"{found[0][0]} {found[0][1:]}", value)
        if isinstance(value, dict):
            return {self.disarmed(key): self.disarmed(each) for key, each in value.items()}
        return [self.disarmed(each) for each in value] if isinstance(value, list) else value

    def _placed(self, turn: Turn) -> Turn:
        """Many templates show pictures only in a user's turn. Any other then gets the same markup, in its text."""
        if turn["role"] not in self._roles:
            return turn | {"content": _MARK.sub(lambda _: self._markup, turn["content"])}
        pieces = filter(None, _MARK.split(turn["content"]))
        return turn | {"content": [_IMAGE if _MARK.fullmatch(piece) else _text(piece) for piece in pieces]}

    def _shows_in(self, template: Template, role: str) -> bool:
        turns, markers = probe(_SHAPES[role])
        turn = next(each for each in turns if each["role"] == role)
        turn["content"] = [_text(turn["content"]), _IMAGE, _text("segue_after")]
        shown = template.attempt(turns)
        return shown.count(self.token) == 1 and all(marker in shown for marker in (*markers, "segue_after"))


def _text(text: str) -> Turn:
    return {"type": "text", "text": text}
