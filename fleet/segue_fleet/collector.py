"""Deletes the stored bodies of requests that have ended.

Whoever ends a request tries at once. Routers go through all bodies in rounds, for those whose worker, router or client
died first. Claims decide: a body goes only when none of its requests can be started again.
"""

import asyncio
import logging

from segue_fleet.broker import Broker
from segue_fleet.operations import Operations
from segue_fleet.ownership.events import Tend
from segue_schemas.errors import Unavailable, UnknownFormat

log = logging.getLogger(__name__)

_ROUND_S = 5.0
_REST = 20
"""A round is followed by so many times its own length, so that a large backlog costs little."""
_UPLOAD_S = 60.0
"""How long a body may stay as it is before one of its requests is in the queue."""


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

    async def run(self) -> None:
        broker = self._broker
        while True:
            began = broker.clock()
            try:
                sizes = await broker.bodies.sizes()
            except Unavailable:
                sizes = {}
            seen = {key: self._seen.get(key, (0, began)) for key in sizes}
            self._seen = {key: seen[key] if seen[key][0] == size else (size, began) for key, size in sizes.items()}
            for key, (_, since) in self._seen.items():
                await self.collect(key, settled=began - since >= min(_UPLOAD_S, max(broker.claims.retention_s, 10)))
            await asyncio.sleep(max(_ROUND_S, _REST * min(broker.clock() - began, 10)))

    async def _has_ended(self, request_id: str, *, settled: bool) -> bool:
        if settled:
            claim = await self._operations.tend(request_id, Tend("register"))
        else:
            claim = stored.claim if (stored := await self._broker.claims.read(request_id)) else None
        if claim and claim.digest:
            return claim.state == "finished"
        return settled and request_id not in self._operations.index  # It may wait in a format of a later release.
