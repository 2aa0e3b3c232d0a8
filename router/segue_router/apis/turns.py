"""Gathers the items or blocks of another API's conversation into a chat's messages."""

from collections.abc import Iterable
from typing import Any

from segue_router.apis.bodies import Ignored, read
from segue_schemas.chat import TextPart
from segue_schemas.errors import InvalidField, RequestError

Turn = dict[str, Any]
_JOINED = ("content", "reasoning_content")
_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class Turns:
    def __init__(self, before: Iterable[Turn] = ()) -> None:
        self._turns = [{**turn, **{name: [turn[name]] for name in _JOINED if name in turn}} for turn in before]

    def messages(self) -> list[Turn]:
        return [{**turn, **{name: "".join(turn[name]) for name in _JOINED if name in turn}} for turn in self._turns]

    def say(self, role: str, text: str) -> None:
        """Many templates take only one system message, and one message for each of the assistant's turns."""
        role, last = "system" if role == "developer" else role, self._turns[-1] if self._turns else {}
        if role == "assistant":
            self._assistant().setdefault("content", []).append(text)
        elif role == last.get("role") == "system":
            last["content"] += ("\n\n", text)
        else:
            self._turns.append({"role": role, "content": [text]})

    def think(self, text: str) -> None:
        if text:
            self._assistant().setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: object) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, text: str) -> None:
        self._turns.append({"role": "tool", "content": [text], "tool_call_id": call_id})

    def _assistant(self) -> Turn:
        if not self._turns or self._turns[-1]["role"] != "assistant":
            self._turns.append({"role": "assistant"})
        return self._turns[-1]


def text_of(content: str | list[dict[str, Any]], at: str, ignored: Ignored) -> str:
    """Content that must be text, in one piece or several."""
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        if (kind := part.get("type")) not in _TEXTS:
            raise not_supported(kind, f"{at}[{index}]", "only text")
        fields = {"type": "text", "text": part.get("refusal")} if kind == "refusal" else part | {"type": "text"}
        texts.append(read(fields, TextPart, f"{at}[{index}]", ignored).text)
    return "\n".join(texts)


def not_supported(kind: object, at: str, advice: str) -> RequestError:
    return InvalidField.because(f"{at}.type", f"{kind!r:.80} is not supported, {advice}")
