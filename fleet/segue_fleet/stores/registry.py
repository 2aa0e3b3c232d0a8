"""The fleet's pools, routes and workers. A pool stays listed with no workers; a dead worker until it is rescued."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.jetstream import Stored, Stream
from segue_fleet.routing import MAX_NAME_CHARS, check_tasks
from segue_fleet.tasks import persist
from segue_schemas.errors import SetupError, UnknownFormat
from segue_schemas.records import FORMAT, Keyring, PoolInfo, Record, Roster, WorkerInfo, pack, unpack
from segue_schemas.routes import NO_ROUTES, Routes
from segue_schemas.subjects import Subjects, subject_token

log = logging.getLogger(__name__)

_CHANGE_S = 10.0
_HEADER_BYTES = 256
_SIZE = 16 << 20
_R = TypeVar("_R", bound=Record)


class Registry:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus = bus
        self._subjects = subjects
        self._stream = Stream(bus, subjects.stream("fleet"))
        self._warned = False
        self._known: dict[str, WorkerInfo | None] = {}
        self._listing, self._reading_routes = asyncio.Lock(), asyncio.Lock()
        self.routes = NO_ROUTES
        """As `read_routes` last found them."""

    async def ensure(self, replicas: int | None) -> None:
        await self._stream.ensure(replicas, _SIZE, subjects=[self._subjects.fleet(">")], max_msgs_per_subject=1)

    async def add_pool(self, pool: PoolInfo) -> None:
        if not 0 < len(pool.name) <= MAX_NAME_CHARS:
            raise SetupError(f"a model's name needs 1 to {MAX_NAME_CHARS} characters: set --served-model-name")
        subject = self._pool(pool.name)
        stored = await self._stream.last(subject)
        if stored:
            if (known := self._open(stored, PoolInfo)) is None:
                return
            if known.name != pool.name:
                raise SetupError(f"the model names {pool.name!r} and {known.name!r} would share one queue: rename one")
            pool = replace(pool, created=known.created, unknown=known.unknown)
            if pool == known or not pool.vocab_size:
                return
        await self._stream.append(subject, pack(pool), after=stored.seq if stored else 0)
        self._announce()

    async def remove_pool(self, name: str) -> None:
        await self._stream.purge(self._pool(name))
        self._announce()

    async def pools(self) -> list[PoolInfo]:
        return await self._all("model", PoolInfo)

    async def read_routes(self) -> None:
        async with self._reading_routes:  # Or an earlier answer could replace a later one.
            stored = await self._stream.last(self._subjects.fleet("routes"))
            if (routes := self._open(stored, Routes) if stored else NO_ROUTES) and routes != self.routes:
                self.routes = routes

    async def change_routes(self, change: Callable[[Routes, set[str]], Routes]) -> None:
        """`change` gets the table and the names of the pools. It is called again if another process was quicker."""
        subject = self._subjects.fleet("routes")

        async def attempt() -> None:
            stored = await self._stream.last(subject)
            if (table := self._open(stored, Routes) if stored else NO_ROUTES) is None:
                raise SetupError("a later release has set the fleet's routes: use that release to change them")
            pools = await self.pools()
            if (changed := change(table, {each.name for each in pools})) != table:
                check_tasks(table, changed, pools)
                if len(data := pack(changed)) > self._bus.max_payload - _HEADER_BYTES:
                    raise SetupError("NATS's `max_payload` is too small for so many names: raise it")
                await self._stream.append(subject, data, after=stored.seq if stored else 0)
                self._announce()

        await persist(attempt, within_s=_CHANGE_S)
        await self.read_routes()

    async def roster(self) -> tuple[Roster, int]:
        """With its revision."""
        stored = await self._stream.last(self._subjects.fleet("tenants"))
        return (stored and self._open(stored, Roster)) or Roster(FORMAT), stored.seq if stored else 0

    async def set_roster(self, roster: Roster, revision: int) -> None:
        await self._stream.append(self._subjects.fleet("tenants"), pack(roster), after=revision)
        self._announce()

    async def keyring(self) -> tuple[Keyring, int]:
        """With its revision."""
        stored = await self._stream.last(self._subjects.fleet("keys"))
        return unpack(stored.data, Keyring) if stored else Keyring(FORMAT), stored.seq if stored else 0

    async def set_keyring(self, keyring: Keyring, revision: int) -> None:
        if len(data := pack(keyring)) > self._bus.max_payload:
            raise SetupError("NATS's `max_payload` is too small for so many named keys: raise it")
        await self._stream.append(self._subjects.fleet("keys"), data, after=revision)

    async def add_worker(self, worker: WorkerInfo) -> None:
        await self._stream.append(self._subjects.fleet(f"worker.{worker.id}"), pack(worker))
        self._announce()

    async def remove_worker(self, worker: str) -> None:
        await self._stream.purge(self._subjects.fleet(f"worker.{worker}"))
        self._announce()

    async def worker_ids(self) -> list[str]:
        return [subject.rpartition(".")[2] for subject in await self._listed("worker")]

    async def workers(self) -> list[WorkerInfo]:
        """A worker's record never changes, so each is read once."""
        async with self._listing:
            listed, known = await self._listed("worker"), self._known
            for subject in listed:
                if subject not in known and (stored := await self._stream.last(subject)):
                    known[subject] = self._open(stored, WorkerInfo)
            self._known = {subject: known[subject] for subject in listed if subject in known}
            return [each for each in self._known.values() if each]

    def _pool(self, name: str) -> str:
        return self._subjects.fleet(f"model.{subject_token(name)}")

    def _announce(self) -> None:
        self._bus.publish(self._subjects.membership, b"")

    async def _listed(self, kind: str) -> list[str]:
        return sorted((await self._stream.info(self._subjects.fleet(f"{kind}.*"))).state.subjects)

    async def _all(self, kind: str, record: type[_R]) -> list[_R]:
        stored = [await self._stream.last(subject) for subject in await self._listed(kind)]
        return [opened for each in stored if each and (opened := self._open(each, record))]

    def _open(self, stored: Stored, record: type[_R]) -> _R | None:
        """A record from a later release is left alone."""
        try:
            return unpack(stored.data, record)
        except UnknownFormat as error:
            log.log(logging.DEBUG if self._warned else logging.WARNING, "ignoring %s: %s", stored.subject, error)
            self._warned = True
            return None
