"""The few JetStream calls that the stores need. Reads go to the stream's leader, as direct gets can be stale."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from segue_fleet.nats.bus import Bus
from segue_schemas.errors import Conflict, SetupError, StoreFull, Unavailable

log = logging.getLogger(__name__)

_TIMEOUT_S = 2.0
_WARN_EVERY_S = 10.0
_SMALLEST_STORE_BYTES = 1 << 18
_SHORTEST_STRETCH = 16
OLDEST_FOR_REPLICAS = (2, 10, 26)
NS = 1_000_000_000


class Missing(Unavailable):
    """There is no such message, consumer or stream."""


_FAILURES: dict[int, type[Exception]] = {
    **dict.fromkeys((10071, 10164), Conflict),
    **dict.fromkeys((10014, 10037, 10043, 10057, 10059), Missing),
    **dict.fromkeys((10002, 10023, 10047, 10077), StoreFull),
}


class _Fault(Struct):
    err_code: int = 0
    description: str = ""


class Reply(Struct):
    error: _Fault | None = None


class Stored(Struct):
    subject: str
    seq: int
    time: str
    data: bytes = b""
    hdrs: bytes = b""

    @property
    def stored_ns(self) -> int:
        seconds, _, fraction = self.time.rstrip("Z").partition(".")
        return int(datetime.fromisoformat(f"{seconds}Z").timestamp()) * NS + int(fraction.ljust(9, "0"))


class _Ack(Reply):
    seq: int = 0


class _Got(Reply):
    message: Stored | None = None


class _State(Struct):
    subjects: dict[str, int] = {}
    messages: int = 0
    bytes: int = 0
    first_seq: int = 0
    last_seq: int = 0


class StreamInfo(Reply):
    created: str = ""
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    state: _State = msgspec.field(default_factory=_State)


_R = TypeVar("_R", bound=Reply)


def version_of(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.lstrip("v").partition("-")[0].split("."))


class Stream:
    def __init__(self, bus: Bus, name: str) -> None:
        self._bus = bus
        self._warned_at = float("-inf")
        self.name = name

    async def ensure(self, replicas: int, **config: object) -> StreamInfo:
        """Creates the stream if it is missing. One that exists keeps its settings."""
        try:
            info = await self.info()
        except Missing:
            self._check_replicas(replicas)
            config = {"name": self.name, "storage": "file", "num_replicas": replicas, **config}
            info = await (self._create_bounded if "max_bytes" in config else self._create)(config)
        self._check_replicas(info.config["num_replicas"])
        return info

    async def info(self, subjects: str = "") -> StreamInfo:
        return await self.api(f"STREAM.INFO.{self.name}", {"subjects_filter": subjects}, StreamInfo)

    async def append(
        self, subject: str, data: bytes, *, after: int | None = None, headers: dict[str, str] | None = None
    ) -> int:
        """Stores a message. With `after`, only if that is the subject's last sequence (0: it has none)."""
        if after is not None:
            headers = {"Nats-Expected-Last-Subject-Sequence": str(after)}
        return (await self._call(subject, data, _Ack, headers)).seq

    async def at(self, sequence: int) -> Stored | None:
        return await self._get({"seq": sequence})

    async def last(self, subject: str) -> Stored | None:
        return await self._get({"last_by_subj": subject})

    async def next(self, subject: str, sequence: int) -> Stored | None:
        """The subject's first message at or after `sequence`."""
        return await self._get({"seq": max(sequence, 1), "next_by_subj": subject})

    async def scan(
        self, subject: str, sequences: range, readers: int, visit: Callable[[Stored], Awaitable[None]]
    ) -> bool:
        """Visits the subject's messages among `sequences`. False if a reader ran out of messages before its end.

        Stretches are read side by side, with no consumer: creating one needs a cluster's meta leader, and a work queue
        allows no second one.
        """

        async def walk(sequence: int, stop: int) -> bool:
            while sequence < stop:
                if (stored := await self.next(subject, sequence)) is None:
                    return False
                if stored.seq < stop:
                    await visit(stored)
                sequence = stored.seq + 1
            return True

        length = max(_SHORTEST_STRETCH, -(-len(sequences) // readers))
        stretches = (walk(start, min(start + length, sequences.stop)) for start in sequences[::length])
        return all(await asyncio.gather(*stretches))

    async def delete(self, sequence: int) -> None:
        try:
            await self.api(f"STREAM.MSG.DELETE.{self.name}", {"seq": sequence, "no_erase": True}, Reply)
        except Missing:
            return

    async def purge(self, subject: str, *, before: int | None = None) -> None:
        if before is None or before >= 2:  # The server reads a lower sequence as "everything".
            await self.api(f"STREAM.PURGE.{self.name}", {"filter": subject, "seq": before or 0}, Reply)

    async def api(self, endpoint: str, body: object, kind: type[_R]) -> _R:
        return await self._call(f"$JS.API.{endpoint}", msgspec.json.encode(body) if body else b"", kind, None)

    async def _create(self, config: dict[str, Any]) -> StreamInfo:
        return await self.api(f"STREAM.CREATE.{self.name}", config, StreamInfo)

    async def _create_bounded(self, config: dict[str, Any]) -> StreamInfo:
        """Lowers `max_bytes` to at most a quarter of the store. Its size shows only in what the server will reserve."""
        reserved = 4 * config["max_bytes"]
        while True:
            try:
                await self._create(config | {"max_bytes": reserved})
                break
            except StoreFull:
                reserved //= 2
                if reserved < _SMALLEST_STORE_BYTES:
                    raise
        return await self.api(f"STREAM.UPDATE.{self.name}", config | {"max_bytes": reserved // 4}, StreamInfo)

    async def _get(self, query: dict[str, object]) -> Stored | None:
        try:
            return (await self.api(f"STREAM.MSG.GET.{self.name}", query, _Got)).message
        except Missing:
            return None

    async def _call(self, subject: str, data: bytes, kind: type[_R], headers: dict[str, str] | None) -> _R:
        try:
            message = await self._bus.request(subject, data, _TIMEOUT_S, headers)
        except Unavailable as error:
            raise Unavailable(f"JetStream ({self.name}): {error}") from None
        reply = msgspec.json.decode(message.data, type=kind)
        if reply.error is None:
            return reply
        # A cluster says "insufficient storage" under the same code as for a lack of servers.
        no_room = "insufficient storage" in reply.error.description
        failure = StoreFull if no_room else _FAILURES.get(reply.error.err_code, Unavailable)
        if failure is StoreFull and kind is _Ack and time.monotonic() - self._warned_at > _WARN_EVERY_S:
            self._warned_at = time.monotonic()
            log.warning("the stream %s has no room: %s", self.name, reply.error.description)
        raise failure(f"JetStream ({self.name}): {reply.error.description}")

    def _check_replicas(self, replicas: int) -> None:
        version = self._bus.server_version
        if replicas > 1 and version_of(version) < OLDEST_FOR_REPLICAS:
            raise SetupError(
                f"nats-server {version} does not enforce conditional writes on replicated streams, "
                "so streams could be corrupted: a cluster needs 2.10.26 or later"
            )
