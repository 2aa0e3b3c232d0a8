"""The sweep of the blob store: it frees what has expired, was never finished, or has no request left to serve.

Whoever ends a request tries to delete its stored body at once. Routers go through all bodies in rounds, for those whose
worker, router or client died first. Claims decide: a body goes only when none of its requests can be started again.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

from segue_fleet.broker import Broker
from segue_fleet.operations import Operations
from segue_fleet.ownership.goals import Review
from segue_fleet.stores.blobs import Blobs, Entry, Store
from segue_schemas.errors import RequestError, Unavailable, UnknownFormat

log = logging.getLogger(__name__)

_ROUND_S = 5.0
_REST = 20
"""A round is followed by so many times its length, so that a large backlog costs little.

Of two successive rounds the shorter counts. One that has waited for NATS would otherwise leave room taken for minutes.
"""


class Collector:
    def __init__(self, broker: Broker, operations: Operations) -> None:
        self._broker = broker
        self._operations = operations
        self._seen: dict[str, tuple[int, float]] = {}
        """Each body's number of messages, and since when it has had that."""

    async def collect(self, key: str, *, settled: bool = False) -> None:
        """A request that is nowhere to be found counts as ended only once the body is `settled`."""
        try:
            readers = await self._broker.bodies.readers(key)
            for request_id in reversed(readers):  # The last is the likeliest to be running.
                if not await self._has_ended(request_id, settled=settled):
                    return
            if readers or settled:
                await self._broker.bodies.remove(key)
        except (Unavailable, UnknownFormat) as error:
            log.debug("could not collect a stored body: %s", error)

    async def run(self, blobs: Blobs, reviews: Mapping[Store, Callable[[Entry], Awaitable[None]]]) -> None:
        """`reviews` has what to do with each store's entries when they are due."""

        async def review_due() -> None:
            for store, review in reviews.items():
                for entry in await blobs.due(store):
                    with suppress(UnknownFormat):
                        await review(entry)

        async with asyncio.TaskGroup() as tasks:
            for chore in (review_due, partial(self._collect_all, blobs)):
                tasks.create_task(self._in_rounds(chore))

    async def _in_rounds(self, chore: Callable[[], Awaitable[None]]) -> None:
        took = 0.0
        while True:
            began = self._broker.clock()
            try:
                await chore()
            except (Unavailable, RequestError) as error:
                log.debug("could not sweep the blob store: %s", error)
            before, took = took, self._broker.clock() - began
            await asyncio.sleep(max(_ROUND_S, _REST * min(before, took, 5)))

    async def _collect_all(self, blobs: Blobs) -> None:
        began, sizes = self._broker.clock(), await self._broker.bodies.sizes()
        sizes.update([entry.key async for entry in blobs.entries("bodies")])
        seen = {key: self._seen.get(key, (0, began)) for key in sizes}
        self._seen = {key: seen[key] if seen[key][0] == size else (size, began) for key, size in sizes.items()}
        for key, (_, since) in self._seen.items():
            await self.collect(key, settled=began - since >= blobs.lease_s)

    async def _has_ended(self, request_id: str, *, settled: bool) -> bool:
        if settled:
            claim = await self._operations.review(request_id, Review(register=True))
        else:
            claim = stored.claim if (stored := await self._broker.claims.read(request_id)) else None
        if claim and claim.digest:
            return claim.state == "finished"
        return settled and request_id not in self._operations.index  # It may wait in a format of a later release.
