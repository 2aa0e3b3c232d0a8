"""Keeps a copy of each long request's cache on another worker, so that a crash costs only the latest tokens.

That worker reports the context like any other in its cache, so placement sends the request there after a crash.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from segue_fleet.broker import Broker
from segue_fleet.tasks import Tasks
from segue_schemas.calls import KeepKv
from segue_schemas.errors import Unavailable
from segue_worker.caches.context import Context
from segue_worker.caches.fetcher import ask_to_keep, most_tokens
from segue_worker.scheduling.placer import Placer
from segue_worker.settings import Settings
from segue_worker.steps import Slot

_LOOK_S = 0.1
_TAIL_TOKENS, _TAIL_SHARE = 256, 32
"""A copy is renewed when it lacks so many tokens, and this part of the context."""
_CALLS_AT_ONCE = 4
_AFTER_FAILURE_S = 2.0


class Running(Protocol):
    slot: Slot

    @property
    def cached_size(self) -> int:
        """The tokens of its context, once its prefill is over."""

    @property
    def context(self) -> Context: ...


@dataclass(slots=True)
class _Copy:
    worker: str = ""
    tokens: int = 0
    not_before: float = 0.0


class Standby:
    def __init__(self, worker: str, broker: Broker, placer: Placer, settings: Settings, tasks: Tasks) -> None:
        self._worker, self._broker, self._placer, self._settings, self._tasks = worker, broker, placer, settings, tasks
        self._copies: dict[int, _Copy] = {}
        """By slot number."""
        self._under_way: dict[int, tuple[str, asyncio.Task[None]]] = {}
        """By slot number, each renewal and the worker that it waits for."""

    async def run(self, least_tokens: int, running: Callable[[], Iterable[Running]]) -> None:
        while not self._placer.leaving:
            long = {each.slot.number: each for each in running() if each.cached_size > least_tokens}
            self._copies = {number: self._copies.get(number) or _Copy() for number in long}
            peers = {peer.load.worker: peer.held / peer.load.slots for peer in self._placer.sources.keepers("decode")}
            for number, (worker, task) in list(self._under_way.items()):
                if worker not in peers or task.done():
                    task.cancel()
                    del self._under_way[number]
            due = [number for number, request in long.items() if peers and self._is_due(number, request, peers)]
            due.sort(key=lambda number: self._copies[number].tokens - long[number].cached_size)
            for number in due[: _CALLS_AT_ONCE - len(self._under_way)]:
                self._renew(number, long[number].context, peers)
            await asyncio.sleep(_LOOK_S)

    def _is_due(self, number: int, request: Running, peers: dict[str, float]) -> bool:
        copy, size = self._copies[number], min(request.cached_size, most_tokens(self._broker))
        if number in self._under_way or self._broker.clock() < copy.not_before:
            return False
        return copy.worker not in peers or size - copy.tokens >= max(_TAIL_TOKENS, size // _TAIL_SHARE)

    def _renew(self, number: int, context: Context, peers: dict[str, float]) -> None:
        copy = self._copies[number]
        if not context.plain:
            copy.not_before = float("inf")
            return
        if copy.worker not in peers:  # The copies are spread, as each needs a slot after a crash.
            counts = Counter(each.worker for each in self._copies.values())
            copy.worker, copy.tokens = min(peers, key=lambda each: (counts[each], peers[each])), 0
        self._under_way[number] = copy.worker, self._tasks.spawn(self._ask(copy, context), "renewing a standby")

    async def _ask(self, copy: _Copy, context: Context) -> None:
        tokens, within_s = context.packed()[: 4 * most_tokens(self._broker)], self._settings.transfer_timeout_s
        call, kept = KeepKv(self._worker, tokens, context.salt, within_s), False
        with suppress(Unavailable):
            kept = await ask_to_keep(self._broker, copy.worker, call)
        if kept:
            copy.tokens = len(tokens) // 4
        else:
            copy.worker, copy.tokens, copy.not_before = "", 0, self._broker.clock() + _AFTER_FAILURE_S
