"""Puts a call's requests into envelopes that all the model's workers can read. Large ones go into the body store."""

from collections.abc import Sequence
from functools import partial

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

    async def pack(self, requests: Sequence[Request], size: int, stored: Body | None, owner: Owner) -> list[Envelope]:
        """`size` is that of the body that they came in, and `stored` where its sender has put that, if anywhere."""
        if not stored and _GROWTH * size * len(requests) <= min(INLINE_BYTES, self._room):
            envelopes = list(map(Envelope, requests))
        else:
            envelopes = []
            for choices in _by_prompt(requests):
                envelopes += await self._pack_choices(choices, size, stored, owner)
        if len(requests) > 1:
            later = later_choices(requests)
            envelopes = [replace(each, later_choice=each.request.id in later) for each in envelopes]
        needed = max(each.format for each in envelopes)
        if needed > FIRST_FORMAT and needed > await self._catalog.oldest_reader(requests[0].model or ""):
            raise Unavailable(_OLDER_WORKERS)
        return envelopes

    @property
    def _room(self) -> int:
        return self._broker.bus.max_payload - 2 * ENVELOPE_BYTES

    async def _pack_choices(
        self, choices: list[Request], size: int, stored: Body | None, owner: Owner
    ) -> list[Envelope]:
        first, bodies = choices[0], self._broker.bodies
        data = b"" if stored else await off_loop(size, encode_body, first)
        if not stored and len(data) <= self._room and (len(data) * len(choices) <= INLINE_BYTES or bodies.lacking):
            return list(map(Envelope, choices))
        if stored:
            await self._blobs.write_body(owner, stored.key, (), stored.size)
        body = stored or await bodies.put(data, partial(self._blobs.write_body, owner))
        await bodies.keep_for(body, [request.id or "" for request in choices])
        version, essences = await off_loop(size, format_of, first), await digests(choices, size)
        return [
            Envelope(outline_of(request), rest=Reference(body, essence, version, bool(first.messages)))
            for request, essence in zip(choices, essences, strict=True)
        ]


async def digests(requests: Sequence[Request], size: int) -> list[str]:
    """Choices with no seed have the same."""
    essences: list[str] = []
    for index, request in enumerate(requests):
        if index and replace(request, id=None) == replace(requests[index - 1], id=None):
            essences.append(essences[-1])
        else:
            essences.append(await off_loop(size * len(requests), digest, request, subject_token(request.model or "")))
    return essences


def later_choices(requests: Sequence[Request]) -> set[str | None]:
    """The ids of those whose prompt an earlier one has too."""
    return {each.id for choices in _by_prompt(requests) for each in choices[1:]}


def _by_prompt(requests: Sequence[Request]) -> list[list[Request]]:
    """The choices of one prompt follow each other, and share its object."""
    groups: list[list[Request]] = []
    for request in requests:
        if groups and groups[-1][0].prompt is request.prompt and groups[-1][0].messages is request.messages:
            groups[-1].append(request)
        else:
            groups.append([request])
    return groups
