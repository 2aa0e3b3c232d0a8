"""The holder's side of a move: it answers a call for the cache of some tokens with a ticket."""

import asyncio
from typing import NamedTuple

from segue_fleet.tasks import wait_for_event
from segue_schemas.calls import Answer, ExportKv
from segue_worker.caches.context import Context
from segue_worker.caches.transfers import Transfers
from segue_worker.engines.base import Inputs
from segue_worker.tokens.batch import Batch

_SPARE_LOANS = 32
"""There may be one loan for each slot, as a drain moves all requests at once, and so many more."""
_FORMER_REQUESTS, _FORMER_BYTES, _FORMER_S = 16, 64 << 20, 60.0
"""The inputs of requests that have moved away are kept within these bounds, for a successor that comes afterwards."""
_TOKEN_BYTES = 40
"""An int, and its place in a list."""


class _Former(NamedTuple):
    inputs: Inputs
    size: int
    expiry: asyncio.TimerHandle


class Lender:
    def __init__(self, kind: str, slots: int, batch: Batch, transfers: Transfers) -> None:
        self._kind, self._most_loans = kind, slots + _SPARE_LOANS
        self._batch, self._transfers = batch, transfers
        self._pending: set[str] = set()
        self._inputs: dict[str, Inputs] = {}
        """Those of the running requests whose inputs are not plain. A call cannot carry them, and names them."""
        self._former: dict[str, _Former] = {}
        """The oldest comes first."""

    @property
    def busy(self) -> bool:
        return bool(self._pending or self._transfers)

    def began(self, context: Context) -> None:
        if self._kind and not context.plain:
            self._inputs[context.request] = context.inputs
            self._forget(context.request)

    def ended(self, request: str, *, moves: bool) -> None:
        if (inputs := self._inputs.pop(request, None)) and moves and (size := _size_of(inputs)) <= _FORMER_BYTES:
            former, expiry = self._former, asyncio.get_running_loop().call_later(_FORMER_S, self._forget, request)
            former[request] = _Former(inputs, size, expiry)
            while len(former) > _FORMER_REQUESTS or sum(each.size for each in former.values()) > _FORMER_BYTES:
                self._forget(next(iter(former)))

    async def export(self, call: ExportKv) -> Answer:
        crowded = len(self._pending) + self._transfers.loans >= self._most_loans
        if crowded or not self._kind or call.kind != self._kind or (context := self._context_of(call)) is None:
            return Answer(False)
        job = context.export_job()
        self._pending.add(call.id)
        try:
            with self._batch.trial(job) as done:
                await wait_for_event(done, call.within_s)
            wanted = call.id in self._pending
        finally:
            self._pending.discard(call.id)
        if job.ticket is None:
            return Answer(False)
        if not wanted:
            self._batch.engine.free_kv(job.ticket)
            return Answer(False)
        self._transfers.lend(call.id, job.ticket, call.within_s)
        return Answer(True, job.tokens, job.ticket)

    def free(self, name: str, epoch: int) -> None:
        """The asker may give up before it has its ticket."""
        self._pending.discard(name)
        self._transfers.free(name, epoch)

    def _forget(self, request: str) -> None:
        if former := self._former.pop(request, None):
            former.expiry.cancel()

    def _context_of(self, call: ExportKv) -> Context | None:
        asked = Context.unpacked(call.tokens, call.salt)
        if not call.request:
            return asked
        former = self._former.get(call.request)
        if (inputs := former.inputs if former else self._inputs.get(call.request)) is None:
            return None
        own = Context(inputs, asked.inputs.tokens[len(inputs.tokens) :])
        return own if (own.salt, own.packed()) == (call.salt, call.tokens) else None


def _size_of(inputs: Inputs) -> int:
    pictures = sum(len(image.picture.data) for image in inputs.images)
    return pictures + _TOKEN_BYTES * (len(inputs.tokens) + len(inputs.unexpanded))
