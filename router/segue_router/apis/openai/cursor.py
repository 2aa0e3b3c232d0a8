"""How far a client has got in a stream of chat or completion events."""

import re

from segue_schemas.errors import InvalidField

_MARK = re.compile(r"([0-9]{1,9})(e?)")


class Cursor:
    """As an SSE id: tokens for each choice, `e` once it has ended, `u` after usage."""

    def __init__(self, choices: int, last_event_id: str | None) -> None:
        self.counts, self.ended, self.past_usage = [0] * choices, [False] * choices, False
        if last_event_id:
            self._move_to(last_event_id)

    def _move_to(self, event_id: str) -> None:
        self.past_usage = event_id.endswith(".u")
        marks = [_MARK.fullmatch(mark) for mark in event_id.removesuffix(".u").split(".")]
        if len(marks) != len(self.counts) or None in marks:
            raise InvalidField("Last-Event-ID", "is not an id from this call's stream")
        self.counts = [int(mark[1]) for mark in marks if mark]
        self.ended = [bool(mark[2]) for mark in marks if mark]

    def line(self) -> bytes:
        marks = (f"{count}{'e' * ended}" for count, ended in zip(self.counts, self.ended, strict=True))
        return f"id: {'.'.join(marks)}{'.u' * self.past_usage}\n".encode()
