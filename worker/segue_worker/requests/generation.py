"""A request's stream while this worker owns it, and the signals that the stream gives its ownership machine."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from segue_fleet.ownership.events import CheckpointDue, Signal, Stop
from segue_fleet.tasks import wait_for_event
from segue_schemas.records import Claim, Listener
from segue_worker.requests.listeners import Listeners
from segue_worker.tokens.stream import Stream

_FLUSH_S = 0.25


class Generation:
    def __init__(
        self,
        claim: Claim,
        stream: Stream,
        listeners: Listeners,
        progress_tokens: int,
        signal: Callable[[Signal], None],
        on_first_token: Callable[[Claim], None],
    ) -> None:
        self.stream = stream
        self.listeners = listeners
        self.closed = asyncio.Event()
        self.suspect = claim.failures > 0
        """Its claim still counts crashes."""
        self.deadline: asyncio.TimerHandle | None = None
        self._claim = claim
        self._first_offset = stream.sent
        self._progress_tokens = progress_tokens
        self._signal = signal
        self._on_first_token: Callable[[Claim], None] | None = on_first_token
        self._spoke: asyncio.Event | None = None
        stream.on_done, stream.on_sent = self._done, self._sent

    @property
    def progressed(self) -> bool:
        return self.stream.sent - self._first_offset >= self._progress_tokens

    def listen(self, listeners: tuple[Listener, ...]) -> None:
        self.listeners.update(listeners)
        if self.listeners.waiting and self.stream.live:
            self.stream.on_sent = self._sent

    async def next_frame(self, timeout_s: float) -> bool:
        """Waits until the stream has published again."""
        if not self.stream.live:
            return False
        self._spoke = self._spoke or asyncio.Event()
        self.stream.on_sent = self._sent
        return await wait_for_event(self._spoke, timeout_s)

    async def flush(self) -> None:
        """Frames that the journal has yet to pass would otherwise wait for the next owner."""
        stream = self.stream
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_S):
                while stream.live and (stream.job.tokens or stream.sent < stream.made):
                    await self.next_frame(_FLUSH_S / 8)

    def seal(self) -> None:
        self.stream.seal()
        self.listeners.pause()
        if self.deadline:
            self.deadline.cancel()

    def note_output(self, tokens: int) -> None:
        """So many tokens have gone out in all."""
        if self._on_first_token and tokens > self._first_offset:
            self._on_first_token(self._claim)
            self._on_first_token = None

    def _done(self) -> None:
        self._signal(Stop(self.stream.ending or "prefilled"))

    def _sent(self) -> None:
        self.note_output(self.stream.sent)
        if self.listeners.waiting:
            self.listeners.catch_up()
        if self._spoke:
            self._spoke.set()
            self._spoke = None
        if self.suspect and self.progressed:
            self._signal(CheckpointDue())
        elif not self.suspect and not self.listeners.waiting:
            self.stream.on_sent = None
