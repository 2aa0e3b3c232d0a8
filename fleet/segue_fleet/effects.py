"""Performs the ownership machine's effects on the stores and towards listeners. It decides nothing."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable

from segue_fleet.broker import Broker
from segue_fleet.driver import Performers
from segue_fleet.ownership import effects as fx
from segue_fleet.ownership.events import Answered, Found, Listed, Peeked, Queued, Written
from segue_fleet.ownership.rules import with_journal
from segue_fleet.replay import Replayer
from segue_fleet.stores.queue_index import QueueIndex
from segue_fleet.tasks import persist
from segue_schemas.calls import FreeKv, Sync
from segue_schemas.delta import error_delta
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.records import Claim, Ending, Versioned

log = logging.getLogger(__name__)

_HAND_OFF_S = 1.0
_REMOVE_S = 10.0
_RESCUED_S = 0.2


class Observer:
    """Told what this process did, for its metrics."""

    def ended(self, ending: Ending) -> None: ...

    def cancelled(self, state: str) -> None: ...

    def attempted(self, claim: Claim, ran: bool) -> None: ...


class FleetEffects:
    def __init__(
        self,
        broker: Broker,
        index: QueueIndex,
        replayer: Replayer,
        observer: Observer,
        evict: Callable[[fx.Evict], Awaitable[None]],
    ) -> None:
        self._broker = broker
        self._index = index
        self._replayer = replayer
        self._rescued: dict[str, Versioned] = {}
        """Each spares one read, as a watcher is often the successor too. If it is out of date, the next write fails."""
        self.performers: Performers = {
            fx.ReadClaim: self._read_claim,
            fx.WriteClaim: self._write_claim,
            fx.KeepPages: lambda _, e: broker.claims.keep_pages(e.claim),
            fx.FindMessage: self._find_message,
            fx.Enqueue: self._enqueue,
            fx.Ack: lambda _, e: broker.queue.ack(e.ack),
            fx.Nak: lambda _, e: broker.queue.nak(e.ack, e.delay_s),
            fx.Remove: self._remove,
            fx.Evict: lambda _, e: evict(e),
            fx.ListWorkers: self._list_workers,
            fx.Poke: self._poke,
            fx.Pause: lambda _, e: asyncio.sleep(e.seconds),
            fx.SendFrames: lambda _, e: replayer.catch_up(e.claim, e.listener),
            fx.SendJournal: self._send_journal,
            fx.SendError: self._send_error,
            fx.Announce: lambda _, e: replayer.announce(e.claim),
            fx.FreeCache: lambda _, e: broker.workers.tell(e.transfer.worker, FreeKv(e.id, e.transfer.epoch)),
            fx.CountEnding: lambda _, e: observer.ended(e.ending),
            fx.NoteAttempt: lambda _, e: observer.attempted(e.claim, e.ran),
            fx.CountCancel: lambda _, e: observer.cancelled(e.state),
            fx.Warn: lambda _, e: log.warning("%s", e.message),
        }

    async def _read_claim(self, _: object, effect: fx.ReadClaim) -> Found:
        if effect.known is None and (rescued := self._rescued.pop(effect.id, None)):
            return Found(rescued)
        return Found(await self._broker.claims.read(effect.id, effect.known.claim if effect.known else None))

    async def _write_claim(self, _: object, effect: fx.WriteClaim) -> Written:
        stored = await self._broker.claims.write(effect.claim, effect.revision)
        if stored.claim.state == "released" and stored.claim.cause == "crash":
            if not self._rescued:
                asyncio.get_running_loop().call_later(_RESCUED_S, self._rescued.clear)
            self._rescued[stored.claim.id] = stored
        return Written(stored)

    async def _find_message(self, _: object, effect: fx.FindMessage) -> Peeked:
        delivery = await self._index.find(effect.id, effect.sequence)
        return Peeked(True, await self._index.work_in(delivery)) if delivery else Peeked(False)

    async def _enqueue(self, _: object, effect: fx.Enqueue) -> Queued:
        try:
            message = effect.model, effect.lane, effect.envelope
            delivery = await self._broker.queue.put(*message, _HAND_OFF_S, effect.tenant, effect.once)
        except (RequestError, Unavailable) as error:
            log.warning("could not hand off request %s: %s", effect.envelope.request.id, error)
            raise Unavailable(str(error)) from None
        return Queued(delivery.sequence)

    async def _remove(self, _: object, effect: fx.Remove) -> None:
        """A message that stays behind is harmless only while its claim lasts."""
        await persist(lambda: self._broker.queue.remove(effect.sequence, effect.id), within_s=_REMOVE_S)

    async def _list_workers(self, _: object, effect: fx.ListWorkers) -> Listed:
        workers = await self._broker.registry.workers()
        return Listed(random.sample(workers, len(workers)))  # Or the first of several equals would get every pass.

    async def _poke(self, _: object, effect: fx.Poke) -> Answered:
        try:
            return Answered((await self._broker.workers.ask(effect.claim.owner, Sync(effect.claim.id))).held)
        except Unavailable:
            return Answered(False)

    async def _send_journal(self, _: object, effect: fx.SendJournal) -> None:
        """Whatever a journal holds is final, so reading it without a revoke gives a true prefix."""
        claim, journals = effect.claim, self._broker.journals
        latest = await self._broker.claims.read(claim.id, claim)
        if latest and latest.claim.state == "running" and latest.claim.epoch == claim.epoch:
            records = await journals.read(claim.owner, claim.position, await journals.end(claim.owner))
            await self._replayer.catch_up(with_journal(claim, records) or claim, effect.listener)

    def _send_error(self, _: object, effect: fx.SendError) -> None:
        for listener in effect.listeners:
            self._replayer.send(listener.subject, [error_delta(effect.id, effect.error)])
