"""Finds a request by its id, or by the `X-Request-Id` of its call.

NATS has no index of the second kind, as keeping one would cost a write for each call. So the claims and the queue are
searched side by side, the newest first, for a few seconds.
"""

import asyncio
from contextlib import suppress

from segue_fleet.broker import Broker
from segue_fleet.ownership.rules import with_journal
from segue_fleet.stores.queue_index import QueueIndex
from segue_fleet.work import Work
from segue_schemas.decoding import convert
from segue_schemas.envelope import Delivery
from segue_schemas.errors import RequestError
from segue_schemas.records import Claim
from segue_schemas.request import RequestId

_SEARCH_S = 5.0
_FIRST_CHUNK, _LARGEST_CHUNK = 64, 1024
_READERS = 8


async def find_claim(broker: Broker, name: str) -> Claim:
    """A request that only waits gets the claim that it would begin with, and one that runs has its latest output."""
    if not name:
        raise RequestError("invalid_request", "give a request's id or its X-Request-Id")
    is_id = False
    with suppress(RequestError):
        is_id = bool(convert(name, RequestId, at="ID"))
    if is_id and (claim := await _read(broker, name)):
        return claim
    try:
        async with asyncio.timeout(_SEARCH_S):
            found = await _search(broker, name)
    except TimeoutError:
        raise RequestError(
            "unavailable", f"{name!r} is not among the newest requests, and there are too many to search"
        ) from None
    if found or is_id:  # A worker may have claimed it during the search.
        found = await _read(broker, found.id if found else name) or found
    if found is None:
        raise RequestError("not_found", f"no request has the id {name!r}, or its result has expired")
    return found


async def _read(broker: Broker, request_id: str) -> Claim | None:
    stored = await broker.claims.read(request_id)
    claim = stored.claim if stored and stored.claim.digest else None
    if claim and claim.state == "running":
        records = await broker.journals.read(claim.owner, claim.position, await broker.journals.end(claim.owner))
        return with_journal(claim, records) or claim
    return claim


async def _search(broker: Broker, name: str) -> Claim | None:
    index = QueueIndex(broker.queue, broker.subjects, broker.bus, broker.tenants, broker.registry)
    found: list[Claim] = []

    def note_claim(_: int, claim: Claim, __: int) -> None:
        if claim.own_id == name:
            found.append(claim)

    async def note_message(delivery: Delivery) -> None:
        if isinstance(work := await index.parse(delivery), Work) and name in (work.id, work.envelope.own_id):
            found.append(work.first_claim())

    # A request that ends meanwhile leaves the queue and gets a later claim, so a second pass reads what is new.
    claims_end = queue_end = 0
    for _ in range(2):
        stored, queued = (await broker.claims.info()).state, (await broker.queue.info()).state
        claims = range(max(claims_end + 1, stored.first_seq), stored.last_seq + 1)
        messages = range(max(queue_end + 1, queued.first_seq), queued.last_seq + 1)
        claims_end, queue_end, chunk = stored.last_seq, queued.last_seq, _FIRST_CHUNK
        while (claims or messages) and not found:
            await asyncio.gather(
                broker.claims.visit_among(claims[-chunk:], note_claim),
                broker.queue.scan(messages[-chunk:], _READERS, note_message),
            )
            claims, messages, chunk = claims[:-chunk], messages[:-chunk], min(2 * chunk, _LARGEST_CHUNK)
    return max(found, key=lambda each: (each.id == name, not each.later_choice, each.queued_at), default=None)
