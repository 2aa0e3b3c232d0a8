"""Requests go where their prefix is cached, with no router and no hint, and never wait long for that."""

import asyncio
import json
import signal
from functools import partial

import pytest

from segue.local.witness import random_prompt
from tests.harness import command, metric, total, until, until_metric

CACHING = ("--sim-prefill-ms-per-1k", 5, "--sim-step-ms", 20)


async def start(fleet, count, *flags):
    workers = await asyncio.gather(*(fleet.worker(*CACHING, *flags) for _ in range(count)))
    await acquainted(workers)
    return workers


async def acquainted(workers):
    async def heard(worker, before):
        await until(lambda: above(worker, "segue_directory_reports_total", before + 2 * (len(workers) - 1) - 1))

    await asyncio.gather(*[heard(each, await metric(each, "segue_directory_reports_total")) for each in workers])


async def above(worker, name, value):
    return await metric(worker, name) > value


async def ask(publisher, prompt, max_tokens=2, **fields):
    heard = await (await publisher.enqueue(prompt=prompt, max_tokens=max_tokens, **fields)).end()
    heard.check(prompt, max_tokens)
    return heard.last.get("cached_tokens", 0)


@pytest.mark.parametrize(("placement", "least", "most"), [("cache", 1, 1.15), ("any", 1.5, 3)])
async def test_chats_of_five_turns_cost_little_more_than_the_least_prefill(fleet, publisher, placement, least, most):
    """Turns are long, so all 30 chats overlap. A worker then takes passes up to 1.25 times the mean of 10, plus 2."""
    flags = (*CACHING, "--max-concurrency", 23, "--sim-step-ms", 50, "--placement", placement)
    workers = await asyncio.gather(*(fleet.worker(*flags) for _ in range(3)))
    system = random_prompt(1024)
    if placement == "cache":
        await acquainted(workers)

    async def chat(number):
        prompt = system
        await asyncio.sleep(0.02 * number)
        for _ in range(5):
            await ask(publisher, prompt := prompt + random_prompt(320), 12)

    await asyncio.gather(*map(chat, range(30)))

    assert least <= await total(workers, "segue_prefill_tokens_total") / (1024 + 150 * 320) <= most
    assert max([await metric(each, "segue_generation_tokens_total") for each in workers]) <= 1.5 * 150 * 12 / 3
    [model] = json.loads(await command(fleet, "status", "--json"))["models"]
    hits = await total(workers, "segue_prefix_cache_hits_total") / await total(
        workers, "segue_prefix_cache_queries_total"
    )
    assert model["cache_hit_rate"] == hits


async def test_the_worker_that_has_every_prefix_takes_no_more_than_its_bounded_share(fleet, publisher):
    """The bound for 48 requests on four workers is 1.25 times 12, plus 2. Without it, this one fills its 23 slots."""
    flags, prompts = ("--max-concurrency", 23, "--sim-step-ms", 50), [random_prompt(1024) for _ in range(48)]
    holder = await fleet.worker(*CACHING, *flags)
    await asyncio.gather(*(ask(publisher, prompt, 1) for prompt in prompts))
    others = await start(fleet, 3, *flags)
    for other in others:
        await until(partial(above, other, "segue_directory_prefixes", 47))

    for prompt in prompts:
        await (await publisher.enqueue(prompt=[*prompt, 300], max_tokens=4000)).reach(1)

    assert await total(others, "segue_passes_total", result="taken") >= 2
    assert await metric(holder, "segue_num_requests_running") <= 1.5 * 48 / 4


async def test_a_cold_worker_gets_its_share_of_requests_that_all_have_one_prefix(fleet, publisher):
    workers, shared = await start(fleet, 2), random_prompt(4000)

    async def keep_asking(turns):
        for _ in range(turns):
            await ask(publisher, shared + random_prompt(8), 10)

    await asyncio.gather(*(keep_asking(2) for _ in range(9)))
    cold = await fleet.worker(*CACHING)
    await until(lambda: above(cold, "segue_directory_prefixes", 0))
    await asyncio.gather(*(keep_asking(10) for _ in range(9)))

    assert await metric(cold, "segue_generation_tokens_total") >= 0.7 * 900 / 3
    assert await total(workers, "segue_prefill_tokens_total") < 2 * 4000 * 9


