"""Answers what other processes ask of this worker."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Literal

import msgspec
from msgspec.structs import replace

from segue_fleet.nats.connection import Message
from segue_fleet.ownership.events import ClaimChanged, Offered
from segue_fleet.tasks import Tasks
from segue_schemas import calls
from segue_schemas.calls import Answer, WorkerStatus
from segue_schemas.records import pack
from segue_worker.requests.life import Lives
from segue_worker.requests.ownership import Ownership
from segue_worker.requests.parts import Parts

log = logging.getLogger(__name__)

_LISTED_REQUESTS = 256


class Rpc:
    def __init__(
        self,
        parts: Parts,
        lives: Lives,
        tasks: Tasks,
        drain: Callable[[], None],
        draining: Callable[[], bool],
        blocked_at: Callable[[], float],
    ) -> None:
        self._parts = parts
        self._lives = lives
        self._tasks = tasks
        self._drain = drain
        self._draining = draining
        self._blocked_at = blocked_at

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
            # A callback, as a task that awaited the answer might be cancelled before it had begun to.
            self._tasks.spawn(answer, "answer").add_done_callback(partial(self._reply_later, message))

    def _answer(self, call: calls.Call) -> Answer | WorkerStatus | Coroutine[None, None, object]:
        held = self._parts.held
        match call:
            case calls.Sync():
                if owner := held.owner_of(call.id):
                    owner.feed(ClaimChanged())
                return Answer(owner is not None)
            case calls.Offer():
                if owner := held.owner_of(call.id, call.epoch):
                    owner.feed(Offered(call))
                return Answer(owner is not None)
            case calls.Release():
                owner = held.owner_of(call.id, call.epoch)
                return owner.release(call.have) if isinstance(owner, Ownership) else Answer(owner is not None)
            case calls.Pass():
                return Answer(self._lives.take_pass(call))
            case calls.ExportKv():
                return self._parts.lender.export(call)
            case calls.KeepKv():
                return self._keep(call)
            case calls.ReadKv():
                return self._parts.transfers.read(call)
            case calls.FreeKv():
                self._parts.lender.free(call.id, call.epoch)
                return Answer(False)
            case calls.CheckAdapter():
                return self._parts.adapters.check(call)
            case calls.Drain():
                self._drain()
                return Answer(True)
            case calls.Describe():
                ids, stats = [each.machine.id for each in self._lives.running()], self._parts.batch.engine.stats()
                state: Literal["ready", "draining"] = "draining" if self._draining() else "ready"
                load = len(ids), ids[:_LISTED_REQUESTS], stats.context_tokens, stats.cached_tokens
                moved = self._parts.metrics.fetched_tokens, self._parts.metrics.recomputed_tokens
                status = WorkerStatus(self._parts.info, state, *load, self._blocked_at(), *moved)
                status = replace(status, kv_usage=stats.kv_usage)
                if call.moves_after is None:
                    return status
                return replace(status, requests=[], activity=self._parts.metrics.activity(call.moves_after))

    async def _keep(self, call: calls.KeepKv) -> Answer:
        if (answer := await self._parts.fetcher.keep(call)).held:
            self._parts.bequest.inherit(call)
        return answer

    def _reply_later(self, message: Message, answer: asyncio.Task[object]) -> None:
        if not (answer.cancelled() or answer.exception()):
            self._reply(message, pack(answer.result()))

    def _reply(self, message: Message, data: bytes) -> None:
        if message.reply:
            self._parts.broker.bus.publish_bulk(message.reply, data)
