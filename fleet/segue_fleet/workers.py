"""Calls to one worker, over core NATS."""

import asyncio
from typing import TypeVar

import msgspec

from segue_fleet.nats.bus import BULK_BYTES, Bus
from segue_fleet.stores.bodies import Bodies, Write
from segue_fleet.tasks import off_loop
from segue_schemas.calls import (
    Answer,
    Call,
    CheckAdapter,
    CheckedAdapter,
    Describe,
    Detokenize,
    Stored,
    Tokenize,
    Tokenized,
    WorkerStatus,
)
from segue_schemas.errors import Unavailable
from segue_schemas.records import WorkerInfo, pack
from segue_schemas.subjects import Subjects

_TOKENIZE_S = 30.0
_CHECK_ADAPTER_S = 660.0
"""The worker may have to download it."""
_T = TypeVar("_T")


class Workers:
    """Calls to workers by id. Each raises `Unavailable` if there is no answer."""

    def __init__(self, bus: Bus, subjects: Subjects, bodies: Bodies) -> None:
        self._bodies = bodies
        self._bus = bus
        self._subjects = subjects

    async def ping(self, worker: str, timeout_s: float) -> None:
        await self._bus.request(self._subjects.worker(worker), b"", timeout_s)

    async def ask(self, worker: str, call: Call, timeout_s: float = 1.0, size: int = 0) -> Answer:
        """`size` is that of the answer, if it may be bulk."""
        return await self._call(self._subjects.worker(worker), pack(call), timeout_s, Answer, size)

    async def describe(self, info: WorkerInfo, moves_after: int | None = None) -> WorkerStatus:
        try:
            return await self._call(self._subjects.worker(info.id), pack(Describe(moves_after)), 1.0, WorkerStatus)
        except Unavailable:
            return WorkerStatus(info, "silent")

    async def check_adapter(self, worker: str, call: CheckAdapter) -> CheckedAdapter:
        return await self._call(self._subjects.worker(worker), pack(call), _CHECK_ADAPTER_S, CheckedAdapter)

    async def ask_tokenizer(self, pool: str, call: Tokenize | Detokenize, write: Write) -> Tokenized:
        """Any worker of the pool answers."""
        data = await asyncio.to_thread(pack, call)
        stored = [await self._bodies.put(data, write)] if len(data) > self._bus.max_payload else []
        try:
            data = pack(Stored(*stored)) if stored else data
            answer = await self._call(self._subjects.tokenizer(pool), data, _TOKENIZE_S, Tokenized, BULK_BYTES)
            if answer.stored is None:
                return answer
            stored.append(answer.stored)
            return await off_loop(answer.stored.size, _read, await self._bodies.get(answer.stored), Tokenized)
        finally:
            for body in stored:
                await self._bodies.discard(body.key)

    def tell(self, worker: str, call: Call) -> None:
        self._bus.publish(self._subjects.worker(worker), pack(call))

    async def _call(self, subject: str, data: bytes, timeout_s: float, kind: type[_T], size: int = 0) -> _T:
        bus = self._bus
        reply = bus.request_bulk(subject, data, timeout_s, size) if size else bus.request(subject, data, timeout_s)
        return _read((await reply).data, kind)


def _read(data: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise Unavailable(f"this release cannot read the answer: {error}") from None
