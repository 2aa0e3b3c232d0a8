"""Performs the effects that the machines share, and those of the steer machine. It decides nothing."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from typing import assert_never

from segue_fleet.broker import Broker
from segue_fleet.driver import Driver, Result
from segue_fleet.ownership import effects as fx
from segue_fleet.ownership import steer
from segue_fleet.ownership.events import Found, Queued, Steered, Written
from segue_fleet.ownership.goals import Goal
from segue_fleet.ownership.rules import with_journal
from segue_fleet.replay import Replayer
from segue_fleet.stores.queue_index import QueueIndex
from segue_fleet.tasks import persist
from segue_schemas.calls import FreeKv, Sync
from segue_schemas.delta import error_delta
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.records import Cause, Claim, Ending, Listener, Versioned

log = logging.getLogger(__name__)

_HAND_OFF_S = 1.0
_REMOVE_S = 10.0
_RESCUED_S = 0.2
Evict = Callable[[str, list[Versioned], Cause], Awaitable[None]]


class Observer:
    """Told what this process did, for its metrics."""

    def ended(self, ending: Ending) -> None: ...

    def cancelled(self, state: str) -> None: ...

    def attempted(self, claim: Claim, ran: bool) -> None: ...


class SharedEffects:
    def __init__(self, broker: Broker, index: QueueIndex, replayer: Replayer, observer: Observer, evict: Evict) -> None:
        self.broker, self.index, self.replayer, self.observer = broker, index, replayer, observer
        self._evict = evict
        self._rescued: dict[str, Versioned] = {}
        """Each spares one read, as a monitor is often the successor too. If it is out of date, the next write fails."""

    def perform(self, effect: fx.Shared) -> Result:
        match effect:
            case fx.WriteClaim():
                return self._write_claim(effect)
            case fx.ReadClaim():
                return self._read_claim(effect)
            case fx.Announce():
                return self.replayer.announce(effect.claim)
            case fx.Report():
                if effect.claim.ending:
                    self.observer.ended(effect.claim.ending)
                self.observer.attempted(effect.claim, effect.ran)
            case fx.Ack():
                self.broker.queue.ack(effect.ack)
            case fx.Nak():
                self.broker.queue.nak(effect.ack, effect.delay_s)
            case fx.Enqueue():
                return self._enqueue(effect)
            case fx.KeepPages():
                return self.broker.claims.keep_pages(effect.claim)
            case fx.Evict():
                return self._evict(effect.stored.claim.owner, [effect.stored], effect.cause)
            case fx.Delegate():
                return self._delegate(effect)
            case fx.SendError():
                for listener in effect.listeners:
                    self.replayer.send(listener.subject, [error_delta(effect.id, effect.error)])
            case fx.FreeCache():
                self.broker.workers.tell(effect.transfer.worker, FreeKv(effect.id, effect.transfer.epoch))
            case _:
                assert_never(effect)
        return None

    async def pursue(self, request_id: str, goal: Goal, within_s: float) -> steer.Steer:
        steering = _Steering(steer.Steer(request_id, goal, self.broker.claims.memory_s), self)
        steering.feed(steer.Start())
        await steering.run(within_s)
        return steering.machine

    async def _delegate(self, effect: fx.Delegate) -> Steered:
        machine = await self.pursue(effect.id, effect.goal, math.inf)
        return Steered(machine.outcome, machine.stored)

    async def _read_claim(self, effect: fx.ReadClaim) -> Found:
        if effect.after_s:
            await asyncio.sleep(effect.after_s)
        if effect.known is None and (rescued := self._rescued.pop(effect.id, None)):
            return Found(rescued)
        return Found(await self.broker.claims.read(effect.id, effect.known.claim if effect.known else None))

    async def _write_claim(self, effect: fx.WriteClaim) -> Written:
        stored = await self.broker.claims.write(effect.claim, effect.revision)
        if stored.claim.state == "released" and stored.claim.cause == "crash":
            if not self._rescued:
                asyncio.get_running_loop().call_later(_RESCUED_S, self._rescued.clear)
            self._rescued[stored.claim.id] = stored
        return Written(stored)

    async def _enqueue(self, effect: fx.Enqueue) -> Queued:
        try:
            message = effect.pool, effect.lane, effect.envelope
            delivery = await self.broker.queue.put(*message, _HAND_OFF_S, effect.tenant, effect.once)
        except (RequestError, Unavailable) as error:
            log.warning("could not hand off request %s: %s", effect.envelope.request.id, error)
            raise Unavailable(str(error)) from None
        return Queued(delivery.sequence)


class _Steering(Driver[steer.Effect]):
    machine: steer.Steer

    def __init__(self, machine: steer.Steer, shared: SharedEffects) -> None:
        super().__init__(shared.broker.now)
        self.machine, self._shared, self._broker = machine, shared, shared.broker

    def perform(self, effect: steer.Effect) -> Result:
        match effect:
            case steer.FindMessage():
                return self._find_message(effect.sequence)
            case steer.Remove(sequence):  # A message that stays behind is harmless only while its claim lasts.
                return persist(lambda: self._broker.queue.remove(sequence, self.machine.id), within_s=_REMOVE_S)
            case steer.Poke():
                return self._poke(effect.owner)
            case steer.SendFrames():
                return self._send_frames(effect.claim, effect.listener)
            case steer.CountCancel():
                self._shared.observer.cancelled(effect.state)
            case steer.CountRefusal(goal):
                log.warning("refused queue message %d: %r", goal.delivery.sequence, str(goal.error))
                self._shared.observer.ended(Ending.of(goal.error))
            case _:
                return self._shared.perform(effect)
        return None

    async def _find_message(self, sequence: int) -> steer.Peeked:
        index = self._shared.index
        delivery = await index.find(self.machine.id, sequence)
        return steer.Peeked(True, await index.work_in(delivery)) if delivery else steer.Peeked(False)

    async def _poke(self, owner: str) -> steer.Poked:
        try:
            return steer.Poked((await self._broker.workers.ask(owner, Sync(self.machine.id))).held)
        except Unavailable:
            return steer.Poked(False)

    async def _send_frames(self, claim: Claim, listener: Listener) -> None:
        """Whatever a journal holds is final, so reading it without a revoke gives a true prefix."""
        if claim.state == "running":
            latest, journals = await self._broker.claims.read(claim.id, claim), self._broker.journals
            if not (latest and latest.claim.state == "running" and latest.claim.epoch == claim.epoch):
                return
            records = await journals.read(claim.owner, claim.position, await journals.end(claim.owner))
            claim = with_journal(claim, records) or claim
        await self._shared.replayer.catch_up(claim, listener)
