"""Reads the fleet about once a second, however many pages are open, and keeps the latest picture of it."""

import asyncio
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from segue.console.history import PLOTTED_S, TRACKED_S, History, Point, Track, Wave
from segue.explain import CAUSES
from segue.status import Status, read_status
from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message
from segue_fleet.nats.jetstream import Missing
from segue_schemas.activity import Move
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.records import Claim
from segue_schemas.tenants import DEFAULT_NAME

_ROUND_S = 1.0
_LATEST_WRITES = 128
_LISTED_REQUESTS = 12
State = Literal["connecting", "live", "empty", "disconnected"]


class RequestRow(Struct):
    id: str
    own_id: str
    tenant: str
    pool: str
    state: str
    """Its finish reason or its error's code, once it has ended."""
    queued_at: float
    tokens: int | None
    """None while it runs, as its claim then lags behind."""
    moves: int


class Picture(Struct):
    """It holds no prompt and no answer. Unless the `state` is live, the rest is what was last read."""

    namespace: str
    playground: bool
    state: State = "connecting"
    problem: str = ""
    read_at: float | None = None
    status: Status | None = None
    points: list[Point] = []
    waves: list[Wave] = []
    tracks: list[Track] = []
    requests: list[RequestRow] = []
    causes: dict[str, str] = msgspec.field(default_factory=CAUSES.copy)
    plotted_s: float = PLOTTED_S
    tracked_s: float = TRACKED_S


class Watcher:
    def __init__(self, broker: Broker, *, playground: bool) -> None:
        self._broker = broker
        self._history = History()
        self._picture = Picture(broker.subjects.namespace, playground)
        self._requests: dict[str, tuple[int, RequestRow]] = {}
        """Each has the sequence of its claim."""
        self._claims_read = "", 0
        """When their stream was created, and its last sequence."""
        self.json = msgspec.json.encode(self._picture)

    async def run(self) -> None:
        clock = self._broker.clock
        await self._broker.bus.subscribe(self._broker.subjects.moves("*"), self._hear)
        while True:
            began = clock()
            await self.refresh()
            # Reading a large or slow fleet takes at most half of the time.
            await asyncio.sleep(max(_ROUND_S - (took_s := clock() - began), took_s))

    async def refresh(self) -> None:
        picture, bus = self._picture, self._broker.bus
        try:
            await self._read()
            picture.state, picture.problem = "live", ""
        except Missing:
            picture = self._picture = Picture(picture.namespace, picture.playground, "empty")
        except (Unavailable, RequestError) as error:
            denial = bus.denial and f"the console needs the permissions of the fleet, and NATS says: {bus.denial}"
            picture.state, picture.problem = "disconnected", denial or (str(error) if bus.connected else bus.failure)
        self.json = msgspec.json.encode(picture)

    def _hear(self, message: Message) -> None:
        """A worker announces each move too, as it may be gone before it is next asked."""
        with suppress(msgspec.DecodeError):  # A later release's.
            self._history.hear(message.subject.split(".")[-2], msgspec.msgpack.decode(message.data, type=Move))

    async def _read(self) -> None:
        broker, history, picture = self._broker, self._history, self._picture
        workers = await broker.registry.workers()
        now = round(broker.now(), 3)
        described = await asyncio.gather(
            *(broker.workers.describe(each, history.last_move(each.id)) for each in workers)
        )
        history.add(now, described)
        picture.status, picture.requests = await read_status(broker, described), await self._read_requests()
        picture.points, picture.waves, picture.tracks = list(history.points), history.waves(), history.tracks(now)
        picture.read_at = now

    async def _read_requests(self) -> list[RequestRow]:
        """Gives the newest among those whose claims were written last. A busy fleet costs no more than a quiet one."""
        info = await self._broker.claims.info()
        created, last = self._claims_read
        first = max(1, info.state.first_seq, info.state.last_seq - _LATEST_WRITES + 1)
        if info.created != created:
            self._requests, last = {}, 0
        self._requests = {key: each for key, each in self._requests.items() if each[0] >= first}
        await self._broker.claims.visit_among(range(max(first, last + 1), info.state.last_seq + 1), self._note)
        self._claims_read = info.created, info.state.last_seq
        return sorted((row for _, row in self._requests.values()), key=lambda each: -each.queued_at)[:_LISTED_REQUESTS]

    def _note(self, sequence: int, claim: Claim, paged_tokens: int) -> None:
        if claim.digest and sequence > self._requests.get(claim.id, (0,))[0]:
            tokens = max(0, paged_tokens + len(claim.output.tokens) - claim.echo * claim.prompt_tokens)
            self._requests[claim.id] = (
                sequence,
                RequestRow(
                    id=claim.id,
                    own_id=claim.own_id,
                    tenant=claim.tenant or DEFAULT_NAME,
                    pool=claim.pool,
                    state=claim.ending.name if claim.ending else claim.state,
                    queued_at=claim.queued_at,
                    tokens=None if claim.state == "running" else tokens,
                    moves=claim.migrations,
                ),
            )
