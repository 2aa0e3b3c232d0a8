"""How journal shards spread a fleet's writes over its NATS servers."""

from collections import Counter
from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.report import Section, Table, number
from benchmarks.systems import Deployment, Setup, metric
from benchmarks.workload import Load
from segue.local.nats_cluster import streams_on

_SETUP = Setup(slots=4, step_ms=10, workers=6, nats_nodes=6)


async def shards(bench: Bench) -> Section:
    load = Load(_SETUP.slots * _SETUP.workers, max_tokens=bench.scaled(1500))
    head = ["Shards", "Leaders on each server", "CPU of each, %", "Busiest, µs an append", "All, µs an append"]
    table = Table(head, [])
    for count in (1, _SETUP.nats_nodes):
        segue = replace(bench.segue, engine_flags=(*bench.segue.engine_flags, "--journal-shards", str(count)))
        async with segue.deploy(_SETUP) as deployment:
            await bench.burst(segue, deployment, replace(load, max_tokens=8), seed="warm-up")
            before = await _appends(deployment)
            run = await bench.burst(segue, deployment, load)
            appends, leaders = await _appends(deployment) - before, await _leaders(deployment)
        cpu_s = Counter({each.name: run.cpu_s[each.name] for each in deployment.fleet.servers}).most_common()
        total_s = sum(seconds for _, seconds in cpu_s)
        table.rows.append(
            [
                number(count),
                ", ".join(str(leaders[name]) for name, _ in cpu_s),
                ", ".join(f"{100 * seconds / total_s:.0f}" for _, seconds in cpu_s),
                *(number(1e6 * seconds / appends) for seconds in (cpu_s[0][1], total_s)),
            ]
        )
    method = (
        f"{_SETUP.workers} workers of {_SETUP.slots} streams at {_SETUP.step_ms:g} ms a step, on {_SETUP.nats_nodes} "
        "servers with three replicas of each stream. The busiest server comes first."
    )
    return Section("Journal shards", method, [table])


async def _appends(deployment: Deployment) -> float:
    return sum([await metric(each, "journal_append_seconds_count") for each in deployment.workers])


async def _leaders(deployment: Deployment) -> Counter[str]:
    leaders = Counter[str]()
    for server in deployment.fleet.servers:
        journals = (each for each in await streams_on(server) if "journal" in each["name"])
        leaders[server.name] = sum(each["cluster"].get("leader") == server.name for each in journals)
    return leaders
