"""Splits one answer into parts, token by token. It gives marks only for the tokens that need one."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import msgspec

from segue_schemas.delta import FinishReason, Part
from segue_schemas.output import Output
from segue_schemas.parts import CONTENT, Mark, joined, part_in
from segue_worker.answers.layout import Layout
from segue_worker.answers.reader import Mode, Place, Reader, first_place

Before = Callable[[], Iterator[str]]
"""Gives the text of the tokens so far, the latest first."""
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(Place).decode


class Splitter:
    def __init__(self, layout: Layout, request_id: str, output: Output, hidden: Mapping[str, int]) -> None:
        """It goes on after `output`. `hidden` has the ids of the tokens that add no text, by name."""
        self._stored = output.splitter
        self._reader = Reader(layout, request_id, _unpack(self._stored) if self._stored else first_place(layout))
        self.markers = {hidden[name]: name for name in self._reader.markers if name in hidden}
        self.channel = output.marks[-1].channel if output.marks else CONTENT
        self.may_end = layout.one_call
        self.trigger = self._reader.trigger
        """A token with a text in which this finds nothing goes into `channel`, and need not be fed."""

    @property
    def ended(self) -> bool:
        """The answer has all the calls that it may. The last mark is on its last token."""
        return self._reader.place.mode is Mode.ENDED

    def feed(self, offset: int, tokens: list[int], pieces: list[str], before: Before) -> list[Mark]:
        marks: list[Mark] = []
        if self.trigger("".join(pieces)) or not self.markers.keys().isdisjoint(tokens):
            for index, (token, piece) in enumerate(zip(tokens, pieces, strict=True)):
                if self.trigger(piece) or token in self.markers:
                    so_far = partial(_latest_first, before, pieces, index)
                    if mark := self.read(offset + index, piece, so_far, self.markers.get(token, "")):
                        marks.append(mark)
                        if self.ended:
                            break
        return marks

    def read(self, at: int, piece: str, before: Before, marker: str = "") -> Mark | None:
        """For one token."""
        reader = self._reader
        self._look_back(before)
        parts = joined(reader.read(piece + marker))
        self.trigger, channel = reader.trigger, reader.channel
        if channel == self.channel and not self.ended and _is_plain(parts, piece, channel):
            return None
        self.channel = channel
        return Mark(at, parts, channel)

    def news(self) -> bytes:
        """Its state, if that has changed since the last call."""
        before, self._stored = self._stored, _pack(self._reader.place)
        return b"" if self._stored == before else self._stored

    def finish(self, text: str, reason: FinishReason, before: Before) -> tuple[list[Part] | None, FinishReason]:
        """The parts of the last `text` and of what was held back, if they differ from that text; and why it ended."""
        reader, place = self._reader, self._reader.place
        self._look_back(before)
        parts = joined([*reader.read(text), *reader.finish(cut_short=reason != "stop")])
        called = reason == "stop" and place.whole_calls == place.begun_calls > 0
        return None if _is_plain(parts, text, self.channel) else parts, "tool_calls" if called else reason

    def _look_back(self, before: Before) -> None:
        """Escapes are common in arguments, and matter only before a quote. So they are not read as they come."""
        if (place := self._reader.place).quoted:
            backslashes = 0
            for piece in before():
                backslashes += len(piece) - len(rest := piece.rstrip("\\"))
                if rest:
                    break
            place.escaped = backslashes % 2 == 1


def _latest_first(before: Before, pieces: list[str], count: int) -> Iterator[str]:
    yield from reversed(pieces[:count])
    yield from before()


def _is_plain(parts: list[Part], text: str, channel: int) -> bool:
    return parts == [part_in(channel, text)] if parts else not text


def splits(layout: Layout, output: Output) -> bool:
    """An answer goes on as it began. One that was stored in format 1 has no state, and stays plain text."""
    return bool(output.splitter if output.tokens else layout.thoughts or layout.calls)
