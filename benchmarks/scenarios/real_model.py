"""A real model through the fleet, beside the same engine driven directly."""

import asyncio
import json
import statistics
import sys
import time
from dataclasses import replace

from benchmarks.answers import read_answer
from benchmarks.baselines.child import Child, baseline
from benchmarks.bench import Bench
from benchmarks.machine import cores
from benchmarks.meter import collector_paused
from benchmarks.report import Section, Table, Target, number
from benchmarks.systems import Deployment, Segue, Setup
from benchmarks.workload import Load
from segue.local.fleet import DEFAULT_MODEL
from segue_worker.model import download

_MOST_THREADS = 8


async def real_model(bench: Bench) -> Section:
    folder = await asyncio.to_thread(download, DEFAULT_MODEL, weights=True)
    load = Load(8, prompt_tokens=32, max_tokens=bench.scaled(64))
    threads = bench.scaled(min(cores(), _MOST_THREADS))
    segue = Segue(folder, ("--engine", "transformers", "--threads", str(threads)))
    async with (
        segue.deploy(Setup(load.streams, workers=1)) as deployment,
        baseline("engine", folder, threads, load.streams) as engine,
    ):
        await _round(bench, deployment, engine, replace(load, max_tokens=4), 0)
        rounds = [await _round(bench, deployment, engine, load, 1 + number) for number in range(2 * bench.rounds)]
    served, direct, same = zip(*rounds, strict=True)
    rows = [
        [name, *(number(pick(rates)) for pick in (statistics.median, min, max))]
        for name, rates in (("Through the fleet", served), ("Driven directly", direct))
    ]
    method = (
        f"{DEFAULT_MODEL} on the transformers engine (threads: {threads}): batches of {load.streams}, "
        f"{load.prompt_tokens} tokens in and {load.max_tokens} out, greedy. The fleet is one worker, a router and "
        f"nats-server. {sum(same)} of {load.requests * len(rounds)} answers were the same both ways."
    )
    share = 100 * statistics.median(served) / statistics.median(direct)
    target = Target.at_least("Real model: tokens a second through the fleet, % of direct", share, 95)
    return Section("A real model", method, [Table(["Tokens a second", "Median", "Lowest", "Highest"], rows)], [target])


async def _round(
    bench: Bench, deployment: Deployment, engine: Child, load: Load, index: int
) -> tuple[float, float, int]:
    """Tokens a second both ways, and how many texts agree. Prompts are new each round, so no prefix is cached."""
    print(f"  round {index}" if index else "  warm-up", file=sys.stderr)
    client = await bench.client(deployment, load, seed=f"round {index}")
    with collector_paused():
        started = time.perf_counter()
        await client.run()
        served_at = time.perf_counter()
        engine.tell(json.dumps([load.max_tokens, [exchange.question.prompt for exchange in client.exchanges]]))
        outputs: list[list[int]] = json.loads(await engine.hear())
        ended = time.perf_counter()
    answers = [read_answer(exchange) for exchange in client.exchanges]
    # Rounding depends on which requests share a step, so a different text is reported and is no fault.
    served = load.max_tokens * sum(not bench.fault(bench.segue, answer, None) for answer in answers)
    same = sum(not each.fault(bench.workload.decode(tokens)) for each, tokens in zip(answers, outputs, strict=True))
    return served / (served_at - started), sum(map(len, outputs)) / (ended - served_at), same
