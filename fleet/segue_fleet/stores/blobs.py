"""The blob store: large requests, stored responses, files and batches, each with an owner, a size and an expiry.

A blob's bytes are chunks in its store's stream. Beside them it has one entry, an empty message whose subject says whose
the blob is, how large, and when it is due to be looked at. So a single listing gives what a tenant holds, or what the
sweep must do. A blob that is still being written is due when its writer's lease runs out.

Nothing is evicted. A write that the quota does not allow is refused to its caller.
"""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal, NamedTuple

from segue_fleet.broker import Broker
from segue_fleet.nats.jetstream import Stream
from segue_fleet.quota import Room, Tally
from segue_fleet.stores.objects import Chunks, Layout, Objects, in_groups
from segue_fleet.tasks import Tasks, complain, in_turns, persist
from segue_schemas.callers import Owner
from segue_schemas.errors import NoRoom, Unavailable
from segue_schemas.tenants import DEFAULT_NAME

Store = Literal["bodies", "responses", "files"]

_OVERHEAD_BYTES = 512
"""What NATS adds to a small blob, with its entry and its record."""
_LARGE_BYTES = 256 << 10
_LONGEST_LEASE_S = 90.0
_PATIENCE_S = 10.0
_QUICK_ENTRIES, _ENTRIES_A_SECOND = 1000, 5000
"""A tenant with more entries than the first is counted in the background, and at that pace."""
_NOBODY = "~"
_REMEDIES = {
    "bodies": "try again when its other large requests have ended",
    "responses": "delete some, or send `store: false`",
    "files": "delete some",
}


class Entry(NamedTuple):
    owner: Owner
    key: str
    """One token of a subject, which no other blob of its store has."""
    size: int
    due_at: int = 0
    """0 for a blob that stays until it is deleted, or as old as `--storage-days`."""

    @property
    def name(self) -> str:
        owner = f"{self.owner.tenant or _NOBODY}.{self.owner.caller or _NOBODY}"
        return f"{owner}.{'due' if self.due_at else 'kept'}.{self.key}.{self.size}.{self.due_at}"

    @classmethod
    def named(cls, name: str) -> "Entry":
        tenant, caller, _, key, size, due_at = ("" if token == _NOBODY else token for token in name.split("."))
        return cls(Owner(caller, tenant), key, int(size), int(due_at))


