"""Old processes know nothing of embeddings, and must leave such work alone."""

import asyncio

import openai
import pytest

from tests.harness import metric, until
from tests.http import batches
from tests.pooling.fleets import embedder, embeds, texts


async def test_old_processes_leave_embeddings_and_their_batches_alone(fleet, old, new):
    del fleet.env["SEGUE_SERVED_MODEL_NAME"]
    elder, _, router = await asyncio.gather(old.router(), old.worker("--served-model-name", "smol"), new.router())
    worker = await embedder(fleet, "--sim-step-ms", 300)
    lines = [batches.line(at, url="/v1/embeddings", body={"model": "mini", "input": texts(40)}) for at in range(8)]

    def sdk_of(router):
        return openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{router.port}/v1", api_key="unused", max_retries=0)

    async with sdk_of(router) as sdk:
        batch = await batches.submit(sdk, lines, "/v1/embeddings")
        await until(lambda: metric(worker, "segue_num_requests_running"))
    async with sdk_of(elder) as sdk:
        with pytest.raises(openai.InternalServerError, match="has format 2"):
            await sdk.batches.retrieve(batch.id)
    router.kill()
    worker.kill()
    _, router = await asyncio.gather(embedder(fleet), new.router())
    async with sdk_of(router) as sdk:
        output, errors = await batches.results(sdk, await batches.reach(sdk, batch))
        assert (len(output), errors) == (8, {})
        for line in output.values():
            assert embeds([each["embedding"] for each in line["response"]["body"]["data"]], texts(40))
    assert not any("Traceback" in each.log.read_text() for each in fleet.processes)
