"""Whose a request is, and whether its tenant may have another."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager

from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, Metric

from segue_fleet.broker import Broker
from segue_fleet.tasks import persist
from segue_schemas.errors import RequestError
from segue_schemas.tenants import DEFAULT_NAME, DEFAULT_TENANT, Tenant, Tenants, tenant_named

_RETIRED_S = 3600.0
"""A tenant that has left the file stays on the roster for at least so long, as other routers may still have it."""
_SETTLE_S = 0.05
"""A request's message leaves the queue a moment after its last frame."""


class Tenancy:
    def __init__(self, broker: Broker, tenants: Tenants, callers: Mapping[str, str]) -> None:
        """`callers` has each one's tenant. Both are empty for a router with no file."""
        self._broker = broker
        self._tenants = tenants
        self._callers = callers
        self._counting = asyncio.Lock()
        self._counted_at = float("-inf")
        self._counts, self._added, self._adding = Counter[str](), Counter[str](), Counter[str]()
        self._refusals = Counter(dict.fromkeys(tenants, 0))

    async def publish(self) -> None:
        """Tells the workers."""
        if not self._tenants:
            return
        broker = self._broker
        await broker.queue.allow_tenants()
        (roster, revision), busy = await broker.registry.roster(), {name for name, _ in await broker.queue.census()}
        gone = (each for each in roster.tenants if each.name not in self._tenants)
        retired = (replace(each, retired_at=each.retired_at or broker.now()) for each in gone)
        kept = [each for each in retired if each.name in busy or broker.now() - each.retired_at < _RETIRED_S]
        if (tenants := (*self._tenants.values(), *kept)) != roster.tenants:
            await broker.registry.set_roster(replace(roster, tenants=tenants), revision)

    def tenant_of(self, caller: str, named: str | None = None) -> Tenant:
        """An HTTP caller's, or the one that a publisher has named."""
        if not self._tenants:
            return DEFAULT_TENANT
        name = self._callers.get(caller, "") if caller or named in (None, DEFAULT_NAME) else named or ""
        return self._tenants.get(name) or tenant_named(self._broker.tenants or self._tenants, name)

    @asynccontextmanager
    async def room(self, tenant: Tenant, count: int, share: float) -> AsyncIterator[None]:
        """For queueing so many requests within a `share` of the tenant's limit, which holds across routers."""
        name, limit = tenant.name, max(1, int(share * (tenant.max_requests or 0)))
        for delay_s in (0, _SETTLE_S):
            await asyncio.sleep(delay_s)
            await persist(self._count, within_s=2.0)
            if self._counts[name] + self._added[name] + self._adding[name] + count <= limit:
                break
        else:
            self._refusals[name] += share == 1
            over = f"the tenant {name or DEFAULT_NAME!r} may have {tenant.max_requests} requests queued and running"
            raise RequestError("overloaded", f"{over}: try again later")
        self._adding[name] += count
        try:
            yield
            self._added[name] += count
        finally:
            self._adding[name] -= count

    def sample(self) -> Iterator[Metric]:
        refusals = CounterMetricFamily("segue_tenant_refusals", "Calls past `max_requests`.", labels=["tenant"])
        for name, count in self._refusals.items():
            refusals.add_metric([name or DEFAULT_NAME], count)
        yield refusals

    async def _count(self) -> None:
        """Calls that come together share one count."""
        asked_at = self._broker.clock()
        async with self._counting:
            if self._counted_at < asked_at:
                started, added, counts = self._broker.clock(), self._added.copy(), Counter[str]()
                for (tenant, _), count in (await self._broker.queue.census()).items():
                    counts[tenant] += count
                self._counts, self._added, self._counted_at = counts, self._added - added, started
