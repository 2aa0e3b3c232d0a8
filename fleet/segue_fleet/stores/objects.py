"""A stream that keeps one message for each key. It is created at its first write."""

import asyncio
from collections.abc import Sequence

from segue_fleet.broker import Broker
from segue_fleet.nats.bus import BULK_BYTES
from segue_fleet.nats.jetstream import NS, Missing, Stored, Stream
from segue_fleet.operations import PATIENCE_S
from segue_fleet.tasks import persist
from segue_schemas.errors import OverLimit, RequestError, StoreFull, Unavailable

READS_AT_ONCE = 8
_CHUNK_BYTES = 256 << 10
_DAY_S = 86400


class Objects:
    """Each call is retried for `PATIENCE_S`, and then raises `Unavailable`."""

    def __init__(self, broker: Broker, name: str, max_bytes: int, discard: str, *other_subjects: str) -> None:
        self._broker = broker
        self._name = name
        self._prefix = broker.subjects.stored(name, "")
        self._config = {"subjects": [f"{self._prefix}>", *other_subjects], "max_bytes": max_bytes, "discard": discard}
        self._creating = asyncio.Lock()
        self._exists = False
        self.stream = Stream(broker.bus, broker.subjects.stream(name))

    @property
    def chunk_bytes(self) -> int:
        return min(_CHUNK_BYTES, self._broker.bus.max_payload // 2)

    async def put(self, key: str, data: bytes, *, after: int | None = None) -> int:
        """With `after`, only if that is the key's revision (0: it has none). Else it raises `Conflict`."""

        async def attempt() -> int:
            try:
                await self.ensure()
                return await self.stream.append(self._prefix + key, data, after=after)
            except StoreFull:
                raise RequestError("overloaded", f"the store for {self._name} is full: delete some") from None
            except OverLimit as error:
                raise RequestError("unavailable", str(error)) from None
            except Unavailable:
                self._exists = False
                raise

        return await persist(attempt, within_s=PATIENCE_S, on=(Unavailable,))

    async def get(self, key: str, size: int = BULK_BYTES) -> Stored | None:
        return await self.last(self._prefix + key, size)

    async def last(self, subject: str, size: int = BULK_BYTES) -> Stored | None:
        return await persist(lambda: self.stream.last(subject, size), within_s=PATIENCE_S)

    async def get_all(self, keys: Sequence[str]) -> list[Stored | None]:
        found: list[Stored | None] = []
        for start in range(0, len(keys), READS_AT_ONCE):
            found += await asyncio.gather(
                *(self.get(key, self.chunk_bytes) for key in keys[start : start + READS_AT_ONCE])
            )
        return found

    async def keys(self, pattern: str) -> list[str]:
        async def attempt() -> list[str]:
            try:
                subjects = (await self.stream.info(self._prefix + pattern)).state.subjects
            except Missing:
                return []
            return sorted(subject.removeprefix(self._prefix) for subject in subjects)

        return await persist(attempt, within_s=PATIENCE_S)

    async def remove(self, pattern: str) -> None:
        await self.purge(self._prefix + pattern)

    async def purge(self, subject: str, before: int | None = None) -> None:
        async def attempt() -> None:
            try:
                await self.stream.purge(subject, before=before)
            except Missing:
                return

        await persist(attempt, within_s=PATIENCE_S)

    async def ensure(self) -> None:
        async with self._creating:
            if not self._exists:
                replicas = self._broker.options.replicas
                max_age = int(self._broker.options.storage_days * _DAY_S * NS)
                await self.stream.ensure(replicas, 0, max_msgs_per_subject=1, max_age=max_age, **self._config)
                self._exists = True
