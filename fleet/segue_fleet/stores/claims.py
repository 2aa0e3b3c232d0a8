"""The claims store: a stream that keeps one message for each key, which is all that a key-value bucket is.

The front of a long output lives in pages that never change. That keeps a claim under the payload limit, and the
cost of a checkpoint or a release the same however long the output is.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from itertools import accumulate, pairwise

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from segue_fleet.nats.bus import BULK_BYTES, Bus
from segue_fleet.nats.jetstream import Stored, Stream, StreamInfo
from segue_fleet.stores.retention import Cutoff, Retention, find_cutoff, purge_before, take_over_retention
from segue_schemas.errors import RequestError, StoreFull, UnknownFormat
from segue_schemas.output import Output
from segue_schemas.records import FORMAT, Claim, Ending, Page, Versioned, pack, unpack
from segue_schemas.subjects import Subjects

PAGE_TOKENS = 2048
"""Format 1 counts on exactly so many in each page."""
_PAGE_BYTES = 256 << 10
"""Of logprobs or vectors. Nothing else can make a page this large."""
_TOKEN_BYTES = 10
"""Roughly, without logprobs."""
_PAGES_AT_ONCE = 8
_SIZE = 4 << 30


class Outline(Struct):
    """What expiry needs of a claim, whatever its format."""

    id: str = ""
    state: str = ""
    message: int = 0
    caller: str = ""
    tenant: str = ""
    owner: str = ""
    pages: tuple[str, ...] = ()
    paged_at: float = 0.0
    page_ends: tuple[int, ...] = ()
    prompt_tokens: int = 0


class Claims:
    def __init__(self, bus: Bus, subjects: Subjects, now: Callable[[], float]) -> None:
        self._bus = bus
        self._subjects = subjects
        self._now = now
        self._stream = Stream(bus, subjects.stream("claims"))
        self.retention_s = 0.0
        """How long a claim that nothing needs lasts after its last write."""
        self._since = 0.0
        self.refusals = 0
        """How many of this process's writes have found no room."""

    @property
    def memory_s(self) -> float:
        """Rule 5: a message that is in the queue, and younger than this, has not lost a claim."""
        return self.retention_s + max(0.0, self._now() - self._since)

    async def ensure(self, replicas: int | None, retention_s: float) -> None:
        info = await self._stream.ensure(
            replicas,
            _SIZE,
            subjects=[self._subjects.claim(">")],
            max_msgs_per_subject=1,
            description=Retention(retention_s).description,
        )
        self.retention_s, self._since = astuple(await take_over_retention(self._stream, info, self._now()))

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
        stored, output = claim, claim.output
        if len(output.tokens) >= PAGE_TOKENS or output.logprobs or output.vectors:
            ends = self._with_full_pages(output, _page_ends(claim))
            tail = output.copy(ends[-1] if ends else 0)
            claim = await self._paged(claim, ends)
            stored = replace(claim, output=tail)
        sequence = await self._append(claim.id, pack(stored), revision)
        return Versioned(claim, sequence)

    async def keep_pages(self, claim: Claim) -> None:
        """Pages age like claims, so they are written again for one that may now rest."""
        for start, stop in pairwise([0, *_page_ends(claim)]):
            await self._write_page(claim, start, stop)

    async def cutoff(self) -> Cutoff:
        cutoff, retention = await find_cutoff(self._stream, self._now())
        self.retention_s, self._since = astuple(retention)
        return cutoff

    async def outline(self, request_id: str) -> tuple[Stored, Outline] | None:
        stored = await self._stream.last(self._subjects.claim(request_id), BULK_BYTES)
        return (stored, _outline_of(stored)) if stored else None

    async def due_for_renewal(self, stored: Stored, outline: Outline, cutoff: Cutoff) -> AsyncIterator[Stored]:
        """Those of a claim's messages that the cutoff would take. A claim that is written again takes all its pages."""
        stale = stored.seq < cutoff.sequence
        if stale or cutoff.now - outline.paged_at > self.retention_s / 2:
            for key in outline.pages:
                page = await self._stream.last(self._subjects.claim(key), _PAGE_BYTES)
                if page and (stale or page.seq < cutoff.sequence):
                    yield page
        if stale:
            yield stored

    async def renew(self, stored: Stored) -> None:
        """Writes a claim or a page again as it is. Raises `Conflict` if someone has written it since."""
        await self._stream.append(stored.subject, stored.data, after=stored.seq)

    async def expire(self, cutoff: Cutoff, before: int) -> None:
        await purge_before(self._stream, cutoff, before)

    async def info(self) -> StreamInfo:
        return await self._stream.info()

    async def finished_among(self, sequences: range) -> list[tuple[int, int, Outline]]:
        """In order, the sequence of each, and its size with an estimate for its pages."""
        found: list[tuple[int, int, Outline]] = []

        async def note(stored: Stored) -> None:
            if (outline := _outline_of(stored)).state == "finished":
                page = self._page_bytes if outline.page_ends else PAGE_TOKENS * _TOKEN_BYTES
                found.append((stored.seq, len(stored.subject) + len(stored.data) + page * len(outline.pages), outline))

        await self._stream.scan(self._subjects.claim("*"), sequences, _PAGES_AT_ONCE, note, _PAGE_BYTES)
        return sorted(found, key=lambda each: each[0])

    async def visit_among(self, sequences: range, visit: Callable[[int, Claim, int], None]) -> None:
        """Gives `visit` each claim's sequence, the claim without its pages, and how many tokens are in those."""

        async def note(stored: Stored) -> None:
            with suppress(UnknownFormat):
                claim = unpack(stored.data, Claim)
                visit(stored.seq, claim, max(_page_ends(claim), default=0))

        await self._stream.scan(self._subjects.claim("*"), sequences, _PAGES_AT_ONCE, note, _PAGE_BYTES)

    async def outline_at(self, sequence: int) -> Outline | None:
        stored = await self._stream.at(sequence, _PAGE_BYTES)
        return _outline_of(stored) if stored else None

    async def remove(self, outline: Outline, revision: int, horizon: int) -> None:
        """Unless it has been written since `revision`. Pages after `horizon` stay, for a new use of the id."""
        subject = self._subjects.claim(outline.id)
        await self._stream.purge(subject, before=revision + 1)
        if outline.pages and await self._stream.last(subject, _PAGE_BYTES) is None:
            await self._stream.purge(f"{subject}.*", before=horizon + 1)

    @property
    def _page_bytes(self) -> int:
        return min(_PAGE_BYTES, self._bus.max_payload // 4)

    async def _append(self, key: str, data: bytes, revision: int | None = None) -> int:
        try:
            return await self._stream.append(self._subjects.claim(key), data, after=revision)
        except StoreFull:
            self.refusals += 1
            raise

    def _with_full_pages(self, output: Output, ends: list[int]) -> list[int]:
        """Adds the end of each further page that the output fills, in tokens or in bytes."""
        room, large = self._page_bytes, output.logprobs or output.vectors
        while True:
            start = ends[-1] if ends else 0
            sizes = accumulate(map(len, large[start : start + PAGE_TOKENS]))
            stop = start + next((count for count, size in enumerate(sizes, 1) if size >= room), PAGE_TOKENS)
            if stop > output.length:
                return ends
            ends.append(stop)

    async def _paged(self, claim: Claim, ends: list[int]) -> Claim:
        if self._now() - claim.paged_at > self.retention_s / 4:
            claim = replace(claim, pages=(), paged_at=self._now())
        spans = list(pairwise([0, *ends]))[len(claim.pages) :]
        keys = [await self._write_page(claim, start, stop) for start, stop in spans]
        uneven = claim.output.logprobs or claim.output.vectors
        return replace(claim, pages=(*claim.pages, *keys), page_ends=tuple(ends) if uneven else ())

    async def _write_page(self, claim: Claim, start: int, stop: int) -> str:
        page = pack(Page(FORMAT, claim.output.part(start, stop)))
        key = f"{claim.id}.{hashlib.sha256(page).hexdigest()[:24]}"
        await self._append(key, page)
        return key

    async def _with_pages(self, claim: Claim, known: Claim | None) -> Claim:
        shared = len(known.pages) if known and claim.pages[: len(known.pages)] == known.pages else 0
        whole = known.output.part(0, _page_ends(known)[-1]) if known and shared else Output()
        for index in range(shared, len(claim.pages), _PAGES_AT_ONCE):
            subjects = map(self._subjects.claim, claim.pages[index : index + _PAGES_AT_ONCE])
            size = _PAGE_BYTES if claim.page_ends else BULK_BYTES
            for stored in await asyncio.gather(*(self._stream.find(subject, size) for subject in subjects)):
                if stored is None:
                    ending = Ending.of(RequestError("not_resumable", "the stored output has expired"))
                    gone = replace(claim, output=Output(), pages=(), page_ends=(), sent=0)
                    return replace(gone, state="finished", ending=ending)
                whole.extend(unpack(stored.data, Page).output)
        whole.extend(claim.output)
        if not whole.splitter:  # A process of format 1 has stripped the later marks, so the answer is plain text.
            whole.marks.clear()
        return replace(claim, output=whole)


def _outline_of(stored: Stored) -> Outline:
    try:
        return msgspec.msgpack.decode(stored.data, type=Outline)
    except msgspec.DecodeError:
        return Outline()


def _page_ends(claim: Claim) -> list[int]:
    return list(claim.page_ends or range(PAGE_TOKENS, (len(claim.pages) + 1) * PAGE_TOKENS, PAGE_TOKENS))
