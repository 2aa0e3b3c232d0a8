"""LoRA adapters on a running fleet. On the sim engine, an adapter's `sim_seed` shows in every token."""

import asyncio
import json
import signal

import pytest

from tests.adapters import write_adapter
from tests.harness import QUEUE, command, greedy_tokens, metric, total, until
from tests.http import batches
from tests.http.callers import HELLO, PROMPT, greedy, texts


@pytest.fixture
def adapter(fleet):
    fleet.env["XDG_CACHE_HOME"] = str(fleet.folder / "cache")
    return lambda name, seed, **changes: write_adapter(fleet.folder / name, seed, **changes)


def tokens_with(seed, count, prompt=PROMPT):
    return greedy_tokens(prompt, count, seed)


async def test_an_adapter_works_at_every_door(fleet, adapter, publisher, client, callers, tokenizer):
    router, _ = await asyncio.gather(fleet.router(), fleet.worker("--lora-modules", f"org/sql={adapter('a', 1)}"))
    sdk, wrong = callers.sdk(router), adapter("wrong", 3, use_dora=True)
    assert "`use_dora`" in await command(fleet, "adapter", "add", "chat", wrong, "--model=smol", status=1)
    await command(fleet, "adapter", "add", "chat", adapter("b", 2), "--model", "smol")
    listed = json.loads(await command(fleet, "adapter", "--json"))
    assert [(each["name"], each["pool"], each["rank"]) for each in listed] == [
        ("chat", "smol", 4),
        ("org/sql", "smol", 4),
    ]
    cards = {each.id: getattr(each, "parent", None) for each in (await sdk.models.list()).data}
    assert cards == {"smol": None, "org/sql": "smol", "chat": "smol"}

    for subject in (QUEUE, "segue.v1.queue.org_sql.normal"):
        heard = await publisher.enqueue(subject, **greedy(5, model="org/sql"))
        assert (await heard.end()).tokens == tokens_with(1, 5)
    for seed, name in enumerate(cards):
        assert (await client.generate(**greedy(5, model=name))).token_ids == tokens_with(seed, 5)
    chat = {"model": "chat", "messages": HELLO}
    prompt = (await (await callers.post(router, chat, line="POST /tokenize HTTP/1.1")).json())["tokens"]
    chat |= {"max_tokens": 5, "temperature": 0}
    message = await (await callers.post(router, chat, line="POST /v1/messages HTTP/1.1")).json()
    assert {
        (await sdk.chat.completions.create(**chat)).choices[0].message.content,
        (await sdk.responses.create(model="chat", input=HELLO, max_output_tokens=5, temperature=0)).output_text,
        message["content"][0]["text"],
    } == {tokenizer.decode(tokens_with(2, 5, prompt))}
    batch = await batches.submit(sdk, [batches.line(0, body=greedy(5, model="chat"))])
    output, _ = await batches.results(sdk, await batches.reach(sdk, batch))
    assert output["line 0"]["response"]["body"]["choices"][0]["text"] == tokenizer.decode(tokens_with(2, 5))

    await command(fleet, "adapter", "remove", "chat")
    assert "chat" not in [each.id for each in (await sdk.models.list()).data]
    assert await (await callers.post(router, greedy(5, model="chat"))).error() == (404, "model_not_found")
    assert (await (await publisher.enqueue(**greedy(5, model="chat"))).end()).error == "unknown_model"

    failed = fleet.launch("worker", "--lora-modules", f"x={wrong}")
    assert (await failed.exited(), "`use_dora`" in failed.log.read_text()) == (1, True)


async def test_streams_keep_their_weights_through_every_fault_and_change(fleet, adapter, publisher, callers, tokenizer):
    modules = ("--lora-modules", f"reused={adapter('a', 1)}", "--lora-modules", f"gone={adapter('b', 2)}")
    slow, count = ("--sim-step-ms", 100), 1500
    doomed, first = await asyncio.gather(fleet.router(), fleet.worker(*modules, *slow))
    seeds = {"smol": 0, "reused": 1, "gone": 2}
    streams = [
        (seed, await (await send(**greedy(count, model=name))).reach(2))
        for name, seed in seeds.items()
        for send in (publisher.generate, publisher.enqueue)
    ]
    call, keyed = greedy(count, model="gone", stream=True), {"Idempotency-Key": "one"}
    before = await (await callers.post(doomed, call, keyed)).events(2)
    doomed.kill()
    await command(fleet, "adapter", "add", "reused", adapter("a", 3), "--model=smol")
    await command(fleet, "adapter", "remove", "gone")

    router, second = await asyncio.gather(fleet.router(), fleet.worker(*slow))
    first.kill()
    await until(lambda: running(second, 7))
    resumed = await callers.post(router, call, keyed | {"Last-Event-ID": before[-1].id})
    assert await resumed.head() == 200
    await fleet.worker("--sim-step-ms", 0)
    second.signal(signal.SIGTERM)
    for seed, heard in streams:
        assert ((await heard.end()).tokens, heard.last["migrations"]) == (tokens_with(seed, count), 2)
    assert texts(before + await resumed.events()) == [tokenizer.decode(tokens_with(2, count))]
    assert (await (await publisher.generate(**greedy(5, model="reused"))).end()).tokens == tokens_with(3, 5)


