"""Answers what other processes ask of this worker."""

import logging
from collections.abc import Awaitable, Callable

import msgspec

from segue_fleet.nats.connection import Message
from segue_fleet.tasks import Tasks
from segue_schemas import calls
from segue_schemas.calls import Answer, WorkerStatus
from segue_schemas.records import pack
from segue_worker.context import Context
from segue_worker.requests.owner import Run

log = logging.getLogger(__name__)

_MAX_LAG_TOKENS = 16
_MAX_CATCH_UP_TOKENS = 8192
_ALIGN_S = 0.05
_LISTED_REQUESTS = 256


class Answers:
    def __init__(self, context: Context, tasks: Tasks, drain: Callable[[], None]) -> None:
        self._context = context
        self._tasks = tasks
        self._drain = drain

    def receive(self, message: Message) -> None:
        if message.data == calls.KNOCK:
            return
        if not message.data:
            self._reply(message, b"")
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
        context = self._context
        match call:
            case calls.Sync():
                slot = context.slots.owned.get(call.id)
                if slot and slot.run:
                    slot.run.sync()
                elif slot:
                    slot.stale = True
                return Answer(slot is not None)
            case calls.Offer():
                slot = context.slots.owner_of(call.id, call.epoch)
                if slot and slot.run:
                    slot.run.offer(call)
                return Answer(slot is not None)
            case calls.Release():
                slot = context.slots.owner_of(call.id, call.epoch)
                return self._release(slot.run, call.have) if slot and slot.run else Answer(slot is not None)
            case calls.ReadKv():
                return context.transfers.read(call)
            case calls.FreeKv():
                context.transfers.free(call.id, call.epoch)
                return Answer(False)
            case calls.Drain():
                self._drain()
                return Answer(True)
            case calls.Describe():
                ids = [run.work.id for run in context.slots.runs()]
                return WorkerStatus(
                    context.info, "draining" if context.draining else "ready", len(ids), ids[:_LISTED_REQUESTS]
                )

    async def _release(self, run: Run, have: int | None) -> Answer:
        if not run.leaving and not run.stopping:
            return Answer(True)
        if not run.stopping:
            if have is not None and run.stream.sent - have > _MAX_LAG_TOKENS:
                return Answer(True, run.stream.output.tokens[have : have + _MAX_CATCH_UP_TOKENS])
            # Just after a token, the move has a whole step to hide in.
            await run.next_frame(_ALIGN_S)
            run.stop("drain")
        await run.closed.wait()
        return Answer(False)

    async def _reply_later(self, message: Message, answer: Awaitable[Answer]) -> None:
        self._reply(message, pack(await answer))

    def _reply(self, message: Message, data: bytes) -> None:
        if message.reply:
            self._context.broker.bus.publish(message.reply, data)
