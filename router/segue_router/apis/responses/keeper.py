"""Sees that a stored response gets its output.

The router of its call stores that as the answer ends. If there is none by then, the output is taken from the request's
claim: by whoever reads the response first, or by any router's round. Rounds go through the responses that are open:
those that outlive their call, and those whose output could not be stored at once. An open response's claim is kept.
"""

import asyncio
import logging
import re
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.budget import Budget, reserve
from segue_fleet.operations import PATIENCE_S, Operations
from segue_fleet.ownership.events import Outcome
from segue_fleet.ownership.goals import Attach
from segue_fleet.replay import all_deltas
from segue_fleet.stores.blobs import Blobs
from segue_fleet.stores.responses import Responses
from segue_fleet.tasks import complain, off_loop, persist
from segue_router.apis.blocks import REPEATS
from segue_router.apis.replies import Json
from segue_router.apis.responses.wire import ResponseEncoder, Unfinished
from segue_router.queueing.tenancy import Tenancy
from segue_schemas.callers import Owner
from segue_schemas.delta import Delta, error_delta, size_of
from segue_schemas.errors import NoRoom, RequestError, Unavailable, UnknownFormat
from segue_schemas.records import FORMAT
from segue_schemas.stored import ResponseHead, ResponseInput, ResponseOutput

log = logging.getLogger(__name__)

_ID = re.compile(r"resp_[0-9a-f]{1,64}")
_ROUND_S = 5.0
_REST = 20
"""A round is followed by so many times its own length."""
_ADMISSION_S = 60.0
"""A response is stored just before its request is queued."""
ANY_SIZE = 1 << 30
"""For work whose size is not known, so that it goes to a thread. Nothing may be charged by it."""
_TOKEN_BYTES = 1024
_PAGE_BYTES = 4 << 20
"""The memory of a claim's page as deltas, whether it is full of tokens or of their logprobs."""
_CLAIM_WEIGHT = 128
_MOST_LEFT = 10_000
_NEVER_QUEUED = RequestError("not_resumable", "the request never reached the queue: send it again")


class Found(NamedTuple):
    owner: Owner
    given: ResponseHead
    deltas: list[Delta] | None
    """None until it has ended."""
    status: Unfinished = "in_progress"

    @property
    def key(self) -> str:
        return f"{self.owner.caller}.{self.given.id}"

    @property
    def never_ran(self) -> bool:
        """Only a request that reached the queue ends with its usage."""
        last = self.deltas[-1] if self.deltas else None
        return bool(last and last.error and last.error.code == _NEVER_QUEUED.code and last.usage is None)

    async def encoder(self) -> ResponseEncoder:
        """One that has been through all of it."""
        await reserve(await off_loop(size_of(self.deltas or []), self._encoded_weight))
        encoder = ResponseEncoder(self.given)
        encoder.status = self.status
        await off_loop(size_of(self.deltas or []), encoder.absorb, self.deltas or [])
        return encoder

    async def output(self) -> list[Json]:
        encoder = await self.encoder()
        output: list[Json] = (await off_loop(size_of(self.deltas or []), encoder.body))["output"]
        return output

    def _encoded_weight(self) -> int:
        """The scores of a token are smaller as JSON than they are in the deltas, which are paid for."""
        return 2 * len(self.given.settings) + REPEATS * sum(len(delta.text) for delta in self.deltas or ())


