"""Decides whether the router takes a call, so that none fails because a router or a NATS server is replaced.

A client cannot tell a connection that was closed before its call from one that was closed during it, and so it does not
repeat the call. A router that is stopping therefore closes no connection that may be about to be used. It answers one
more call on each, with `Connection: close`, or waits until the connection has been idle for long.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable

from aiohttp import web

from segue_fleet.nats.bus import Bus
from segue_schemas.errors import Unavailable

_RECONNECT_S = 3.0
"""For so long after NATS was lost, a call waits for another server. Later it is refused at once."""
_POLL_S = 0.05


class Gate:
    def __init__(self, bus: Bus, obstacle: Callable[[], str | None]) -> None:
        """`obstacle` says why the router could not serve a call, whether or not it is stopping."""
        self._bus = bus
        self._obstacle = obstacle
        self.stopping = False
        """From then on it sends callers elsewhere, but it refuses no call until the drain begins."""
        self._draining = False
        self._lingering: dict[web.RequestHandler, float] = {}
        """The connections that were open when the drain began, and when each was last seen with a call."""
        self._last_call_at = 0.0

    def obstacle(self) -> str | None:
        """Says why load balancers should send calls elsewhere, if they should."""
        return "draining" if self.stopping else self._obstacle()

    async def servingz(self, _: web.Request) -> web.Response:
        """This probe passes without NATS. Otherwise all routers would leave their Service, and nobody send the 503."""
        if self.stopping or self._bus.locked_out:
            return web.Response(text=f"{self.obstacle()}\n", status=503)
        return web.Response(text="serving\n")

    async def admit(self, connection: web.RequestHandler) -> None:
        """Raises `Unavailable` if the router takes no call on this connection."""
        if self._draining and not (connection in self._lingering and time.monotonic() < self._last_call_at):
            raise Unavailable("this router takes no work: draining")
        if not self._bus.connected:
            await self._bus.wait_for_reconnect(_RECONNECT_S)
        if obstacle := self._obstacle():
            raise Unavailable(f"this router takes no work: {obstacle}")

    async def mark_last_response(self, _: web.Request, response: web.StreamResponse) -> None:
        """Tells the client, before the headers leave, to make its next call through another router."""
        if self.obstacle():
            response.force_close()
            response.headers["Connection"] = "close"

    def begin_drain(self, connections: Iterable[web.RequestHandler], timeout_s: float) -> None:
        """Calls are taken during the first half of `timeout_s`, so that each has time to finish."""
        now = time.monotonic()
        self._draining, self._last_call_at = True, now + timeout_s / 2
        self._lingering = dict.fromkeys(connections, now)

    async def until_closed(self, busy: Collection[web.RequestHandler], linger_s: float) -> None:
        """Returns when every call has been answered and every connection of the drain has closed."""
        # aiohttp's own `pre_shutdown` leaves idle connections open but deaf, and drops bodies that are on their way.
        transports = {each: each.transport for each in self._lingering if each.transport}
        while transports or busy:
            now = time.monotonic()
            for connection, transport in list(transports.items()):
                if connection in busy or transport.get_write_buffer_size():
                    self._lingering[connection] = now
                elif transport.is_closing() or now - self._lingering[connection] >= linger_s:
                    connection.force_close()
                    del transports[connection]
            await asyncio.sleep(_POLL_S)
