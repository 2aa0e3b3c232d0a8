"""Every router and worker runs this task, and one of them at a time does its work."""

import asyncio
from collections.abc import Awaitable, Callable

from segue_fleet.broker import Broker
from segue_fleet.expiry.election import Election
from segue_fleet.expiry.needs import Needs
from segue_fleet.expiry.room import Room
from segue_fleet.expiry.rounds import Rounds
from segue_fleet.tasks import complain
from segue_schemas.errors import RequestError, Unavailable

_ROUNDS_A_RETENTION = 8
_LONGEST_REST_S = 900.0
_RETRY_S = 15.0
_BEAT_S = 1.0


class Expiry:
    def __init__(self, broker: Broker, *, preferred: bool) -> None:
        """Routers are `preferred`, as a worker's event loop holds up its engine."""
        self._broker = broker
        self._election = Election(broker, broker.subjects.stored("expiry", "leader"), preferred=preferred)
        self._refusals = broker.subjects.stored("expiry", "refused")
        self._refused = asyncio.Event()
        needs = Needs(broker)
        self._rounds, self._room = Rounds(broker, needs), Room(broker, needs)

    async def run(self) -> None:
        await self._broker.bus.subscribe(self._refusals, lambda _: self._hear_of_refusal())
        async with asyncio.TaskGroup() as group:
            group.create_task(self._election.run(min(_BEAT_S, self._rest_s())))
            group.create_task(self._report_refusals())
            group.create_task(self._while_leading(self._rounds.expire, self._rest_s))
            group.create_task(self._while_leading(self._keep_room, lambda: _BEAT_S))

    def _rest_s(self) -> float:
        return min(self._broker.claims.retention_s / _ROUNDS_A_RETENTION, _LONGEST_REST_S)

    async def _while_leading(self, chore: Callable[[], Awaitable[None]], rest_s: Callable[[], float]) -> None:
        while True:
            await self._election.leading.wait()
            try:
                await chore()
            except (Unavailable, RequestError) as error:
                if self._broker.steady_for(_RETRY_S):
                    complain(f"could not remove old results: {error}; trying again")
                await asyncio.sleep(min(rest_s(), _RETRY_S))
            else:
                await asyncio.sleep(rest_s())

    async def _keep_room(self) -> None:
        await self._room.keep_free(refused=self._refused.is_set())
        self._refused.clear()  # Those that came meanwhile may be from before room was made.

    def _hear_of_refusal(self) -> None:
        if self._election.leading.is_set():
            self._refused.set()

    async def _report_refusals(self) -> None:
        broker, reported = self._broker, 0
        while True:
            await asyncio.sleep(_BEAT_S / 2)
            if (refusals := broker.claims.refusals + broker.journals.refusals) > reported:
                broker.bus.publish(self._refusals, b"")
                reported = refusals