class Blobs:
    def __init__(self, broker: Broker, callers: Callable[[], int] = lambda: 2) -> None:
        """Each of the `callers` has a share of every store."""
        self._broker = broker
        self._callers = callers
        subjects = broker.subjects
        self.chunks: dict[Store, Objects] = {
            "bodies": broker.bodies.objects,
            "responses": self._objects("responses", 4 << 30),
            "files": self._objects("files", 8 << 30, subjects.batch_result(">")),
        }
        self._entries = {store: each.under(subjects.room(store)) for store, each in self.chunks.items()}
        self._capacity: dict[Store, int] = {}
        self._used = {store: Tally(partial(self._measure, store), broker.clock) for store in self.chunks}
        self._held: dict[str, Tally[tuple[Store, str] | None]] = {}
        """For each tenant, by store and caller. The key None has the sum."""
        self._rest_until: dict[str, float] = {}
        self._counting = Tasks(lambda name, error: complain(f"{name} failed: {error}"))

    @property
    def lease_s(self) -> float:
        return min(_LONGEST_LEASE_S, max(self._broker.claims.retention_s or math.inf, 10.0))

    def blob(self, store: Store, owner: Owner, key: str, size: int = 0) -> "Blob":
        """For writing. `size` is what it has already."""
        return Blob(self, store, Entry(owner, key, size), self._broker.now)

    async def write_body(self, owner: Owner, key: str, chunks: Chunks, size: int) -> None:
        """With no `chunks` it is there already. A body needs no lease, as the sweep goes through all of them."""
        blob = self.blob("bodies", owner, key)
        try:
            await (blob.write(chunks, size) if chunks else blob.charge(size))
        except NoRoom:
            await self._broker.bodies.discard(key)
            raise

    async def entries(self, store: Store, pattern: str = ">") -> AsyncIterator[Entry]:
        async for page in self._entries[store].pages(pattern):
            async for name in in_turns(page, _QUICK_ENTRIES):
                yield Entry.named(name)

    async def due(self, store: Store) -> list[Entry]:
        """A writer that has died between two writes leaves a blob two entries, of which the later counts."""
        latest: dict[str, Entry] = {}
        async for entry in self.entries(store, "*.*.due.>"):
            latest[entry.key] = max(entry, latest.get(entry.key, entry), key=lambda each: each.due_at)
        return [each for each in latest.values() if each.due_at <= self._broker.now()]

    async def record(self, store: Store, entry: Entry, *, replacing: bool = True) -> None:
        sequence = await self._entries[store].put(entry.name, b"")
        if replacing:
            await self._entries[store].remove(f"*.*.*.{entry.key}.>", sequence)

    async def doom(self, store: Store, key: str) -> None:
        """Call it before a blob's chunks are removed. If this process dies meanwhile, the sweep removes the rest."""
        async for entry in self.entries(store, f"*.*.kept.{key}.>"):
            with suppress(NoRoom):  # A stream that is full takes no entry, and must be freed all the same.
                await self.record(store, entry._replace(due_at=int(self._broker.now() + self.lease_s)))

    async def forget(self, store: Store, key: str) -> None:
        """For a blob whose chunks have been removed."""
        await self._entries[store].remove(f"*.*.*.{key}.>")

    async def check(self, store: Store, owner: Owner, size: int, spare: int = 0) -> None:
        """Raises `NoRoom` unless the owner may store so much more, and `spare` bytes after that.

        The answer holds until the caller next waits.
        """
        tenant, used, amount = self._broker.tenants.get(owner.tenant), self._used[store], size + spare
        await persist(used.recount, within_s=_PATIENCE_S)
        room, most = Room(self._capacity[store], self._callers()), tenant.max_storage if tenant else None
        if most is None and room.lends(used[None] + amount):
            return
        held = await self._counted(owner.tenant)
        if most is not None and held[None] + amount > most:
            cause = f"the tenant {owner.tenant or DEFAULT_NAME!r} has {held[None]} of its `max_storage` of {most} bytes"
            raise _refusal(store, amount, cause, hopeless=amount > most)
        if not room.allows(used[None] + amount, (own := held[store, owner.caller]) + amount):
            cause = f"this caller has {own} bytes of {store}, and the rest is taken or kept for others"
            raise _refusal(store, amount, cause, hopeless=not room.lends(amount))

    @contextmanager
    def adding(self, store: Store, owner: Owner, size: int) -> Iterator[None]:
        with (
            self._used[store].adding(size, None),
            self._held_by(owner.tenant).adding(size, None, (store, owner.caller)),
        ):
            yield

    def _objects(self, store: Store, max_bytes: int, *other_subjects: str) -> Objects:
        bus, subjects, options = self._broker.bus, self._broker.subjects, self._broker.options
        prefix, age_s = subjects.stored(store, ""), options.storage_days * 86400
        layout = Layout([f"{prefix}>", *other_subjects], max_bytes, options.replicas, age_s)
        return Objects(bus, Stream(bus, subjects.stream(store)), prefix, layout)

    async def _measure(self, store: Store) -> Counter[None]:
        """A sixteenth of each stream is left for entries and records, so that work can always end and be deleted."""
        info = await self.chunks[store].info()
        self._capacity[store] = info.config["max_bytes"] * 15 // 16 if info.config["max_bytes"] > 0 else 1 << 62
        return Counter({None: info.state.bytes})

    def _held_by(self, tenant: str) -> Tally[tuple[Store, str] | None]:
        if tenant not in self._held:
            self._held[tenant] = Tally(partial(self._count, tenant), self._broker.clock)
        return self._held[tenant]

    async def _counted(self, tenant: str) -> Tally[tuple[Store, str] | None]:
        held = self._held_by(tenant)
        if tenant not in self._rest_until:
            await held.recount()
        elif self._rest_until[tenant] <= self._broker.clock():
            self._rest_until[tenant] = self._broker.clock() + _PATIENCE_S
            self._counting.spawn(held.recount(), "counting what a tenant has stored")
        return held

    async def _count(self, tenant: str) -> Counter[tuple[Store, str] | None]:
        held, count = Counter[tuple[Store, str] | None](), 0
        for store in self._entries:
            large = Counter[str]()  # A growing blob has two entries for a moment.
            async for entry in self.entries(store, f"{tenant or _NOBODY}.>"):
                held[store, entry.owner.caller] += max(0, entry.size + _OVERHEAD_BYTES - large[entry.key])
                if entry.size > _LARGE_BYTES:
                    large[entry.key] = max(large[entry.key], entry.size)
                count += 1
        self._rest_until.pop(tenant, None)
        if count > _QUICK_ENTRIES:
            self._rest_until[tenant] = self._broker.clock() + count / _ENTRIES_A_SECOND
        held[None] = held.total()
        return held


