"""Cancels requests whose only reader was a router that has gone."""

import asyncio
import logging

from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message
from segue_fleet.ownership.events import Stop
from segue_schemas.delta import ErrorInfo
from segue_schemas.records import Ending
from segue_worker.requests.life import Lives
from segue_worker.settings import Settings

log = logging.getLogger(__name__)

_PINGS = 5
_REMEMBERED_ROUTERS = 256
_ORPHANED = Ending("cancelled", error=ErrorInfo("unavailable", "the request was cancelled as its router fell silent"))
"""With an error, so that a router that comes back does not pass off the cut answer as whole."""


class Routers:
    def __init__(self, broker: Broker, lives: Lives, settings: Settings) -> None:
        self._broker = broker
        self._lives = lives
        self._settings = settings
        self._unanswered: dict[str, int] = {}
        """For each router, the pings since it was last heard."""

    async def watch(self) -> None:
        bus, settings = self._broker.bus, self._settings
        inbox = bus.new_inbox()
        await bus.subscribe(inbox, self.hear)
        while True:
            await asyncio.sleep(settings.orphan_timeout_s / _PINGS)
            for router in filter(None, dict.fromkeys(e.generation.listeners.lease for e in self._lives.running())):
                unanswered = self._unanswered.pop(router, 0)
                if self._broker.steady_for(settings.calm_after_reconnect_s):
                    self._unanswered[router] = unanswered + 1
                    if unanswered >= _PINGS:
                        self._cancel(router)
                bus.publish(router, b"", inbox)
            self._unanswered = dict(list(self._unanswered.items())[-_REMEMBERED_ROUTERS:])

    def hear(self, message: Message) -> None:
        """An answer counts however late it is: at an overloaded router, a ping waits behind seconds of frames."""
        self._unanswered.pop(message.data.decode(errors="replace"), None)

    def _cancel(self, router: str) -> None:
        for each in self._lives.running():
            if each.generation.listeners.lease == router:
                log.info("cancelling request %s: its router is gone", each.machine.id)
                each.feed(Stop(_ORPHANED))
