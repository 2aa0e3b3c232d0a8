"""Answers `attach` and `cancel`. Routers do, and workers stand in while there is no router."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from segue_fleet.broker import Broker
from segue_fleet.budget import Budget, Lease, reserve_json
from segue_fleet.nats.connection import Message
from segue_fleet.operations import Operations
from segue_fleet.ownership import goals
from segue_fleet.ownership.events import Outcome
from segue_fleet.tasks import Tasks
from segue_fleet.work import salvage
from segue_schemas.decoding import decode
from segue_schemas.delta import error_delta
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.records import Listener
from segue_schemas.request import Attach, Cancel, Cancelled

log = logging.getLogger(__name__)

_CALL_BYTES = 8 << 10
_STAND_IN_BYTES = 256 << 20
_SECOND_LOOK_S = 0.1


class _Whose(msgspec.Struct):
    tenant: str | None = None


class Control:
    def __init__(self, broker: Broker, operations: Operations, budget: Budget | None = None, *, stand_in: bool) -> None:
        """A router's calls count against its one `budget`."""
        self._budget = budget or Budget(_STAND_IN_BYTES)
        self._broker = broker
        self._operations = operations
        self._stand_in = stand_in
        self._subjects: list[str] = []
        self._calls = Tasks(lambda name, error: log.error("%s failed", name, exc_info=error))

    async def open(self) -> None:
        await self.serve(self._broker.subjects.attach, self._attach)
        await self.serve(self._broker.subjects.cancel, self._cancel)

    async def serve(self, subject: str, handler: Callable[[Message], Awaitable[None]]) -> None:
        """Calls `handler` for a share of the subject's requests, and turns its errors into error frames.

        Each subject and tenant is a caller of its own, so that a flood of requests holds up no cancel.
        """

        def receive(message: Message) -> None:
            try:
                if message.reply:
                    self._broker.subjects.check_reply(message.reply)
            except RequestError as error:
                log.warning("ignored a call to %s: %s", subject, error.message)
                return
            lease = self._budget.lease(f"{subject} {self._tenant_in(message)}")
            try:
                lease.take(_CALL_BYTES + len(message.data) + len(message.headers or b""))
            except RequestError as error:
                self._refuse(message, error)
            else:
                self._calls.spawn(self._answer(message, handler, lease), subject)

        self._subjects.append(subject)
        await self._broker.bus.subscribe(subject, receive, "workers" if self._stand_in else "routers")

    async def close(self, timeout_s: float) -> None:
        while self._subjects:
            await self._broker.bus.unsubscribe(self._subjects.pop())
        await self._calls.wait(timeout_s)
        await self._calls.close()

    def _tenant_in(self, message: Message) -> str:
        """Only a tenant that exists counts, or a publisher could pose as any number of callers."""
        if tenants := self._broker.tenants:
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                if (name := msgspec.json.decode(message.data, type=_Whose).tenant) in tenants:
                    return name or ""
        return ""

    async def _answer(self, message: Message, handler: Callable[[Message], Awaitable[None]], lease: Lease) -> None:
        with lease:
            if self._stand_in:
                with suppress(Unavailable):
                    await self._broker.bus.request(self._broker.subjects.routers, b"", 0.5)
                    return
            try:
                await reserve_json(message.data)
                await handler(message)
            except RequestError as error:
                self._refuse(message, error)
            except Unavailable as error:
                self._refuse(message, RequestError("unavailable", str(error)))

    def _refuse(self, message: Message, error: RequestError) -> None:
        if message.reply:
            request_id, _ = salvage(message.data)
            self._operations.replayer.send(message.reply, [error_delta(request_id or "", error)])

    async def _attach(self, message: Message) -> None:
        call = decode(message.data, Attach)
        if not message.reply:
            return
        listener = Listener(message.reply, call.stream, call.offset)
        # The request itself may be only a moment ahead, on its way through another router.
        for delay_s in (0, _SECOND_LOOK_S):
            await asyncio.sleep(delay_s)
            if await self._operations.attach(call.id, goals.Attach(listener)) is Outcome.KNOWN:
                return
        raise RequestError("not_found", f"no request has the id {call.id!r}, or its result has expired")

    async def _cancel(self, message: Message) -> None:
        call = decode(message.data, Cancel)
        await self._operations.cancel(call.id)
        if message.reply:
            unknown = False
            with suppress(Unavailable):
                stored = await self._broker.claims.read(call.id)
                unknown = not (stored and stored.claim.digest)
            self._broker.bus.publish(message.reply, msgspec.json.encode(Cancelled(call.id, True, unknown=unknown)))
