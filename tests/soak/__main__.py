"""The soak: many streams under random faults, every one checked, with memory and stores watched."""

import asyncio
import random
import subprocess
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import click
import yaml
from tokenizers import Tokenizer

from benchmarks.model import MODEL
from benchmarks.workload import copy_model
from segue import Client
from segue.cli.options import run
from segue.local.nats_cluster import diverged_streams
from segue_worker.model import download
from tests.fleet.proxy import Proxy
from tests.forking import ForkingFleet
from tests.harness import total
from tests.soak.faults import WEIGHTS, Faults
from tests.soak.gauges import Gauges
from tests.soak.traffic import MIXED, PLAIN, SCRIPT, SCRIPTED, TENANTS, Traffic

_ROOT = Path(__file__).parents[2]
_CLIENTS = 128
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
_FLAGS = {PLAIN: (), MIXED: (), SCRIPTED: ("--sim-say", SCRIPT, "--reasoning-parser", "qwen3")}


@click.command()
@click.option("--streams", default=20_000, show_default=True, help="At least so many.")
@click.option("--faults", default=200, show_default=True, help="At least so many.")
@click.option("--cluster", is_flag=True, help="Use three NATS servers.")
@click.option("--released", is_flag=True, help="Add a model that has a worker of the last release.")
@click.option("--only", multiple=True, type=click.Choice(list(WEIGHTS)), help="Inflict only this. May be repeated.")
@click.option("--seed", default=0, show_default=True, help="Chooses the faults.")
def main(streams, faults, cluster, released, only, seed):
    """Exits 1 if a stream is harmed, if NATS's replicas diverge, or if memory or a store grows."""
    if released:
        subprocess.run([_ROOT / ".ci/released", "--install"], check=True)

    async def soak():
        async with AsyncExitStack() as stack:
            fleet = stack.enter_context(ForkingFleet(_SETTINGS))
            await fleet.start_nats(3 if cluster else 1)
            rng, model = random.Random(seed), _long_model(fleet.folder)
            fleet.env["SEGUE_MODEL"] = str(model)
            routers, steady, links, models = await _deploy(fleet, stack, released)
            client = await stack.enter_async_context(Client(fleet.url))
            tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
            traffic = Traffic(client, routers, tokenizer, random.Random(seed), mixed=released)
            blows = Faults(only or list(WEIGHTS), rng, links, models, routers[1:], fleet.servers)
            gauges, began = Gauges(fleet, {"a worker": steady, "a router": routers[0]}), time.monotonic()
            await _play(traffic, blows, gauges, streams, faults)
            print(f"{time.monotonic() - began:.0f} s, {blows.counts.total()} faults: {dict(blows.counts)}")
            print(f"{traffic.streams.total()} streams: {dict(traffic.streams)}")
            print(f"{traffic.moved} moved, and {traffic.refused} more requests were refused at the door")
            passes = await total([steady], "segue_passes_total", result="taken")
            displaced = await total([steady], "segue_num_preemptions_total")
            print(f"the worker that was never struck passed on {passes:.0f} and displaced {displaced:.0f}")
            harms = traffic.harms or await _unsettled(fleet, gauges)
            for process in fleet.processes if harms else ():
                print(f"--- {process.name}\n{process.log.read_text()[-3000:]}")
            print(f"{len(harms)} harmed {harms[:5] or ''}")
            return gauges.report() and not harms

    raise SystemExit(0 if run(soak()) else 1)


def _long_model(folder):
    """The model, with a context for the large prompts."""
    model = folder / "model"
    copy_model(download(MODEL, weights=False), model, 1 << 18)
    return model


async def _deploy(fleet, stack, released):
    """The routers, a worker that is never struck, and the other workers with their links and models."""
    (tenants := fleet.folder / "tenants.yaml").write_text(yaml.safe_dump({"tenants": TENANTS}))
    routers = [await fleet.router("--tenants", tenants) for _ in range(2)]
    pools = [(PLAIN, ()), (PLAIN, ()), (SCRIPTED, ()), (SCRIPTED, ())]
    if released:
        pools[:0] = [(MIXED, (str(_ROOT / ".venv-released/bin/python"), "-I", "-m", "segue")), (MIXED, ())]
    links, models = {}, {}
    for number, (name, program) in enumerate(pools):
        link = await stack.enter_async_context(Proxy(fleet.urls[number % len(fleet.urls)]))
        worker = fleet.launch("worker", "--served-model-name", name, *_FLAGS[name], "--nats", link.url, program=program)
        await worker.ready()
        links[worker], models[worker] = link, name
    return routers, await fleet.worker("--served-model-name", PLAIN), links, models


async def _play(traffic, blows, gauges, streams, faults):
    async with asyncio.timeout(_TIME_LIMIT_S), asyncio.TaskGroup() as tasks:
        for _ in range(_CLIENTS):
            tasks.create_task(traffic.keep_asking())
        tasks.create_task(traffic.keep_batching())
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


if __name__ == "__main__":
    main()
