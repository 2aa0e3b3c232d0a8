"""How much prefill a fleet saves by sending requests to their caches."""

import asyncio
import random
import signal
import sys
import time
import tracemalloc
from dataclasses import dataclass, replace

from benchmarks.answers import WRONG_USAGE, read_answer
from benchmarks.bench import Bench
from benchmarks.client import HttpClient
from benchmarks.measurement import Measurement, summarize
from benchmarks.meter import collector_paused, metered
from benchmarks.report import Section, Table, Target, number
from benchmarks.systems import Deployment, Prefills, Setup, System, metric
from benchmarks.traffic import MOST_BLOCKS, SHRINK, Traffic, make_chats, read_trace
from benchmarks.workload import Load
from segue_schemas.calls import Load as Report
from segue_schemas.calls import decode_load
from segue_schemas.errors import SetupError
from segue_schemas.records import pack
from segue_worker.scheduling.directory import Directory

_GPU = Setup(64, step_ms=20, prefill_ms_per_1k=50, workers=4, like_a_gpu=True)
_FILLING = replace(_GPU, cache_tokens=120_000)
_REQUESTS, _SECONDS = 1500, 70.0
_REPLACED = replace(_GPU, notice_s=4.0)
"""One worker has its notice for so long, and all are there for as long again, less the newcomer's start."""
_HEAD = ["Load", "System", "Hits, %", "Busiest / mean", "First token, p50, ms", "p99, ms", "Failed"]


@dataclass(frozen=True)
class _Run:
    measured: Measurement
    prefilled: float
    hits: float
    """The share of prompt tokens that no worker had to prefill. A move's prefill counts against it."""
    skew: float

    def cells(self) -> list[str]:
        waits = self.measured.first_token_ms, self.measured.first_token_p99_ms
        return [*map(number, (100 * self.hits, self.skew, *waits, self.measured.failures))]


async def trace(bench: Bench) -> Section:
    traffic = _trace_of(bench)
    limit = 1 - traffic.least_prefill() / traffic.prompt_tokens
    method = (
        f"The trace's first {len(traffic.questions):,} requests in {traffic.times_s[-1]:g} s, "
        f"{SHRINK} times shorter and of at most {MOST_BLOCKS} blocks. "
        f"{_described(_GPU)} Caches that fill hold {_FILLING.cache_tokens:,} tokens. "
        f"One cache for the whole fleet would hit {100 * limit:.1f}%."
    )
    section = Section("Placement on a trace", method, [table := Table(_HEAD, [])])
    loads = {"Moderate": _GPU, "Caches fill": _FILLING, "Slots full": replace(_GPU, slots=7)}
    for name, setup in loads.items():
        runs = [await _replay(bench, each, setup, traffic) for each in _systems(bench)]
        for system, run in zip(_systems(bench), runs, strict=True):
            table.rows.append([name, system.name, *run.cells()])
            section.measurements[f"{name}: {system.name}"] = [run.measured]
        section.targets += _targets(name, runs, limit)
    return section


async def replacing(bench: Bench) -> Section:
    method = (
        f"The load of `trace`, while one worker after another gets SIGTERM, every {2 * _REPLACED.notice_s:g} s. It is "
        f"killed and started afresh {_REPLACED.notice_s:g} s later, and both systems are told that notice."
    )
    section = Section("Replacing workers", method, [table := Table([*_HEAD, "Prefilled tokens"], [])])
    for name, whole_answers in (("Short answers", False), ("Answers of their real length", True)):
        traffic = _trace_of(bench, whole_answers=whole_answers)
        ours, *others = runs = [await _replay(bench, each, _REPLACED, traffic) for each in _systems(bench)]
        for system, run in zip(_systems(bench), runs, strict=True):
            table.rows.append([name, system.name, *run.cells(), number(run.prefilled)])
            section.measurements[f"{name}: {system.name}"] = [run.measured]
        if whole_answers:
            ratios = (ours.prefilled / theirs.prefilled for theirs in others)
            section.targets += [Target.at_most(f"{name}: prefill, Segue / Dynamo", each, 1) for each in ratios]
            continue
        limit = 1 - traffic.least_prefill() / traffic.prompt_tokens
        section.targets.append(Target.at_least(f"{name}: hits / those of one lasting cache", ours.hits / limit, 0.7))
        for theirs in others:
            p99 = ours.measured.first_token_p99_ms / theirs.measured.first_token_p99_ms
            section.targets.append(Target.at_least(f"{name}: hits, Segue / Dynamo", ours.hits / theirs.hits, 1.5))
            section.targets.append(Target.at_most(f"{name}: first token, p99, Segue / Dynamo", p99, 1))
    return section


async def chats(bench: Bench) -> Section:
    setup, traffic = replace(_GPU, workers=3), make_chats(bench.workload, 30, 5, system=2000, turn=300, gap_s=2.5)
    method = f"30 chats of five turns of 300 tokens, behind one system prompt of 2,000. {_described(setup)}"
    section = Section("Chats", method, [table := Table([*_HEAD[1:], "Prefill / least possible"], [])])
    anywhere = replace(bench.segue, engine_flags=(*bench.segue.engine_flags, "--placement", "any"), name="Segue, `any`")
    for system in (*_systems(bench), anywhere):
        excess = (run := await _replay(bench, system, setup, traffic)).prefilled / traffic.least_prefill()
        table.rows.append([system.name, *run.cells(), number(excess)])
        if system is bench.segue:
            section.targets.append(Target.at_most("Chats: prefill / least possible", excess, 1.15))
    return section


