"""Work for embeddings survives a drain, a kill and a dead router, and each input appears once."""

import asyncio
import json
import shutil
import signal

import aiohttp
import pytest

from segue_schemas.callers import secret_digest
from tests.harness import metric, until
from tests.pooling.fleets import STUCK, embedder, embeds, folder, texts, tokens_in
from tests.pooling.models import EMBEDDER

INPUTS = texts(512)


@pytest.fixture(autouse=True)
def one_name(bare_fleet):
    del bare_fleet.env["SEGUE_SERVED_MODEL_NAME"]


@pytest.fixture
async def embed():
    async def embed(router, inputs=INPUTS, headers=None, **fields):
        url = f"http://127.0.0.1:{router.port}/v1/embeddings"
        async with session.post(url, json={"input": inputs, **fields}, headers=headers) as response:
            return response.status, await response.json()

    async with aiohttp.ClientSession() as session:
        yield embed


async def holds_work(worker):
    async def running():
        return await metric(worker, "segue_num_requests_running") >= 2

    await until(running)


def assert_whole(answer):
    status, body = answer
    assert status == 200, body
    assert embeds([each["embedding"] for each in body["data"]], INPUTS)
    assert body["usage"]["prompt_tokens"] == tokens_in(INPUTS)


@pytest.mark.parametrize(("fault", "cause"), [(signal.SIGKILL, "crash"), (signal.SIGTERM, "drain")])
async def test_what_a_worker_held_is_done_again_and_charged_once(fleet, embed, publisher, fault, cause):
    router, first = await asyncio.gather(fleet.router(), embedder(fleet, *STUCK, "--drain-timeout", 0.5))
    inbox = await publisher.nc.subscribe("frames")
    await publisher.nc.publish("segue.v1.embed", json.dumps({"input": INPUTS[:32]}).encode(), "frames")
    await until(lambda: metric(first, "segue_num_requests_running"))
    call = asyncio.create_task(embed(router))
    await holds_work(first)
    second = await embedder(fleet)
    first.signal(fault)
    assert_whole(await call)
    frame = json.loads((await inbox.next_msg(60)).data)
    assert embeds(frame["embeddings"], INPUTS[:32])
    await publisher.queue_empties()
    assert (frame["migrations"], inbox.pending_msgs) == (1, 0)
    assert await metric(second, "segue_handoffs_total", cause=cause) >= 2
    assert await metric(second, "segue_key_prompt_tokens_total") == tokens_in(INPUTS + INPUTS[:32])


async def test_a_call_outlives_its_router_and_is_not_computed_twice(fleet, embed, client):
    first, second, worker = await asyncio.gather(fleet.router(), fleet.router(), embedder(fleet, "--sim-step-ms", 60))
    keyed = {"Idempotency-Key": "once"}
    call, own = asyncio.create_task(embed(first, headers=keyed)), asyncio.create_task(client.embed(INPUTS))
    await holds_work(worker)
    first.kill()
    with pytest.raises(aiohttp.ClientError):
        await call
    assert_whole(await embed(second, headers=keyed))
    assert embeds((await own).embeddings, INPUTS)
    assert await metric(worker, "segue_prefill_tokens_total") == 2 * tokens_in(INPUTS)


async def test_an_urgent_call_overtakes_a_large_one_which_a_cancel_ends_whole(fleet, embed):
    router, worker = await asyncio.gather(fleet.router(), embedder(fleet, "--sim-step-ms", 200))
    keyed = {"Idempotency-Key": "large"}
    large = asyncio.create_task(embed(router, texts(2048), keyed))
    await holds_work(worker)
    assert (await embed(router, "a query", priority=1))[0] == 200
    assert await metric(worker, "segue_prefill_tokens_total") < tokens_in(texts(1024))
    call_id = f"embd-{secret_digest(secret_digest('') + 'large')[:32]}"
    async with aiohttp.request("POST", f"http://127.0.0.1:{router.port}/v1/requests/{call_id}/cancel") as response:
        assert response.status == 200
    status, body = await large
    assert (status, "was cancelled" in body["error"]["message"]) == (400, True)


async def test_a_call_whose_answer_cannot_fit_the_router_is_refused_before_any_work(fleet, embed):
    wide = fleet.folder / "wide"
    shutil.copytree(folder(EMBEDDER), wide, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((wide / "config.json").read_text())
    (wide / "config.json").write_text(json.dumps(config | {"hidden_size": 12 * 512}))
    router, worker = await asyncio.gather(fleet.router("--max-memory-mib", 256), fleet.worker("--model", wide))
    status, body = await embed(router, texts(2048))
    assert (status, "--max-memory-mib" in body["error"]["message"]) == (413, True)
    assert await metric(worker, "segue_prompt_tokens_total") == 0
    assert (await embed(router, texts(2048), dimensions=16))[0] == 200
