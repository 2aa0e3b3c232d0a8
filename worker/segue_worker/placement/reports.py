"""Tells the other workers of the model about this one, and listens to them."""

import asyncio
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
from segue_worker.placement.directory import Directory

_ROUTINE_S = 0.4
_LEAST_GAP_S, _GAP_A_PEER_S = 0.005, 0.002
"""Reports come more seldom in a large fleet, so that no worker hears more than 500 a second."""
_MISSED_REPORTS = 3
_PREFIXES_A_REPORT = 4096
_GREETING_PREFIXES = 1 << 17
"""What a newcomer is sent by all the others together."""


class Reports:
    def __init__(self, info: WorkerInfo, broker: Broker, directory: Directory) -> None:
        self._worker, self._model = info.id, subject_token(info.model)
        self._broker = broker
        self._directory = directory
        self._news = asyncio.Event()
        self._unsent: deque[int] = deque(maxlen=_PREFIXES_A_REPORT)
        self._latest: deque[int] = deque(maxlen=4 * _PREFIXES_A_REPORT)
        self.describe: Callable[[], Load | None] = lambda: None
        """None while nobody needs to know."""
        self.heard = 0

    def soon(self) -> None:
        self._news.set()

    def announce(self, prefixes: Iterable[int]) -> None:
        self._unsent.extend(prefixes)
        self._news.set()

    async def run(self) -> None:
        bus, subjects, directory = self._broker.bus, self._broker.subjects, self._directory
        for subject in (subjects.loads(self._model), subjects.loads(self._model, self._worker)):
            await bus.subscribe(subject, self._hear)
        while True:
            self._news.clear()
            self._latest.extend(self._unsent)
            self._send(list(self._unsent))
            self._unsent.clear()
            gap_s = max(_LEAST_GAP_S, _GAP_A_PEER_S * len(directory.peers))
            directory.forget_silent(self._broker.clock() - _MISSED_REPORTS * (gap_s + _ROUTINE_S))
            sent_at = self._broker.clock()
            await wait_for_event(self._news, _ROUTINE_S)
            await asyncio.sleep(max(0, sent_at + gap_s - self._broker.clock()))

    def _send(self, prefixes: list[int], to: str = "") -> None:
        if load := self.describe():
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
