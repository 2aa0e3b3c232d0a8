"""One request of one call, as its router follows it."""

from collections.abc import Awaitable, Callable
from typing import Any

from segue_fleet.following import Follower, Healer
from segue_schemas.delta import Delta
from segue_schemas.request import Request


class Subscription(Follower):
    __slots__ = ("admitted", "keyed", "request", "sent", "stream")

    def __init__(
        self,
        healer: Healer,
        request: Request,
        offset: int,
        deliver: Callable[[Delta], None],
        attach: Callable[[Any], Awaitable[None]],
        *,
        stream: bool,
        keyed: bool,
    ) -> None:
        super().__init__(healer, request.id or "", offset, deliver, attach)
        self.request = request
        self.stream = stream
        self.keyed = keyed
        """Its caller can come back for it."""
        self.admitted = False
        self.sent = False
        """The broker may have it, even if the router never heard back."""
