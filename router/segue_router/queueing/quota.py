"""Whether a caller may queue more: within its tenant's limits, and its share of the queue's places and bytes."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, Metric

from segue_fleet.broker import Broker
from segue_fleet.quota import Room, Tally
from segue_fleet.tasks import off_loop, persist
from segue_router.queueing.backlog import BYTES, Backlog
from segue_router.queueing.tenancy import Tenancy
from segue_router.queueing.token_rates import TokenRates
from segue_schemas.bodies import INLINE_BYTES, encode_body
from segue_schemas.envelope import Envelope
from segue_schemas.errors import RequestError
from segue_schemas.images import MAX_IMAGES, images_in, with_notes
from segue_schemas.request import Request
from segue_schemas.tenants import DEFAULT_NAME, Tenant

_RECOUNTS = 50
_SETTLE_S = 0.05
"""A request's message leaves the queue a moment after its last frame."""
_ENVELOPE_BYTES = 512
_BYTES_A_TOKEN = 4
_LIKELY_OUTPUT = 256
_LIKELY_PICTURE = 1024
_BATCH_SHARE = 0.5
"""The part of each limit that the lines of batches may fill."""


class _Limit(NamedTuple):
    tally: Tally[Any]
    key: Hashable
    amount: int
    room: Room
    own: Callable[[], int]

    def allows(self, used: int) -> bool:
        return self.room.lends(used + self.amount) or self.room.allows(used + self.amount, self.own() + self.amount)


