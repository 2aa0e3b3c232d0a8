"""Segue beside the peer: a router and two workers that stream /v1/completions."""

from dataclasses import replace

from benchmarks.bench import STEP_MS, Bench, Rounds
from benchmarks.measurement import Measurement
from benchmarks.report import CPU_FIGURES, LOAD_FIGURES, Figure, Section, Target, comparison, median_ratio
from benchmarks.systems import Setup, System
from benchmarks.workload import Load

_BATCHED_TOKENS = 8


async def paced(bench: Bench) -> Section:
    load = bench.paced_load
    setup = Setup(load.streams, STEP_MS)
    rounds = await bench.alternate(_with_fastokens(bench), lambda system: bench.paced(system, setup, load))
    gaps: dict[str, Figure] = {
        "Gap between events, p99, ms": lambda run: run.gap_p99_ms,
        "Gap between events, longest, ms": lambda run: run.longest_gap_ms,
        "First token, median, ms": lambda run: run.first_token_ms,
    }
    method = f"{STEP_MS:g} ms steps, {load.streams} staggered streams, {_shape(load)}."
    section = Section("Paced", method, [comparison(rounds, CPU_FIGURES | gaps | LOAD_FIGURES)], [], rounds)
    if bench.peer:
        ours, theirs = rounds[bench.segue.name], rounds[bench.peer.name]
        saving = median_ratio(theirs, ours, lambda run: run.us_per_token)
        gap = median_ratio(ours, theirs, lambda run: run.gap_p99_ms)
        section.targets += [
            Target.at_least("Paced: CPU a token, Dynamo / Segue", saving, 3),
            Target.at_most("Paced: p99 gap, Segue / Dynamo", gap, 1),
        ]
    return section


async def saturated(bench: Bench) -> Section:
    load, systems = bench.saturated_load, _with_fastokens(bench)
    if bench.peer:
        name = f"Dynamo at {_BATCHED_TOKENS} tokens a message"
        systems.append(replace(bench.peer, tokens_per_message=_BATCHED_TOKENS, name=name))
    rounds = await bench.alternate(systems, lambda system: bench.saturated(system, Setup(load.streams), load))
    rate: dict[str, Figure] = {"Tokens a CPU-second": lambda run: run.tokens_per_cpu_s}
    method = f"A zero-cost engine, {load.streams} streams, {load.requests:,} requests, {_shape(load)}."
    section = Section("Saturated", method, [comparison(rounds, rate | CPU_FIGURES | LOAD_FIGURES)], [], rounds)
    if bench.peer:
        gain = median_ratio(rounds[bench.segue.name], rounds[bench.peer.name], lambda run: run.tokens_per_cpu_s)
        section.targets.append(Target.at_least("Saturated: tokens a CPU-second, Segue / Dynamo", gain, 10))
    return section


async def crowd(bench: Bench) -> Section:
    few, many = Load(bench.scaled(512), waves=2), Load(bench.scaled(4096))
    before: Rounds = {}
    after: Rounds = {}
    # Only Segue's ratio has a target, and a round of the peer takes a minute.
    for system in [bench.segue] * (bench.rounds - 1) + bench.systems:
        async with system.deploy(Setup(many.streams)) as deployment:
            await bench.burst(system, deployment, replace(few, waves=1), seed="warm-up")
            before.setdefault(system.name, []).append(await bench.burst(system, deployment, few, seed="few"))
            after.setdefault(system.name, []).append(await bench.burst(system, deployment, many))
    memory: dict[str, Figure] = {"Peak memory of all servers, MiB": lambda run: run.peak_bytes / 2**20}
    table = comparison(after, CPU_FIGURES | memory | LOAD_FIGURES)
    cost: dict[str, Figure] = {f"CPU a token at {few.streams} streams, µs": lambda run: run.us_per_token}
    table.rows.extend(comparison(before, cost).rows)
    title, ours = f"{many.streams:,} streams", after[bench.segue.name]
    growth = median_ratio(ours, before[bench.segue.name], lambda run: run.us_per_token)
    targets = [
        Target.at_most(f"{title}: failed requests", sum(run.failures for run in ours), 0),
        Target.at_most(f"{title}: CPU a token / that at {few.streams}", growth, 1.3),
    ]
    if bench.peer:
        size = median_ratio(ours, after[bench.peer.name], lambda run: run.peak_bytes)
        targets.append(Target.at_most(f"{title}: peak memory, Segue / Dynamo", size, 1))
    method = f"A zero-cost engine, all requests sent at once, {_shape(many)}. Memory is the sum of resident sets."
    baseline = {f"{name} at {few.streams} streams": runs for name, runs in before.items()}
    return Section(title, method, [table], targets, after | baseline)


async def first_token(bench: Bench) -> Section:
    load = lone_requests(bench)

    async def measure(system: System) -> Measurement:
        return await bench.saturated(system, Setup(load.streams), load)

    rounds = await bench.alternate(bench.systems, measure)
    waits: dict[str, Figure] = {
        "First token, median, ms": lambda run: run.first_token_ms,
        "First token, p99, ms": lambda run: run.first_token_p99_ms,
        "Failed requests": lambda run: run.failures,
    }
    method = f"A zero-cost engine, {load.requests} requests one after another, {_shape(load)}."
    section = Section("First token", method, [comparison(rounds, waits)], [], rounds)
    if bench.peer:
        ours, theirs = rounds.values()
        wait = median_ratio(ours, theirs, lambda run: run.first_token_ms)
        section.targets.append(Target.at_most("First token: median, Segue / Dynamo", wait, 3))
    return section


def lone_requests(bench: Bench) -> Load:
    return Load(1, waves=bench.scaled(200))


def _with_fastokens(bench: Bench) -> list[System]:
    """Adds Segue with fastokens. By default it uses the peer's library, whose fastokens cannot load this model."""
    segue, flag = bench.segue, "--fastokens"
    fast = replace(segue, engine_flags=(*segue.engine_flags, flag), name=f"{segue.name}, {flag}")
    return [segue, fast, bench.peer] if bench.peer else [segue]


def _shape(load: Load) -> str:
    return f"{load.prompt_tokens} tokens of text in and {load.max_tokens} out"
