"""One request of one call, as its router follows it."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from segue_fleet.following import Follower, Healer
from segue_router.queueing.admission import Terms
from segue_schemas.delta import Delta
from segue_schemas.request import Request

Template = tuple[bytes, ...]
"""An event, cut wherever a text goes into it as a JSON string."""


class Outlet(Protocol):
    def write_text(self, template: Template, text: str) -> None: ...


class Subscription(Follower):
    __slots__ = ("admitted", "meaning", "outlet", "request", "sent", "stream", "template", "terms")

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
        self.outlet: Outlet | None = None
        self.template: Template = ()
        self.meaning: int | None = None
        """A short cut past `deliver`, for deltas that are only text with this meaning. It touches little memory."""
        self.admitted = False
        self.sent = False
        """The broker may have it, even if the router never heard back."""
