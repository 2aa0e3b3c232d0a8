"""How soon a tenant below its share starts on a full fleet, and how the fleet is then shared."""

import asyncio
import statistics
import time
from collections import Counter

from benchmarks.bench import STEP_MS, Bench
from benchmarks.report import Section, Table, Target, number
from benchmarks.systems import Setup
from segue import Client

_SETUP = Setup(32, STEP_MS, workers=4, tenants="tenants: [{name: big, weight: 3}, {name: small}]")
_SMALL_SHARE = 25
_FLOOD = 400
_CALLS = 30
_SETTLE_S, _WINDOW_S = 2.0, 8.0


async def tenants(bench: Bench) -> Section:
    tokens = Counter[str]()

    async def keep_asking(tenant: str, index: int) -> None:
        while True:
            async for frame in client.stream([300 + index], max_tokens=200 + index, ignore_eos=True, tenant=tenant):
                tokens[tenant] += len(frame.token_ids)

    async def first_token_ms() -> float:
        await asyncio.sleep(0.37)  # Out of step with the workers' looks at the queue.
        started = time.perf_counter()
        await client.generate([300], max_tokens=1, tenant="small")
        return 1000 * (time.perf_counter() - started)

    async with (
        bench.segue.deploy(_SETUP) as deployment,
        Client(deployment.fleet.url) as client,
        asyncio.TaskGroup() as tasks,
    ):
        asking = [tasks.create_task(keep_asking("big", index)) for index in range(_FLOOD)]
        await asyncio.sleep(_SETTLE_S)
        waits = [await first_token_ms() for _ in range(bench.scaled(_CALLS))]
        asking += [tasks.create_task(keep_asking("small", index)) for index in range(_FLOOD)]
        await asyncio.sleep(_SETTLE_S)
        tokens.clear()
        await asyncio.sleep(_WINDOW_S)
        share = 100 * tokens["small"] / tokens.total()
        for task in asking:
            task.cancel()
    method = (
        f"A tenant of weight 3 keeps {_FLOOD} requests open on {_SETUP.workers} workers of {_SETUP.slots} slots, at "
        f"{STEP_MS:g} ms a step. One of weight 1 makes {len(waits)} single calls, and then keeps as many open."
    )
    head = ["First token, median, ms", "Longest, ms", "Its share of tokens, %"]
    table = Table(head, [[*map(number, (statistics.median(waits), max(waits), share))]])
    targets = [
        Target.at_most("Tenants: longest wait below the share, ms", max(waits), 500),
        Target.at_most("Tenants: points off the share", abs(share - _SMALL_SHARE), 10),
    ]
    return Section("Tenants", method, [table], targets)
