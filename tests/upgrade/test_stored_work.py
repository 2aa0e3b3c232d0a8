"""Responses, files and batches pass between the release and this build."""

import asyncio
import json

import openai
import pytest

from tests.fleet.expiry import subjects
from tests.fleet.test_room import HELLO, padded, until_empty, upload
from tests.harness import until, until_metric
from tests.http.batches import assert_right, line, reach, results, submit
from tests.http.callers import greedy


@pytest.fixture
async def fleet(bare_fleet):
    await bare_fleet.start_nats(jetstream="max_file_store: 64MB")
    return bare_fleet


async def test_routers_of_both_builds_read_and_run_each_others_work(builds, callers, tokenizer):
    first, second = builds
    leaving, staying = await asyncio.gather(*(each.router("--declare-model", "smol") for each in builds))
    staying.kill()
    response = await (sdk := callers.sdk(leaving)).responses.create(**padded(600_000), background=True)
    batch = await submit(sdk, [line(index, 20) for index in range(200)])
    worker = await first.worker("--max-concurrency", 8)
    await reach(sdk, batch, 1)
    leaving.kill()
    sdk = callers.sdk(await second.router())
    output, _ = await results(sdk, await reach(sdk, batch))
    assert_right(output, tokenizer, 20)
    await until_metric(worker, "segue_generation_tokens_total", 200 * 20 + 4)
    assert (await sdk.responses.retrieve(response.id)).usage.output_tokens == 4
    assert len(output) == 200


async def test_what_the_release_stored_goes_to_the_keys_name_and_counts_as_its_tenants(fleet, old, new, callers):
    file = fleet.folder / "tenants.yaml"
    flags = "--tenants", file, "--declare-model", "smol"

    def write(*keys, **limits):
        file.write_text(json.dumps({"tenants": [{"name": "t", "api_keys": keys, **limits}]}))

    write("first")
    router = await old.router(*flags)
    sdk = callers.sdk(router, api_key="first")
    response, large = await sdk.responses.create(**HELLO, background=True), await upload(sdk, 900_000)
    batch = await submit(sdk, map(line, range(50)))
    router.kill()
    write({"name": "indexer", "key": "first"})
    (await new.router(*flags)).kill()
    write({"name": "indexer", "key": "second"}, max_storage="1Mi")
    router, worker = await asyncio.gather(new.router(*flags), new.worker())

    sdk = callers.sdk(router, api_key="second")
    assert len((await results(sdk, await reach(sdk, batch)))[0]) == 50
    assert (await sdk.responses.retrieve(response.id)).usage.output_tokens == 4
    await until_metric(worker, "segue_tenant_requests_total", 51, tenant="t")
    with pytest.raises(openai.APIStatusError, match="max_storage"):
        await upload(sdk, 200_000)
    await sdk.files.delete(large.id)
    await upload(sdk, 200_000)


async def test_stores_that_the_release_has_filled_are_usable_again(old, new, publisher, callers):
    router, _ = await asyncio.gather(old.router(), old.worker("--sim-step-ms", 0))
    sdk, js = callers.sdk(router), publisher.nc.jetstream()
    while await sdk.responses.create(**padded(600_000)):
        if (await js.stream_info("segue_responses")).state.first_seq > 1:
            break
    batch = await submit(sdk, [line(at, body=greedy(40, [300 + at], logprobs=20)) for at in range(600)])
    await until(lambda: "has no room" in router.log.read_text())
    router.kill()

    sdk, before = callers.sdk(await new.router()), await subjects(publisher, "responses")
    await sdk.responses.create(**padded(600_000))
    assert before.keys() <= (await subjects(publisher, "responses")).keys()
    await sdk.batches.cancel(batch.id)
    assert (await reach(sdk, batch)).status == "cancelled"
    async for each in sdk.files.list():
        await sdk.files.delete(each.id)
    await until_empty(publisher, "files", "segue.internal.files.data.>")
    await upload(sdk, 1_000_000)
