"""A caller is a key's name within its tenant. It sees only its own work, and pays for only its own."""

import asyncio
import json
import signal
from functools import partial

import openai
import pytest

from segue.local.witness import random_prompt
from segue_schemas.records import FORMAT, PoolInfo, pack
from tests.harness import greedy_tokens, metric, total, until, until_metric
from tests.http.batches import line, reach, results, submit
from tests.http.callers import ENDLESS, PROMPT, greedy

HELLO = {"model": "smol", "input": "Hello", "max_output_tokens": 4}
CACHING = ("--sim-prefill-ms-per-1k", 1)


class TenantsFile:
    def __init__(self, fleet):
        self._fleet, self.path = fleet, fleet.folder / "tenants.yaml"

    def write(self, *tenants):
        self.path.write_text(json.dumps({"tenants": tenants}))

    async def router(self, *arguments):
        return await self._fleet.router("--tenants", self.path, "--declare-model", "smol", *arguments)


@pytest.fixture
def file(fleet):
    return TenantsFile(fleet)


def named(name, *secrets):
    return [{"name": name, "key": each} for each in secrets]


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


async def until_status(callers, router, secret, status):
    async def reached():
        return await (await callers.post(router, b"", bearer(secret), line="GET /v1/models HTTP/1.1")).head() == status

    await until(reached)


@pytest.mark.parametrize(
    ("tenants", "shared"),
    [
        (None, False),
        ([{"name": "unused"}], False),
        ([{"name": "x", "api_keys": ["a"]}, {"name": "y", "api_keys": ["b"]}], False),
        ([{"name": "x", "api_keys": ["a", "b"]}], True),
        ([{"name": "default", "api_keys": ["a", "b"]}], True),
        ([{"name": name, "api_keys": [name], "private_cache": False} for name in "ab"], True),
    ],
    ids=["plain keys", "plain keys beside a file", "two tenants", "one tenant", "listed as default", "opted out"],
)
async def test_cached_tokens_tell_nothing_of_another_callers_prompt(fleet, file, publisher, callers, tenants, shared):
    if tenants:
        file.write(*tenants)
    router = await (file.router if tenants else fleet.router)("--api-key", "a,b")
    await fleet.worker(*CACHING)
    prompt = random_prompt(320)

    async def cached(key):
        answer = await callers.sdk(router, api_key=key).completions.create(**greedy(1, prompt))
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [await cached(key) for key in "aab"] == [0, 320, 320 * shared]
    if not shared:
        assert "cached_tokens" not in (await (await publisher.generate(prompt=prompt, max_tokens=1)).end()).last


async def test_work_stays_with_a_name_while_its_secret_rotates(fleet, file, callers):
    file.write({"name": "search", "api_keys": ["first", "other"], "max_requests": 8})
    *routers, worker = await asyncio.gather(file.router(), file.router(), fleet.worker("--sim-step-ms", 20))
    before, once = callers.sdk(routers[0], api_key="first"), {"extra_headers": {"Idempotency-Key": "k"}}
    unnamed = await before.responses.create(**HELLO, **once)
    batches = [await submit(before, [line(index, ENDLESS) for index in range(50)])]
    file.write({"name": "search", "api_keys": [*named("indexer", "first", "second"), "other"], "max_requests": 8})
    await until_status(callers, routers[0], "second", 200)
    later = await before.responses.create(**HELLO, previous_response_id=unnamed.id)
    batches.append(await submit(before, [line(index, ENDLESS) for index in range(50)]))
    await until_metric(routers[1], "segue_tenant_demand_requests", 4, tenant="search")

    file.write({"name": "search", "api_keys": [*named("indexer", "third"), "other"], "max_requests": 8})
    await until_status(callers, routers[1], "first", 401)
    routers[0].kill()

    for router in (routers[1], await file.router()):
        after, stranger = (callers.sdk(router, api_key=key) for key in ("third", "other"))
        assert [await after.responses.retrieve(each.id) for each in (unnamed, later)] == [unnamed, later]
        assert await after.responses.create(**HELLO, **once) == unnamed
        assert {each.id async for each in after.files.list()} == {each.input_file_id for each in batches}
        assert {each.id async for each in after.batches.list()} == {each.id for each in batches}
        assert (await stranger.batches.list()).data == (await stranger.files.list()).data == []
        with pytest.raises(openai.NotFoundError):
            await stranger.responses.retrieve(unnamed.id)
    for batch in batches:
        await after.batches.cancel(batch.id)
    for batch in batches:
        assert len((await results(after, await reach(after, batch)))[1]) == 50
    assert await metric(worker, "segue_tenant_requests_total", tenant="default") is None


async def test_a_batch_keeps_its_tenant_when_its_key_and_its_router_are_gone(fleet, file, callers):
    file.write({"name": "search", "api_keys": ["first"], "max_requests": 8})
    first = await file.router()
    await submit(callers.sdk(first, api_key="first"), [line(index) for index in range(40)])
    first.kill()
    file.write({"name": "search", "api_keys": ["second"], "max_requests": 8})
    _, worker = await asyncio.gather(file.router(), fleet.worker())
    await until_metric(worker, "segue_tenant_requests_total", 40, tenant="search")


