"""What anyone may do to a request without owning it: evict its owner, attach to it, cancel it, refuse it.

Each method makes one attempt from a fresh read, and is safe to repeat after `Conflict` or `Unavailable`.
"""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.replay import Replayer, frames_between
from segue_fleet.stores.claims import Versioned
from segue_fleet.stores.journals import Records
from segue_schemas.calls import FreeKv, Sync
from segue_schemas.envelope import Delivery, Work, salvage
from segue_schemas.errors import Conflict, RequestError, Unavailable
from segue_schemas.frames import error_frame
from segue_schemas.records import FORMAT, Cause, Claim, Ending, JournalRecord, Listener, Revoke
from segue_schemas.transitions import claim_for, finished, not_resumable, released, verdict, with_journal, with_listener

log = logging.getLogger(__name__)

_REVOKES_A_RECORD = 256


class Observer:
    """Told what this process did, for its metrics."""

    def ended(self, ending: Ending) -> None: ...

    def cancelled(self, state: str) -> None: ...


class Ledger:
    def __init__(self, broker: Broker, observer: Observer) -> None:
        self._broker = broker
        self._claims = broker.claims
        self._observer = observer
        self.replayer = Replayer(broker.bus, broker.subjects)

    async def settle(self, claim: Claim, revision: int) -> Versioned:
        """Writes a claim that has no owner. If it is finished, everyone is told and its message goes."""
        written = await self._claims.write(claim, revision)
        if claim.ending is not None:
            self.replayer.announce(claim)
            self._observer.ended(claim.ending)
            self._free_kv(claim)
            await self.retire(written, claim.message)
        return written

    async def retire(self, announced: Versioned, message: int) -> None:
        """Tidies up after an ending. If this fails, whoever takes the message repeats the ending."""
        with suppress(Conflict, Unavailable):
            await self._claims.write(replace(announced.claim, announced=True), announced.revision)
            if message:
                await self._broker.queue.remove(message)

    async def evict(self, owner: str, running: list[Versioned], cause: Cause, known: Records | None = None) -> None:
        """Takes requests from an owner that may be dead, hung or quite well.

        The revoke breaks the owner's chain of conditional appends, so each claim plus the journal up to the revoke
        is all that any client can have seen. `known` is the journal as the caller has read it already.
        """
        journals = self._broker.journals
        revokes, fence = [Revoke(claim.id, claim.epoch) for claim, _ in running], 0
        for index in range(0, len(revokes), _REVOKES_A_RECORD):
            record = JournalRecord(FORMAT, revokes=revokes[index : index + _REVOKES_A_RECORD])
            fence = await journals.append(owner, record, None)
        oldest = min(claim.position for claim, _ in running)
        records = dict(known) if known and oldest in known else {}
        records.update(await journals.read(owner, max(records) + 1 if records else oldest, fence))
        # Trimming removes a journal's front, so a position that is still there now was there for the whole read.
        start = await journals.start(owner)
        frames = _by_slot(records)
        await asyncio.gather(*(self._release(each, frames[each.claim.slot], start, cause) for each in running))

    async def attach(self, request_id: str, listener: Listener) -> bool:
        """Sends the listener its frames from `owed_from` on, now and as they come. False if the id is unknown."""
        stored = await self._claims.read(request_id)
        if stored is None or not stored.claim.digest:
            return False
        await self.join(stored, listener)
        return True

    async def join(self, stored: Versioned, listener: Listener) -> None:
        claim, revision = stored
        listener = replace(listener, owed_from=listener.owed_from or 0, asked_at=revision)
        if claim.state == "finished":
            self.replayer.conclude(claim, listener)
        elif claim.state == "running":
            if not listener.stream and _already_listening(claim, listener):
                return
            await self._claims.write(with_listener(claim, listener), revision)
            if not await self._poke(claim):
                await self._replay_journal(claim, listener)
        elif ending := verdict(claim, self._broker.now()):
            await self.settle(finished(with_listener(claim, listener), ending), revision)
        elif claim.output.tokens or not _already_listening(claim, listener):
            # Frames first: once the claim names the listener, a new owner may send it what comes after them.
            await self._claims.write(with_listener(claim, self._catch_up(claim, listener)), revision)

    async def cancel(self, request_id: str, queued: Claim | None = None) -> None:
        """`queued` is the request's first claim, from a caller who knows that it waits in the queue."""
        stored = await self._claims.read(request_id)
        claim, revision = stored or Versioned(queued or Claim(v=FORMAT, id=request_id, state="queued"), 0)
        if claim.state == "finished":
            return
        state, is_new = claim.state if claim.digest else "unknown", not claim.cancelled
        claim = replace(claim, cancelled=True)
        if state in ("queued", "released"):
            await self.settle(finished(claim, Ending("cancelled")), revision)
        elif is_new:
            revision = (await self._claims.write(claim, revision)).revision
        if is_new:
            self._observer.cancelled(state)
        if state == "running" and not await self._poke(claim):
            await self.evict(claim.owner, [Versioned(claim, revision)], "revoked")

    async def register(self, work: Work) -> Claim:
        """Gives a waiting message a claim, so that attach and cancel find it, and ends it if its time has come."""
        stored = await self._claims.read(work.id)
        if work.envelope.hand_off and not (stored and stored.claim.digest):
            return work.first_claim()  # Only a worker may decide what becomes of a hand-off whose claim is gone.
        claim, revision = claim_for(work, stored and stored.claim), stored.revision if stored else 0
        if claim.state in ("queued", "released") and (ending := verdict(claim, self._broker.now())):
            return (await self.settle(finished(claim, ending), revision)).claim
        if stored is None or not stored.claim.digest:
            await self._claims.write(claim, revision)
        return claim

    async def enforce(self, request_id: str) -> None:
        """Ends a request whose deadline has passed, if nobody runs it."""
        stored = await self._claims.read(request_id)
        waits = stored and stored.claim.digest and stored.claim.state in ("queued", "released")
        if stored and waits and (ending := verdict(stored.claim, self._broker.now())):
            await self.settle(finished(stored.claim, ending), stored.revision)

    async def refuse(self, delivery: Delivery, error: RequestError) -> None:
        """Answers a message that holds no valid request. With no reply subject, attach can fetch the error."""
        request_id, reply_to = salvage(delivery.data, self._broker.subjects)
        log.warning("refused queue message %d: %r", delivery.sequence, str(error))
        if reply_to:
            self.replayer.send(reply_to, [error_frame(request_id or delivery.default_id, error)])
        elif request_id:
            with suppress(Conflict):
                claim = Claim(v=FORMAT, id=request_id, state="finished", digest="invalid", ending=Ending.of(error))
                await self._claims.write(claim, 0)
        self._observer.ended(Ending.of(error))

    async def _release(self, stored: Versioned, records: Records, start: int, cause: Cause) -> None:
        owner, epoch = stored.claim.owner, stored.claim.epoch
        self._free_kv(stored.claim)  # The owner may have died while it was fetching the cache.
        latest: Versioned | None = stored
        while latest and (latest.claim.state, latest.claim.owner, latest.claim.epoch) == ("running", owner, epoch):
            claim = latest.claim
            whole = with_journal(claim, records) if 0 < start <= claim.position else None
            if whole is None:
                claim = finished(claim, not_resumable("the journal of the request's last worker is gone"))
            else:
                claim = released(whole, cause, self._broker.now())
            try:
                await self.settle(claim, latest.revision)
                return
            except Conflict:
                previous, latest = latest, await self._claims.read(claim.id)
                if latest and latest.revision <= previous.revision:
                    raise

    def _free_kv(self, claim: Claim) -> None:
        if claim.transfer:
            self._broker.workers.tell(claim.transfer.worker, FreeKv(claim.id, claim.transfer.epoch))

    async def _poke(self, claim: Claim) -> bool:
        try:
            return (await self._broker.workers.ask(claim.owner, Sync(claim.id))).held
        except Unavailable:
            return False

    async def _replay_journal(self, claim: Claim, listener: Listener) -> None:
        """Whatever a journal holds is final, so reading it without a revoke gives a true prefix."""
        latest = await self._claims.read(claim.id)
        if latest and latest.claim.state == "running" and latest.claim.epoch == claim.epoch:
            journals = self._broker.journals
            records = await journals.read(claim.owner, claim.position, await journals.end(claim.owner))
            self._catch_up(with_journal(claim, records) or claim, listener)

    def _catch_up(self, claim: Claim, listener: Listener) -> Listener:
        if not listener.stream:
            return listener
        start, total = listener.owed_from or 0, len(claim.output.tokens)
        self.replayer.send_in_turn(listener.subject, frames_between(claim.id, claim.output, start, total))
        return replace(listener, owed_from=max(start, total))


def _already_listening(claim: Claim, listener: Listener) -> bool:
    wanted = listener.subject, listener.stream, listener.owed_from
    return any((each.subject, each.stream, each.owed_from or 0) == wanted for each in claim.listeners)


def _by_slot(records: Records) -> defaultdict[int, Records]:
    """Splits a journal in one pass, so that evicting a whole batch stays linear."""
    split: defaultdict[int, Records] = defaultdict(dict)
    for sequence, record in records.items():
        for entry in record.entries:
            split[entry.slot][sequence] = JournalRecord(record.v, at=record.at, entries=[entry])
    return split
