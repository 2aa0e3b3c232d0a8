"""Gathers the items or blocks of another API's conversation into a chat's messages."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from segue_router.apis.content import Content, joined

Turn = dict[str, Any]
_JOINED = ("content", "reasoning_content")


class Turns:
    def __init__(self, before: Iterable[Turn] = ()) -> None:
        self._turns = [{**turn, **{name: [turn[name]] for name in _JOINED if name in turn}} for turn in before]
        self.begun = not all(map(_instructs, self._turns))
        """Whether there is more than instructions."""

    def messages(self) -> list[Turn]:
        return [{**turn, **{name: joined(turn[name], "") for name in _JOINED if name in turn}} for turn in self._turns]

    def say(self, role: str, content: Content) -> None:
        """Many templates take only one message for each of the assistant's turns."""
        if role == "assistant":
            _extend(self._assistant().setdefault("content", []), content)
        else:
            self._add({"role": role, "content": [content]})

    def think(self, text: str) -> None:
        """A message has its thought first, so a thought after some content begins another, unless calls are open."""
        if not text:
            return
        if any((turn := self._assistant()).get("content", ())) and "tool_calls" not in turn:
            self._add({"role": "assistant"})
        _extend(self._assistant().setdefault("reasoning_content", []), text)

    def call(self, call_id: str, name: str, arguments: object) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, content: Content) -> None:
        self._add({"role": "tool", "content": [content], "tool_call_id": call_id})

    def _add(self, turn: Turn) -> None:
        self._turns.append(turn)
        self.begun |= not _instructs(turn)

    def _assistant(self) -> Turn:
        if not self._turns or self._turns[-1]["role"] != "assistant":
            self._add({"role": "assistant"})
        return self._turns[-1]


def instructed(instructions: Content | None, messages: list[Turn]) -> list[Turn]:
    """The messages after the instructions. Neighbouring system and developer messages become one."""
    first: list[Turn] = [{"role": "system", "content": instructions}] if instructions else []
    whole: list[Turn] = []
    for instructs, run in groupby(first + messages, _instructs):
        turns = list(run)
        if instructs:
            turns = [{"role": "system", "content": joined([each["content"] for each in turns], "\n\n")}]
        whole += turns
    return whole


def _instructs(turn: Turn) -> bool:
    return turn["role"] in ("system", "developer")


def _extend(texts: list[Content], text: Content) -> None:
    """Two texts must not run into one word."""
    last = texts[-1] if texts else ""
    if isinstance(last, str) and isinstance(text, str) and last[-1:].strip() and text[:1].strip():
        texts.append("\n")
    if text or not texts:
        texts.append(text)
