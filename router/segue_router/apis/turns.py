"""Gathers the items or blocks of another API's conversation into a chat's messages."""

from typing import Any

from segue_router.apis.bodies import Ignored, read
from segue_schemas.chat import TextPart
from segue_schemas.errors import RequestError

Turn = dict[str, Any]
_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class Turns:
    def __init__(self) -> None:
        self.messages: list[Turn] = []

    def say(self, role: str, text: str) -> None:
        """Many templates take only one system message, and one message for each of the assistant's turns."""
        role, last = "system" if role == "developer" else role, self.messages[-1] if self.messages else {}
        if role == "assistant":
            turn = self._assistant()
            turn["content"] = turn.get("content", "") + text
        elif role == last.get("role") == "system":
            last["content"] += f"\n\n{text}"
        else:
            self.messages.append({"role": role, "content": text})

    def think(self, text: str) -> None:
        if text:
            turn = self._assistant()
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text

    def call(self, call_id: str, name: str, arguments: object) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "content": text, "tool_call_id": call_id})

    def _assistant(self) -> Turn:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant"})
        return self.messages[-1]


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
    return RequestError("invalid_request", f"`{at}.type`: {kind!r:.80} is not supported, {advice}")
