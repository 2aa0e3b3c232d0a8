"""A real model through the fleet, beside the same engine driven directly."""

import asyncio
import json
import math
import statistics
import sys
import time
from typing import NamedTuple

from benchmarks.answers import read_answer
from benchmarks.baselines.child import Child, baseline
from benchmarks.bench import Bench
from benchmarks.machine import cores
from benchmarks.meter import collector_paused
from benchmarks.model import MODEL
from benchmarks.report import Section, Table, Target, number
from benchmarks.systems import Deployment, Segue, Setup
from benchmarks.workload import Load
from segue_schemas.errors import SetupError
from segue_worker.model import download

_MOST_THREADS = 8
_PAIRS = 32
"""A shared machine's speed changes within seconds, so the two ways take many short turns."""


class _Pair(NamedTuple):
    served_s: float
    direct_s: float
    same: int
    """How many texts agree. Rounding depends on which requests share a step, so a different one is no fault."""


async def real_model(bench: Bench) -> Section:
    folder = await asyncio.to_thread(download, MODEL, weights=True)
    load = Load(8, prompt_tokens=32, max_tokens=4 if bench.quick else 16)
    threads = bench.scaled(min(cores(), _MOST_THREADS))
    segue = Segue(folder, ("--engine", "transformers", "--threads", str(threads)))
    async with (
        segue.deploy(Setup(load.streams, workers=1)) as deployment,
        baseline("engine", folder, threads, load.streams) as engine,
    ):
        count = 2 if bench.quick else _PAIRS
        _warm_up, *pairs = [await _pair(bench, deployment, engine, load, index) for index in range(1 + count)]
    served, direct, same = zip(*pairs, strict=True)
    tokens = load.requests * load.max_tokens
    rows = [
        [name, *(number(tokens / pick(seconds)) for pick in (statistics.mean, max, min))]
        for name, seconds in (("Through the fleet", served), ("Driven directly", direct))
    ]
    share = 100 * sum(direct) / sum(served)
    error = statistics.stdev(100 * each.direct_s / each.served_s for each in pairs) / math.sqrt(count)
    method = (
        f"{MODEL} on the transformers engine (threads: {threads}): {count} batches of {load.streams} each way, "
        f"{load.prompt_tokens} tokens in and {load.max_tokens} out, greedy. The fleet is one worker, a router and "
        f"nats-server. {sum(same)} of {load.requests * count} answers were the same both ways. The share has a "
        f"standard error of {number(error)} points."
    )
    target = Target.at_least("Real model: tokens a second through the fleet, % of direct", share, 95)
    return Section("A real model", method, [Table(["Tokens a second", "Overall", "Lowest", "Highest"], rows)], [target])


async def _pair(bench: Bench, deployment: Deployment, engine: Child, load: Load, index: int) -> _Pair:
    """One batch both ways. Its prompts are new, so no prefix is cached."""
    print(f"  pair {index}" if index else "  warm-up", file=sys.stderr)
    client = await bench.client(deployment, load, seed=f"pair {index}")
    with collector_paused():
        started = time.perf_counter()
        await client.run()
        served_at = time.perf_counter()
        engine.tell(json.dumps([load.max_tokens, [exchange.question.prompt for exchange in client.exchanges]]))
        outputs: list[list[int]] = json.loads(await engine.hear())
        ended = time.perf_counter()
    answers = [answer for answer in map(read_answer, client.exchanges) if not bench.fault(bench.segue, answer, None)]
    if len(answers) < load.requests:
        raise SetupError("a request through the fleet failed, so its batch cannot be timed")
    same = sum(not each.fault(bench.workload.decode(tokens)) for each, tokens in zip(answers, outputs, strict=True))
    return _Pair(served_at - started, ended - served_at, same)
