"""Which reply subjects a running stream feeds, and how one that comes late catches up."""

from functools import lru_cache

from msgspec.structs import replace

from segue_fleet.replay import Replayer, frames_between
from segue_schemas.records import Claim, Listener
from segue_worker.tokens.stream import Stream


@lru_cache(maxsize=256)
def _shared(routes: tuple[str, ...]) -> tuple[str, ...]:
    """One object for all the streams of a router, so that it stays in the processor's cache through a step."""
    return routes


class Audience:
    def __init__(self, stream: Stream, replayer: Replayer, claim: Claim) -> None:
        self._stream = stream
        self._replayer = replayer
        self._listeners: tuple[Listener, ...] = ()
        self._served: set[Listener] = set()
        self.waiting: list[Listener] = []
        """They asked for an offset that the stream has not reached."""
        for listener in claim.listeners:
            if listener.stream and listener.owed_from is None:
                self._send(listener, claim.sent)
        self.update(claim.listeners)

    @property
    def lease(self) -> str | None:
        """The router without which nobody can ever read this request."""
        only = self._listeners[0] if len(self._listeners) == 1 else None
        return only.subject if only and only.leased else None

    def update(self, listeners: tuple[Listener, ...]) -> None:
        self._listeners = listeners
        self._served.intersection_update(listeners)
        self.catch_up()

    def catch_up(self) -> None:
        routes, self.waiting = [], []
        for listener in self._listeners:
            if not listener.stream:
                continue
            if listener.owed_from is not None and listener not in self._served:
                if listener.owed_from > self._stream.sent:
                    self.waiting.append(listener)
                    continue
                self._send(listener, listener.owed_from)
                self._served.add(listener)
            routes.append(listener.subject)
        self._stream.routes = _shared(tuple(routes))

    def for_claim(self) -> tuple[Listener, ...]:
        return tuple(replace(each, owed_from=None) if each in self._served else each for each in self._listeners)

    def _send(self, listener: Listener, start: int) -> None:
        stream = self._stream
        self._replayer.send_in_turn(listener.subject, frames_between(stream.id, stream.output, start, stream.sent))
