"""Puts a call's requests into envelopes that all the pool's workers can read. Large ones go into the body store."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby, pairwise

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.stores.blobs import Blobs
from segue_fleet.tasks import off_loop
from segue_router.queueing.catalog import Catalog
from segue_schemas.bodies import INLINE_BYTES, Body, encode_body, outline_of
from segue_schemas.callers import Owner
from segue_schemas.envelope import ENVELOPE_BYTES, Envelope, Reference
from segue_schemas.errors import Unavailable
from segue_schemas.formats import FIRST_FORMAT, format_of
from segue_schemas.request import Request, digest
from segue_schemas.subjects import subject_token

_GROWTH = 2
"""A request may be so much larger than the body that it came in."""
_OLDER_WORKERS = "the request needs a later release than some of its model's workers run: try again"


class Packer:
    def __init__(self, broker: Broker, catalog: Catalog, blobs: Blobs) -> None:
        self._blobs = blobs
        self._broker = broker
        self._catalog = catalog

    async def pack(self, pool: str, envelopes: Sequence[Envelope], size: int, stored: Body | None) -> list[Envelope]:
        """`size` is that of the body that they came in, and `stored` where its sender has put that, if anywhere."""
        packed = list(envelopes)
        if stored or _GROWTH * size * len(envelopes) > min(INLINE_BYTES, self._room):
            packed = []
            for _, choices in groupby(envelopes, lambda each: _prompt_identity(each.request)):
                packed += await self._pack_choices(list(choices), size, stored)
        needed = max(each.format for each in packed)
        if needed > FIRST_FORMAT and needed > await self._catalog.common_format([pool]):
            raise Unavailable(_OLDER_WORKERS)
        return packed

    @property
    def _room(self) -> int:
        return self._broker.bus.max_payload - 2 * ENVELOPE_BYTES

    async def _pack_choices(self, choices: list[Envelope], size: int, stored: Body | None) -> list[Envelope]:
        requests, owner, bodies = [each.request for each in choices], choices[0].owner, self._broker.bodies
        first = requests[0]
        data = b"" if stored else await off_loop(size, encode_body, first)
        if not stored and len(data) <= self._room and (len(data) * len(choices) <= INLINE_BYTES or bodies.lacking):
            return choices
        if stored:
            await self._blobs.write_body(owner, stored.key, (), stored.size)
        body = stored or await bodies.put(data, partial(self._blobs.write_body, owner))
        await bodies.keep_for(body, [request.id or "" for request in requests])
        version = await off_loop(size, format_of, first)
        reference = partial(
            Reference, body, format=version, chat=bool(first.messages), pooling=first.task != "generate"
        )
        return [
            replace(each, request=outline_of(each.request), rest=reference(its_digest))
            for each, its_digest in zip(choices, await digests(requests, size), strict=True)
        ]


def wrap(
    requests: Sequence[Request], owner: Owner, *, fresh: bool, trace: str = "", own_id: str = ""
) -> list[Envelope]:
    """Puts the checked requests of one call into envelopes."""
    envelope = partial(Envelope, fresh=fresh, caller=owner.caller, tenant=owner.tenant or None, trace=trace)
    later = later_choices(requests)
    return [envelope(each, own_id=own_id, later_choice=each.id in later) for each in requests]


async def digests(requests: Sequence[Request], size: int) -> list[str]:
    """Choices with no seed have the same."""
    found: list[str] = []
    for index, request in enumerate(requests):
        if index and replace(request, id=None) == replace(requests[index - 1], id=None):
            found.append(found[-1])
        else:
            found.append(await off_loop(size * len(requests), digest, request, subject_token(request.model or "")))
    return found


def later_choices(requests: Sequence[Request]) -> set[str | None]:
    """The ids of those whose prompt an earlier one has too."""
    return {each.id for before, each in pairwise(requests) if _prompt_identity(each) == _prompt_identity(before)}


def _prompt_identity(request: Request) -> tuple[int, ...]:
    """The choices of one prompt follow each other, and share its object."""
    return id(request.prompt), id(request.messages), id(request.input), id(request.documents)
