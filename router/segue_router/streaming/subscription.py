"""One request of one call, as its router follows it."""

from collections.abc import Awaitable, Callable
from typing import Any

from segue_fleet.following import Follower, Healer
from segue_router.queueing.admission import Terms
from segue_schemas.delta import Delta
from segue_schemas.request import Request


class Subscription(Follower):
    __slots__ = ("admitted", "request", "sent", "stream", "terms", "write_text")

    def __init__(
        self,
        healer: Healer,
        request_id: str,
        offset: int,
        deliver: Callable[[Delta], None],
        attach: Callable[[Any], Awaitable[None]],
        terms: Terms,
        *,
        stream: bool,
    ) -> None:
        super().__init__(healer, request_id, offset, deliver, attach)
        self.request: Request | None = None
        """None for one who only watches."""
        self.stream = stream
        self.terms = terms
        self.write_text: Callable[[str], None] | None = None
        """A short cut past `deliver`, for the next delta if that is plain text."""
        self.admitted = False
        self.sent = False
        """The broker may have it, even if the router never heard back."""
