"""What the fleet asks of one worker, over core NATS. An empty message is a ping, and its answer is empty."""

from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from segue_schemas.bus import Bus
from segue_schemas.errors import Unavailable
from segue_schemas.records import WorkerInfo, pack
from segue_schemas.subjects import Subjects

KNOCK = b"."
"""Gets no answer, except from NATS if the worker is gone."""


class Sync(Struct, frozen=True, tag=True):
    """The claim has changed: read it."""

    id: str


class Offer(Struct, frozen=True, tag=True):
    """A queue message for your request was delivered to me. If you still run it, keep the message alive."""

    id: str
    epoch: int
    message: int
    ack: str


class Release(Struct, frozen=True, tag=True):
    """I am warm and will take over, unless I lack many of your tokens: then send those first."""

    id: str
    epoch: int
    have: int | None = None
    """How many tokens of the output I have warmed up with. None: release in any case."""


class ReadKv(Struct, frozen=True, tag=True):
    id: str
    epoch: int
    offset: int


class FreeKv(Struct, frozen=True, tag=True):
    id: str
    epoch: int


class Drain(Struct, frozen=True, tag=True):
    pass


class Describe(Struct, frozen=True, tag=True):
    pass


Call = Sync | Offer | Release | ReadKv | FreeKv | Drain | Describe
decode_call = msgspec.msgpack.Decoder(Call).decode


class Answer(Struct, frozen=True, omit_defaults=True):
    held: bool
    """Whether the worker still has the request, or the KV cache."""
    tokens: list[int] = []
    data: bytes = b""


class WorkerStatus(Struct, frozen=True):
    info: WorkerInfo
    state: Literal["ready", "draining", "silent"]
    running: int = 0
    requests: list[str] = []
    """The ids of the first of them."""


_T = TypeVar("_T")


class Workers:
    """Calls to workers by id. Each raises `Unavailable` if there is no answer."""

    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus = bus
        self._subjects = subjects

    async def ping(self, worker: str, timeout_s: float) -> None:
        await self._bus.request(self._subjects.worker(worker), b"", timeout_s)

    async def ask(self, worker: str, call: Call, timeout_s: float = 1.0) -> Answer:
        return await self._call(worker, call, timeout_s, Answer)

    async def describe(self, info: WorkerInfo) -> WorkerStatus:
        try:
            return await self._call(info.id, Describe(), 1.0, WorkerStatus)
        except Unavailable:
            return WorkerStatus(info, "silent")

    def tell(self, worker: str, call: Call) -> None:
        self._bus.publish(self._subjects.worker(worker), pack(call))

    async def _call(self, worker: str, call: Call, timeout_s: float, kind: type[_T]) -> _T:
        reply = await self._bus.request(self._subjects.worker(worker), pack(call), timeout_s)
        return msgspec.msgpack.decode(reply.data, type=kind)
