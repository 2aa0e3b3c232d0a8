"""KEDA's queries, as rendered, on a real Prometheus that scrapes a real fleet."""

import asyncio
import json
import time
from contextlib import suppress

import pytest
from nats.errors import Error

from tests.deploy.prometheus import MONITORED
from tests.harness import Publisher, until, until_metric

SCALED = {"autoscaling": {"enabled": True}}
ENDLESS = {"prompt": [300], "max_tokens": 8000}


@pytest.fixture
async def enqueue(node):
    """Publishes so many requests that will not end within a test."""
    publisher = Publisher()

    async def enqueue(count):
        if not publisher.nc.is_connected:
            env = node.running("segue-router")[0].env
            await publisher.connect(env["SEGUE_NATS"], user=env["SEGUE_NATS_USER"], password=env["SEGUE_NATS_PASSWORD"])
        return [await publisher.enqueue(**ENDLESS) for _ in range(count)]

    yield enqueue
    if publisher.nc.is_connected:
        await publisher.nc.close()


async def queue_leader(server):
    accounts = json.loads((await server.get("/jsz?streams=true"))[1])["account_details"]
    (queue,) = [each for account in accounts for each in account["stream_detail"] if each["name"] == "segue_queue"]
    return queue["cluster"].get("leader")


async def test_running_requests_count_and_a_spot_pool_gets_only_the_overflow(node, scrape, enqueue):
    pools = {"steady": {"replicas": 1, "maxConcurrency": 8}, "spot": SCALED}
    node.apply(MONITORED, {"worker": SCALED})
    whole = node.manifests.demand_query("default")
    node.apply(MONITORED, {"pools": {"steady": SCALED | {"engine": "vllm", "gpus": 1}}})
    on_gpus = node.manifests.demand_query("steady")
    await node.install(MONITORED, {"router": {"replicas": 1}, "pools": pools})
    overflow, (worker,) = node.manifests.demand_query("spot"), node.running("segue-worker")
    prometheus = await scrape()
    await prometheus.reads(whole, 0)
    await prometheus.reads(overflow, 0)
    await prometheus.reads(on_gpus, 0)

    await enqueue(8)
    await prometheus.reads("sum(segue_num_requests_running) - sum(segue_queued_requests)", 8)
    await prometheus.reads(whole, 8)
    await enqueue(3)
    await prometheus.reads(overflow, 3)
    # A GPU pool goes by what its workers say that they can run. For its threshold, a full worker is 256.
    await prometheus.reads(on_gpus, 11 / 8 * 256)
    worker.kill()
    await prometheus.reads(overflow, 11)
    await prometheus.reads(on_gpus, 11)

    node.running("segue-router")[0].kill()
    await prometheus.reads("sum(up)", 0)
    assert await prometheus.values(whole) == await prometheus.values(overflow) == []


async def test_demand_holds_with_two_routers_while_the_streams_leader_changes(node, scrape, enqueue):
    await node.install(MONITORED, {"worker": SCALED, "nats": {"builtin": {"replicas": 3}}})
    query, servers = node.manifests.demand_query("default"), {pod.name: pod for pod in node.running("segue-nats")}
    await enqueue(100)
    prometheus = await scrape()
    await prometheus.reads("sum(segue_demand_requests)", 200)
    since = time.time()

    leader = servers.pop(await until(lambda: queue_leader(servers["segue-nats-0"])))

    async def replaced():
        return await queue_leader(next(iter(servers.values()))) in servers

    async def one_more():
        with suppress(Error, TimeoutError):
            return await asyncio.wait_for(enqueue(1), 3)  # One that went to the killed server is never answered.

    await leader.begin_deletion()
    await until(lambda: "Entering lame duck mode" in leader.log.read_text())
    await until(replaced)
    leader.kill()
    # The routers repeat their last count during an election, so only a new figure proves that they count again.
    await until(one_more)
    await prometheus.reads("min(segue_demand_requests) > bool 100", 1)
    (series,) = await prometheus.query(f"({query})[10m:250ms]")
    readings = [float(value) for at, value in series["values"] if at >= since]
    assert readings[0] == min(readings) == 100


async def test_prefill_and_decode_each_scale_from_zero_on_their_own_demand(node, scrape, enqueue):
    pools = {"prefill": {"role": "prefill"}, "decode": {"role": "decode"}}
    await node.install(MONITORED, {"worker": SCALED, "pools": pools})
    prefill, decode = map(node.manifests.demand_query, pools)
    requests = await enqueue(5)
    prometheus = await scrape()
    await prometheus.reads(prefill, 5)
    await prometheus.reads(decode, 0)
    node.start("segue-worker-prefill")
    await prometheus.reads(decode, 5)
    await prometheus.reads(prefill, 0)
    await until_metric(node.start("segue-worker-decode"), "segue_num_requests_running", 5)
    for heard in requests:
        await heard.reach(3)
