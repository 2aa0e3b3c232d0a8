"""The one way into the queue for both front doors."""

import secrets
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message
from segue_fleet.operations import PATIENCE_S, Operations
from segue_fleet.tasks import off_loop
from segue_router.queueing.backlog import Backlog
from segue_router.queueing.catalog import Catalog
from segue_router.queueing.sweeper import Sweeper
from segue_schemas.checks import check, check_fits
from segue_schemas.decoding import decode
from segue_schemas.envelope import Envelope, Work, check_size, format_of
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.ownership.events import Attach, Tend
from segue_schemas.ownership.state import Outcome
from segue_schemas.records import FORMAT, Listener
from segue_schemas.request import Request, digest
from segue_schemas.subjects import lane_for, subject_token


class Terms(NamedTuple):
    """How a request comes to the queue."""

    caller: str = ""
    fresh: bool = False
    """Nobody else knows its id, so it has no claim, and that is left to the worker."""
    lasting: bool = True
    """It goes on when its caller or its router goes away."""
    resumes: bool = False
    """Its caller has some of the answer, so it must not start afresh."""
    may_wait: bool = False
    """It may be in the queue already, with no claim."""
    kept_at: str = ""
    """For a batch's line: a subject that also gets the answer. Such lines may fill only half of the queue."""


class Admission:
    def __init__(
        self, broker: Broker, operations: Operations, catalog: Catalog, backlog: Backlog, sweeper: Sweeper
    ) -> None:
        self._broker = broker
        self._operations = operations
        self._catalog = catalog
        self._backlog = backlog
        self._sweeper = sweeper

    async def generate(self, message: Message) -> None:
        """The NATS front door."""
        check_size(len(message.data), self._broker.bus.max_payload)
        request = await off_loop(len(message.data), decode, message.data, Request)
        if request.reply_to is not None:
            self._broker.subjects.check_reply(request.reply_to)
        reply = message.reply or request.reply_to
        listener = Listener(reply, bool(request.stream)) if reply else None
        checked = await self.check(replace(request, id=request.id or secrets.token_hex(16)), len(message.data))
        await self.admit(checked, listener, Terms(fresh=request.id is None))

    async def check(self, request: Request, size: int) -> Request:
        """The request of `size` bytes as it will be queued. Only a worker can tell whether a text fits the context."""
        await off_loop(size, check, request)
        if not self._broker.bus.connected:
            raise Unavailable("the router is not connected to NATS")
        model = await self._catalog.resolve(request.model)
        if isinstance(request.prompt, list) and model.vocab_size and not request.truncate_prompt_tokens:
            check_fits(request, request.prompt, vocab_size=model.vocab_size, context_length=model.context_length)
        return replace(request, model=model.name, stream=None, reply_to=None)

    async def admit(self, request: Request, listener: Listener | None, terms: Terms) -> None:
        """Queues a checked request, or joins it to the same one that came before.

        The message is stored before any claim, so a claim always means that the request is in the queue.
        """
        request_id, name, fresh = request.id or "", request.model or "", terms.fresh
        essence = "" if fresh else digest(request, subject_token(name))
        if not fresh and await self._join(request_id, essence, listener, terms):
            return
        listeners = tuple(filter(None, (listener, Listener(terms.kept_at) if terms.kept_at else None)))
        envelope = Envelope(await self._readable(request), listeners, fresh, caller=terms.caller)
        lane, share = lane_for(request.urgency), 0.5 if terms.kept_at else 1.0
        delivery = await self._backlog.put(name, lane, envelope, PATIENCE_S, share)
        self._sweeper.watch_deadline(request_id, request.timeout_s and delivery.stored_at + request.timeout_s)
        if not fresh:
            with suppress(Unavailable):  # The request is accepted. A worker or a sweep will write the claim.
                await self._operations.tend(
                    request_id, Tend("register", Work(delivery, request_id, essence, envelope)), 1.0
                )

    async def _readable(self, request: Request) -> Request:
        """The request as all its model's workers can serve it."""
        needed = format_of(request)
        if needed == FORMAT or needed <= (oldest := await self._catalog.oldest_reader(request.model or "")):
            return request
        if format_of(plainer := request.without_preferences()) > oldest:
            raise Unavailable("the request needs a later release than some of its model's workers run: try again")
        return plainer

    async def _join(self, request_id: str, essence: str, listener: Listener | None, terms: Terms) -> bool:
        goal = Attach(listener, essence, search=terms.resumes or terms.may_wait or request_id in self._operations.index)
        outcome = await self._operations.attach(request_id, goal)
        if outcome is Outcome.DIFFERENT:
            raise RequestError("id_conflict", f"a different request has the id {request_id!r}")
        if outcome is not Outcome.KNOWN and terms.resumes:
            raise RequestError("not_found", "there is no such request to continue, or its result has expired")
        return outcome is Outcome.KNOWN