async def test_a_secret_that_goes_to_another_name_takes_only_its_unnamed_work_along(fleet, file, callers):
    file.write({"name": "t", "api_keys": named("a", "one", "two")})
    router, _ = await asyncio.gather(file.router(), fleet.worker())
    once = {"extra_headers": {"Idempotency-Key": "k"}}
    made = await callers.sdk(router, api_key="one").responses.create(**HELLO, **once)
    file.write({"name": "t", "api_keys": [*named("a", "two"), *named("b", "one", "three")]})
    await until_status(callers, router, "three", 200)
    with pytest.raises(openai.NotFoundError):
        await callers.sdk(router, api_key="one").responses.retrieve(made.id)
    assert (await callers.sdk(router, api_key="one").responses.create(**HELLO, **once)).id != made.id
    assert await callers.sdk(router, api_key="two").responses.retrieve(made.id) == made


async def test_sighup_reads_the_file_and_neither_a_mistake_nor_an_empty_one_lets_anyone_in(fleet, file, callers):
    file.write({"name": "t", "api_keys": ["key"]})
    router, plain, _ = await asyncio.gather(file.router(), fleet.router(), fleet.worker("--sim-step-ms", 20))
    streams = [await callers.post(each, greedy(ENDLESS, stream=True), bearer("key")) for each in (router, plain)]
    await asyncio.gather(*(each.events(1) for each in streams))
    router.signal(signal.SIGHUP), plain.signal(signal.SIGHUP)
    await until(lambda: "read the tenants again" in router.log.read_text())
    file.write({"name": "t", "api_keys": ["new"], "wieght": 1})
    await until_metric(router, "segue_tenants_file_valid", 0)
    assert "wieght" in router.log.read_text()
    await until_status(callers, router, "key", 200)
    file.write({"name": "t"})
    await until_status(callers, router, "key", 401)
    await until_metric(router, "segue_tenants_file_valid", 1)  # Keys change before the reload has ended.
    assert [len(await each.events(100)) for each in streams] == [100, 100]


async def test_tokens_are_charged_to_a_keys_name_in_metrics_and_logs(fleet, file, callers):
    file.write({"name": "search", "api_keys": [*named("indexer", "one", "two"), *named("idle", "three")]})
    router, worker = await asyncio.gather(file.router("--access-log"), fleet.worker("--access-log", *CACHING))
    prompt, usages = random_prompt(320), []
    for secret, fields in (("one", {}), ("two", {"n": 3})):
        usages.append(
            (await callers.sdk(router, api_key=secret).completions.create(**greedy(5, prompt, **fields))).usage
        )
    sdk = callers.sdk(router, api_key="two")
    batch = await reach(sdk, await submit(sdk, [line(0, body=greedy(5, prompt, n=4))]))

    assert [(each.prompt_tokens, each.completion_tokens) for each in usages] == [(320, 5), (320, 15)]
    assert (batch.usage.input_tokens, batch.usage.input_tokens_details.cached_tokens) == (320, 320)
    await until_metric(worker, "segue_key_generation_tokens_total", 40, tenant="search", key="indexer")
    assert await total([router, worker], "segue_key_prompt_tokens_total", key="indexer") == 960
    assert await total([router, worker], "segue_key_cached_tokens_total") == 640
    assert "prompt_tokens=320 cached_tokens=320 completion_tokens=15" in router.log.read_text()
    assert "tenant=search key=indexer" in router.log.read_text()
    lines = [each for each in worker.log.read_text().splitlines() if "key=indexer" in each]
    assert (len(lines), sum("prompt_tokens=320" in each for each in lines)) == (8, 3)


async def test_tokens_per_minute_holds_across_routers_and_only_for_its_tenant(fleet, file, publisher, callers):
    file.write({"name": "t", "api_keys": ["key"], "tokens_per_minute": 1200}, {"name": "u", "api_keys": ["other"]})
    first, second, _ = await asyncio.gather(file.router(), file.router(), fleet.worker("--sim-step-ms", 0))
    for _ in range(10):  # Each is estimated at 259 tokens, and costs 4.
        short = greedy(300, stop_token_ids=greedy_tokens(PROMPT, 1))
        assert await (await callers.post(first, short, bearer("key"))).head() == 200
    assert await (await callers.post(first, greedy(3600), bearer("key"))).head() == 200

    for router in (first, second):
        await until_status(callers, router, "key", 200)  # It asks NATS, whose answer comes after the worker's charge.
        refused = await callers.post(router, greedy(1), bearer("key"))
        assert await refused.error() == (429, "overloaded")
        assert 60 < int(refused.headers["retry-after"]) <= 123
    assert (await (await publisher.generate(tenant="t", prompt=[300])).end()).last["error"]["retry_after_s"] > 60
    assert await (await callers.post(second, greedy(1), bearer("other"))).head() == 200
    file.write({"name": "t", "api_keys": ["key", "new"], "tokens_per_minute": 5000})
    await until_status(callers, second, "new", 200)
    assert await (await callers.post(second, greedy(1), bearer("key"))).head() == 200


