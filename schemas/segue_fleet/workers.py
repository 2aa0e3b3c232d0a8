"""Calls to one worker, over core NATS."""

from typing import TypeVar

import msgspec

from segue_fleet.nats.bus import Bus
from segue_schemas.calls import Answer, Call, Describe, Detokenize, Tokenize, Tokenized, WorkerStatus
from segue_schemas.envelope import check_size
from segue_schemas.errors import Unavailable
from segue_schemas.records import WorkerInfo, pack
from segue_schemas.subjects import Subjects

_TOKENIZE_S = 30.0
_T = TypeVar("_T")


class Workers:
    """Calls to workers by id. Each raises `Unavailable` if there is no answer."""

    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus = bus
        self._subjects = subjects

    async def ping(self, worker: str, timeout_s: float) -> None:
        await self._bus.request(self._subjects.worker(worker), b"", timeout_s)

    async def ask(self, worker: str, call: Call, timeout_s: float = 1.0) -> Answer:
        return await self._call(self._subjects.worker(worker), pack(call), timeout_s, Answer)

    async def describe(self, info: WorkerInfo) -> WorkerStatus:
        try:
            return await self._call(self._subjects.worker(info.id), pack(Describe()), 1.0, WorkerStatus)
        except Unavailable:
            return WorkerStatus(info, "silent")

    async def ask_tokenizer(self, model: str, call: Tokenize | Detokenize) -> Tokenized:
        """Any worker of the model answers."""
        data = pack(call)
        check_size(len(data), self._bus.max_payload)
        return await self._call(self._subjects.tokenizer(model), data, _TOKENIZE_S, Tokenized)

    def tell(self, worker: str, call: Call) -> None:
        self._bus.publish(self._subjects.worker(worker), pack(call))

    async def _call(self, subject: str, data: bytes, timeout_s: float, kind: type[_T]) -> _T:
        reply = await self._bus.request(subject, data, timeout_s)
        try:
            return msgspec.msgpack.decode(reply.data, type=kind)
        except msgspec.DecodeError as error:
            raise Unavailable(f"this release cannot read the answer: {error}") from None
