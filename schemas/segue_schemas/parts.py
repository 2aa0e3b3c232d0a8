"""How an answer's parts are kept beside its text, and put together again.

Nearly every token's text goes unchanged into the channel that is open: the content, the reasoning, or one call's
arguments. So only the exceptions are stored, as marks, and anyone can replay the parts without a tokenizer or a parser.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from segue_schemas.delta import Part

CONTENT, REASONING = -2, -1
"""The channels. That of a call is its index."""

Meaning = list[Part] | int | None
"""A delta's parts, or only the channel if all of its text goes into that. The content's is None."""


class Mark(Struct, frozen=True, array_like=True, gc=False):
    """A token whose parts are not just its text in the open channel, or which opens another."""

    at: int
    parts: list[Part]
    channel: int
    """The one that is open after it."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON, unless the answer was cut short or the model wrote it wrongly."""


def part_in(channel: int, text: str) -> Part:
    if channel >= 0:
        return Part("tool_call", text, channel)
    return Part("content" if channel == CONTENT else "reasoning", text)


def parts_in(meaning: Meaning, text: str) -> list[Part] | None:
    return [part_in(meaning, text)] if isinstance(meaning, int) else meaning


def meaning_of(channel: int) -> int | None:
    return None if channel == CONTENT else channel


def channel_of(part: Part) -> int:
    if part.index is not None:
        return part.index
    return CONTENT if part.type == "content" else REASONING


def parts_of(pieces: Sequence[str], offset: int, marks: Sequence[Mark], channel: int) -> list[Part] | None:
    """For the tokens from `offset` on, which freed `pieces`, have these `marks`, and begin in `channel`."""
    if not marks and channel == CONTENT:
        return None
    parts, done = [], 0
    for mark in marks:
        if text := "".join(pieces[done : mark.at - offset]):
            parts.append(part_in(channel, text))
        parts += mark.parts
        done, channel = mark.at - offset + 1, mark.channel
    if text := "".join(pieces[done:]):
        parts.append(part_in(channel, text))
    return joined(parts)


def joined(parts: list[Part]) -> list[Part]:
    """Neighbours of one channel become one part."""
    if len(parts) < 2:
        return parts
    runs = (list(run) for _, run in groupby(parts, lambda part: (part.type, part.index)))
    return [replace(run[0], text="".join([part.text for part in run])) for run in runs]


def reasoning_tokens(marks: Iterable[Mark], total: int) -> int:
    """The markers around a thought count as part of it."""
    count, done, channel = 0, 0, CONTENT
    for mark in marks:
        count += mark.at + 1 - done if channel == REASONING else mark.channel == REASONING
        done, channel = mark.at + 1, mark.channel
    return count + (total - done if channel == REASONING else 0)


def spelt_out(text: str, parts: list[Part] | None) -> list[Part]:
    """The parts of a delta or a frame, also where it has only text."""
    return [Part("content", text)] if parts is None else parts


def text_in(parts: Iterable[Part], kind: str) -> str:
    return "".join([part.text for part in parts if part.type == kind])


def calls_in(parts: list[Part]) -> list[ToolCall]:
    calls = joined([part for part in parts if part.type == "tool_call"])
    return [ToolCall(call.id or "", call.name or "", call.text) for call in calls]
