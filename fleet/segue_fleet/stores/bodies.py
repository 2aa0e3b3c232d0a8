"""The store for large requests. It needs only public subjects to write, so a client uses it too."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from segue_fleet.nats.bus import Bus
from segue_fleet.nats.jetstream import Missing, Stream
from segue_fleet.tasks import off_loop, persist
from segue_schemas.bodies import Body, check_request_size, checksum
from segue_schemas.errors import RequestError, StoreFull, Unavailable
from segue_schemas.records import FORMAT, Readers, pack, unpack
from segue_schemas.subjects import Subjects

_MAX_BYTES = 4 << 30
_PIECE_BYTES = 256 << 10
_PIECES_AT_ONCE = 8
_PATIENCE_S = 10.0
_READERS = "readers"


class Bodies:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus = bus
        self._subjects = subjects
        self._stream = Stream(bus, subjects.stream("bodies"))
        self.lacking = ""
        """Why the stream cannot be created, if that is known."""

    async def ensure(self, replicas: int | None) -> None:
        limits = {"max_bytes": _MAX_BYTES, "discard": "new", "max_msgs_per_subject": 1}
        await self._stream.ensure(replicas, 0, subjects=[self._subjects.body("*.*")], **limits)

    async def put(self, data: bytes) -> Body:
        check_request_size(len(data))
        if self.lacking:
            raise RequestError("too_large", f"the request does not fit one NATS message, and {self.lacking}")
        step = min(_PIECE_BYTES, self._bus.max_payload)
        body = Body(secrets.token_hex(16), len(data), step, await off_loop(len(data), checksum, data))
        for starts in _in_groups(body):
            await asyncio.gather(*(self._write(body.key, str(at), data[at : at + step]) for at in starts))
        return body

    async def keep_for(self, body: Body, request_ids: Sequence[str]) -> None:
        """Call it before any of them is queued."""
        await self._write(body.key, _READERS, pack(Readers(FORMAT, tuple(request_ids))))

    async def get(self, body: Body) -> bytes:
        """Raises `RequestError` if it is gone or has been changed, and `Unavailable`."""
        pieces: list[bytes] = []
        for starts in _in_groups(body):
            reads = (partial(self._stream.last, self._subject(body.key, at), body.piece_bytes) for at in starts)
            found = await asyncio.gather(*(persist(read, within_s=_PATIENCE_S) for read in reads))
            pieces += (each.data[: body.piece_bytes] for each in found if each)
            if None in found:
                break
        data = await off_loop(body.size, b"".join, pieces)
        if await off_loop(body.size, checksum, data) != body.sha256:
            raise RequestError("not_resumable", "the request's stored body is gone, or has been changed")
        return data

    async def readers(self, key: str) -> tuple[str, ...]:
        stored = await self._stream.last(self._subject(key, _READERS))
        return unpack(stored.data, Readers).ids if stored else ()

    async def sizes(self) -> dict[str, int]:
        """For each key, how many messages it has."""
        counts: dict[str, int] = {}
        with suppress(Missing):
            for subject in (await self._stream.info(self._subject("*", "*"))).state.subjects:
                key = subject.rsplit(".", 2)[1]
                counts[key] = counts.get(key, 0) + 1
        return counts

    async def remove(self, key: str) -> None:
        await self._stream.purge(self._subject(key, "*"))

    async def discard(self, body: Body) -> None:
        """If this fails, a router collects it later."""
        with suppress(Unavailable):
            await self.remove(body.key)

    async def _write(self, key: str, name: str, data: bytes) -> None:
        async def attempt() -> None:
            try:
                await self._stream.append(self._subject(key, name), data)
            except StoreFull as error:
                raise RequestError("overloaded", f"the broker has no room for a large request: {error}") from None

        await persist(attempt, within_s=_PATIENCE_S)

    def _subject(self, key: str, name: object) -> str:
        return self._subjects.body(f"{key}.{name}")


def _in_groups(body: Body) -> list[range]:
    return [body.starts[first : first + _PIECES_AT_ONCE] for first in range(0, len(body.starts), _PIECES_AT_ONCE)]
