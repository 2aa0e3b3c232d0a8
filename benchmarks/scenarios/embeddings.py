"""A real embedding model through the fleet, beside the same engine driven directly."""

import asyncio
import base64
import json
import math
import random
import statistics
import sys
import time

import aiohttp

from benchmarks.baselines.child import Child, baseline
from benchmarks.bench import Bench
from benchmarks.machine import cores
from benchmarks.meter import collector_paused
from benchmarks.report import Section, Table, Target, number
from benchmarks.systems import Segue, Setup
from segue_schemas.errors import SetupError
from segue_schemas.pooling import floats_of
from segue_worker.model import download

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MOST_THREADS = 8
_INPUTS, _WORDS = 256, (8, 56)
_MEASURE_S = 25.0
"""A shared machine's speed changes within seconds, so the two ways take short turns for so long."""
_VOCABULARY = ("river", "stone", "market", "winter", "signal", "garden", "engine", "letter", "bridge", "music")
_ROUNDING = 1e-4


async def embeddings(bench: Bench) -> Section:
    folder = await asyncio.to_thread(download, _MODEL, weights=True)
    threads, count = bench.scaled(min(cores(), _MOST_THREADS)), bench.scaled(_INPUTS)
    segue = Segue(folder, ("--engine", "transformers", "--threads", str(threads)))
    async with (
        segue.deploy(Setup(0, workers=1)) as deployment,
        baseline("pooling", folder, threads) as engine,
        aiohttp.ClientSession(f"http://127.0.0.1:{deployment.router.port}") as session,
    ):
        await _pair(session, engine, count, 0)
        pairs, ends_at = list[tuple[float, float]](), time.monotonic() + (0 if bench.quick else _MEASURE_S)
        while len(pairs) < 2 or time.monotonic() < ends_at:
            pairs.append(await _pair(session, engine, count, len(pairs) + 1))
    served, direct = zip(*pairs, strict=True)
    rows = [
        [name, *(number(count / pick(seconds)) for pick in (statistics.mean, max, min))]
        for name, seconds in (("Through the fleet", served), ("Driven directly", direct))
    ]
    error = statistics.stdev(100 * direct_s / served_s for served_s, direct_s in pairs) / math.sqrt(len(pairs))
    method = (
        f"{_MODEL} on the transformers engine (threads: {threads}): {len(pairs)} calls of {count} texts each way, one "
        f"at a time, of {_WORDS[0]} to {_WORDS[1]} words. The fleet is one worker, a router and nats-server, and "
        f"answers in base64, which OpenAI's SDK asks for. The share has a standard error of {number(error)} points."
    )
    share = 100 * sum(direct) / sum(served)
    target = Target.at_least("Embeddings: inputs a second through the fleet, % of direct", share, 90)
    return Section("Embeddings", method, [Table(["Inputs a second", "Overall", "Lowest", "Highest"], rows)], [target])


async def _pair(session: aiohttp.ClientSession, engine: Child, count: int, index: int) -> tuple[float, float]:
    """The seconds that the same texts take through the fleet, and directly."""
    print(f"  pair {index}" if index else "  warm-up", file=sys.stderr)
    draw = random.Random(index)
    texts = [" ".join(draw.choices(_VOCABULARY, k=draw.randint(*_WORDS))) for _ in range(count)]
    with collector_paused():
        started = time.perf_counter()
        async with session.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"}) as response:
            body = await response.read()
        served_at = time.perf_counter()
        engine.tell(json.dumps(texts))
        expected = await engine.hear()
        ended = time.perf_counter()
    if not response.ok:
        raise SetupError(f"a call through the fleet failed: {body.decode()}")
    found = [floats_of(base64.b64decode(each["embedding"]))[0] for each in json.loads(body)["data"]]
    if any(abs(one - other) > _ROUNDING for one, other in zip(found, json.loads(expected), strict=True)):
        raise SetupError("the fleet's embeddings differ from those of the engine")
    return served_at - started, ended - served_at
