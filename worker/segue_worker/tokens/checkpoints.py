"""Which part of its journal a worker still needs, and so when claims must be checkpointed and the rest may go."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from segue_fleet.broker import Broker
from segue_fleet.ownership import rules
from segue_schemas.errors import Unavailable
from segue_schemas.records import Hold
from segue_worker.settings import Settings
from segue_worker.tokens.journal import MAX_ENTRIES, JournalWriter


@dataclass(slots=True)
class _Pin:
    position: int
    """Trimming keeps the journal from here on."""
    noted_count: int = 0
    noted_at: float = 0.0


class Checkpoints:
    def __init__(self, broker: Broker, journal: JournalWriter, settings: Settings) -> None:
        self._broker = broker
        self._journal = journal
        self._settings = settings
        self._pins: dict[int, _Pin] = {}
        """By slot number."""

    def pin(self, hold: Hold, *, soon: bool = True) -> int:
        """Notes a message that no claim of this worker's names yet, and needs the journal only from its end on."""
        self._pins[hold.slot] = _Pin(self._journal.position)
        return self.note(hold, soon=soon)

    def note(self, hold: Hold, *, soon: bool = True) -> int:
        """Notes the message in the next record, and gives a position from which a reader finds that note."""
        pin, journal = self._pins[hold.slot], self._journal
        pin.noted_count, pin.noted_at = journal.count, self._broker.clock()
        journal.hold(hold, soon=soon)
        return journal.position

    async def anchor(self, hold: Hold) -> int:
        """Rule 10: a position for a new claim to name, once the journal has a record."""
        await self._journal.anchored.wait()
        position = self.position(hold.slot)
        return position if position >= self._journal.floor else self.pin(hold)

    def position(self, slot: int) -> int:
        return self._pins[slot].position

    def move(self, slot: int, position: int) -> None:
        """For a position that a stored claim names."""
        self._pins[slot].position = position

    def drop(self, slot: int) -> None:
        if self._pins.pop(slot, None):
            self._journal.drop(slot)

    def due(self) -> list[int]:
        """The slots whose takeover would have too much to read, or whose claims are getting old."""
        records_a_step = math.ceil(len(self._pins) / MAX_ENTRIES)
        count = self._journal.count - self._settings.checkpoint_records * records_a_step
        time = self._broker.clock() - self._interval_s
        return [slot for slot, pin in self._pins.items() if pin.noted_count <= count or pin.noted_at <= time]

    async def run(self, on_due: Callable[[int], None]) -> None:
        journal = self._journal
        while True:
            await asyncio.sleep(min(self._settings.tick_s, self._interval_s))
            journal.flush()
            for slot in self.due():
                on_due(slot)
            journal.needed_from = rules.needed_from((pin.position for pin in self._pins.values()), journal.position)
            if self._broker.clock() - journal.written_at >= 4 * self._interval_s:
                journal.touch()  # An idle worker's last record must not age out.

    async def trim(self) -> None:
        """Seldom, as a purge holds up every worker's appends for some milliseconds."""
        trimmed = 0
        while True:
            await asyncio.sleep(self._settings.trim_s)
            keep_from = self._journal.needed_from
            if keep_from > trimmed:
                with suppress(Unavailable):
                    await self._broker.journals.trim(self._journal.worker, keep_from)
                    trimmed = keep_from

    @property
    def _interval_s(self) -> float:
        return min(self._settings.checkpoint_s, self._broker.claims.retention_s / 4)