class Blob:
    """One blob, as it is written. Each step is checked against the quota, and recorded before its bytes are stored."""

    def __init__(self, blobs: Blobs, store: Store, entry: Entry, now: Callable[[], float]) -> None:
        self._blobs = blobs
        self._store: Store = store
        self._entry = entry
        self._now = now
        self._recorded = entry if entry.size else None
        self.key = entry.key

    async def lease(self) -> None:
        """Makes the blob one that is swept away if its writer dies before `keep`. Call it at least once a minute."""
        now, lease_s, due_at = self._now(), self._blobs.lease_s, self._entry.due_at
        if 0 < due_at < now + 1:
            raise Unavailable("the write has stalled for too long: send it again")
        if due_at - now < lease_s * 5 / 6:
            self._entry = self._entry._replace(due_at=int(now + lease_s))
            if self._recorded:
                await self._record()

    async def write(self, chunks: Chunks, size: int, spare: int = 0) -> None:
        """`size` is that of all the chunks. Other routers write too, so each group is checked again."""
        for group in in_groups(chunks):
            if self._entry.due_at:
                await self.lease()
            await self.charge(step := sum(len(data) for _, data in group), (size := size - step) + spare, group)

    async def charge(self, size: int, spare: int = 0, chunks: Chunks = ()) -> None:
        """Adds to the blob's size. Its entry may lag by a sixteenth, as replacing one costs NATS a purge."""
        blobs, store, owner = self._blobs, self._store, self._entry.owner
        recorded = self._recorded.size if self._recorded else -_OVERHEAD_BYTES
        await blobs.check(store, owner, size, max(0, spare) + self._entry.size - recorded)
        with blobs.adding(store, owner, size):
            self._entry = self._entry._replace(size=self._entry.size + size)
            if not self._recorded or self._entry.size > recorded * 17 // 16:
                await self._record()
            await blobs.chunks[store].write(chunks)

    def rewind(self, size: int) -> None:
        """The next chunks take the place of any after so many bytes."""
        self._entry = self._entry._replace(size=size)

    async def keep(self, expires_at: int = 0) -> None:
        """Call it once the blob can be found. With `expires_at`, the sweep looks at it then."""
        self._entry = self._entry._replace(due_at=expires_at)
        if self._entry != self._recorded:
            await self._record()

    async def _record(self) -> None:
        await self._blobs.record(self._store, entry := self._entry, replacing=self._recorded is not None)
        self._recorded = entry


def _refusal(store: Store, size: int, cause: str, *, hopeless: bool) -> NoRoom:
    """Only large requests give their room back by themselves."""
    remedy = "it is too large to store" if hopeless else _REMEDIES[store]
    error = NoRoom(
        "overloaded" if store == "bodies" and not hopeless else "too_large",
        f"no room for {size} more bytes: {cause}: {remedy}",
    )
    error.size = size
    return error
