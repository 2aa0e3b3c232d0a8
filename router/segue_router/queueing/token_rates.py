"""Each tenant's `tokens_per_minute`, as a token bucket that every router keeps from the same messages.

A request's cost is only known when it ends. So it is charged an estimate when it is admitted, and the difference by
whoever ends it. A bucket can go into debt, and its tenant then waits until that is paid off.
"""

from dataclasses import dataclass

import msgspec

from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message
from segue_schemas.calls import Charge
from segue_schemas.records import pack
from segue_schemas.tenants import Tenant

_MOST_ESTIMATES = 100_000
"""A request whose estimate has been forgotten is charged that as well as its cost."""


@dataclass
class _Bucket:
    spent: float = 0.0
    at: float = 0.0


class TokenRates:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._buckets: dict[str, _Bucket] = {}
        self._estimates: dict[str, float] = {}

    async def open(self) -> None:
        await self._broker.bus.subscribe(self._broker.subjects.charges, self._hear)

    def wait_s(self, tenant: Tenant, share: float) -> float:
        """How long until the tenant has spent less than that `share` of a minute's tokens. Negative if it has."""
        limit = tenant.tokens_per_minute or 0
        return (self._bucket(tenant).spent - share * limit) * 60 / limit if limit else -1.0

    def estimate(self, tenant: Tenant, request_ids: list[str], tokens: int) -> None:
        self._announce(tenant, Charge(tenant.name, request_ids, tokens, estimate=True))

    def withdraw(self, tenant: Tenant, request_ids: list[str]) -> None:
        """For requests that were not queued after all."""
        self._announce(tenant, Charge(tenant.name, request_ids, 0))

    def _announce(self, tenant: Tenant, charge: Charge) -> None:
        """It holds here at once, even while NATS is away."""
        self._apply(tenant, charge)
        self._broker.bus.publish(self._broker.subjects.charges, pack(charge))

    def _hear(self, message: Message) -> None:
        charge = msgspec.msgpack.decode(message.data, type=Charge)
        if tenant := self._broker.tenants.get(charge.tenant):
            self._apply(tenant, charge)

    def _apply(self, tenant: Tenant, charge: Charge) -> None:
        """A charge replaces any estimate for its requests, so a router may hear its own again."""
        bucket, estimates = self._bucket(tenant), self._estimates
        bucket.spent = max(0.0, bucket.spent + charge.tokens - sum(estimates.pop(each, 0) for each in charge.ids))
        if charge.estimate:
            estimates.update(dict.fromkeys(charge.ids, charge.tokens / len(charge.ids)))
            while len(estimates) > _MOST_ESTIMATES:
                del estimates[next(iter(estimates))]

    def _bucket(self, tenant: Tenant) -> _Bucket:
        bucket, now = self._buckets.setdefault(tenant.name, _Bucket()), self._broker.clock()
        bucket.spent = max(0.0, bucket.spent - (now - bucket.at) * (tenant.tokens_per_minute or 0) / 60)
        bucket.at = now
        return bucket
