"""Cancels requests whose only reader was a router that has gone."""

import asyncio
import logging

from segue_fleet.nats.connection import Message
from segue_schemas.frames import ErrorInfo
from segue_schemas.records import Ending
from segue_worker.context import Context

log = logging.getLogger(__name__)

_PINGS = 5
_REMEMBERED_ROUTERS = 256
_ORPHANED = Ending("cancelled", error=ErrorInfo("unavailable", "the request was cancelled as its router fell silent"))
"""With an error, so that a router that comes back does not pass off the cut answer as whole."""


class Orphans:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._unanswered: dict[str, int] = {}
        """For each router, the pings since it was last heard."""

    async def watch(self) -> None:
        context, bus = self._context, self._context.broker.bus
        inbox = bus.new_inbox()
        await bus.subscribe(inbox, self.hear)
        while True:
            await asyncio.sleep(context.settings.orphan_timeout_s / _PINGS)
            for router in dict.fromkeys(lease for run in context.slots.runs() if (lease := run.audience.lease)):
                unanswered = self._unanswered.pop(router, 0)
                if context.calm:
                    self._unanswered[router] = unanswered + 1
                    if unanswered >= _PINGS:
                        self._cancel(router)
                bus.publish(router, b"", inbox)
            self._unanswered = dict(list(self._unanswered.items())[-_REMEMBERED_ROUTERS:])

    def hear(self, message: Message) -> None:
        """An answer counts however late it is: at an overloaded router, a ping waits behind seconds of frames."""
        self._unanswered.pop(message.data.decode(errors="replace"), None)

    def _cancel(self, router: str) -> None:
        for run in self._context.slots.runs():
            if run.audience.lease == router:
                log.info("cancelling request %s: its router is gone", run.work.id)
                run.stop(_ORPHANED)