async def directory(bench: Bench) -> Section:
    method = (
        "Chats of five turns, at 2.5 requests a second for each worker. The figures are for one worker. Its CPU and "
        "memory are those of reading as many reports and prefixes in this process."
    )
    table = Table(
        ["Workers", "Reports heard a second", "New prefixes a second", "CPU, % of a core", "Bytes a prefix"], []
    )
    for workers in (4, 6) if bench.quick else (4, 10, 20):
        traffic = make_chats(bench.workload, 5 * workers, 5, system=500, turn=200, gap_s=1.5)
        async with bench.segue.deploy(replace(_GPU, workers=workers)) as deployment:
            client, first = HttpClient(deployment.router.port, traffic.questions), deployment.workers[0]
            before, began = await metric(first, "directory_reports_total"), time.monotonic()
            await client.replay(traffic.times_s)
            reports, seconds = await metric(first, "directory_reports_total") - before, time.monotonic() - began
            prefixes = await metric(first, "directory_prefixes")
        bench.right_answers(bench.segue, map(read_answer, client.exchanges))
        cpu_s, size = _directory_cost(workers, round(reports), round(prefixes))
        table.rows.append([*map(number, (workers, reports / seconds, prefixes / seconds, 100 * cpu_s / seconds, size))])
    return Section("The directory", method, [table])


def _directory_cost(workers: int, reports: int, prefixes: int) -> tuple[float, float]:
    each = 8 * -(-prefixes // reports)
    sent = [
        pack(Report(f"w{n % workers}", "both", "r", 64, 8, prefixes=random.randbytes(each))) for n in range(reports)
    ]

    def hear() -> Directory:
        heard = Directory()
        for data in sent:
            heard.hear(decode_load(data), 0)
        return heard

    began = time.process_time()
    hear()
    cpu_s = time.process_time() - began
    tracemalloc.start()
    heard = hear()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return cpu_s, size / len(heard.holders)


def _trace_of(bench: Bench, *, whole_answers: bool = False) -> Traffic:
    if bench.trace is None:
        raise SetupError("this scenario needs --trace")
    requests, seconds = bench.scaled(_REQUESTS), bench.scaled(int(_SECONDS))
    return read_trace(bench.trace, bench.workload, requests, seconds, whole_answers=whole_answers)


def _systems(bench: Bench) -> list[System]:
    return [bench.segue, replace(bench.peer, kv_router=True)] if bench.peer else [bench.segue]


def _described(setup: Setup) -> str:
    pace = (
        f"{setup.step_ms:g} ms a step, whose prefill takes {setup.prefill_ms_per_1k:g} ms a 1,000 tokens from the batch"
    )
    return f"{setup.workers} workers at {pace}. Dynamo runs its KV router."


def _targets(name: str, runs: list[_Run], limit: float) -> list[Target]:
    ours, targets = runs[0], []
    if name == "Moderate":
        targets.append(Target.at_least(f"{name}: hits / those of one cache", ours.hits / limit, 0.9))
        targets.append(Target.at_most(f"{name}: busiest worker / mean", ours.skew, 1.5))
    for theirs in runs[1:]:
        targets.append(Target.at_least(f"{name}: hits, Segue / Dynamo", ours.hits / theirs.hits, 1))
        if name != "Moderate":
            p50 = ours.measured.first_token_ms / theirs.measured.first_token_ms
            p99 = ours.measured.first_token_p99_ms / theirs.measured.first_token_p99_ms
            targets.append(Target.at_most(f"{name}: first token, p50, Segue / Dynamo", p50, 1))
            targets.append(Target.at_most(f"{name}: first token, p99, Segue / Dynamo", p99, 1))
    return targets


async def _replay(bench: Bench, system: System, setup: Setup, traffic: Traffic) -> _Run:
    churn = setup.notice_s > 0
    print(f"  {system.name}", file=sys.stderr)
    async with system.deploy(setup) as deployment:
        await bench.burst(system, deployment, Load(16, prompt_tokens=8, max_tokens=4), seed="warm-up")
        client, prefills = HttpClient(deployment.router.port, traffic.questions), Prefills(deployment)
        await client.connect(128)
        with collector_paused():
            async with metered({}) as window, asyncio.TaskGroup() as tasks:
                turns = tasks.create_task(_replace_in_turn(deployment, prefills, setup.notice_s)) if churn else None
                await client.replay(traffic.times_s)
                if turns:
                    turns.cancel()
        prefilled = await prefills.total()
        made = [await metric(each, "generation_tokens_total") for each in deployment.workers]
    answers = [read_answer(exchange) for exchange in client.exchanges]
    faults = [bench.fault(system, each, bench.workload.sim_answer(each.question)) for each in answers]
    served = [answer for answer, fault in zip(answers, faults, strict=True) if fault in (None, WRONG_USAGE)]
    skew = float("nan") if churn else max(made) * len(made) / sum(made)
    return _Run(summarize(served, len(answers), window), prefilled, 1 - prefilled / traffic.prompt_tokens, skew)


async def _replace_in_turn(deployment: Deployment, prefills: Prefills, notice_s: float) -> None:
    """Each drains, and starts again with an empty cache. The pace is the same for both systems."""
    while True:
        for worker in deployment.workers:
            await asyncio.sleep(notice_s)
            worker.signal(signal.SIGTERM)
            await prefills.follow(worker, notice_s)
            worker.kill()
            worker.start()
