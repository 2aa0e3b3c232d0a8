"""The soak: many streams under random faults, every one checked, with memory and stores watched."""

import asyncio
import os
import random
import shutil
import subprocess
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import aiohttp
import click

from segue import Client
from segue.cli.options import run
from segue.local.nats_binary import SYNC_EACH_WRITE
from segue.local.nats_cluster import diverged_streams
from tests.fleet.partition import Partitions
from tests.fleet.proxy import Proxy
from tests.forking import ForkingFleet
from tests.harness import broker_for, total
from tests.soak.callers import Caller, Keys
from tests.soak.faults import WEIGHTS, Faults
from tests.soak.gauges import Gauges
from tests.soak.greedy import Greedy
from tests.soak.models import EMBEDDING, MIXED, PLAIN, ROUTED, SCRIPTED, SEEING, Models
from tests.soak.routing import Routing
from tests.soak.stored import LINES, StoredWork
from tests.soak.traffic import Traffic

_ROOT = Path(__file__).parents[2]
_LOGS = _ROOT / "build/soak"
_CLIENTS, _RESPONSES = 128, 8
_JETSTREAM = f"{SYNC_EACH_WRITE}\nmax_file_store: 512MB"
"""Small enough for the greedy tenant to fill its share."""
_TIME_LIMIT_S, _SETTLE_S = 3600, 90
_SETTINGS = {
    "SEGUE_ENGINE": "sim",
    "SEGUE_SIM_STEP_MS": "10",
    "SEGUE_SIM_PREFILL_MS_PER_1K": "10",
    "SEGUE_SIM_CACHE_TOKENS": "100000",  # It is full early, so that its growth hides no other.
    "SEGUE_MAX_CONCURRENCY": "40",
    "SEGUE_JOURNAL_SHARDS": "3",
    "SEGUE_RETENTION": "45",  # Short enough for claims and dead workers' journals to age out within the run.
}
_STANDBY = "--standby-tokens", 550


@click.command()
@click.option("--streams", default=20_000, show_default=True, help="At least so many.")
@click.option("--faults", default=200, show_default=True, help="At least so many.")
@click.option("--cluster", is_flag=True, help="Use three NATS servers.")
@click.option("--released", is_flag=True, help="Add a model that has a worker of the last release.")
@click.option("--only", multiple=True, type=click.Choice(list(WEIGHTS)), help="Inflict only this. May be repeated.")
@click.option("--seed", default=0, show_default=True, help="Chooses the faults.")
def main(streams, faults, cluster, released, only, seed):
    """Exits 1 if a stream is harmed, if NATS's replicas diverge, or if memory or a store grows."""
    if "partition" in only and not cluster:
        raise click.UsageError("a partition needs --cluster")
    release = _install_release() if released else None
    raise SystemExit(0 if run(_soak(streams, faults, only or list(WEIGHTS), seed, release, cluster=cluster)) else 1)


def _install_release():
    """Gives the command line of the last release."""
    if not (python := os.environ.get("SEGUE_TEST_RELEASED")):
        subprocess.run([_ROOT / ".ci/released", "--install"], check=True)
    return python or str(_ROOT / ".venv-released/bin/python"), "-I", "-m", "segue"


