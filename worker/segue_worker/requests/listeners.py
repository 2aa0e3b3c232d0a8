"""Which reply subjects a running stream feeds, and how one that comes late catches up."""

import asyncio
from functools import lru_cache

from msgspec.structs import replace

from segue_fleet.replay import FRAMES_A_TURN, Replayer, next_deltas
from segue_schemas.records import Claim, Listener
from segue_worker.tokens.stream import Stream

_Key = tuple[str, int]


@lru_cache(maxsize=256)
def _shared(routes: tuple[str, ...]) -> tuple[str, ...]:
    """One object for all the streams of a router, so that it stays in the processor's cache through a step."""
    return routes


def _key(listener: Listener) -> _Key:
    return listener.subject, listener.asked_at


class Listeners:
    def __init__(self, stream: Stream, replayer: Replayer, claim: Claim) -> None:
        self._stream = stream
        self._replayer = replayer
        self._listeners: tuple[Listener, ...] = ()
        self._owed: dict[_Key, int | None] = {}
        """Overrules a listener's `owed_from`, once this owner has sent it anything."""
        self._next_turn: asyncio.Handle | None = None
        self.waiting = False
        """One of them asked for an offset that the stream has not reached."""
        if claim.sent < stream.sent:
            self._owed = {_key(each): claim.sent for each in claim.listeners if each.stream and each.owed_from is None}
        self.update(claim.listeners)

    @property
    def lease(self) -> str | None:
        """The router without which nobody can ever read this request."""
        only = self._listeners[0] if len(self._listeners) == 1 else None
        return only.subject if only and only.leased else None

    def update(self, listeners: tuple[Listener, ...]) -> None:
        self._listeners = listeners
        if self._owed:
            self._owed = {key: self._owed[key] for key in map(_key, listeners) if key in self._owed}
        self.catch_up()

    def catch_up(self) -> None:
        """A listener gets new frames only when it has all earlier ones, which may take several turns of the loop."""
        self.pause()
        stream, routes, room, self.waiting = self._stream, [], FRAMES_A_TURN, False
        for listener in self._listeners:
            if not listener.stream:
                continue
            owed = self._owed.get(_key(listener), listener.owed_from)
            if owed is not None and owed < stream.sent and room > 0:
                deltas = next_deltas(stream.id, stream.output, owed, stream.sent)
                self._replayer.send(listener.subject, deltas)
                owed = self._owed[_key(listener)] = deltas[-1].end
                room -= len(deltas)
            if owed is None:
                routes.append(listener.subject)
            elif owed == stream.sent:
                self._owed[_key(listener)] = None
                routes.append(listener.subject)
            elif owed > stream.sent:
                self.waiting = True
            elif stream.live and not self._next_turn:
                self._next_turn = asyncio.get_running_loop().call_soon(self.catch_up)
        stream.routes = _shared(tuple(routes))

    def pause(self) -> None:
        if self._next_turn:
            self._next_turn.cancel()
            self._next_turn = None

    def for_claim(self) -> tuple[Listener, ...]:
        if not self._owed:
            return self._listeners
        owed = self._owed
        return tuple(replace(e, owed_from=owed.get(_key(e), e.owed_from)) if e.stream else e for e in self._listeners)
