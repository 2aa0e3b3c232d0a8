"""Keeps finished results from filling the store, which would pause every stream.

When they outgrow their room, the results of whoever is furthest above its share go early, oldest first. Nothing goes
that waits, runs or has yet to be stored. While there is plenty of room, no claim is read.
"""

import asyncio
import math
from contextlib import suppress

from segue_fleet.broker import Broker
from segue_fleet.expiry.ledger import MAX_RESULTS, Holder, Ledger, Result
from segue_fleet.expiry.needs import Needs
from segue_fleet.nats.jetstream import Missing, Stream, StreamInfo
from segue_fleet.stores.claims import Outline
from segue_fleet.tasks import complain

_USUAL_BYTES = {"queue": 1 << 30, "bodies": 4 << 30}
"""A stream that has a lower limit than this was given a share of a small store."""
_MEASURE_S = 30.0
_COUNTED_FROM = 3 / 4
_FREED_TO = 7 / 8
_SAFE_SHARE = 1 / 2
"""So much of its share a holder always keeps. The rest allows for running requests, and for the estimates of pages."""
_SEQUENCES_A_CHUNK = 1024
_RESULTS_A_TURN = 8192
_AT_ONCE = 8


class Room:
    def __init__(self, broker: Broker, needs: Needs) -> None:
        self._broker = broker
        self._needs = needs
        self._ledger, self._counted, self._created = Ledger(), 0, ""
        self._limits: dict[str, int] = {}
        self._measured_at = self._refused_at = -math.inf
        self._held_when_refused = self._store_bytes = 0

    async def keep_free(self, *, refused: bool) -> None:
        """`refused` says that NATS has just had no room for someone's write."""
        info = await self._broker.claims.info()
        if refused:
            self._refused_at, self._held_when_refused = self._broker.clock(), info.state.bytes
        room = await self._room(info)
        if info.created != self._created or info.state.bytes < _COUNTED_FROM * room / 2:
            self._ledger, self._counted, self._created = Ledger(), 0, info.created
        while info.state.bytes > _COUNTED_FROM * room:
            more = await self._count(info)
            if info.state.bytes > room and (refused or not more):
                await self._evict(info, room)
                info = await self._broker.claims.info()
            if not more:
                return

    async def _room(self, info: StreamInfo) -> float:
        """NATS does not tell its store's size. That shows in the streams' limits, or else in a refusal."""
        broker = self._broker
        if broker.clock() - self._measured_at > _MEASURE_S:
            for name in _USUAL_BYTES:
                with suppress(Missing):
                    other = await Stream(broker.bus, broker.subjects.stream(name)).info()
                    self._limits[name] = other.config["max_bytes"]
                    self._store_bytes = other.store_bytes if name == "queue" else self._store_bytes
            self._measured_at = broker.clock()
        lowered = [limit for name, limit in self._limits.items() if 0 < limit < _USUAL_BYTES[name]]
        own = info.config.get("max_bytes", 0)
        room = own / 2 if own > 0 else max(self._store_bytes / 4, *self._limits.values()) if lowered else math.inf
        if broker.clock() - self._refused_at > broker.claims.retention_s:
            return room
        # Results that take less than this are not what has filled the store.
        return min(room, max(self._limits.get("queue", 0) / 4, _COUNTED_FROM * self._held_when_refused))

    async def _count(self, info: StreamInfo) -> bool:
        """Reads the next claims into the ledger. True if there are more."""
        state, ledger = info.state, self._ledger
        while not ledger.forget_before(state.first_seq, _RESULTS_A_TURN):  # noqa: ASYNC110
            await asyncio.sleep(0)
        if ledger.count >= MAX_RESULTS:
            return False
        sequences = range(max(self._counted + 1, state.first_seq), state.last_seq + 1)
        if chunk := sequences[:_SEQUENCES_A_CHUNK]:
            for sequence, size, outline in await self._broker.claims.finished_among(chunk):
                ledger.add(Holder(outline.tenant, outline.caller), Result(sequence, size))
            self._counted = chunk[-1]
        return len(sequences) > len(chunk)

    async def _evict(self, info: StreamInfo, room: float) -> None:
        excess, unsaved = info.state.bytes - _FREED_TO * room, await self._needs.unsaved()
        tried: dict[Holder, int] = {}
        while excess > 0 and (found := self._next_to_go(room, tried)):
            holder, results = found
            tried[holder] = results[-1].sequence
            gone = await asyncio.gather(*(self._remove(each.sequence, unsaved, info) for each in results))
            for result in (result for result, went in zip(results, gone, strict=True) if went):
                self._ledger.remove(holder, result.sequence)
                excess -= result.size
            if any(gone):
                complain(
                    f"finished results have outgrown their {room / 2**20:.0f} MiB of NATS's store, so the oldest of "
                    f"tenant {holder.tenant or 'default'!r:.100}, caller {holder.caller!r:.100}, go early",
                    "results go early",
                )

    def _next_to_go(self, room: float, tried: dict[Holder, int]) -> tuple[Holder, list[Result]] | None:
        for holder in self._ledger.above_share(_SAFE_SHARE * room):
            if results := self._ledger.oldest(holder, tried.get(holder, 0), _AT_ONCE):
                return holder, results
        return None

    async def _remove(self, sequence: int, unsaved: set[str], info: StreamInfo) -> bool:
        """False if the claim must stay."""
        outline = await self._broker.claims.outline_at(sequence)
        if outline is None or outline.state != "finished":
            return True
        if outline.id in unsaved or await self._is_queued(outline):
            return False
        await self._broker.claims.remove(outline, sequence, info.state.last_seq)
        return True

    async def _is_queued(self, outline: Outline) -> bool:
        """A message that is not acknowledged yet would start again if it found no claim."""
        return bool(outline.message and await self._broker.queue.read(outline.message, outline.id))
