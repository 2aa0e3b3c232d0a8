"""A NATS cluster whose routes pass through proxies, so that a server can be cut off from its peers."""

import asyncio
from contextlib import AsyncExitStack
from itertools import permutations

from segue.local.nats_binary import find_nats_server
from segue.local.nats_cluster import form_cluster
from segue.local.process import free_port
from tests.fleet.proxy import Proxy


class Partitions:
    """Entering it starts the fleet's servers, in place of `start_nats`. Clients can always reach every server."""

    def __init__(self, fleet, nodes=3, *, cluster="", **settings):
        """`cluster` holds lines for each server's `cluster` block, and `settings` go to `start_nats`."""
        self._fleet, self._cluster = fleet, cluster
        self._settings = {"program": find_nats_server(cluster=True)} | settings
        self._addresses = [f"127.0.0.1:{free_port()}" for _ in range(nodes)]
        self._routes = {pair: Proxy(self._addresses[pair[1]]) for pair in permutations(range(nodes), 2)}
        """By the numbers of the server that dials and the one that it dials."""
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        for route in self._routes.values():
            await self._stack.enter_async_context(route)
        blocks = map(self._block, range(len(self._addresses)))
        starts = [asyncio.create_task(self._fleet.start_nats(config=block, **self._settings)) for block in blocks]
        await asyncio.sleep(0)  # Each has then started its process, and only waits for it to be healthy.
        for start in starts:
            start.cancel()
        await form_cluster(self._fleet.servers)
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def isolate(self, number, *, silently=True):
        """Cuts `fleet.servers[number]` off. Its routes either carry nothing, or are reset and then refused."""
        for route in (route for pair, route in self._routes.items() if number in pair):
            if silently:
                route.passing.clear()
            else:
                await route.cut()
                route.refusing = True
                await route.open()

    def heal(self):
        for route in self._routes.values():
            route.refusing = False
            route.passing.set()

    def _block(self, number):
        routes = ", ".join(f'"{route.url}"' for (source, _), route in self._routes.items() if source == number)
        # Servers also dial the addresses that their peers gossip, so each advertises one where nothing listens.
        own = f'listen: "{self._addresses[number]}", advertise: "127.0.0.1:{free_port()}"'
        return f"cluster {{ name: segue, {own}, routes: [{routes}]\n{self._cluster}\n}}"
