"""The claims store: a stream that keeps one message for each key, which is all that a key-value bucket is.

The front of a long output lives in pages that never change. That keeps a claim under the payload limit, and the
cost of a checkpoint the same however long the output is.
"""

import hashlib
import time
from typing import NamedTuple

from msgspec.structs import replace

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.jetstream import NS, Stream
from segue_schemas.errors import RequestError
from segue_schemas.records import FORMAT, Claim, Ending, Output, Page, pack, unpack
from segue_schemas.subjects import Subjects

PAGE_TOKENS = 2048


class Versioned(NamedTuple):
    claim: Claim
    revision: int
    """0 for a claim that has not been written yet."""


class Claims:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._subjects = subjects
        self._stream = Stream(bus, subjects.stream("claims"))
        self.retention_s = 0.0
        """How long a claim lasts after its last write."""

    async def ensure(self, replicas: int, retention_s: float) -> None:
        info = await self._stream.ensure(
            replicas, subjects=[self._subjects.claim(">")], max_msgs_per_subject=1, max_age=int(retention_s * NS)
        )
        self.retention_s = info.config["max_age"] / NS or float("inf")

    async def read(self, request_id: str) -> Versioned | None:
        stored = await self._stream.last(self._subjects.claim(request_id))
        if stored is None:
            return None
        claim = unpack(stored.data, Claim)
        return Versioned(await self._with_pages(claim) if claim.pages else claim, stored.seq)

    async def write(self, claim: Claim, revision: int) -> Versioned:
        """Stores the claim if `revision` is still current, else raises `Conflict`.

        The output is copied before the first wait, so its owner may go on adding to it.
        """
        stored = claim
        pages: dict[str, bytes] = {}
        if len(claim.output.tokens) >= PAGE_TOKENS:
            claim, pages = self._paged(claim)
            stored = replace(claim, output=claim.output.part(len(claim.pages) * PAGE_TOKENS, len(claim.output.tokens)))
        data = pack(stored)
        for key, page in pages.items():
            await self._stream.append(self._subjects.claim(key), page)
        return Versioned(claim, await self._stream.append(self._subjects.claim(claim.id), data, after=revision))

    def _paged(self, claim: Claim) -> tuple[Claim, dict[str, bytes]]:
        # Pages age like claims. They are written again for a claim that may now rest, and before they get old.
        if claim.state != "running" or time.time() - claim.paged_at > self.retention_s / 4:
            claim = replace(claim, pages=(), paged_at=time.time())
        keys, pages = list(claim.pages), {}
        for index in range(len(keys), len(claim.output.tokens) // PAGE_TOKENS):
            page = pack(Page(FORMAT, claim.output.part(index * PAGE_TOKENS, (index + 1) * PAGE_TOKENS)))
            keys.append(f"{claim.id}.{hashlib.sha256(page).hexdigest()[:24]}")
            pages[keys[-1]] = page
        return replace(claim, pages=tuple(keys)), pages

    async def _with_pages(self, claim: Claim) -> Claim:
        parts = []
        for key in claim.pages:
            stored = await self._stream.last(self._subjects.claim(key))
            if stored is None:
                ending = Ending.of(RequestError("not_resumable", "the stored output has expired"))
                return replace(claim, state="finished", ending=ending, output=Output(), pages=(), sent=0)
            parts.append(unpack(stored.data, Page).output)
        whole = Output()
        for part in (*parts, claim.output):
            whole.tokens += part.tokens
            whole.pieces += part.pieces
            whole.starts += part.starts
        return replace(claim, output=whole)
