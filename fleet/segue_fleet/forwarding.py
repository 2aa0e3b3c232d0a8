"""Moves messages out of queues that no worker pulls from, to the pool that their name points to.

A publisher may put a request into the queue under any name, though only a pool's own name has workers behind it. And
after a rollback, a pool's last worker may leave requests behind. Every router and worker runs this task, and one of
them at a time does the work. It is safe to do twice.
"""

import asyncio
import logging

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.expiry.election import Election
from segue_fleet.operations import PATIENCE_S, Operations
from segue_fleet.ownership import rules
from segue_fleet.ownership.goals import Review
from segue_fleet.ownership.rules import Step
from segue_fleet.work import Work
from segue_schemas.envelope import Delivery
from segue_schemas.errors import RequestError, Unavailable, UnknownFormat
from segue_schemas.records import Claim, WorkerInfo
from segue_schemas.subjects import subject_token

log = logging.getLogger(__name__)

_BEAT_S = 0.5
_BUSY_S, _IDLE_S = 0.01, 0.1
"""The rests between two looks at the queue. A fleet's user need not be allowed to subscribe to it, so this polls."""
_LIST_WORKERS_S = 0.5
_READ_AGAIN_S = 30.0
"""A message that had to stay is read again after this long, or as soon as the routes or the workers change."""
_READERS = 16
_EXPIRED = RequestError("not_resumable", "the request's saved state has expired")


class Forwarder:
    def __init__(self, broker: Broker, operations: Operations, *, preferred: bool) -> None:
        """Routers are `preferred`, as a worker's event loop holds up its engine."""
        self._broker = broker
        self._operations = operations
        self._election = Election(broker, broker.subjects.stored("expiry", "forwarder"), preferred=preferred)
        self._workers: list[WorkerInfo] = []
        self._routes = broker.routes
        self._watched: set[str] = set()
        self._listed_at = self._restarted_at = -float("inf")
        self._read_until = 0
        """The messages up to this sequence have been read."""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._election.run(_BEAT_S))
            rest_s = _IDLE_S
            while True:
                await self._election.leading.wait()
                try:
                    found = bool(self._broker.routes.reached or self._broker.routes.adapters) and await self._look()
                except Unavailable as error:
                    log.debug("could not forward requests: %s", error)
                    found = False
                await asyncio.sleep(rest_s := _BUSY_S if found else min(_IDLE_S, 1.25 * rest_s))

    async def _look(self) -> bool:
        """Whether there was a new message to read."""
        queue = self._broker.queue
        await self._note_changes()
        if not (unserved := self._watched - {subject_token(each.pool) for each in self._workers}):
            return False
        filled, held = await queue.occupancy()
        start = self._read_until + 1 if self._read_until < held.stop else 0  # A new store counts from 1 again.
        unread = range(max(start, held.start), held.stop)
        for token in filled & unserved:
            await queue.scan(unread, _READERS, self._see_to, token)
        self._read_until = held.stop - 1
        return bool(unread and filled & unserved)

    async def _note_changes(self) -> None:
        broker, workers, now = self._broker, self._workers, self._broker.clock()
        if now - self._listed_at >= _LIST_WORKERS_S:
            workers, self._listed_at = await broker.registry.workers(), now
        if (workers, broker.routes) != (self._workers, self._routes) or now - self._restarted_at >= _READ_AGAIN_S:
            self._workers, self._routes, self._read_until, self._restarted_at = workers, broker.routes, 0, now
            self._watched = set(self._routes.by_token) | {subject_token(pool) for _, pool in self._routes.left}

    async def _see_to(self, delivery: Delivery) -> None:
        try:
            work = await self._operations.index.parse(delivery)
            if isinstance(work, RequestError):
                await self._operations.refuse(delivery, work)
            elif isinstance(work, Work) and (work := work if work.moves_to else self._rerouted(work)).moves_to:
                await self._move(work)
        except (RequestError, UnknownFormat) as error:  # The queue is full, or a later release has the claim.
            log.debug("could not forward queue message %d: %s", delivery.sequence, error)

    def _rerouted(self, work: Work) -> Work:
        """It stays while its name points to the pool that it waits for, which may be starting from zero."""
        routes, token = self._routes, work.delivery.pool
        name = work.request.model or routes.by_token.get(token, "")
        left = {subject_token(pool) for each, pool in routes.left if each == name}
        adapted = work.envelope.adapter or name in routes.adapters  # An adapter fits only its own pool.
        return work.routed(name, routes) if token in left and not adapted else work

    async def _move(self, work: Work) -> None:
        broker, operations, delivery = self._broker, self._operations, work.delivery
        stored = await broker.claims.read(work.id)
        claim = stored.claim if stored else None
        if not (claim and claim.digest):  # Whether it may begin depends on whether a worker has had it.
            work = replace(work, delivery=await operations.index.with_count(delivery))
        match rules.decide(work, claim, broker.now(), broker.claims.memory_s):
            case Step.START if claim is None or self._can_continue(claim, work.moves_to):
                await operations.refile(work, released=True)
            case Step.END:
                await operations.review(work.id, Review(register=True, work=work))
            case Step.ABANDON | Step.DISOWN:
                await operations.refuse(delivery, _EXPIRED)
            case Step.JOIN | Step.CONFLICT | Step.REPEAT_ENDING:
                # It does not stand for a request that is to run. A worker answers its sender.
                envelope = replace(work.envelope, request=replace(work.request, id=work.id), fresh=False)
                lane, once = delivery.lane, f"{delivery.default_id}-copy"
                await broker.queue.put(work.pool_token, lane, envelope, PATIENCE_S, delivery.tenant, once)
                await broker.queue.remove(delivery.sequence, work.id)
            case Step.DISCARD:
                await broker.queue.remove(delivery.sequence, work.id)

    def _can_continue(self, claim: Claim, pool: str) -> bool:
        """If no worker there can, the answer would end with an error. It waits for its own pool instead."""
        able = (each for each in self._workers if each.pool == pool and rules.may_continue(each, claim))
        return not rules.has_begun(claim) or any(able)