class Quota:
    def __init__(self, broker: Broker, tenancy: Tenancy, backlog: Backlog, max_queue: int) -> None:
        self._broker = broker
        self._tenancy = tenancy
        self._backlog = backlog
        self._max_queue = max_queue
        self._requests = Tally(self._count_requests, broker.clock)
        """Queued and running, by tenant."""
        self._queueing, self._queueing_bytes = Counter[str](), Counter[str]()
        """By caller, what is on its way to the queue."""
        self._refusals = Counter[str]()
        self.rates = TokenRates(broker)

    @asynccontextmanager
    async def take(self, tenant: Tenant, pool: str, call: Sequence[Envelope], body_bytes: int) -> AsyncIterator[None]:
        """Holds room for one call's requests while they are queued. It raises `overloaded` if there is none."""
        first, count, ids = call[0], len(call), [each.request.id or "" for each in call]
        in_batch = any(self._broker.subjects.is_batch_result(each.subject) for each in first.listeners)
        caller, share = first.caller, _BATCH_SHARE if in_batch else 1.0
        self._check_rate(tenant, share)
        likely = await off_loop(body_bytes * count, _likely_tokens, call) if tenant.tokens_per_minute else 0
        requests, places, size = limits = self._limits(tenant, pool, caller, count, body_bytes, share)
        if tenant.max_requests:
            await self._recount_requests(requests)
        if full := await _exceeded(limits if tenant.max_requests else limits[1:]):
            raise self._refusal(tenant, pool, share, own_limit=full is requests)
        if tenant.tokens_per_minute:
            self._check_rate(tenant, share)
            self.rates.estimate(tenant, ids, likely)
        self._queueing[caller] += count
        self._queueing_bytes[caller] += size.amount
        try:
            with (
                requests.tally.adding(count, requests.key),
                places.tally.adding(count, places.key),
                size.tally.adding(size.amount, size.key),
            ):
                yield
        except BaseException:  # One that was queued all the same is charged in full when it ends.
            if tenant.tokens_per_minute:
                self.rates.withdraw(tenant, ids)
            raise
        finally:
            self._queueing[caller] -= count
            self._queueing_bytes[caller] -= size.amount

    def most_parts(self, tenant: Tenant) -> int:
        """How many requests one call may be cut into. They are admitted together, and should leave room for others."""
        return max(1, min(tenant.max_requests or self._max_queue, self._max_queue // 2) // 2)

    def sample(self) -> Iterator[Metric]:
        meaning = "Calls past `max_requests` or `tokens_per_minute`."
        refusals = CounterMetricFamily("segue_tenant_refusals", meaning, labels=["tenant"])
        for name in self._tenancy.tenants:
            refusals.add_metric([name or DEFAULT_NAME], self._refusals[name])
        yield refusals

    def _limits(
        self, tenant: Tenant, pool: str, caller: str, count: int, body_bytes: int, share: float
    ) -> list[_Limit]:
        backlog, callers = self._backlog, self._tenancy.callers
        requests = Room(max(1, int(share * (tenant.max_requests or 0))))
        places = Room(int(share * self._max_queue) or 1, callers[tenant.name])
        size = Room(int(share * backlog.max_bytes), callers.total())
        amount = min(body_bytes * count, INLINE_BYTES) + _ENVELOPE_BYTES * count
        waiting, queueing, queueing_bytes = backlog.waiting(pool), self._queueing, self._queueing_bytes
        return [
            _Limit(self._requests, tenant.name, count, requests, int),
            _Limit(waiting, tenant.name, count, places, lambda: backlog.places_of(caller, pool) + queueing[caller]),
            _Limit(backlog.size, BYTES, amount, size, lambda: backlog.bytes_of(caller) + queueing_bytes[caller]),
        ]

    async def _recount_requests(self, limit: _Limit) -> None:
        """For every call, so that the limit holds across routers."""
        await persist(limit.tally.recount, within_s=2.0)
        if not limit.allows(limit.tally[limit.key]):
            await asyncio.sleep(_SETTLE_S)

    def _check_rate(self, tenant: Tenant, share: float) -> None:
        if (wait_s := self.rates.wait_s(tenant, share)) >= 0:
            self._refusals[tenant.name] += share == 1
            over = f"the tenant {tenant.name or DEFAULT_NAME!r} has used its {tenant.tokens_per_minute} tokens a minute"
            error = RequestError("overloaded", f"{over}: try again in {math.floor(wait_s) + 1} s")
            error.retry_after_s = math.floor(wait_s) + 1
            raise error

    def _refusal(self, tenant: Tenant, pool: str, share: float, *, own_limit: bool) -> RequestError:
        if own_limit:
            self._refusals[tenant.name] += share == 1
            over = (
                f"the tenant {tenant.name or DEFAULT_NAME!r} may have {tenant.max_requests} requests queued and running"
            )
        else:
            over = f"the queue for {pool!r} has no room for more of this caller's work (its limit is {self._max_queue})"
        return RequestError("overloaded", f"{over}: try again later")

    async def _count_requests(self) -> Counter[str]:
        counts = Counter[str]()
        for (tenant, _), count in (await self._broker.queue.census()).items():
            counts[tenant] += count
        return counts


async def _exceeded(limits: Sequence[_Limit]) -> _Limit | None:
    """NATS is asked only near a limit. If none is exceeded, all of them hold until the caller next waits."""
    for _ in range(_RECOUNTS):
        if (full := next((each for each in limits if not each.allows(each.tally[each.key])), None)) is None:
            break
        await persist(full.tally.recount, within_s=2.0)
        if not full.allows(full.tally.counted[full.key]):
            break
    return full


def _likely_tokens(call: Sequence[Envelope]) -> int:
    """It goes by the requests, as their body may hold pictures that became notes, or only name a conversation."""
    prompts = sum(_likely_prompt(each.request) for each in call if not each.later_choice)
    first = call[0].request
    output = min(first.max_tokens or _LIKELY_OUTPUT, _LIKELY_OUTPUT) if first.task == "generate" else 0
    return prompts + len(call) * output


def _likely_prompt(request: Request) -> int:
    if isinstance(request.prompt, list):
        return len(request.prompt)
    if pictures := len(list(islice(images_in(request.messages), MAX_IMAGES))):
        request = replace(request, messages=with_notes(request.messages or []))
    return len(encode_body(request)) // _BYTES_A_TOKEN + _LIKELY_PICTURE * pictures