async def running(worker, count):
    return await metric(worker, "segue_num_requests_running") == count


async def test_adapters_share_no_cache_and_take_turns_within_the_bound(fleet, adapter, client):
    modules = [f"--lora-modules={name}={adapter(name, seed)}" for seed, name in enumerate("abc", 1)]
    flags = (*modules, "--max-loras=2", "--sim-cache-tokens=9999")
    router, worker = await asyncio.gather(fleet.router(), fleet.worker(*flags))
    prompt = list(range(300, 364))

    async def hits(name):
        before = await metric(worker, "segue_prefix_cache_hits_total")
        await client.generate(**greedy(1, prompt, model=name))
        return await metric(worker, "segue_prefix_cache_hits_total") - before

    assert [await hits(name) for name in ("smol", "a", "b", "a")] == [0, 0, 0, 64]
    await command(fleet, "adapter", "add", "a", adapter("a", 4), "--model=smol")
    await router.get("/v1/models")  # The router reads the change for this, if word of it is still on its way.
    assert await hits("a") == 0
    seeds = {"smol": 0, "a": 4, "b": 2, "c": 3}
    answers = await asyncio.gather(*(client.generate(**greedy(40, model=name)) for name in [*seeds] * 2))
    assert [each.token_ids for each in answers] == [tokens_with(seed, 40) for seed in seeds.values()] * 2
    assert await metric(worker, "segue_adapters_loaded") == 2


async def test_a_request_prefers_a_worker_that_has_its_adapter(fleet, adapter, client):
    _, holder = await asyncio.gather(fleet.router(), fleet.worker("--lora-modules", f"a={adapter('a', 1)}"))
    other = await fleet.worker()
    await until(lambda: metric(other, "segue_directory_reports_total"))
    while await total([other], "segue_passes_total") < 3:
        assert (await client.generate(**greedy(2, model="a"))).token_ids == tokens_with(1, 2)
        assert await metric(other, "segue_adapter_loads_total") == 0
    holder.signal(signal.SIGTERM)
    await holder.exited()
    assert (await client.generate(**greedy(2, model="a"))).token_ids == tokens_with(1, 2)
    assert await metric(other, "segue_adapter_loads_total") == 1


async def test_a_stream_waits_for_a_worker_that_can_load_its_weights(fleet, adapter, publisher):
    first = await fleet.worker("--lora-modules", f"a={adapter('a', 1)}", "--sim-step-ms", 100)
    heard = await (await publisher.enqueue(**greedy(1000, model="a"))).reach(2)
    adapter("a", 2)
    fleet.env["XDG_CACHE_HOME"] = str(fleet.folder / "another machine")
    second = await fleet.worker("--sim-step-ms", 0)
    first.kill()
    await until(lambda: "changed since it was added" in second.log.read_text())
    adapter("a", 1)
    assert (await heard.end()).tokens == tokens_with(1, 1000)


async def test_a_moved_cache_serves_only_its_own_adapter(fleet, adapter, publisher):
    caching, prompt = ("--sim-prefill-ms-per-1k", 200), list(range(300, 2300))
    first = await fleet.worker("--lora-modules", f"a={adapter('a', 1)}", *caching, "--sim-step-ms", 100)
    heard = await (await publisher.enqueue(**greedy(1000, prompt, model="a"))).reach(2)
    second = await fleet.worker(*caching, "--sim-step-ms", 0)
    await until(lambda: metric(second, "segue_directory_reports_total"))
    first.signal(signal.SIGTERM)
    assert (await heard.end()).tokens == tokens_with(1, 1000, prompt)
    assert await metric(second, "segue_kv_transferred_tokens_total") >= len(prompt) - 32
    hits = await metric(second, "segue_prefix_cache_hits_total")
    await (await publisher.enqueue(**greedy(1, prompt))).end()
    assert await metric(second, "segue_prefix_cache_hits_total") == hits
