"""The chores that keep long requests safe: progress acks, checkpoints and trimming."""

import asyncio
import math
from contextlib import suppress

from segue_schemas.errors import Unavailable
from segue_worker.context import Context
from segue_worker.tokens.journal import MAX_ENTRIES


class Upkeep:
    def __init__(self, context: Context, ack_wait_s: float) -> None:
        self._context = context
        self._broker = context.broker
        self._keep_alive_s = ack_wait_s / 4
        self._tick_s = min(context.settings.tick_s, self._keep_alive_s / 2)
        self._checkpoint_s = min(context.settings.checkpoint_s, self._broker.claims.retention_s / 4)

    async def tend_slots(self) -> None:
        """Waits on nothing but the clock, as messages are redelivered if progress acks stop."""
        writer = self._context.writer
        while True:
            await asyncio.sleep(self._tick_s)
            now = self._broker.now()
            self._tend(now)
            pinned = (slot.position for slot in self._context.slots if slot.id)
            writer.needed_from = min(pinned, default=writer.position)
            if now - writer.written_at >= 4 * self._checkpoint_s:
                writer.touch()  # An idle worker's last record must not age out.

    def _tend(self, now: float) -> None:
        context = self._context
        records_a_step = math.ceil(len(context.slots) / MAX_ENTRIES)
        due_count = context.writer.count - context.settings.checkpoint_records * records_a_step
        for slot in context.slots:
            if slot.ack and not slot.revoked and now - slot.kept_at >= self._keep_alive_s:
                slot.kept_at = now
                self._broker.queue.keep_alive(slot.ack)
            if slot.pinned_count <= due_count or now - slot.pinned_at >= self._checkpoint_s:
                if slot.run:
                    slot.run.checkpoint()
                elif not slot.epoch:
                    context.writer.pin(slot)

    async def trim_journal(self) -> None:
        """Seldom, as a purge holds up every worker's appends for some milliseconds."""
        context, trimmed = self._context, 0
        while True:
            await asyncio.sleep(context.settings.trim_s)
            keep_from = context.writer.needed_from
            if keep_from > trimmed:
                with suppress(Unavailable):
                    await self._broker.journals.trim(context.info.id, keep_from)
                    trimmed = keep_from
