"""What anyone may do to a request without owning it. Each call runs one steer machine to its end.

A call retries until `within_s` has passed, and then raises `Unavailable`. It is always safe to make again.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.effects import Observer, SharedEffects
from segue_fleet.ownership import rules
from segue_fleet.ownership.events import Outcome
from segue_fleet.ownership.goals import Attach, Cancel, Goal, Journal, Promote, Refile, Refuse, Rescue, Review
from segue_fleet.ownership.steer import Steer
from segue_fleet.replay import Replayer
from segue_fleet.stores.journals import Records
from segue_fleet.stores.queue_index import QueueIndex
from segue_fleet.tasks import in_turns
from segue_fleet.work import Work, address_of
from segue_schemas.envelope import Delivery
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.records import Cause, Claim, Hold, Versioned

PATIENCE_S = 10.0
"""How long a caller's write is retried: longer than a leader election takes."""
_RECORDS_A_TURN = 16


class Operations:
    def __init__(self, broker: Broker, observer: Observer) -> None:
        self._broker = broker
        self.replayer = Replayer(broker.bus, broker.subjects)
        self.index = QueueIndex(broker.queue, broker.subjects, broker.bus, broker.tenants, broker.registry)
        self.effects = SharedEffects(broker, self.index, self.replayer, observer, self.evict)

    async def attach(self, request_id: str, goal: Attach, within_s: float = PATIENCE_S) -> Outcome:
        """Sends the listener its frames from `owed_from` on, now and as they come."""
        return (await self._pursue(request_id, goal, within_s)).outcome

    async def cancel(self, request_id: str, within_s: float = PATIENCE_S) -> None:
        await self._pursue(request_id, Cancel(), within_s)

    async def review(self, request_id: str, goal: Review, within_s: float = PATIENCE_S) -> Claim | None:
        stored = (await self._pursue(request_id, goal, within_s)).stored
        return stored.claim if stored else None

    async def promote(self, claim: Claim) -> None:
        await self._pursue(claim.id, Promote(claim.epoch), 0)

    async def refile(self, work: Work, *, released: bool = False) -> None:
        await self._pursue(work.id, Refile(work, released), PATIENCE_S)

    async def refuse(self, delivery: Delivery, error: RequestError) -> None:
        """For a message that waits."""
        address = address_of(delivery, self._broker.subjects)
        await self._pursue(address.id or delivery.default_id, Refuse(delivery, address, error), PATIENCE_S)

    async def evict(
        self,
        owner: str,
        running: list[Versioned],
        cause: Cause,
        known: Records | None = None,
        holds: Sequence[tuple[Hold, Versioned | None]] = (),
    ) -> None:
        """Takes requests from an owner that may be dead, hung or quite well, and frees the messages in `holds`.

        The revoke breaks the owner's chain of conditional appends, so each claim plus the journal up to the revoke
        is all that any client can have seen. `known` is the journal as the caller has read it already.
        """
        journals = await self._fence(owner, [claim for claim, _ in running], known or {}) if running else {}
        held = {hold.id for hold, _ in holds}
        cases = [(hold.id, hold, stored) for hold, stored in holds]
        unheld = [(each.claim.id, None, each) for each in running if each.claim.id not in held]
        await asyncio.gather(
            *(
                self.effects.pursue(key, Rescue(owner, stored, cause, journals.get(key), hold), PATIENCE_S)
                for key, hold, stored in (*cases, *unheld)
            )
        )

    async def _fence(self, owner: str, claims: list[Claim], known: Records) -> dict[str, Journal]:
        journals, oldest = self._broker.journals, min(claim.position for claim in claims)
        revoke = await journals.revoke(owner, rules.revokes_for(claims))
        records = dict(known) if oldest in known else {}
        records.update(await journals.read(owner, *rules.still_to_read(records, oldest, revoke)))
        # Trimming removes a journal's front, so a position that is still there now was there for the whole read.
        start = await journals.start(owner)
        by_slot = await _by_slot(records, {claim.slot for claim in claims})
        return {claim.id: Journal(by_slot[claim.slot], start) for claim in claims}

    async def _pursue(self, request_id: str, goal: Goal, within_s: float) -> Steer:
        machine = await self.effects.pursue(request_id, goal, within_s)
        if machine.outcome is Outcome.UNREADABLE:
            raise Unavailable("a later release holds this request: try again through one of its routers")
        return machine


async def _by_slot(records: Records, slots: set[int]) -> defaultdict[int, Records]:
    """Splits a journal in one pass, so that evicting a whole batch stays linear."""
    split: defaultdict[int, Records] = defaultdict(dict)
    async for sequence, record in in_turns(records.items(), _RECORDS_A_TURN):
        for entry in record.entries:
            if entry.slot in slots:
                split[entry.slot][sequence] = replace(record, entries=[entry])
    return split
