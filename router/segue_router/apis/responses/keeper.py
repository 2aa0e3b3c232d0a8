"""Sees that a stored response gets its output.

The router of its call stores that as the answer ends. If there is none by then, the output is taken from the request's
claim: by whoever reads the response first, or for a background one by any router's round.
"""

import asyncio
import logging
import re
from typing import NamedTuple

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.operations import PATIENCE_S, Operations
from segue_fleet.ownership.events import Attach
from segue_fleet.ownership.state import Outcome
from segue_fleet.replay import all_deltas
from segue_fleet.stores.responses import Responses
from segue_fleet.tasks import off_loop, persist
from segue_router.apis.responses.wire import ResponseEncoder, Unfinished
from segue_schemas.delta import Delta, error_delta, size_of
from segue_schemas.errors import RequestError, Unavailable, UnknownFormat
from segue_schemas.records import FORMAT
from segue_schemas.stored import ResponseInput, ResponseOutput

log = logging.getLogger(__name__)

_ID = re.compile(r"resp_[0-9a-f]{1,64}")
_ROUND_S = 60.0
_ADMISSION_S = 60.0
"""A response is stored just before its request is queued."""
_TOKEN_BYTES = 1024
_LOST = RequestError("not_resumable", "no router ran while the answer could have been stored, and it has expired")


class Found(NamedTuple):
    given: ResponseInput
    deltas: list[Delta] | None
    """None until it has ended."""
    status: Unfinished = "in_progress"

    async def encoder(self) -> ResponseEncoder:
        """One that has been through all of it."""
        encoder = ResponseEncoder(self.given)
        encoder.status = self.status
        await off_loop(size_of(self.deltas or []), encoder.absorb, self.deltas or [])
        return encoder


class Keeper:
    def __init__(self, broker: Broker, operations: Operations) -> None:
        self._broker = broker
        self._operations = operations
        self.store = Responses(broker)

    async def run(self) -> None:
        while True:
            try:
                for key in await self.store.unfinished():
                    caller, _, response_id = key.partition(".")
                    found = await self.find(caller, response_id)
                    if found is None or found.deltas:
                        await self.store.close(key)
            except (Unavailable, RequestError, UnknownFormat) as error:
                log.debug("could not look after the background responses: %s", error)
            await asyncio.sleep(min(self._broker.claims.retention_s / 4, _ROUND_S))

    async def find(self, caller: str, response_id: str) -> Found | None:
        key = f"{caller}.{response_id}"
        if not _ID.fullmatch(response_id) or (given := await self.store.input(key)) is None:
            return None
        if output := await self.store.output(key):
            return Found(given, output.deltas)
        stored = await persist(lambda: self._broker.claims.read(response_id), within_s=PATIENCE_S)
        if stored and (ending := stored.claim.ending):
            deltas = await off_loop(len(stored.claim.output.tokens) * _TOKEN_BYTES, all_deltas, stored.claim, ending)
        elif stored is None and await self._is_lost(given):
            output = await self.store.output(key)
            deltas = output.deltas if output else [error_delta(response_id, _LOST)]
        else:
            return Found(given, None, "in_progress" if stored and stored.claim.state != "queued" else "queued")
        await self.keep(key, given, deltas)
        return Found(given, deltas)

    async def keep(self, key: str, given: ResponseInput, deltas: list[Delta]) -> None:
        """If that fails, the claim still has the answer."""
        try:
            size = size_of(deltas)
            output = ResponseOutput(FORMAT, await off_loop(size, _slimmed, deltas))
            await self.store.finish(key, output, size, background=given.background)
            if not await self.store.exists(key):  # It was deleted meanwhile.
                await self.store.remove(key)
        except (Unavailable, RequestError) as error:
            log.warning("could not store the output of %s: %s", given.id, error)

    async def _is_lost(self, given: ResponseInput) -> bool:
        if self._broker.now() - given.created_at < _ADMISSION_S:
            return False
        return await self._operations.attach(given.id, Attach(None)) is not Outcome.KNOWN


def _slimmed(deltas: list[Delta]) -> list[Delta]:
    return [replace(delta, id="", tokens=None) for delta in deltas]
