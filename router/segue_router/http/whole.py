"""One HTTP response that is not streamed."""

import asyncio
from collections.abc import Callable
from functools import partial

from aiohttp import web

from segue_fleet.budget import current_lease
from segue_fleet.tasks import off_loop
from segue_router.http.encoder import Encoder
from segue_router.streaming.subscription import Subscription
from segue_schemas.delta import Delta, ErrorInfo, size_of

_DELTA_BYTES, _TOKEN_BYTES, _CHARACTER_BYTES, _LOGPROB_BYTES = 768, 48, 24, 512


def weight_of(delta: Delta) -> int:
    """The memory that a delta takes while it is kept, together with its part of the encoded answer."""
    weight = _DELTA_BYTES + _TOKEN_BYTES * (delta.end - delta.offset) + _CHARACTER_BYTES * len(delta.text)
    if delta.embeddings:
        weight += sum(map(len, delta.embeddings))  # Their encoder has counted what it makes of them.
    if delta.logprobs:
        weight += _LOGPROB_BYTES * len(delta.logprobs) * (1 + len(delta.logprobs[-1].top or ()))
    return weight


class WholeAnswer:
    def __init__(self, encoder: Encoder) -> None:
        self.subscriptions: list[Subscription] = []
        self._encoder = encoder
        self._lease = current_lease()
        self.size = encoder.size
        self._deltas: dict[int, list[Delta]] = {}
        self.error: ErrorInfo | None = None
        self._over = asyncio.Event()
        self.endings: list[Delta] = []
        self.first_at = 0.0
        """A whole answer has no first token."""

    def receiver(self, index: int) -> Callable[[Delta], None]:
        return partial(self._deliver, self._deltas.setdefault(index, []))

    def fail(self, error: ErrorInfo) -> None:
        self.error = self.error or error
        self._over.set()

    async def respond(self, headers: dict[str, str]) -> web.StreamResponse:
        await self._over.wait()
        if self.error:
            return self._encoder.error_response(self.error)
        answers, self._deltas = list(self._deltas.values()), {}
        body = await off_loop(sum(map(size_of, answers)), self._encoder.whole, answers)
        await self._encoder.settle()
        return web.Response(body=body, content_type="application/json", headers=headers)

    def _deliver(self, deltas: list[Delta], delta: Delta) -> None:
        if error := self.error or delta.error:
            self.fail(error)
            return
        if not self._lease.grow(weight := weight_of(delta)):
            self.fail(ErrorInfo.of(self._lease.refusal(weight)))
            return
        self.size += weight
        deltas.append(delta)
        if delta.finish_reason:
            self.endings.append(delta)
            if len(self.endings) == len(self.subscriptions):
                self._over.set()
