"""Tenants' lanes, stored bodies and journal shards, none of which the release can read."""

import asyncio
import signal

import pytest

from segue import RequestError
from segue.local.witness import random_prompt
from tests.fleet.load import MOVES, Streams
from tests.harness import greedy_tokens, until, until_metric
from tests.http.callers import greedy, greedy_text, read_text

SLOW, QUICK = ("--sim-step-ms", 20), ("--sim-step-ms", 1)
SHARDED = ("--journal-shards", 2)


@pytest.fixture
def tenants(fleet):
    (file := fleet.folder / "tenants.yaml").write_text("tenants: [{name: a, api_keys: [sk-first]}]")
    return "--tenants", file


@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_a_tenant_is_served_while_builds_run_side_by_side(old, new, tenants, callers, tokenizer, move):
    router, staying = await asyncio.gather(new.router(*tenants), old.worker(*QUICK, "--max-concurrency", 1))
    blocker = await callers.sdk(router).completions.create(**greedy(8000), stream=True)
    await until_metric(staying, "segue_num_requests_running", 1)
    leaving = await new.worker(*SLOW)
    call = await callers.sdk(router).completions.create(**greedy(2000), stream=True)
    start = await read_text(call, 3)
    leaving.signal(MOVES[move])
    await blocker.close()
    assert start + await read_text(call) == greedy_text(tokenizer, 2000)


async def test_a_rollback_drains_a_tenants_lane_and_a_stored_body_to_the_release(old, new, tenants, publisher, client):
    _, leaving = await asyncio.gather(new.router(*tenants), new.worker(*SLOW))
    prompt = random_prompt(8)
    bulk = [f"{number:>1024}" for number in range(64)]
    frames = client.stream(prompt, max_tokens=2000, temperature=0, tenant="a", stop=bulk)
    tokens = (await anext(frames)).token_ids
    queue = await publisher.nc.jetstream().stream_info("segue_queue", "segue.v1.queue.>")
    assert (list(queue.state.subjects), await publisher.stored("bodies")) == (["segue.v1.queue.smol.normal.a"], 2)
    await old.worker(*QUICK)
    leaving.signal(signal.SIGTERM)
    rest = [frame async for frame in frames]
    tokens += [token for frame in rest for token in frame.token_ids]
    assert (tokens, rest[-1].migrations) == (greedy_tokens(prompt, 2000), 1)


async def test_a_request_above_the_payload_limit_is_turned_away_beside_the_release(old, new, publisher, client):
    await asyncio.gather(new.router(), old.worker(), new.worker())
    with pytest.raises(RequestError, match="later release"):
        await client.generate("word " * 400_000, max_tokens=1)
    assert await publisher.stored("queue") == 0


async def test_no_worker_takes_a_shard_beside_the_release(old, new):
    await old.worker()
    worker = await new.worker(*SHARDED)
    assert "--journal-shards has no effect" in worker.log.read_text()
    assert "~" not in worker.log.read_text()


async def test_the_release_leaves_alone_the_requests_of_a_dead_worker_on_a_shard(old, new, publisher, tokenizer):
    """Rule 17. It would find no journal, and end them."""
    first = await new.worker(*SHARDED, "--ack-wait", 2)
    second = await new.worker(*SHARDED)
    other, sharded = sorted((first, second), key=lambda each: "~1 is ready" in each.log.read_text())
    other.signal(signal.SIGTERM)
    await other.exited()
    streams = await Streams(2, 8000).start(publisher.enqueue)
    sharded.kill()
    watcher = await old.worker()

    async def delivered_again():
        return (await publisher.nc.jetstream().consumer_info("segue_queue", "smol_normal")).delivered.consumer_seq > 6

    await until(delivered_again)
    watcher.signal(signal.SIGTERM)
    await watcher.exited()
    await new.worker("--sim-step-ms", 0)
    await streams.end_whole(tokenizer)
