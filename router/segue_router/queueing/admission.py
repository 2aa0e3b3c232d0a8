"""The one way into the queue for both front doors."""

import secrets
from contextlib import suppress

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.control import PATIENCE_S
from segue_fleet.nats.connection import Message
from segue_fleet.operations import Ledger
from segue_fleet.tasks import persist
from segue_router.queueing.backlog import Backlog
from segue_router.queueing.catalog import Catalog
from segue_router.queueing.sweeper import Sweeper
from segue_schemas.envelope import Envelope, Work, check_size
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.records import Claim, Listener
from segue_schemas.request import Request, check, check_fits, decode, digest
from segue_schemas.subjects import lane_for, subject_token


class Admission:
    def __init__(self, broker: Broker, ledger: Ledger, catalog: Catalog, backlog: Backlog, sweeper: Sweeper) -> None:
        self._broker = broker
        self._ledger = ledger
        self._catalog = catalog
        self._backlog = backlog
        self._sweeper = sweeper

    async def generate(self, message: Message) -> None:
        """The NATS front door."""
        check_size(len(message.data), self._broker.bus.max_payload)
        request = decode(message.data, Request)
        if request.reply_to is not None:
            self._broker.subjects.check_reply(request.reply_to)
        reply = message.reply or request.reply_to
        listener = Listener(reply, bool(request.stream)) if reply else None
        checked = await self.check(replace(request, id=request.id or secrets.token_hex(16)))
        await self.admit(checked, listener, fresh=request.id is None)

    async def check(self, request: Request) -> Request:
        """The request as it will be queued. Only a worker can tell whether a text fits the context."""
        check(request)
        if not self._broker.bus.connected:
            raise Unavailable("the router is not connected to NATS")
        model = await self._catalog.resolve(request.model)
        if isinstance(request.prompt, list) and model.vocab_size:
            check_fits(request, request.prompt, vocab_size=model.vocab_size, context_length=model.context_length)
        return replace(request, model=model.name, stream=None, reply_to=None)

    async def admit(self, request: Request, listener: Listener | None, *, fresh: bool) -> Claim | None:
        """Queues a checked request and gives its first claim, or joins it to the same one that came before.

        The message is stored before any claim, so a claim always means that the request is in the queue. A `fresh`
        id is one that nobody else knows, and its claim is left to the worker.
        """
        request_id, name = request.id or "", request.model or ""
        essence = digest(request, subject_token(name))
        if not fresh and await persist(lambda: self._join(request_id, essence, listener), within_s=PATIENCE_S):
            return None
        envelope = Envelope(request, (listener,) if listener else (), fresh)
        delivery = await self._backlog.put(name, lane_for(request.urgency), envelope, PATIENCE_S)
        work = Work(delivery, request_id, essence, envelope)
        claim = work.first_claim()
        self._sweeper.watch_deadline(claim)
        if not fresh:
            with suppress(Unavailable):  # The request is accepted. A worker or a sweep will write the claim.
                await persist(lambda: self._ledger.register(work), within_s=1.0)
        return claim

    async def _join(self, request_id: str, essence: str, listener: Listener | None) -> bool:
        stored = await self._broker.claims.read(request_id)
        if stored is None or not stored.claim.digest:
            if listener and listener.owed_from:
                raise RequestError("not_found", "there is no such request to continue, or its result has expired")
            return False
        if stored.claim.digest != essence:
            raise RequestError("id_conflict", f"a different request has the id {request_id!r}")
        if listener:
            await self._ledger.join(stored, listener)
        return True
