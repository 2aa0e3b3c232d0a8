"""Looks after requests while they wait, since no worker does.

It reads each waiting message once. A bad one gets its error, a directly published one gets a claim so that attach
and cancel find it, and one with a deadline gets a timer. Every router does this, and doing it twice is harmless.
"""

import asyncio
from contextlib import suppress

from segue_fleet.broker import Broker
from segue_fleet.operations import Ledger
from segue_fleet.stores.queue import LaneDepth
from segue_fleet.tasks import Tasks, persist
from segue_router.queueing.backlog import Backlog
from segue_router.queueing.catalog import Catalog
from segue_schemas.envelope import Delivery, read_work
from segue_schemas.errors import RequestError, Unavailable, UnknownFormat
from segue_schemas.records import Claim
from segue_schemas.subjects import Lane, subject_token

_SWEEP_S = 0.5
_MESSAGES_A_SWEEP = 256
_MAX_TIMERS = 100_000
"""Past this, a deadline is enforced when a worker takes the request or a client attaches."""


class Sweeper:
    def __init__(self, broker: Broker, ledger: Ledger, catalog: Catalog, backlog: Backlog, tasks: Tasks) -> None:
        self._broker = broker
        self._ledger = ledger
        self._catalog = catalog
        self._backlog = backlog
        self._tasks = tasks
        self._seen: dict[tuple[str, Lane], int] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        broker.bus.on_reconnect.append(self._seen.clear)

    async def run(self) -> None:
        try:
            while True:
                self._backlog.keep_only(set(self._catalog.models))
                for name in list(self._catalog.models):
                    with suppress(Unavailable):
                        for lane, depth in (await self._backlog.count(name)).items():
                            await self._sweep(name, lane, depth)
                await asyncio.sleep(_SWEEP_S)
        finally:
            for timer in self._timers.values():
                timer.cancel()

    def watch_deadline(self, claim: Claim) -> None:
        if claim.deadline and claim.id not in self._timers and len(self._timers) < _MAX_TIMERS:
            delay_s = claim.deadline - self._broker.now() + 0.01
            self._timers[claim.id] = asyncio.get_running_loop().call_later(delay_s, self._expire, claim.id)

    def _expire(self, request_id: str) -> None:
        del self._timers[request_id]
        self._tasks.spawn(persist(lambda: self._ledger.enforce(request_id), within_s=60.0), "enforcing a deadline")

    async def _sweep(self, name: str, lane: Lane, depth: LaneDepth) -> None:
        queue, model = self._broker.queue, subject_token(name)
        oldest = await queue.peek(model, lane, depth.delivered) if depth.waiting else None
        self._backlog.note_oldest(name, lane, oldest.stored_at if oldest else None)
        for _ in range(_MESSAGES_A_SWEEP if oldest else 0):
            delivery = await queue.peek(model, lane, max(depth.delivered, self._seen.get((name, lane), 0)))
            # Workers usually get to a new message first.
            if delivery is None or self._broker.now() - delivery.stored_at < _SWEEP_S / 2:
                return
            with suppress(UnknownFormat):
                await self._look_at(delivery)
            self._seen[name, lane] = delivery.sequence

    async def _look_at(self, delivery: Delivery) -> None:
        try:
            work = read_work(delivery, self._broker.subjects, self._broker.bus.max_payload)
        except RequestError as error:
            await self._ledger.refuse(delivery, error)
            await self._broker.queue.remove(delivery.sequence)
            return
        if work.envelope.fresh and work.request.timeout_s is None:
            return
        claim = await persist(lambda: self._ledger.register(work), within_s=_SWEEP_S)
        if claim.state != "finished":
            self.watch_deadline(claim)
