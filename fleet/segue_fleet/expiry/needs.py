"""Finds the requests whose claims must stay, however old they are."""

from collections.abc import Awaitable, Callable
from functools import partial

from segue_fleet.broker import Broker
from segue_fleet.operations import PATIENCE_S
from segue_fleet.stores.blobs import Blobs
from segue_fleet.stores.responses import Responses
from segue_fleet.tasks import off_loop, persist
from segue_fleet.work import address_of
from segue_schemas.envelope import Delivery

_MESSAGES_A_CHUNK = 1024
_READERS = 8
_BYTES_IN_FLIGHT = 16 << 20


def readers_for(broker: Broker) -> int:
    """How many messages of any size may be read side by side."""
    return max(1, min(_READERS, _BYTES_IN_FLIGHT // broker.bus.max_payload))


class Needs:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._responses = Responses(blobs := Blobs(broker))
        self._ended_lines = blobs.chunks["files"].under(broker.subjects.batch_result(""))

    async def visit_queued(self, visit: Callable[[str], Awaitable[None]]) -> None:
        """Visits the id of each request that waits or runs, apart from some whose claims are written meanwhile.

        A hand-off moves a request to the queue's end, where a second pass finds it. To miss that too it must move
        again, and its claim is written between any two moves.
        """

        async def note(delivery: Delivery) -> None:
            address = await off_loop(len(delivery.data), address_of, delivery)
            await visit(address.id or delivery.default_id)

        queue, start = self._broker.queue, 1
        for _ in range(2):
            state = (await persist(queue.info, within_s=PATIENCE_S)).state
            sequences, start = range(max(start, state.first_seq), state.last_seq + 1), state.last_seq + 1
            step = _MESSAGES_A_CHUNK * max(1, (state.last_seq - state.first_seq) // max(1, state.messages))
            for at in range(0, len(sequences), step):
                scan = partial(queue.scan, sequences[at : at + step], readers_for(self._broker), note)
                await persist(scan, within_s=PATIENCE_S)

    async def unsaved(self) -> set[str]:
        """The ids of responses and of batches' lines whose output a router has yet to store."""
        keys = [*await self._responses.unfinished(), *await self._ended_lines.keys("*.*")]
        return {key.rpartition(".")[2] for key in keys}