class Keeper:
    def __init__(self, broker: Broker, operations: Operations, tenancy: Tenancy, blobs: Blobs, budget: Budget) -> None:
        self._budget = budget
        self._broker = broker
        self._operations = operations
        self._tenancy = tenancy
        self._blobs = blobs
        self._left: set[str] = set()
        """The keys of responses that their calls have left with no output, until a round has opened them."""
        self._lacking: dict[str, dict[str, int]] = {}
        """By caller and key, the size of each output that has found no room."""
        self.store = Responses(blobs)

    async def run(self) -> None:
        while True:
            began = self._broker.clock()
            try:
                await self._round()
            except (Unavailable, RequestError) as error:
                log.debug("could not look after the stored responses: %s", error)
            rest_s = max(_ROUND_S, _REST * min(self._broker.clock() - began, 3))
            await asyncio.sleep(min(self._broker.claims.retention_s / 4, rest_s))

    async def begin(self, found: Found, given: ResponseInput, size: int) -> None:
        """A caller that is owed room for outputs gets none for new inputs."""
        if lacking := self._lacking.get(found.owner.caller):
            await self._blobs.check("responses", found.owner, sum(lacking.values()))
        await self.store.begin(found.owner, given, size)
        if _outlives_its_call(found.given):
            await self.store.open(found.key)

    def leave(self, found: Found) -> None:
        """For a call that ends before its output is stored."""
        if len(self._left) < _MOST_LEFT:
            self._left.add(found.key)

    async def find(self, caller: str, response_id: str) -> Found | None:
        key, owner = f"{caller}.{response_id}", self._tenancy.owner_of(caller)
        if not _ID.fullmatch(response_id) or (given := await self.store.head(key)) is None:
            return None
        if output := await self.store.output(key):
            return Found(owner, given, output.deltas)
        if outline := await persist(lambda: self._broker.claims.outline(response_id), within_s=PATIENCE_S):
            if outline[1].state in ("running", "released"):
                return Found(owner, given, None)
            await reserve(min(_CLAIM_WEIGHT * len(outline[0].data), _PAGE_BYTES) + _PAGE_BYTES * len(outline[1].pages))
        stored = await persist(lambda: self._broker.claims.read(response_id), within_s=PATIENCE_S)
        if stored and (ending := stored.claim.ending):
            deltas = await off_loop(len(stored.claim.output.tokens) * _TOKEN_BYTES, all_deltas, stored.claim, ending)
            await self.keep(found := Found(owner, given, deltas), deltas)
            return found
        if not (stored and stored.claim.digest) and await self._is_lost(given.id, given.created_at):
            output = await self.store.output(key)
            return Found(owner, given, output.deltas if output else [error_delta(response_id, _NEVER_QUEUED)])
        return Found(owner, given, None, "in_progress" if stored and stored.claim.state != "queued" else "queued")

    async def input(self, caller: str, response_id: str) -> ResponseInput | None:
        return await self.store.input(f"{caller}.{response_id}") if _ID.fullmatch(response_id) else None

    async def delete(self, caller: str, response_id: str) -> bool | None:
        """It decodes nothing, so a response that is too large to read can be deleted. None if there is none."""
        key = f"{caller}.{response_id}"
        if not _ID.fullmatch(response_id) or (stored_at := await self.store.stored_at(key)) is None:
            return None
        if not await self.store.exists(key, "output"):
            outline = await persist(lambda: self._broker.claims.outline(response_id), within_s=PATIENCE_S)
            if not (outline[1].state == "finished" if outline else await self._is_lost(response_id, stored_at)):
                await self._operations.cancel(response_id)
        await self.store.remove(key)
        return True

    async def keep(self, found: Found, deltas: list[Delta]) -> None:
        """If that fails, the claim still has the answer, and a round tries again."""
        size = size_of(deltas)
        try:
            output = ResponseOutput(FORMAT, await off_loop(size, _slimmed, deltas))
            await self.store.finish(found.owner, found.given.id, output, size)
            if not await self.store.exists(found.key):  # It was deleted meanwhile.
                await self.store.remove(found.key)
            elif _outlives_its_call(found.given):
                await self.store.close(found.key)
        except (Unavailable, RequestError) as error:
            if isinstance(error, NoRoom):
                self._lacking.setdefault(found.owner.caller, {})[found.key] = error.size
            self.leave(found)
            complain(f"could not store the output of {found.given.id} yet: {error}", "storing an output")

    async def _round(self) -> None:
        for key in list(self._left):
            await self.store.open(key)
            self._left.discard(key)
        keys = await self.store.unfinished()
        for caller, lacking in list(self._lacking.items()):
            for key in lacking.keys() - {*keys, *self._left}:
                del lacking[key]
            if not lacking:
                del self._lacking[caller]
        for key in keys:
            with suppress(RequestError, UnknownFormat), self._budget.lease(key.partition(".")[0]):
                await self._see_to(key)

    async def _see_to(self, key: str) -> None:
        caller, _, response_id = key.partition(".")
        if size := self._lacking.get(caller, {}).get(key):
            await self._blobs.check("responses", self._tenancy.owner_of(caller), size)
        outline = await self._broker.claims.outline(response_id)
        if outline and outline[1].state in ("running", "released"):
            return
        found = await self.find(caller, response_id)
        if found is None or found.never_ran or (found.deltas and await self.store.exists(key, "output")):
            await self.store.close(key)

    async def _is_lost(self, response_id: str, created_at: int) -> bool:
        if self._broker.now() - created_at < _ADMISSION_S:
            return False
        return await self._operations.attach(response_id, Attach(None)) is not Outcome.KNOWN


def _outlives_its_call(given: ResponseHead) -> bool:
    """Only a call with an `Idempotency-Key` has a digest."""
    return given.background or bool(given.digest)


def _slimmed(deltas: list[Delta]) -> list[Delta]:
    return [replace(delta, id="", tokens=None) for delta in deltas]