@pytest.mark.parametrize("state", ["full", "draining", "frozen", "dead"])
async def test_a_request_runs_elsewhere_if_the_worker_with_its_cache_cannot(fleet, publisher, state):
    """Were it left with that worker, it would not end: nothing redelivers it in time, or takes the worker for hung."""
    fleet.env |= {"SEGUE_ACK_WAIT": "600", "SEGUE_HANG_TIMEOUT": "600", "SEGUE_DRAIN_TIMEOUT": "600"}
    prompt, holder = random_prompt(4000), await fleet.worker(*CACHING, "--max-concurrency", 1)
    await (await publisher.enqueue(prompt=prompt, max_tokens=4000)).reach(1)
    await asyncio.sleep(1.5)  # Its last pulls expire.
    other = await fleet.worker(*CACHING, "--max-concurrency", 2)
    await until(lambda: above(other, "segue_directory_prefixes", 0))
    if state != "full":
        holder.signal({"draining": signal.SIGTERM, "frozen": signal.SIGSTOP, "dead": signal.SIGKILL}[state])

    await ask(publisher, prompt + random_prompt(100))

    assert await metric(other, "segue_prompt_tokens_total") == 4100
    if state in ("full", "frozen"):
        missed = [
            await total([other, holder][: 1 + (state == "full")], "segue_passes_total", result=result)
            for result in ("declined", "expired", "unanswered")
        ]
        assert sum(missed) >= 1


async def test_a_request_waits_at_a_full_worker_for_less_than_the_prefill_that_it_saves(fleet, publisher):
    slow = ("--sim-prefill-ms-per-1k", 1000, "--sim-step-ms", 20, "--max-concurrency", 1)
    prompt, holder = random_prompt(4000), await fleet.worker(*slow)
    first = await (await publisher.enqueue(id="first", prompt=prompt, max_tokens=4000)).reach(1)
    other = await fleet.worker(*slow)
    await until(lambda: above(other, "segue_directory_prefixes", 0))

    second = await publisher.enqueue(prompt=[*prompt, 300], max_tokens=2)
    await until_metric(holder, "segue_num_requests_waiting", 1)
    assert await metric(holder, "segue_num_requests_running") == 1
    await publisher.cancel("first")

    assert ((await second.end()).last["cached_tokens"], (await first.end()).last["finish_reason"]) == (
        4000,
        "cancelled",
    )


async def test_a_prefill_pool_finds_its_caches_and_a_salt_keeps_them_apart(fleet, publisher):
    workers = await start(fleet, 3, "--role", "prefill", "--sim-prefill-ms-per-1k", 32)  # Worth a slow answer's wait.
    await fleet.worker(*CACHING, "--role", "decode")
    prompts = [random_prompt(8000) for _ in range(6)]  # Too large to travel in the pass itself.
    assert [await ask(publisher, prompt) for prompt in prompts] == [0] * 6
    await acquainted(workers)

    # Workers pull in turn, so a prompt that is asked for twice running comes to one that lacks it.
    found = [await ask(publisher, [*prompt, 300]) for prompt in prompts for _ in range(2)]

    assert found.count(8000) >= 10
    assert await total(workers, "segue_passes_total", result="taken") >= 2
    assert await ask(publisher, prompts[0], cache_salt="other") == 0


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_moved_requests_go_to_the_worker_with_their_prompts(fleet, publisher, how):
    """A worker waits for the answer to a pass for as long as the prefill would take, so that is made long."""
    prompts, dear = [random_prompt(2000) for _ in range(2)], ("--sim-prefill-ms-per-1k", 200)
    warm = await fleet.worker(*CACHING, *dear, "--max-concurrency", 4)
    for prompt in prompts:
        await ask(publisher, prompt)
    fillers = [await (await publisher.enqueue(id=f"f{n}", prompt=[300], max_tokens=8000)).reach(1) for n in range(4)]
    leaving = await fleet.worker(*CACHING, "--placement", "any")
    heard = [await (await publisher.enqueue(prompt=prompt, max_tokens=4000)).reach(1) for prompt in prompts]
    cold = await start(fleet, 2, *dear)
    for number in range(len(fillers)):
        await publisher.cancel(f"f{number}")
    await until_metric(warm, "segue_num_requests_running", 0)
    await acquainted([warm, *cold])

    leaving.signal(how)

    await until_metric(warm, "segue_handoffs_total", 2)
    for each in heard:
        await each.reach(len(each.tokens) + 3)
    assert await total(cold, "segue_prefill_tokens_total") == 0
