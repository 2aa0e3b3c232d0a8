"""The fleet's models, as a router last saw them."""

import asyncio
from functools import partial

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.stores.blobs import Blobs
from segue_fleet.tasks import persist, wait_for_event
from segue_schemas.callers import Owner
from segue_schemas.calls import Detokenize, Tokenize, Tokenized
from segue_schemas.errors import NoResponders, RequestError
from segue_schemas.formats import LATEST_FORMAT
from segue_schemas.records import ModelInfo, WorkerInfo

_RELIST_S = 5.0


class Catalog:
    def __init__(self, broker: Broker, blobs: Blobs) -> None:
        self._broker = broker
        self._blobs = blobs
        self._changed = asyncio.Event()
        self._listing = asyncio.Lock()
        self._listed_at = float("-inf")
        self._workers: list[WorkerInfo] | None = None
        """Listed only when a request needs them."""
        self._changes = 0
        self.models: dict[str, ModelInfo] = {}

    async def run(self) -> None:
        await self._broker.bus.subscribe(self._broker.subjects.membership, self._note_change)
        while True:
            self._changed.clear()
            await persist(self.refresh)
            if not await wait_for_event(self._changed, _RELIST_S):
                self._note_change()  # Word of one may have been lost.

    async def refresh(self) -> None:
        """Shows all that was listed before the call. Callers share a listing, so a flood of them runs one at a time."""
        asked_at = self._broker.clock()
        async with self._listing:
            if self._listed_at < asked_at:
                started = self._broker.clock()
                await self._broker.read_tenants()
                models, workers = await self._broker.registry.models(), await self._broker.registry.workers()
                self.models = {model.name: _as_served(model, workers) for model in models}
                self._listed_at = started

    async def resolve(self, name: str | None) -> ModelInfo:
        if not self._find(name):
            await persist(self.refresh, within_s=2.0)
        if model := self._find(name):
            return model
        served = ", ".join(sorted(self.models)) or "none yet, as no worker has started"
        if name is None and self.models:
            raise RequestError("invalid_request", f"give `model`: this fleet serves {served}")
        problem = f"unknown model {name!r}" if name else "there is no model"
        raise RequestError("unknown_model", f"{problem}; this fleet serves {served}")

    async def oldest_reader(self, name: str) -> int:
        """The latest format of queue messages that all the model's workers read. Workers yet to come may read any."""
        return min((each.reads for each in await self.workers() if each.model == name), default=LATEST_FORMAT)

    async def workers(self) -> list[WorkerInfo]:
        async with self._listing:
            if self._workers is not None:
                return self._workers
            changes = self._changes
            workers = await persist(self._broker.registry.workers, within_s=2.0)
            self._workers = workers if changes == self._changes else None
            return workers

    async def ask_tokenizer(self, name: str, call: Tokenize | Detokenize, owner: Owner) -> Tokenized:
        try:
            result = await self._broker.workers.ask_tokenizer(name, call, partial(self._blobs.write_body, owner))
        except NoResponders:
            raise RequestError("unavailable", f"no worker of {name!r} runs that can tokenize for a router") from None
        if result.error:
            raise result.error.as_exception()
        return result

    def _note_change(self, _: object = None) -> None:
        self._workers = None
        self._changes += 1
        self._changed.set()

    def _find(self, name: str | None) -> ModelInfo | None:
        if name is None and len(self.models) == 1:
            return next(iter(self.models.values()))
        return self.models.get(name or "")


def _as_served(model: ModelInfo, workers: list[WorkerInfo]) -> ModelInfo:
    """With the longest context of its live workers."""
    lengths = (each.context_length for each in workers if each.model == model.name)
    return replace(model, context_length=max(lengths, default=0) or model.context_length)
