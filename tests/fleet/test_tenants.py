"""A full fleet is shared by weight, an idle one is lent, and a displaced request loses nothing."""

import asyncio
import json
import signal
from functools import partial

import pytest

from segue.local.witness import random_prompt
from tests.fleet.load import Streams
from tests.fleet.proxy import Proxy
from tests.harness import command, metric, total, until, until_metric
from tests.http.callers import ENDLESS, greedy, greedy_text, read_text

TENANTS = """
tenants:
  - {name: big, api_keys: [key-big], weight: 3, max_priority: 5, private_cache: false}
  - {name: small, api_keys: [key-small], private_cache: false}
  - {name: few, api_keys: [key-few], max_requests: 3}
  - {name: private, api_keys: [key-private]}
"""
SLOW = ("--sim-step-ms", 40)


@pytest.fixture
def router(fleet):
    (file := fleet.folder / "tenants.yaml").write_text(TENANTS)
    return partial(fleet.router, "--tenants", file, "--api-key", "key-plain", "--declare-model", "smol")


async def flowing(*groups):
    """How many streams of each group bring tokens while the quickest brings five."""
    heard = [each for group in groups for each in group]
    before = {each: len(each.tokens) for each in heard}
    await until(lambda: any(len(each.tokens) >= before[each] + 5 for each in heard))
    return [sum(len(each.tokens) > before[each] for each in group) for group in groups]


async def until_flowing(groups, counts):
    async def reached():
        return await flowing(*groups) == counts

    await until(reached)


@pytest.mark.parametrize("door", ["a router", "its subject", "the common subject"])
async def test_an_idle_fleet_is_lent_and_a_full_one_is_shared_by_weight_with_no_thrashing(
    fleet, router, publisher, door
):
    await asyncio.gather(router(), router())
    workers = await asyncio.gather(*(fleet.worker(*SLOW, "--max-concurrency", 4) for _ in range(3)))

    async def send(tenant):
        body = {"prompt": [300], "max_tokens": ENDLESS}
        if door == "its subject":
            return await publisher.enqueue(f"segue.v1.queue.smol.normal.{tenant}", **body)
        return await (publisher.generate if door == "a router" else publisher.enqueue)(tenant=tenant, **body)

    small = [await send("small") for _ in range(30)]
    await until_flowing([small], [12])
    big = [await send("big") for _ in range(30)]
    await until_flowing([big, small], [9, 3])

    displaced = await total(workers, "segue_num_preemptions_total")
    for _ in range(6):
        await until_flowing([big, small], [9, 3])
    assert 9 <= displaced == await total(workers, "segue_num_preemptions_total") <= 13
    assert json.loads(await command(fleet, "status", "--json"))["models"][0]["tenants"] == {"big": 30, "small": 30}


async def test_shares_hold_while_short_requests_come_and_go(fleet, router, client):
    await router()
    workers = await asyncio.gather(*(fleet.worker("--sim-step-ms", 20, "--max-concurrency", 6) for _ in range(2)))
    done = []

    async def keep_asking(tenant):
        while len(done) < 260:
            await client.generate([300], max_tokens=12, tenant=tenant)
            done.append(tenant)

    await asyncio.gather(*map(keep_asking, ["small", "big"] * 25))

    assert done[40:260].count("big") / 220 == pytest.approx(0.75, abs=0.1)
    assert await total(workers, "segue_num_preemptions_total") < 40
    assert await total(workers, "segue_tenant_requests_total", tenant="big") == done.count("big")
    assert await total(workers, "segue_tenant_generation_tokens_total", tenant="small") == 12 * done.count("small")
    assert await total(workers, "segue_tenant_queue_time_seconds_count") == len(done)


