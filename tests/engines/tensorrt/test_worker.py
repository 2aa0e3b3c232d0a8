"""A whole worker on the stand-in, whose KV memory holds a few requests."""

import os

from tests.engines.conftest import STANDIN
from tests.engines.harness import prompt_of
from tests.harness import metric, until_metric


async def test_what_does_not_fit_waits_in_the_queue_for_another_worker(fleet, publisher, tiny_model, tmp_path):
    (file := tmp_path / "engine.yaml").write_text("kv_cache_config: {max_tokens: 20000}")
    fleet.env |= {"PYTHONPATH": f"{STANDIN}:{os.environ.get('PYTHONPATH', '')}", "STANDIN_STEP_MS": "100"}

    async def start():
        return await fleet.worker("--engine", "tensorrt-llm", "--model", tiny_model.path, "--engine-options", file)

    async def enqueue(seed, lane="normal"):
        request = {"prompt": prompt_of(3400, seed), "max_tokens": 4000, "ignore_eos": True}
        return await publisher.enqueue(f"segue.v1.queue.smol.{lane}", **request)

    first = await start()
    assert await metric(first, "segue_slots") == 2048
    streams = [await enqueue(seed) for seed in range(10)]
    for heard in streams[:5]:
        await heard.reach(10)
    assert await metric(first, "segue_num_requests_running") == await metric(first, "segue_slots") == 5
    # A worker that is short of memory is full, so an urgent request displaces another.
    await (await enqueue(10, "high")).reach(1)
    await until_metric(first, "segue_num_preemptions_total", 1)
    await until_metric(await start(), "segue_num_requests_running", 5)
