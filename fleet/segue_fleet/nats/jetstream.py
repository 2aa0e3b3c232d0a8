"""The few JetStream calls that the stores need. Reads go to the stream's leader, as direct gets can be stale."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from segue_fleet.nats.bus import BULK_BYTES, Bus
from segue_fleet.nats.watchdog import Probe
from segue_fleet.tasks import complain, persist
from segue_schemas.errors import Conflict, OverLimit, StoreFull, Unavailable

_TIMEOUT_S = 2.0
_SMALLEST_STORE_BYTES, _LARGEST_STORE_BYTES = 1 << 18, 64 << 30
"""In a store of the second size, every stream gets all that it asks for."""
_ROOM_REPORTED_S = 3.0
"""A cluster's leader goes on counting a reservation that has been given up, until its servers report again."""
_SHORTEST_STRETCH = 8
_HEARD_S = 2.5
"""Replicas answer their leader's heartbeat once a second."""
OLDEST_FOR_REPLICAS = (2, 10, 26)
NS = 1_000_000_000


class Missing(Unavailable):
    """There is no such message, consumer or stream."""


class InvalidConfig(Unavailable):
    """The server does not accept a setting of the stream."""


class _NoReplicas(OverLimit):
    """JetStream runs on one server."""


_REMEDIES = {
    10026: "Segue needs 4 consumers for each model, and 4 more for each model and tenant: raise `max_consumers`",
    10027: "Segue needs 4 streams, and 3 more for large requests, responses and batches: raise `max_streams`",
    10039: "turn JetStream on for this account",
    10074: "set --replicas 1",
    10120: "the account has no JetStream limits for this number of replicas: set --replicas to one that it has",
    10121: "Segue needs `max_ack_pending` to be at least the number of the fleet's slots",
}
_NO_PEERS = 10005
_FAILURES: dict[int, type[Exception]] = {
    **dict.fromkeys(_REMEDIES, OverLimit),
    10074: _NoReplicas,
    10052: InvalidConfig,
    **dict.fromkeys((10071, 10164), Conflict),
    **dict.fromkeys((10014, 10037, 10043, 10057, 10059), Missing),
    **dict.fromkeys((10002, 10023, 10047, 10077), StoreFull),
}


class _Fault(Struct):
    err_code: int = 0
    description: str = ""

    @property
    def kind(self) -> type[Exception]:
        # A cluster gives one code for a lack of servers and for a lack of room, so only here do the words count.
        if self.err_code == _NO_PEERS and "insufficient storage" in self.description:
            return StoreFull
        return _FAILURES.get(self.err_code, Unavailable)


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
    consumer_count: int = 0


class _Replica(Struct):
    current: bool = False
    active: int = 0
    """Nanoseconds since the leader heard from it, and 0 if it never has."""


class _Group(Struct):
    leader: str = ""
    replicas: list[_Replica] = []


class _Note(Struct):
    """The description of the queue's stream."""

    store_bytes: int = 0


class StreamInfo(Reply):
    created: str = ""
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    state: _State = msgspec.field(default_factory=_State)
    cluster: _Group | None = None

    @property
    def store_bytes(self) -> int:
        """The store's size, as it was when the queue was created. It is 0 for other streams and for older queues."""
        try:
            return msgspec.json.decode(self.config.get("description", ""), type=_Note).store_bytes
        except msgspec.DecodeError:
            return 0

    @property
    def has_quorum(self) -> bool:
        """A leader that is cut off from its replicas goes on answering reads for up to 20 s."""
        if self.cluster is None or not self.cluster.replicas:
            return True
        heard = sum(each.active < _HEARD_S * NS and (each.current or each.active > 0) for each in self.cluster.replicas)
        return bool(self.cluster.leader) and 2 * (heard + 1) > len(self.cluster.replicas) + 1


class Limits(Struct):
    """An account's. 0 and -1 mean that there is none."""

    storage_max_stream_bytes: int = 0
    max_consumers: int = 0
    max_bytes_required: bool = False


class _Tier(Struct):
    limits: Limits = msgspec.field(default_factory=Limits)


class _Api(Struct):
    level: int = 0


