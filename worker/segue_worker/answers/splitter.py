"""Splits one answer into parts, token by token. It gives marks only for the tokens that need one."""

from collections.abc import Mapping

from msgspec import Raw

from segue_schemas.delta import FinishReason, Part
from segue_schemas.output import Output
from segue_schemas.parts import CONTENT, Mark, calls_in, joined, part_in, text_in
from segue_worker.answers.layout import Layout
from segue_worker.answers.place import Mode, first_place, open_place, pack_place
from segue_worker.answers.reader import Reader
from segue_worker.answers.values import is_json, skim

MAX_DRAFT_BYTES = 128 << 10
"""The calls of a thought that never closes travel in the answer's last frame, which must fit one message."""


class Splitter:
    def __init__(self, layout: Layout, request_id: str, output: Output, hidden: Mapping[str, int]) -> None:
        """It goes on after `output`. `hidden` has the ids of the tokens that add no text, by name."""
        self._stored = output.splitter
        self._place = open_place(self._stored) or first_place(layout)
        self._reader = reader = Reader(layout, request_id, self._place)
        self._moved_on = not self._stored
        self.thoughts, self.calls = reader.thoughts, reader.calls
        """The formats that the answer began with."""
        self.markers = {hidden[name]: name for name in reader.markers if name in hidden}
        self.channel = output.marks[-1].channel if output.marks else CONTENT
        self.may_end = layout.one_call
        self._look_back(output)
        self.trigger = reader.trigger
        """A token with a text in which this finds nothing goes into `channel`, and need not be fed."""

    @property
    def ended(self) -> bool:
        """The answer has all the calls that it may. The last mark is on its last token."""
        return self._place.mode is Mode.ENDED

    @property
    def thinking(self) -> bool:
        return Mode.BEFORE_THOUGHT <= self._place.mode <= Mode.THOUGHT

    def feed(self, offset: int, tokens: list[int], pieces: list[str]) -> list[Mark]:
        marks: list[Mark] = []
        if self.trigger("".join(pieces)) or not self.markers.keys().isdisjoint(tokens):
            for at, (token, piece) in enumerate(zip(tokens, pieces, strict=True), offset):
                marker = self.markers.get(token, "")
                if (marker or self.trigger(piece)) and (mark := self.read(at, piece, marker)):
                    marks.append(mark)
                    if self.ended:
                        break
        return marks

    def read(self, at: int, piece: str, marker: str = "") -> Mark | None:
        """For one token."""
        reader = self._reader
        if not marker and skim(self._place, piece):
            self.trigger = reader.trigger
            return None
        reader.offset, self._moved_on = at, True
        parts = joined(reader.read(piece + marker))
        self.trigger, channel = reader.trigger, reader.channel
        if channel == self.channel and not self.ended and _is_plain(parts, piece, channel):
            return None
        self.channel = channel
        return Mark(at, parts, channel)

    def news(self) -> bytes:
        """Its state, if that has changed since the last call."""
        if not self._moved_on:
            return b""
        before, self._stored, self._moved_on = self._stored, pack_place(self._place), False
        return b"" if self._stored == before else self._stored

    def finish(
        self, output: Output, text: str, reason: FinishReason, *, interrupted: bool
    ) -> tuple[list[Part] | None, FinishReason]:
        """The parts of the last `text` and of what was held back, if they differ from that text; and why it ended.

        The answer is `interrupted` if a stop string has ended it.
        """
        reader, place, made = self._reader, self._place, len(output.tokens)
        reader.offset = made
        parts = [*reader.read(text), *reader.finish(cut_short=reason != "stop", interrupted=interrupted)]
        if reason == "stop" and not interrupted and place.draft_at is not None:
            draft = text_in([*(output.parts(place.draft_at, made) or ()), *parts], "reasoning")
            parts += reader.calls_in_draft(draft) if len(draft.encode()) <= MAX_DRAFT_BYTES else []
        parts = joined(parts)
        if reason == "stop" and place.whole_calls == place.begun_calls > 0:
            calls = calls_in([*(output.parts(0, made) or ()), *parts])
            reason = "tool_calls" if all(is_json(call.arguments, dict[str, Raw]) for call in calls) else reason
        return None if _is_plain(parts, text, self.channel) else parts, reason

    def _look_back(self, output: Output) -> None:
        """A skimmed token stores no state, so the text tells whether a string has stopped in an escape."""
        if self._place.quoted and not self._place.held:
            backslashes = 0
            for token, piece in zip(reversed(output.tokens), reversed(output.pieces), strict=True):
                text = piece + self.markers.get(token, "")
                backslashes += len(text) - len(rest := text.rstrip("\\"))
                if rest:
                    break
            self._place.escaped = backslashes % 2 == 1


def _is_plain(parts: list[Part], text: str, channel: int) -> bool:
    return parts == [part_in(channel, text)] if parts else not text


def splits(layout: Layout, output: Output) -> bool:
    """An answer goes on as it began. One that a worker of format 1 has touched stays plain text."""
    return bool(output.splitter if output.tokens else layout.thoughts or layout.calls)