async def _soak(streams, faults, kinds, seed, release, *, cluster):
    async with AsyncExitStack() as stack:
        fleet = stack.enter_context(ForkingFleet(_SETTINGS))
        partitions = await stack.enter_async_context(Partitions(fleet, jetstream=_JETSTREAM)) if cluster else None
        if not cluster:
            await fleet.start_nats(jetstream=_JETSTREAM)
        models, keys = Models(fleet.folder), Keys(fleet.folder / "tenants.yaml")
        fleet.env |= {"SEGUE_MODEL": str(models.default), "XDG_CACHE_HOME": str(fleet.folder / "cache")}
        routers = [await fleet.router("--tenants", keys.file) for _ in range(2)]
        steady, links, pools = await _start_workers(fleet, stack, models, release)
        client = await stack.enter_async_context(Client(fleet.url))
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
        await stack.enter_async_context(http)
        tokenizer, rng = models.tokenizer, random.Random(seed)
        await (broker := broker_for(fleet)).bus.connect(patient=False)
        stack.push_async_callback(broker.bus.close)
        traffic, routing = Traffic(client, broker, tokenizer, rng, mixed=bool(release)), Routing(broker, rng)
        await asyncio.gather(traffic.learn_pictures(), routing.change())
        stored = StoredWork(Caller("a", keys, routers, http, rng), keys, PLAIN, tokenizer, rng)
        greedy = Greedy(Caller("greedy", keys, routers, http, rng), PLAIN)
        clients = [
            *(traffic.keep_asking() for _ in range(_CLIENTS)),
            *(traffic.keep_doing("background", stored.run_response, 1) for _ in range(_RESPONSES)),
            traffic.keep_doing("batch lines", stored.run_batch, LINES),
            traffic.keep_doing("the greedy tenant", greedy.overreach),
            traffic.keep_doing("routing", routing.change),
            traffic.keep_doing("key rotation", lambda: keys.rotate(routers, http)),
        ]
        blows = Faults(kinds, random.Random(seed), links, pools, routers[1:], fleet.servers, partitions)
        gauges, began = Gauges(fleet, {"a worker": steady, "a router": routers[0]}), time.monotonic()
        await _play(clients, traffic, blows, gauges, streams, faults)
        print(f"{time.monotonic() - began:.0f} s, {blows.counts.total()} faults: {dict(blows.counts)}")
        await _tell(traffic, stored, greedy, keys, steady)
        print(f"the shares of {ROUTED} changed {routing.changes} times")
        harms = traffic.harms or await _unsettled(fleet, gauges) or await _unfreed([steady, *links])
        if harms:
            _LOGS.mkdir(parents=True, exist_ok=True)
            for process in fleet.processes:
                shutil.copy(process.log, _LOGS)
            print(f"the fleet's logs are in {_LOGS}")
        print(f"{len(harms)} harmed {harms[:5] or ''}")
        return gauges.report() and not harms


async def _tell(traffic, stored, greedy, keys, steady):
    print(f"{traffic.streams.total()} streams: {dict(traffic.streams)}")
    print(f"{traffic.moved} moved, and {traffic.refused} more requests found the fleet unavailable")
    print(f"{stored.reconnected} background responses were read on after a break")
    print(f"a key rotated {keys.rotations} times, and {stored.reread} responses were read with a later secret")
    print(f"the greedy tenant got {dict(sorted(greedy.statuses.items()))}")
    passes = await total([steady], "segue_passes_total", result="taken")
    displaced = await total([steady], "segue_num_preemptions_total")
    print(f"the worker that was never struck passed on {passes:.0f} and displaced {displaced:.0f}")
    fetched, failed = [await total([steady], "segue_kv_transfers_total", result=each) for each in ("ok", "failed")]
    print(f"it fetched {fetched:.0f} caches, and failed to fetch {failed:.0f}")


async def _start_workers(fleet, stack, models, release):
    """Gives a worker that is never struck, and the other workers with their links and pools."""
    planned = [(name, ()) for name in (PLAIN, SCRIPTED, SEEING, EMBEDDING) for _ in range(2)]
    if release:
        planned[:0] = [(MIXED, release), (MIXED, ())]
    links, pools = {}, {}
    for number, (name, program) in enumerate(planned):
        link = await stack.enter_async_context(Proxy(fleet.urls[number % len(fleet.urls)]))
        flags = *models.flags[name], *(_STANDBY if name == PLAIN else ())
        worker = fleet.launch("worker", "--served-model-name", name, *flags, "--nats", link.url, program=program)
        await worker.ready()
        links[worker], pools[worker] = link, name
    return await fleet.worker("--served-model-name", PLAIN, *models.flags[PLAIN]), links, pools


async def _play(clients, traffic, blows, gauges, streams, faults):
    async with asyncio.timeout(_TIME_LIMIT_S), asyncio.TaskGroup() as tasks:
        for client in clients:
            tasks.create_task(client)
        told = 0
        while (traffic.streams.total() < streams or blows.counts.total() < faults) and not traffic.harms:
            await blows.strike(tasks)
            gauges.sample()
            if blows.counts.total() >= told + 20:
                print(f"{(told := blows.counts.total())} faults, {traffic.streams.total()} streams", flush=True)
        traffic.over = True


async def _unsettled(fleet, gauges):
    """What is wrong with the idle fleet."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_SETTLE_S):
            while await gauges.leftovers():  # noqa: ASYNC110
                await asyncio.sleep(1)
    if left := await gauges.leftovers():
        return [f"{left} messages are left in the queue or the store of large requests"]
    diverged = await diverged_streams(fleet.servers)
    return [f"NATS's replicas end at different sequences: {diverged}"] if diverged else []


async def _unfreed(workers):
    """An idle worker holds no KV memory once its uncollected tickets have expired."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_SETTLE_S):
            while await total(workers, "segue_kv_cache_usage_perc"):  # noqa: ASYNC110
                await asyncio.sleep(1)
            return []
    return ["a worker still holds a KV cache"]


if __name__ == "__main__":
    main()
