"""One request of one call, as its router follows it."""

from collections.abc import Awaitable, Callable
from typing import Any

from segue_fleet.budget import current_lease
from segue_fleet.following import Follower, Reattacher
from segue_schemas.delta import Delta
from segue_schemas.envelope import Envelope

Template = tuple[bytes, ...]
"""An event, cut wherever a text goes into it as a JSON string."""


class Subscription(Follower):
    __slots__ = ("admitted", "envelope", "lasting", "lease", "meaning", "misses", "sent", "stream", "template", "write")

    def __init__(
        self,
        reattacher: Reattacher,
        request_id: str,
        offset: int,
        deliver: Callable[[Delta], None],
        attach: Callable[[Any], Awaitable[None]],
        *,
        stream: bool,
        lasting: bool = True,
    ) -> None:
        super().__init__(reattacher, request_id, offset, deliver, attach)
        self.envelope: Envelope | None = None
        """It is kept only until it is queued."""
        self.lease = current_lease()
        self.stream = stream
        self.lasting = lasting
        """The request goes on when its caller or its router goes away."""
        self.write: Callable[[bytes], None] | None = None
        self.template: Template = ()
        self.meaning: int | None = None
        """A delta that is only text with this meaning goes into the template and to `write`, past `deliver`."""
        self.admitted = False
        self.misses = 0
        """How many attaches in a row have not found it."""
        self.sent = False
        """The broker may have it, even if the router never heard back."""
