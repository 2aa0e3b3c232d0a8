"""The claims store: a stream that keeps one message for each key, which is all that a key-value bucket is.

The front of a long output lives in pages that never change. That keeps a claim under the payload limit, and the
cost of a checkpoint or a release the same however long the output is.
"""

import asyncio
import hashlib
from collections.abc import Callable

from msgspec.structs import replace

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.jetstream import NS, Stream
from segue_schemas.errors import RequestError
from segue_schemas.records import FORMAT, Claim, Ending, Output, Page, Versioned, pack, unpack
from segue_schemas.subjects import Subjects

PAGE_TOKENS = 2048
_PAGES_AT_ONCE = 8


class Claims:
    def __init__(self, bus: Bus, subjects: Subjects, now: Callable[[], float]) -> None:
        self._subjects = subjects
        self._now = now
        self._stream = Stream(bus, subjects.stream("claims"))
        self.retention_s = 0.0
        """How long a claim lasts after its last write."""

    async def ensure(self, replicas: int, retention_s: float) -> None:
        info = await self._stream.ensure(
            replicas, subjects=[self._subjects.claim(">")], max_msgs_per_subject=1, max_age=int(retention_s * NS)
        )
        self.retention_s = info.config["max_age"] / NS or float("inf")

    async def read(self, request_id: str, known: Claim | None = None) -> Versioned | None:
        """The pages that it shares with a `known` revision are not fetched again."""
        stored = await self._stream.last(self._subjects.claim(request_id))
        if stored is None:
            return None
        claim = unpack(stored.data, Claim)
        return Versioned(await self._with_pages(claim, known) if claim.pages else claim, stored.seq)

    async def write(self, claim: Claim, revision: int) -> Versioned:
        """Stores the claim if `revision` is still current, else raises `Conflict`.

        The claim is encoded before the first wait, or its output cut off there, so its owner may go on adding to that.
        """
        stored, total = claim, len(claim.output.tokens)
        if total >= PAGE_TOKENS:
            tail = claim.output.part(total - total % PAGE_TOKENS, total)
            claim = await self._paged(claim, total // PAGE_TOKENS)
            stored = replace(claim, output=tail)
        sequence = await self._stream.append(self._subjects.claim(claim.id), pack(stored), after=revision)
        return Versioned(claim, sequence)

    async def keep_pages(self, claim: Claim) -> None:
        """Pages age like claims, so they are written again for one that may now rest."""
        for index in range(len(claim.pages)):
            await self._write_page(claim, index)

    async def _paged(self, claim: Claim, count: int) -> Claim:
        if self._now() - claim.paged_at > self.retention_s / 4:
            claim = replace(claim, pages=(), paged_at=self._now())
        keys = [await self._write_page(claim, index) for index in range(len(claim.pages), count)]
        return replace(claim, pages=(*claim.pages, *keys))

    async def _write_page(self, claim: Claim, index: int) -> str:
        page = pack(Page(FORMAT, claim.output.part(index * PAGE_TOKENS, (index + 1) * PAGE_TOKENS)))
        key = f"{claim.id}.{hashlib.sha256(page).hexdigest()[:24]}"
        await self._stream.append(self._subjects.claim(key), page)
        return key

    async def _with_pages(self, claim: Claim, known: Claim | None) -> Claim:
        shared = len(known.pages) if known and claim.pages[: len(known.pages)] == known.pages else 0
        whole = known.output.part(0, shared * PAGE_TOKENS) if known else Output()
        for index in range(shared, len(claim.pages), _PAGES_AT_ONCE):
            keys = claim.pages[index : index + _PAGES_AT_ONCE]
            for stored in await asyncio.gather(*(self._stream.last(self._subjects.claim(key)) for key in keys)):
                if stored is None:
                    ending = Ending.of(RequestError("not_resumable", "the stored output has expired"))
                    return replace(claim, state="finished", ending=ending, output=Output(), pages=(), sent=0)
                whole.extend(unpack(stored.data, Page).output)
        whole.extend(claim.output)
        return replace(claim, output=whole)