class Account(Reply):
    domain: str = ""
    api: _Api = msgspec.field(default_factory=_Api)
    limits: Limits = msgspec.field(default_factory=Limits)
    tiers: dict[str, _Tier] = {}


_R = TypeVar("_R", bound=Reply)


def version_of(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.lstrip("v").partition("-")[0].split("."))


class Stream:
    def __init__(self, bus: Bus, name: str, *, urgent: bool = False) -> None:
        """An `urgent` stream's writes never count as bulk."""
        self._bus = bus
        self._urgent = urgent
        self.name = name
        self._queue_name = f"{name.rpartition('_')[0]}_queue"

    async def ensure(self, replicas: int | None, size: int, **config: Any) -> StreamInfo:
        """Creates the stream if it is missing. One that exists keeps its settings.

        With no `replicas` it has three where it can. It asks for `size` as its `max_bytes` if the account demands one.
        The queue must be created first, as the other streams' limits follow from what it notes.
        """
        with suppress(Missing):
            info = await self.info()
            on_trial = 0 < info.store_bytes == info.config["max_bytes"]  # Its creator may have died halfway.
            return await self._shrink(info, config["max_bytes"]) if on_trial else info
        config = {"name": self.name, "storage": "file", **config}
        try:
            return await self._create_as_allowed(config, replicas or (3 if self._bus.clustered else 1), size)
        except _NoReplicas:
            if replicas:
                raise
            return await self._create_as_allowed(config, 1, size)

    def probe(self) -> Probe:
        """It passes where the stream could be written to, or where JetStream says that there is none yet."""

        def passes(data: bytes) -> bool:
            info = msgspec.json.decode(data, type=StreamInfo)
            return info.error.kind is Missing if info.error else info.has_quorum

        return Probe(f"{self._bus.js_api}.STREAM.INFO.{self.name}", passes)

    async def account(self) -> Account:
        return await self.api("INFO", None, Account)

    async def limits(self, replicas: int) -> Limits:
        account = await self.account()
        return account.tiers[f"R{replicas}"].limits if f"R{replicas}" in account.tiers else account.limits

    async def info(self, subjects: str = "", offset: int = 0) -> StreamInfo:
        return await self.api(f"STREAM.INFO.{self.name}", {"subjects_filter": subjects, "offset": offset}, StreamInfo)

    async def append(
        self, subject: str, data: bytes, *, after: int | None = None, headers: dict[str, str] | None = None
    ) -> int:
        """Stores a message. With `after`, only if that is the subject's last sequence (0: it has none)."""
        if after is not None:
            headers = {"Nats-Expected-Last-Subject-Sequence": str(after)}
        return (await self._call(subject, data, _Ack, headers, 0 if self._urgent else len(data))).seq

    async def at(self, sequence: int, size: int = 0) -> Stored | None:
        """`size`, here and below, is how large the message may be, if it may be bulk."""
        return await self._get({"seq": sequence}, size)

    async def last(self, subject: str, size: int = 0) -> Stored | None:
        return await self._get({"last_by_subj": subject}, size)

    async def find(self, subject: str, size: int = 0) -> Stored | None:
        """Like `last`, for when None ends a request, says that there is no such thing, or leads to a removal."""
        stored = await self.last(subject, size)
        if stored is None and self._bus.clustered and await self.subjects(subject):
            raise Unavailable(f"JetStream ({self.name}): the server that answered is behind")
        return stored

    async def subjects(self, pattern: str, offset: int = 0) -> list[str]:
        """A page of those that match and have a message, in order.

        A leader that is cut off lacks what its successor has stored, and both answer for a moment once it is back. So
        the list counts only if the same answer shows a quorum.
        """
        try:
            info = await self.info(pattern, offset)
        except Missing:
            return []
        if not info.has_quorum:
            raise Unavailable(f"JetStream ({self.name}): the server that answered has no quorum")
        return sorted(info.state.subjects)

    async def next(self, subject: str, sequence: int, size: int = 0) -> Stored | None:
        """The subject's first message at or after `sequence`."""
        return await self._get({"seq": max(sequence, 1), "next_by_subj": subject}, size)

    async def scan(
        self, subject: str, sequences: range, readers: int, visit: Callable[[Stored], Awaitable[None]], size: int = 0
    ) -> bool:
        """Visits the subject's messages among `sequences`. False if a reader ran out of messages before its end.

        Stretches are read side by side, with no consumer: creating one needs a cluster's meta leader, and a work queue
        allows no second one.
        """

        async def walk(sequence: int, stop: int) -> bool:
            while sequence < stop:
                if (stored := await self.next(subject, sequence, size)) is None:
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

    async def api(self, endpoint: str, body: object, kind: type[_R], size: int = 0) -> _R:
        data = msgspec.json.encode(body) if body else b""
        return await self._call(f"{self._bus.js_api}.{endpoint}", data, kind, None, size)

    async def _create_as_allowed(self, config: dict[str, Any], replicas: int, size: int) -> StreamInfo:
        config, limits = config | {"num_replicas": replicas}, await self.limits(replicas)
        if "max_bytes" not in config and limits.max_bytes_required:
            config |= {"max_bytes": size, "discard": "new"}  # By default a full stream drops its oldest in silence.
        if "max_bytes" not in config:
            return await self._create(config)
        if self.name != self._queue_name and (store := (await Stream(self._bus, self._queue_name).info()).store_bytes):
            share = config | {"max_bytes": min(config["max_bytes"], store // 8)}
            try:
                return await persist(partial(self._create, share), within_s=_ROOM_REPORTED_S, on=(StoreFull,))
            except Unavailable as error:
                if not isinstance(error.__cause__, StoreFull):  # If it is, others have taken the room since.
                    raise
        most = limits.storage_max_stream_bytes
        return await self._create_by_trial(config, most if most > 0 else _LARGEST_STORE_BYTES)

    async def _create(self, config: dict[str, Any]) -> StreamInfo:
        return await self.api(f"STREAM.CREATE.{self.name}", config, StreamInfo)

    async def _create_by_trial(self, config: dict[str, Any], store: int) -> StreamInfo:
        """Reserves ever less, from `store` down, until the server agrees. The stream then keeps at most a quarter.

        A server tells its `max_file_store` only to its system account and its monitoring port. To any other user, the
        size shows only in what the server will reserve. The queue notes it, so that a fleet finds it out only once.
        """
        while True:
            note = {"description": msgspec.json.encode(_Note(store)).decode()} if self.name == self._queue_name else {}
            try:
                info = await self._create(config | note | {"max_bytes": store})
                return await self._shrink(info, config["max_bytes"])
            except StoreFull as error:
                store //= 2
                if store < _SMALLEST_STORE_BYTES:
                    remedy = "raise the server's `max_file_store` or the account's `max_file`"
                    raise OverLimit(f"{error}: {remedy}") from None

    async def _shrink(self, trial: StreamInfo, wanted: int) -> StreamInfo:
        config = trial.config | {"max_bytes": min(wanted, trial.config["max_bytes"] // 4)}
        return await self.api(f"STREAM.UPDATE.{self.name}", config, StreamInfo)

    async def _get(self, query: dict[str, object], size: int) -> Stored | None:
        try:
            return (await self.api(f"STREAM.MSG.GET.{self.name}", query, _Got, size)).message
        except Missing:
            return None

    async def _call(self, subject: str, data: bytes, kind: type[_R], headers: dict[str, str] | None, size: int) -> _R:
        try:
            if size < BULK_BYTES:
                message = await self._bus.request(subject, data, _TIMEOUT_S, headers)
            else:
                message = await self._bus.request_bulk(subject, data, _TIMEOUT_S, size, headers)
        except Unavailable as error:
            raise type(error)(f"JetStream ({self.name}): {error}") from None
        reply = msgspec.json.decode(message.data, type=kind)
        if reply.error is None:
            return reply
        failure, code, cause = reply.error.kind, reply.error.err_code, reply.error.description
        if failure is StoreFull and kind is _Ack:
            complain(f"the stream {self.name} has no room: {cause}")
        raise failure(f"JetStream ({self.name}): {cause}" + (f": {_REMEDIES[code]}" if code in _REMEDIES else ""))
