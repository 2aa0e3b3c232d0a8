"""Splits one answer into parts, token by token. It gives marks only for the tokens that need one."""

from collections.abc import Mapping

import msgspec

from segue_schemas.delta import FinishReason, Part
from segue_schemas.output import Output
from segue_schemas.parts import CONTENT, Mark, joined, part_in
from segue_worker.answers.layout import Layout
from segue_worker.answers.reader import Mode, Place, Reader, first_place

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(Place).decode


class Splitter:
    def __init__(self, layout: Layout, request_id: str, output: Output, hidden: Mapping[str, int]) -> None:
        """It goes on after `output`. `hidden` has the ids of the tokens that add no text, by name."""
        self._stored = output.splitter
        self._reader = Reader(layout, request_id, _unpack(self._stored) if self._stored else first_place(layout))
        self.markers = {hidden[name]: name for name in self._reader.markers if name in hidden}
        self.channel = output.marks[-1].channel if output.marks else CONTENT
        self.trigger = self._reader.trigger
        """A token with a text in which this finds nothing goes into `channel`, and need not be fed."""

    @property
    def ended(self) -> bool:
        """The answer has all the calls that it may. The last mark is on its last token."""
        return self._reader.place.mode is Mode.ENDED

    def feed(self, offset: int, tokens: list[int], pieces: list[str]) -> list[Mark]:
        marks: list[Mark] = []
        reader, markers = self._reader, self.markers
        if not self.trigger("".join(pieces)) and markers.keys().isdisjoint(tokens):
            return marks
        for at, (token, piece) in enumerate(zip(tokens, pieces, strict=True), offset):
            if self.trigger(piece) or token in markers:
                parts = joined(reader.read(piece + markers.get(token, "")))
                self.trigger, channel = reader.trigger, reader.channel
                if channel != self.channel or parts != ([part_in(channel, piece)] if piece else []) or self.ended:
                    marks.append(Mark(at, parts, channel))
                    self.channel = channel
                    if self.ended:
                        break
        return marks

    def news(self) -> bytes:
        """Its state, if that has changed since the last call."""
        before, self._stored = self._stored, _pack(self._reader.place)
        return b"" if self._stored == before else self._stored

    def finish(self, text: str, reason: FinishReason) -> tuple[list[Part] | None, FinishReason]:
        """The parts of the last `text` and of what was held back, if they differ from that text; and why it ended."""
        reader, place = self._reader, self._reader.place
        parts = joined([*reader.read(text), *reader.finish(cut_short=reason != "stop")])
        called = reason == "stop" and place.whole_calls == place.begun_calls > 0
        plain = parts == ([part_in(self.channel, text)] if text else [])
        return None if plain else parts, "tool_calls" if called else reason


def splits(layout: Layout, output: Output) -> bool:
    """An answer goes on as it began. One that a worker of format 1 has touched stays plain text."""
    return bool(output.splitter if output.tokens else layout.thoughts or layout.calls)
