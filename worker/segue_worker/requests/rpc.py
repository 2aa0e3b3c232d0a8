"""Answers what other processes ask of this worker."""

import logging
from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec

from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message
from segue_fleet.ownership.events import ClaimChanged, Offered, Stop
from segue_fleet.tasks import Tasks
from segue_schemas import calls
from segue_schemas.calls import Answer, WorkerStatus
from segue_schemas.records import WorkerInfo, pack
from segue_worker.engines.base import Engine
from segue_worker.requests.generation import Generation
from segue_worker.requests.kv_transfer import Transfers
from segue_worker.requests.slots import Slot, Slots

log = logging.getLogger(__name__)

_MAX_LAG_TOKENS = 16
_MAX_CATCH_UP_TOKENS = 8192
_ALIGN_S = 0.05
_LISTED_REQUESTS = 256


class Rpc:
    def __init__(
        self,
        info: WorkerInfo,
        broker: Broker,
        slots: Slots,
        transfers: Transfers,
        tasks: Tasks,
        drain: Callable[[], None],
        draining: Callable[[], bool],
        take_pass: Callable[[calls.Pass], bool],
        blocked_at: Callable[[], float],
        engine: Engine,
    ) -> None:
        self._info = info
        self._broker = broker
        self._slots = slots
        self._transfers = transfers
        self._tasks = tasks
        self._drain = drain
        self._draining = draining
        self._take_pass = take_pass
        self._blocked_at = blocked_at
        self._engine = engine

    def receive(self, message: Message) -> None:
        if not message.data:
            self._reply(message, b"")  # A ping.
            return
        try:
            answer = self._answer(calls.decode_call(message.data))
        except msgspec.DecodeError as error:
            log.warning("ignored a call that this release does not know: %s", error)
            return
        if isinstance(answer, Answer | WorkerStatus):
            self._reply(message, pack(answer))
        else:
            self._tasks.spawn(self._reply_later(message, answer), "answer")

    def _answer(self, call: calls.Call) -> Answer | WorkerStatus | Awaitable[Answer]:
        match call:
            case calls.Sync():
                if slot := self._slots.owned.get(call.id):
                    slot.feed(ClaimChanged())
                return Answer(slot is not None)
            case calls.Offer():
                if slot := self._slots.owner_of(call.id, call.epoch):
                    slot.feed(Offered(call))
                return Answer(slot is not None)
            case calls.Release():
                slot = self._slots.owner_of(call.id, call.epoch)
                if slot and slot.generation:
                    return self._release(slot, slot.generation, call.have)
                return Answer(slot is not None)
            case calls.Pass():
                return Answer(self._take_pass(call))
            case calls.ReadKv():
                return self._transfers.read(call)
            case calls.FreeKv():
                self._transfers.free(call.id, call.epoch)
                return Answer(False)
            case calls.Drain():
                self._drain()
                return Answer(True)
            case calls.Describe():
                ids = [slot.state.id for slot, _ in self._slots.running()]
                state: Literal["ready", "draining"] = "draining" if self._draining() else "ready"
                cache = self._engine.stats().context_tokens, self._engine.stats().cached_tokens
                return WorkerStatus(self._info, state, len(ids), ids[:_LISTED_REQUESTS], *cache, self._blocked_at())

    async def _release(self, slot: Slot, generation: Generation, have: int | None) -> Answer:
        if slot.state.exit is None:
            stream = generation.stream
            if not slot.state.leaving:
                return Answer(True)
            if have is not None and stream.sent - have > _MAX_LAG_TOKENS:
                return Answer(True, stream.output.tokens[have : have + _MAX_CATCH_UP_TOKENS])
            # Just after a token, the move has a whole step to hide in.
            await generation.next_frame(_ALIGN_S)
            slot.feed(Stop("drain"))
        await generation.closed.wait()
        return Answer(False)

    async def _reply_later(self, message: Message, answer: Awaitable[Answer]) -> None:
        self._reply(message, pack(await answer))

    def _reply(self, message: Message, data: bytes) -> None:
        if message.reply:
            self._broker.bus.publish_bulk(message.reply, data)
