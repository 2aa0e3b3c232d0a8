"""Tells the other workers of the model about this one, and listens to them."""

import asyncio
import math
from array import array
from collections import deque
from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message
from segue_fleet.tasks import wait_for_event
from segue_schemas.calls import Load, decode_load
from segue_schemas.records import WorkerInfo, pack
from segue_schemas.subjects import subject_token
from segue_worker.scheduling.directory import Directory

_ROUTINE_S, _STEP_GAP_S = 0.4, 0.05
_LEAST_GAP_S, _GAP_A_PEER_S = 0.005, 0.002
"""Reports come more seldom in a large fleet, so that no worker hears more than 500 a second."""
_MISSED_REPORTS = 3
_PREFIXES_A_REPORT = 4096
_GREETING_PREFIXES = 1 << 17
"""What a newcomer is sent by all the others together."""


class Reports:
    def __init__(
        self, info: WorkerInfo, broker: Broker, directory: Directory, describe: Callable[[], Load | None]
    ) -> None:
        """`describe` gives None while nobody needs to know."""
        self._worker, self._model = info.id, subject_token(info.pool)
        self._broker = broker
        self._directory = directory
        self._changed = False
        self._held_back = asyncio.Event()
        self._sent_at = math.inf
        """Nothing is sent before the worker listens to the answers."""
        self._unsent: deque[int] = deque(maxlen=_PREFIXES_A_REPORT)
        self._latest: deque[int] = deque(maxlen=4 * _PREFIXES_A_REPORT)
        self._describe = describe
        self.heard = 0

    def soon(self) -> None:
        """At once if it may, so that it leaves in one packet with what the caller writes next."""
        if self._broker.clock() >= self._sent_at + self._gap_s:
            self._report()
        else:
            self._held_back.set()

    def with_a_step(self) -> None:
        """For a change that is not worth waking every worker for."""
        self._changed = True

    def announce(self, prefixes: Iterable[int]) -> None:
        """They go with the next report."""
        self._unsent.extend(prefixes)
        self._changed = True

    @property
    def owes_prefixes(self) -> bool:
        return bool(self._unsent)

    def step(self) -> None:
        if self._changed and self._broker.clock() >= self._sent_at + max(self._gap_s, _STEP_GAP_S):
            self._report()

    async def run(self) -> None:
        bus, subjects, clock = self._broker.bus, self._broker.subjects, self._broker.clock
        for subject in (subjects.loads(self._model), subjects.loads(self._model, self._worker)):
            await bus.subscribe(subject, self._hear)
        while True:
            self._report()
            await wait_for_event(self._held_back, _ROUTINE_S)
            await asyncio.sleep(max(0, self._sent_at + self._gap_s - clock()))
            self._directory.forget_silent(clock() - _MISSED_REPORTS * (self._gap_s + _ROUTINE_S))

    @property
    def _gap_s(self) -> float:
        return max(_LEAST_GAP_S, _GAP_A_PEER_S * len(self._directory.peers))

    def _report(self) -> None:
        self._changed, self._sent_at = False, self._broker.clock()
        self._held_back.clear()
        self._latest.extend(self._unsent)
        self._send(list(self._unsent))
        self._unsent.clear()

    def _send(self, prefixes: list[int], to: str = "") -> None:
        if load := self._describe():
            data = pack(replace(load, prefixes=array("Q", prefixes).tobytes()) if prefixes else load)
            self._broker.bus.publish_bulk(self._broker.subjects.loads(self._model, to), data)

    def _hear(self, message: Message) -> None:
        try:
            load = decode_load(message.data)
        except msgspec.DecodeError:  # A later release's.
            return
        if load.worker == self._worker:
            return
        self.heard += 1
        new = load.worker not in self._directory.peers and not load.leaving
        self._directory.hear(load, self._broker.clock())
        if new:
            latest = list(self._latest)[-(_GREETING_PREFIXES // len(self._directory.peers)) :]
            for start in range(0, max(1, len(latest)), _PREFIXES_A_REPORT):
                self._send(latest[start : start + _PREFIXES_A_REPORT], load.worker)