async def test_400_urgent_requests_of_one_key_neither_delay_nor_pause_another(fleet, router, callers, tokenizer):
    door, worker = await router(), await fleet.worker("--max-concurrency", 4, "--sim-step-ms", 20)
    hog, other = callers.sdk(door, api_key="key-big"), callers.sdk(door, api_key="key-small")
    running = await other.completions.create(**greedy(150), stream=True)
    headers, flood = {"Authorization": "Bearer key-big"}, greedy(ENDLESS, n=100, priority=100, tenant="small")
    for _ in range(4):
        await callers.post(door, flood, headers)
    await until_metric(door, "segue_tenant_demand_requests", 400, tenant="big")

    assert await read_text(running) == greedy_text(tokenizer, 150)
    assert await metric(worker, "segue_num_preemptions_total") == 0
    await until_metric(worker, "segue_tenant_requests_total", 4, tenant="big")
    assert (await other.completions.create(**greedy(3))).choices[0].text == greedy_text(tokenizer, 3)
    assert await metric(worker, "segue_num_preemptions_total") == 1
    assert [model.id async for model in hog.models.list()] == ["smol"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_tenants_streams_are_whole_after_a_displacement_and_a_move(fleet, router, publisher, tokenizer, how):
    _, first = await asyncio.gather(router(), fleet.worker("--max-concurrency", 4, "--sim-step-ms", 20))
    small = await Streams(4, 400).start(partial(publisher.generate, tenant="small"))
    big = await Streams(3, 400).start(partial(publisher.enqueue, tenant="big"))
    second = await fleet.worker("--max-concurrency", 1, "--sim-step-ms", 1)

    first.signal(how)

    await small.end_whole(tokenizer), await big.end_whole(tokenizer)
    assert await metric(second, "segue_tenant_generation_tokens_total", tenant="big") == 1200
    await publisher.queue_empties()


@pytest.mark.parametrize("send", ["generate", "enqueue"])
async def test_priority_is_lowered_to_the_tenants_ceiling(fleet, router, publisher, send):
    door = await router()
    await fleet.worker(*SLOW, "--max-concurrency", 1)
    await (await publisher.generate(tenant="big", prompt=[300], max_tokens=ENDLESS)).reach(1)
    await (await publisher.generate(tenant="small", prompt=[300], max_tokens=1, timeout_s=0.2)).end()
    await fleet.worker(*SLOW, "--max-concurrency", 1)
    await (await publisher.generate(tenant="small", prompt=[300], max_tokens=ENDLESS)).reach(1)
    urgently = partial(getattr(publisher, send), *["segue.v1.queue.smol.high"][: send == "enqueue"], priority=9)

    await (await urgently(tenant="big", prompt=[301], max_tokens=2)).end()
    lowered = await urgently(tenant="small", prompt=[302], max_tokens=2, timeout_s=2)

    assert ((await lowered.end()).error, lowered.tokens) == ("deadline_exceeded", [])
    await until_metric(door, "segue_lane_demand_requests", 0, lane="high")


async def test_a_tenants_limit_holds_across_routers_and_only_for_it(fleet, router, publisher, callers):
    first, second = await asyncio.gather(router(), router())
    few = {"Authorization": "Bearer key-few"}
    held = await callers.post(first, greedy(2, n=3), few)
    await until_metric(second, "segue_tenant_demand_requests", 3, tenant="few")

    refused = await callers.post(second, greedy(2), few)
    assert (await refused.error(), refused.headers["retry-after"]) == ((429, "overloaded"), "1")
    assert (await (await publisher.generate(tenant="few", prompt=[300])).end()).error == "overloaded"
    assert await metric(second, "segue_tenant_refusals_total", tenant="few") >= 1
    plain = await callers.post(second, greedy(2), {"Authorization": "Bearer key-plain"})
    await fleet.worker()

    assert (await held.head(), await plain.head()) == (200, 200)
    for _ in range(5):
        assert await (await callers.post(second, greedy(2, n=3), few)).head() == 200
    assert (await (await callers.post(first, greedy(2))).error())[0] == 401


async def test_a_private_cache_is_the_tenants_own(fleet, router, client):
    await asyncio.gather(router(), fleet.worker("--sim-prefill-ms-per-1k", 1))
    first, second = random_prompt(320), random_prompt(320)
    asked = [
        ("private", first),
        ("big", first),
        ("small", first),
        ("big", second),
        ("private", second),
        ("private", first),
    ]
    cached = [(await client.generate(prompt, max_tokens=1, tenant=tenant)).cached_tokens for tenant, prompt in asked]
    assert cached == [0, 0, 320, 0, 0, 320]


async def test_a_name_is_checked_only_in_a_fleet_with_tenants(fleet, router, publisher):
    plain, worker = await asyncio.gather(fleet.router(), fleet.worker())
    body = {"prompt": [300], "max_tokens": 1, "tenant": "nobody"}
    assert [(await (await send(**body)).end()).error for send in (publisher.generate, publisher.enqueue)] == [None] * 2
    assert await metric(worker, "segue_tenant_requests_total") is None
    plain.signal(signal.SIGTERM)
    await asyncio.gather(plain.exited(), router())
    await (await publisher.generate(**body | {"tenant": "big"})).end()

    for send in (publisher.generate, publisher.enqueue):
        assert "no tenant 'nobody'" in (await (await send(**body)).end()).last["error"]["message"]


async def test_requests_of_a_tenant_that_has_left_the_file_are_still_served(fleet, router, publisher):
    first = await router()
    heard = await publisher.generate(tenant="few", prompt=[300], max_tokens=2)
    await until(lambda: publisher.stored("queue"))
    first.kill()
    (fleet.folder / "tenants.yaml").write_text("tenants: [{name: other}]")
    await asyncio.gather(router(), fleet.worker())
    (await heard.end()).check([300], 2)


async def test_a_mistake_in_the_file_stops_the_start(fleet):
    (file := fleet.folder / "tenants.yaml").write_text("tenants: [{name: a, weight: -1}]")
    assert "tenants[0].weight" in await command(fleet, "router", "--tenants", file, status=1)


async def test_a_message_in_a_dead_workers_hands_holds_up_no_other_lane_on_a_slow_link(fleet, router, publisher):
    """Each count of the queue shows it as waiting, and here a new count is due after every pull."""
    await router("--ack-wait", 600)
    await publisher.enqueue("segue.v1.queue.smol.normal.big", **greedy(1))
    await (await publisher.nc.jetstream().pull_subscribe_bind("smol_normal@big", "segue_queue")).fetch(1, 30)
    others = [await publisher.enqueue(f"segue.v1.queue.smol.{lane}", **greedy(1)) for lane in ("low.big", "low.small")]
    async with Proxy(fleet.url) as link:
        link.latency_s = 0.03
        await fleet.worker("--nats", link.url)
        assert [(await each.end()).error for each in others] == [None, None]


async def test_tenants_with_backlogs_fill_free_slots_many_at_a_time(fleet, router, publisher):
    """At one request for each round trip, slots would stay empty behind a slow NATS."""
    await router()
    subjects = ["segue.v1.queue.smol.normal.big", "segue.v1.queue.smol.normal.small"]
    async with Proxy(fleet.url) as link:
        await fleet.worker("--nats", link.url, "--max-concurrency", 80)
        for subject in subjects:  # A worker opens one tenant's lanes after another's.
            await (await publisher.enqueue(subject, **greedy(1))).end()
        pulls = await publisher.nc.subscribe("$JS.API.CONSUMER.MSG.NEXT.segue_queue.smol_normal@big")
        link.latency_s = 0.03
        heard = [await publisher.enqueue(subject, **greedy(1)) for subject in subjects * 300]
        assert {(await each.end()).error for each in heard} == {None}
        assert 0 < pulls.pending_msgs < 100
