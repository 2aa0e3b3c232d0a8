"""Turns deltas that may repeat, skip or stop into each token once, in order, and one ending."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from segue_fleet.nats.bus import Bus
from segue_fleet.tasks import Tasks
from segue_schemas.delta import Delta, error_delta
from segue_schemas.errors import RequestError, Unavailable

log = logging.getLogger(__name__)

TRIES_FOR_A_LOST_ID = 3
"""An accepted request that one attach does not find is asked for again, as a deposed leader may have answered."""
_TICK_S = 0.5
_FIRST_PATIENCE_TICKS = 6
"""Longer than the takeover from a hung worker, which an attach would only get in the way of."""
_MAX_PATIENCE_TICKS = 20
_ATTACHES_A_TICK = 50
"""A waiting request is silent too. So patience grows with their number, or a backlog would cost its square."""
_BETWEEN_ATTACHES_S = 0.2


class Follower:
    """One reader of one request."""

    __slots__ = (
        "attach",
        "attaching",
        "count",
        "deliver",
        "done",
        "id",
        "patience",
        "paused",
        "quiet",
        "reattacher",
        "seen",
    )

    def __init__(
        self,
        reattacher: "Reattacher",
        request_id: str,
        offset: int,
        deliver: Callable[[Delta], None],
        attach: Callable[["Follower"], Awaitable[None]],
    ) -> None:
        """`attach` asks for the frames from `count` on."""
        self.reattacher = reattacher
        self.id = request_id
        self.deliver = deliver
        self.attach = attach
        self.count = self.seen = offset
        self.done = self.attaching = False
        self.paused = False
        """While set, frames are dropped. They can be had again, so a slow reader needs no buffer."""
        self.quiet = 0
        self.patience = _FIRST_PATIENCE_TICKS
        """It attaches again once it has been `quiet` for so many ticks."""

    def receive(self, delta: Delta) -> None:
        if self.paused or self.done:
            return
        if delta.offset == self.count:
            self.count = delta.end
            self.done = delta.finish_reason is not None
            self.deliver(delta)
        elif delta.offset > self.count:
            self.reattacher.reattach(self)
        elif delta.error:
            self.done = True
            at = self.count
            self.deliver(Delta(delta.id, at, at, finish_reason="error", usage=delta.usage, error=delta.error))
        elif delta.finish_reason and delta.end < self.count:
            beyond = f"cannot go on from token {self.count}: the answer has {delta.end}"
            self.receive(error_delta(delta.id, RequestError("invalid_request", beyond)))


class Reattacher:
    """Attaches again for followers that saw a gap, have heard nothing for long, or lost their connection."""

    def __init__(self, bus: Bus) -> None:
        self.followers: set[Follower] = set()
        self._tasks = Tasks(lambda name, error: log.error("%s failed", name, exc_info=error))
        self._tasks.spawn(self._watch_for_silence(), "watching for silence")
        bus.on_reconnect.append(self._reconnected)

    async def close(self) -> None:
        await self._tasks.close()

    def reattach(self, follower: Follower) -> None:
        follower.quiet = 0
        if follower.attaching:
            follower.patience = 1
        else:
            follower.attaching = True
            self._tasks.spawn(self._attach(follower), "attaching")

    async def _attach(self, follower: Follower) -> None:
        try:
            await follower.attach(follower)
            await asyncio.sleep(_BETWEEN_ATTACHES_S)
        except Unavailable:
            follower.patience = 1
        finally:
            follower.attaching = False

    def _reconnected(self) -> None:
        for follower in self.followers:
            follower.patience = 1

    async def _watch_for_silence(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self._tick()

    def _tick(self) -> None:
        max_patience = max(_MAX_PATIENCE_TICKS, len(self.followers) // _ATTACHES_A_TICK)
        for follower in self.followers:
            if follower.count != follower.seen:
                follower.seen, follower.quiet, follower.patience = (follower.count, 0, _FIRST_PATIENCE_TICKS)
                continue
            follower.quiet += 1
            if follower.quiet >= follower.patience and not (follower.done or follower.paused or follower.attaching):
                follower.patience = min(2 * follower.patience, max_patience)
                self.reattach(follower)
