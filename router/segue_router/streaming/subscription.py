"""One request of one call, as its router follows it."""

from collections.abc import Awaitable, Callable
from typing import Any

from segue_fleet.budget import current_lease
from segue_fleet.following import Follower, Healer
from segue_router.queueing.admission import Terms
from segue_schemas.delta import Delta
from segue_schemas.request import Request

Template = tuple[bytes, ...]
"""An event, cut wherever a text goes into it as a JSON string."""


class Subscription(Follower):
    __slots__ = ("admitted", "lease", "meaning", "request", "sent", "stream", "template", "terms", "write")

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
        """It is kept only until it is queued."""
        self.lease = current_lease()
        self.stream = stream
        self.terms = terms
        self.write: Callable[[bytes], None] | None = None
        self.template: Template = ()
        self.meaning: int | None = None
        """A delta that is only text with this meaning goes into the template and to `write`, past `deliver`."""
        self.admitted = False
        self.sent = False
        """The broker may have it, even if the router never heard back."""
