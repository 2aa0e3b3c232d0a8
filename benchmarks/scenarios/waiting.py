"""How soon a request deep in a backlog is reached, and what a very long answer costs to move."""

import asyncio
import json
import signal
import time
from itertools import pairwise

import nats

from benchmarks.bench import STEP_MS, Bench
from benchmarks.report import Section, Table, Target, number
from benchmarks.systems import Setup
from benchmarks.workload import MODEL_NAME
from segue import Client, RequestError
from segue.local.fleet import LocalFleet

_UNACKNOWLEDGED = 256
_SETTLE_S = 3.0
_QUEUE = f"segue.v1.queue.{MODEL_NAME}.normal"
_STOPS = [f"\x07 never {each}" for each in range(64)]


async def backlog(bench: Bench) -> Section:
    count = bench.scaled(100_000)
    with LocalFleet() as fleet:
        await fleet.start_nats()
        await fleet.router("--declare-model", MODEL_NAME)
        connection, started = await nats.connect(fleet.url), time.perf_counter()
        for first in range(0, count, _UNACKNOWLEDGED):
            bodies = (_body(f"r{index}") for index in range(first, min(count, first + _UNACKNOWLEDGED)))
            await asyncio.gather(*(connection.request(_QUEUE, body, 10) for body in bodies))
        rate = count / (time.perf_counter() - started)
        async with Client(fleet.url) as client:
            depths = {"last": count - 1, "middle": count // 2, "first": 0}
            waits = {f"Attach to the {name}, then cancel it": await _cancel(client, at) for name, at in depths.items()}
            started = time.perf_counter()
            await connection.request(_QUEUE, _body("late", timeout_s=1), 10)
            try:
                await anext(client.attach("late"))
            except RequestError:
                waits["One more with `timeout_s: 1`, past its deadline"] = time.perf_counter() - started - 1
        await connection.close()
    method = f"{count:,} requests go straight into the queue at {rate:,.0f} a second. The calls follow at once."
    table = Table(["Until the ending", "ms"], [[what, number(1000 * seconds)] for what, seconds in waits.items()])
    return Section("Backlog", method, [table], [Target.at_most("Backlog: longest wait, s", max(waits.values()), 1)])


async def long_answer(bench: Bench) -> Section:
    rows = []
    for move in (signal.SIGTERM, signal.SIGKILL):
        for tokens in (100, bench.scaled(100_000)):
            rows.append([move.name, f"{tokens:,}", *map(number, await _move(bench, move, tokens))])
    method = (
        f"An answer with 64 stop strings moves to a worker that runs another stream, at {STEP_MS:g} ms a step. "
        "The pause includes the `sim` engine's reading of the context, which stands for a prefill."
    )
    return Section("A long answer", method, [Table(["Signal", "At token", "Its pause, ms", "The other's, ms"], rows)])


def _body(request_id: str, **fields: object) -> bytes:
    return json.dumps({"id": request_id, "prompt": "Once upon a time", "max_tokens": 16, **fields}).encode()


async def _cancel(client: Client, index: int) -> float:
    started = time.perf_counter()
    ending = asyncio.ensure_future(anext(client.attach(f"r{index}")))
    await asyncio.sleep(0)
    await client.cancel(f"r{index}")
    if (await ending).finish_reason != "cancelled":
        raise RuntimeError(f"request {index} was not cancelled")
    return time.perf_counter() - started


async def _move(bench: Bench, move: signal.Signals, tokens: int) -> tuple[float, float]:
    """The longest gaps in the answer that moves, and in one that its successor runs already."""
    flags = ("--model", bench.segue.model, "--served-model-name", MODEL_NAME, "--engine", "sim")
    moved, other, reached = list[float](), list[float](), asyncio.Event()

    async def follow(client: Client, times: list[float]) -> None:
        async for frame in client.stream([300], max_tokens=130_000, stop=_STOPS):
            times.append(time.perf_counter())
            if frame.offset >= tokens:
                reached.set()

    quick = Setup(1, step_ms=0 if tokens > 1000 else STEP_MS, workers=1)
    async with bench.segue.deploy(quick) as deployment, Client(deployment.fleet.url) as client:
        following = [asyncio.create_task(follow(client, moved))]
        await reached.wait()
        deployment.workers[0].kill()  # It has only brought the answer to its length.
        owner = await deployment.fleet.worker(*flags, "--max-concurrency", 1)
        await asyncio.sleep(_SETTLE_S)
        await deployment.fleet.worker(*flags)
        following.append(asyncio.create_task(follow(client, other)))
        await asyncio.sleep(_SETTLE_S)
        del moved[:-1], other[:-1]
        owner.signal(move)
        await asyncio.sleep(_SETTLE_S)
        for task in following:
            task.cancel()
        await asyncio.wait(following)
    return _longest_gap_ms(moved), _longest_gap_ms(other)


def _longest_gap_ms(times: list[float]) -> float:
    return 1000 * max(after - before for before, after in pairwise(times))
