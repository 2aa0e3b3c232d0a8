"""Keeps changing the shares of a route, as canaries and their rollbacks do."""

import asyncio

from segue_fleet.routing import with_route
from segue_fleet.tasks import persist
from tests.soak.models import PLAIN, ROUTED, SEEING

_CHANGE_EVERY_S = 5
_SHARES = {PLAIN: 50, SEEING: 50}, {PLAIN: 10, SEEING: 90}, {SEEING: 100}, {PLAIN: 100}


class Routing:
    def __init__(self, broker, rng):
        self._broker, self._rng = broker, rng
        self.changes = 0

    async def change(self):
        shares, registry = self._rng.choice(_SHARES), self._broker.registry
        await persist(lambda: registry.change_routes(lambda table, pools: with_route(table, ROUTED, shares, pools)))
        self.changes += 1
        await asyncio.sleep(_CHANGE_EVERY_S)
