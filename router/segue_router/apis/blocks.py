"""For APIs whose answers are lists of blocks, with events that open, fill and close each.

An event depends on all before it, so a stream resumes by going through the answer from its start and leaving out the
events that the client has. Deltas come again as they first came, so every event gets the same number.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from msgspec import Raw

from segue_router.apis.replies import Json, encode
from segue_schemas.delta import Delta, Part
from segue_schemas.errors import InvalidField
from segue_schemas.parts import spelt_out

REPEATS = 10
"""The last events repeat an answer up to four times, and are copied on their way out."""
_BLOCK_BYTES = 4 << 10


@dataclass(slots=True)
class Block:
    index: int
    first: Part
    data: bytearray = field(default_factory=bytearray)
    """Its text. A string for each token would take fifteen times the memory."""
    logprobs: list[Raw] = field(default_factory=list)
    """Encoded as they come, as the events that close a block repeat them all."""
    cut_short: bool = False

    @property
    def text(self) -> str:
        return self.data.decode()


class BlockEncoder(ABC):
    offsets = (0,)

    def __init__(self, after: int, *, ids: bool) -> None:
        """Events are numbered from 0, and those up to `after` are left out."""
        self._after: float = after
        self._with_ids = ids
        self._number = self.size = 0
        self._events: list[bytes] = []
        self._blocks: list[Block] = []
        self._running = False
        self._ending: Delta | None = None

    def opening(self) -> bytes:
        return b""

    def event(self, index: int, delta: Delta) -> bytes:
        if not self._running:
            self._running = True
            self._begin()
        blocks = self._blocks
        for part in spelt_out(delta.text, delta.parts):
            if not (part.text or part.id):
                continue
            if not blocks or (blocks[-1].first.type, blocks[-1].first.index) != (part.type, part.index):
                self._close_last()
                blocks.append(Block(len(blocks), part))
                self.size += _BLOCK_BYTES
                self._open(blocks[-1])
            blocks[-1].data += (data := part.text.encode())
            self.size += REPEATS * len(data)
            self._grow(blocks[-1], part.text)
        if delta.finish_reason:
            self._ending = delta
            self._close_last(cut_short=delta.finish_reason not in ("stop", "tool_calls"))
        return self._take()

    def template(self, index: int, meaning: int | None) -> None:
        return None

    async def settle(self) -> None:
        return None

    def whole(self, answers: list[list[Delta]]) -> bytes:
        self.absorb(answers[0])
        return encode(self.body())

    def absorb(self, deltas: list[Delta]) -> None:
        """Goes through deltas, and makes no events."""
        self._after = float("inf")
        for delta in deltas:
            self.event(0, delta)

    @abstractmethod
    def body(self) -> Json:
        """The answer as it stands."""

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _open(self, block: Block) -> None: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _close(self, block: Block) -> None: ...

    def _close_last(self, *, cut_short: bool = False) -> None:
        if self._blocks:
            self._blocks[-1].cut_short = cut_short
            self._close(self._blocks[-1])

    def _emit(self, kind: str, fields: Json) -> None:
        if self._number > self._after:
            number = b"id: %d\n" % self._number if self._with_ids else b""
            self._events.append(
                b"%bevent: %b\ndata: %b\n\n" % (number, kind.encode(), encode({"type": kind, **fields}))
            )
        self._number += 1

    def _take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def event_number(text: str | None, name: str) -> int:
    """The last event that a client has. -1 for none."""
    if text is not None and not re.fullmatch(r"-1|[0-9]{1,12}", text):
        raise InvalidField(name, "is not the number of an event")
    return -1 if text is None else int(text)
