"""Finds a request's message in the queue by its id, however deep it lies.

NATS cannot search a stream by content, so a process reads each message once and remembers its sequence. It reads only
when asked to, and the newest first, as callers ask after what they have just sent.
"""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.jetstream import Missing
from segue_fleet.stores.queue import Queue
from segue_fleet.stores.registry import Registry
from segue_fleet.tasks import in_turns, off_loop
from segue_fleet.work import Work, address_of, read_work
from segue_schemas.envelope import Delivery
from segue_schemas.errors import RequestError, Unavailable, UnknownFormat
from segue_schemas.subjects import Subjects
from segue_schemas.tenants import Tenants

MAX_IDS = 500_000
_MESSAGES_A_CHUNK = 1024
_READERS = 32
_BYTES_IN_FLIGHT = 32 << 20
"""Half of what a server lets wait for one connection before it hangs up."""
_SPARE_IDS = 10_000
_IDS_A_TURN = 8192
_SEARCH_S = 5.0


class QueueIndex:
    def __init__(self, queue: Queue, subjects: Subjects, bus: Bus, tenants: Tenants, registry: Registry) -> None:
        self._registry = registry
        self._tenants = tenants
        self._queue = queue
        self._subjects = subjects
        self._bus = bus
        self._sequences: dict[str, tuple[int, int]] = {}
        """By id, the first and the last of its messages."""
        self._unread: list[range] = []
        self._created = ""
        self._end = 0
        self._chunk = self._readers = 1
        self._turn = asyncio.Lock()
        self.on_read: Callable[[str, Delivery, Work | Exception], None] = lambda *_: None
        """Called with each message's id, and its request or what is wrong with it."""

    def __contains__(self, request_id: str) -> bool:
        """Whether a message of this id has been seen. It may have left the queue since."""
        return request_id in self._sequences

    def ids(self) -> list[str]:
        return list(self._sequences)

    async def catch_up(self) -> None:
        await self._extend()
        while self._unread and len(self._sequences) < MAX_IDS:
            await self._read_chunk()

    async def find(self, request_id: str, sequence: int = 0) -> Delivery | None:
        """The request's message. With a `sequence` it looks nowhere else."""
        if sequence:
            return await self._queue.read(sequence, request_id)
        if delivery := await self.find_seen(request_id):
            return delivery
        await self._extend()
        horizon, give_up_at = self._end, asyncio.get_running_loop().time() + _SEARCH_S
        while not (delivery := await self.find_seen(request_id)):
            if not self._unread or self._unread[0].start > horizon:
                return None
            if len(self._sequences) >= MAX_IDS or asyncio.get_running_loop().time() > give_up_at:
                raise Unavailable("the queue is too long to search just now")
            await self._read_chunk(unless=request_id)
        return delivery

    async def find_seen(self, request_id: str) -> Delivery | None:
        while seen := self._sequences.get(request_id):
            for sequence in dict.fromkeys(seen):
                if delivery := await self._queue.read(sequence, request_id):
                    return delivery
            if self._sequences.get(request_id) == seen:
                del self._sequences[request_id]
        return None

    async def work_in(self, delivery: Delivery) -> Work | None:
        work = await self.parse(await self.with_count(delivery))
        return work if isinstance(work, Work) else None

    async def with_count(self, delivery: Delivery) -> Delivery:
        """A message that was found, with a delivery count that `rules.may_begin` can go by."""
        try:
            delivered = (await self._queue.depth(delivery.pool, delivery.lane, delivery.tenant)).delivered
        except Missing:  # No worker has served the lane yet.
            delivered = 0
        return replace(delivery, count=2 if delivery.sequence <= delivered else 0)

    async def parse(self, delivery: Delivery) -> Work | RequestError | UnknownFormat:
        try:
            setting = self._subjects, self._bus.max_payload, self._tenants, self._registry.routes
            return await off_loop(len(delivery.data), read_work, delivery, *setting)
        except (RequestError, UnknownFormat) as error:
            return error

    async def _extend(self) -> None:
        info = await self._queue.info()
        if not info.has_quorum:  # Any replica answers during an election, and it may lack the newest messages.
            raise Unavailable("the queue has no leader just now")
        state = info.state
        async with self._turn:
            if len(self._sequences) > min(2 * state.messages + _SPARE_IDS, MAX_IDS - 1):
                await self._forget_before(state.first_seq)
            if info.created != self._created or len(self._sequences) > 2 * state.messages + _SPARE_IDS:
                self._sequences, self._unread, self._created, self._end = {}, [], info.created, 0
            fresh = range(max(self._end + 1, state.first_seq, 1), state.last_seq + 1)
            self._unread = [each for each in (*self._unread, fresh) if each and each.stop > state.first_seq]
            self._end = max(self._end, state.last_seq)
            self._chunk = _MESSAGES_A_CHUNK * max(1, (state.last_seq - state.first_seq) // max(1, state.messages))
            small = state.bytes <= _BYTES_IN_FLIGHT
            self._readers = _READERS if small else max(1, min(_READERS, _BYTES_IN_FLIGHT // self._bus.max_payload))

    async def _forget_before(self, first: int) -> None:
        async for request_id in in_turns(self.ids(), _IDS_A_TURN):
            if self._sequences.get(request_id, (first, first))[1] < first:
                del self._sequences[request_id]

    async def _read_chunk(self, unless: str = "") -> None:
        async with self._turn:
            if self._unread and unless not in self._sequences:
                newest = self._unread[-1]
                await self._queue.scan(newest[-self._chunk :], self._readers, self._note)
                self._unread[-1:] = [rest] if (rest := newest[: -self._chunk]) else []

    async def _note(self, delivery: Delivery) -> None:
        work, sequence = await self.parse(delivery), delivery.sequence
        request_id = work.id if isinstance(work, Work) else address_of(delivery).id or delivery.default_id
        first, last = self._sequences.get(request_id, (sequence, sequence))
        self._sequences[request_id] = min(first, sequence), max(last, sequence)
        self.on_read(request_id, delivery, work)
