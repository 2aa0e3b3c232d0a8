"""Every router and worker runs this task, and one of them at a time does its work."""

import asyncio

from segue_fleet.broker import Broker
from segue_fleet.expiry.election import Election
from segue_fleet.expiry.needs import Needs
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
        self._rounds = Rounds(broker, Needs(broker))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._election.run(min(_BEAT_S, self._rest_s)))
            group.create_task(self._expire())

    @property
    def _rest_s(self) -> float:
        return min(self._broker.claims.retention_s / _ROUNDS_A_RETENTION, _LONGEST_REST_S)

    async def _expire(self) -> None:
        while True:
            await self._election.leading.wait()
            try:
                await self._rounds.expire()
            except (Unavailable, RequestError) as error:
                if self._broker.steady_for(_RETRY_S):
                    complain(f"could not remove expired results: {error}; trying again")
                await asyncio.sleep(min(self._rest_s, _RETRY_S))
            else:
                await asyncio.sleep(self._rest_s)
