"""`message_start` says how long the prompt is, which some clients go by when they decide to compact.

Deltas carry that only with the ending. But a worker writes it into the claim before it sends the first, so a stream's
first deltas wait while the claim is read.
"""

import asyncio
from contextlib import suppress

from segue_fleet.stores.claims import Claims
from segue_router.apis.messages.wire import MessageEncoder
from segue_router.http.encoder import Receiver
from segue_schemas.delta import Delta
from segue_schemas.errors import Unavailable

_READ_S = 1.0
"""After this, the stream begins without the length."""


class Start:
    def __init__(self, claims: Claims, request_id: str, encoder: MessageEncoder) -> None:
        self._claims = claims
        self._request_id = request_id
        self._encoder = encoder
        self._held: list[Delta] | None = []
        self._reading: asyncio.Task[None] | None = None

    def before(self, deliver: Receiver) -> Receiver:
        def receive(delta: Delta) -> None:
            if self._held is None or (delta.finish_reason and not self._held):
                deliver(delta)
                return
            self._held.append(delta)
            self._reading = self._reading or asyncio.create_task(self._read(deliver), name="reading a prompt's length")

        return receive

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()

    async def _read(self, deliver: Receiver) -> None:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_READ_S):
                if found := await self._claims.outline(self._request_id):
                    self._encoder.prompt_tokens = found[1].prompt_tokens
        held, self._held = self._held, None
        for delta in held or ():
            deliver(delta)
