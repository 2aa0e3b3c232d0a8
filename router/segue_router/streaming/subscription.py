"""One request of one HTTP call, as its router follows it."""

from collections.abc import Awaitable, Callable
from typing import Any

from segue_fleet.following import Follower, Healer
from segue_router.apis.openai.wire import encode
from segue_router.http.socket_writer import Outlet
from segue_schemas.frames import Frame
from segue_schemas.records import Claim
from segue_schemas.request import Request


class Leg(Follower):
    __slots__ = ("admitted", "keyed", "outlet", "queued", "request", "sent", "stream", "template")

    def __init__(
        self,
        healer: Healer,
        request: Request,
        offset: int,
        deliver: Callable[[Frame], None],
        attach: Callable[[Any], Awaitable[None]],
        *,
        stream: bool,
        keyed: bool,
    ) -> None:
        super().__init__(healer, request.id or "", offset, deliver, attach)
        self.request = request
        self.stream = stream
        self.keyed = keyed
        self.queued: Claim | None = None
        self.admitted = False
        self.sent = False
        """The broker may have it, even if the router never heard back."""
        self.outlet: Outlet | None = None
        """While set, ordinary events go straight there: `template`, with their text in it."""
        self.template = b""

    def receive_text(self, offset: int, end: int, text: str) -> None:
        """A row of `Texts`. This is a token's way, so it touches as little memory as it can."""
        if self.paused or self.done:
            return
        if offset == self.count:
            self.count = end
            if self.outlet is None:
                self.deliver(Frame(self.id, offset, text=text))
            elif text:
                self.outlet.write(self.template % encode(text))
        elif offset > self.count:
            self.healer.heal(self)
