"""How soon a changed route holds on every router, and for NATS publishers."""

import asyncio
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import aiohttp

from benchmarks.bench import Bench
from benchmarks.report import Section, Table, Target, number
from benchmarks.systems import Setup
from benchmarks.workload import MODEL_NAME
from segue import Client

_NAME, _CANARY = "chat", "canary"
_ROUTERS = 3
_CHANGES = 20
_PATIENCE_S = 15.0
_Door = Callable[[], Awaitable[str]]
"""It asks for an answer, and gives the pool that made it."""


async def routes(bench: Bench) -> Section:
    async def route_to(pool: str) -> None:
        line = "-m", "segue", "route", _NAME, pool, "--nats", fleet.url
        command = await asyncio.create_subprocess_exec(sys.executable, *line, stdout=asyncio.subprocess.DEVNULL)
        if await command.wait():
            raise RuntimeError("`segue route` failed")

    async def over_http(port: int) -> str:
        body = {"model": _NAME, "prompt": [300], "max_tokens": 1}
        async with http.post(f"http://127.0.0.1:{port}/v1/completions", json=body, raise_for_status=True) as response:
            return str((await response.json())["pool"])

    async def over_nats() -> str:
        return str((await client.generate([300], model=_NAME, max_tokens=1)).pool)

    async def change(pool: str) -> float:
        """Gives the time from the start of the command until the last door has had an answer from the pool."""
        started = time.perf_counter()
        async with asyncio.timeout(_PATIENCE_S):
            answers = asyncio.gather(*(_first_answer(door, pool) for door in doors))
            ends, _ = await asyncio.gather(answers, route_to(pool))
        return 1000 * (max(ends) - started)

    async with bench.segue.deploy(Setup(32, workers=1)) as deployment:
        fleet = deployment.fleet
        await fleet.worker("--model", bench.segue.model, "--served-model-name", _CANARY, *bench.segue.engine_flags)
        routers = [deployment.router, *[await fleet.router() for _ in range(_ROUTERS - 1)]]
        doors: list[_Door] = [over_nats, *(partial(over_http, each.port) for each in routers)]
        await route_to(MODEL_NAME)
        async with aiohttp.ClientSession() as http, Client(fleet.url) as client:
            times = [await change(pool) for _ in range(bench.scaled(_CHANGES // 2)) for pool in (_CANARY, MODEL_NAME)]
    method = (
        f"`segue route` moves a name between two pools {len(times)} times, while a NATS client and a caller of each of "
        f"{_ROUTERS} routers keep asking. A time is from the start of the command until all have had the new pool."
    )
    table = Table(["Median, ms", "Longest, ms"], [[number(statistics.median(times)), number(max(times))]])
    return Section("Routes", method, [table], [Target.at_most("Routes: longest change, ms", max(times), 1000)])


async def _first_answer(door: _Door, pool: str) -> float:
    while await door() != pool:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return time.perf_counter()