async def test_requests_that_have_not_ended_count_towards_tokens_per_minute(file, callers):
    file.write({"name": "t", "api_keys": ["key"], "tokens_per_minute": 100})
    first, second = await asyncio.gather(file.router(), file.router())
    await callers.post(first, greedy(200, n=10), bearer("key"))
    await until_metric(second, "segue_demand_requests", 10)
    assert await (await callers.post(second, greedy(1), bearer("key"))).error() == (429, "overloaded")


@pytest.mark.parametrize("limit", ["places", "bytes"])
async def test_a_key_that_fills_the_queue_leaves_room_for_another_at_every_router(bare_fleet, callers, limit):
    await bare_fleet.start_nats(jetstream="max_file_store: 16MB")
    flags = ("--api-key", "hog,other", "--declare-model", "smol", "--keep-alive", 0.02)
    start = partial(bare_fleet.router, *flags, "--max-queue", 16 if limit == "places" else 10_000)
    first, second = await asyncio.gather(start(), start())
    body = greedy(1, "x" * (30_000 if limit == "bytes" else 1), stream=True)

    async def fill(router, key):
        """Gives how many it could queue. A stream that waits gets its status with its first keep-alive."""
        count = 0
        while (status := await (await callers.post(router, body, bearer(key))).head()) == 200:
            count += 1
        assert status == 429
        return count

    taken = await fill(first, "hog")
    await until_metric(second, "segue_demand_requests", taken)
    assert (
        await (await callers.post(second, b"", bearer("hog"), line="POST /v1/requests/cmpl-0/cancel HTTP/1.1")).head()
        == 404
    )
    assert await fill(second, "hog") <= 1
    assert taken / 10 <= await fill(second, "other") <= taken / 5


@pytest.mark.parametrize(
    "wrapping",
    [{"request": {"priority": 1000}}, {"priority": 1000}, {"request": {"priority": 0}}],
    ids=["in the request", "in the envelope", "only by its lane"],
)
async def test_an_envelope_gets_a_publisher_past_no_ceiling(fleet, file, publisher, wrapping):
    file.write({"name": "t"})
    _, worker = await asyncio.gather(file.router(), fleet.worker("--max-concurrency", 1, "--sim-step-ms", 20))
    await (await publisher.enqueue("segue.v1.queue.smol.normal.t", prompt=[300], max_tokens=ENDLESS)).reach(1)
    subject, heard = publisher.listen()
    request = {"prompt": [301], "max_tokens": 2, "timeout_s": 1.5} | wrapping.get("request", {})
    envelope = json.dumps(wrapping | {"request": request, "listeners": [{"subject": subject}]}).encode()
    await publisher.nc.jetstream().publish("segue.v1.queue.smol.high.t", envelope, headers={"Segue-Format": "1"})
    assert ((await heard.end()).error, await metric(worker, "segue_num_preemptions_total")) == ("deadline_exceeded", 0)


async def test_a_publisher_cannot_have_its_answers_stored_with_the_batches(fleet, publisher, callers):
    router, _ = await asyncio.gather(fleet.router(), fleet.worker())
    await callers.sdk(router).files.create(file=("a", b"x"), purpose="batch")
    stored, js = await publisher.stored("files"), publisher.nc.jetstream()
    request = {"prompt": [300], "max_tokens": 2}
    refused = await (await publisher.generate(**request, reply_to="segue.batch-results.x.1")).end()
    assert "fleet's own subjects" in refused.last["error"]["message"]
    await js.publish(
        "segue.v1.queue.smol.normal", json.dumps(request | {"id": "a", "reply_to": "segue.batch-results.x.1"}).encode()
    )
    notes = await publisher.nc.subscribe("segue.batch-results.>")
    for name, batch in (("b", "x"), ("c", "batch_0")):
        envelope = {"request": request | {"id": name}, "listeners": [{"subject": f"segue.batch-results.{batch}.1"}]}
        await js.publish("segue.v1.queue.smol.normal", json.dumps(envelope).encode(), headers={"Segue-Format": "1"})
    await publisher.queue_empties()
    assert [(await (await publisher.attach(name)).end()).error for name in "abc"] == [*["invalid_request"] * 2, None]
    assert b"finish_reason" not in (await notes.next_msg()).data

    async def swept():
        return await publisher.stored("files") == stored

    await until(swept)


async def test_a_model_is_served_as_soon_as_it_is_listed(fleet, publisher, callers):
    """Before word of it has reached the router, and just after a call that did not find it."""
    router = await fleet.router()
    for number in range(5):
        route = {"line": f"GET /v1/models/m{number} HTTP/1.1"}
        assert await (await callers.post(router, b"", **route)).head() == 404
        record = pack(PoolInfo(FORMAT, f"m{number}"))
        await publisher.nc.jetstream().publish(f"segue.internal.fleet.model.m{number}", record)
        assert await (await callers.post(router, b"", **route)).head() == 200
