"""Caches move between real processes. tests/simulation/test_caches.py has the cases that turn on time."""

import asyncio
import json
import signal

from tests.engines.conftest import real_model, tiny_model  # noqa: F401
from tests.engines.harness import prompt_of
from tests.harness import command, metric, until_metric


async def test_a_drain_on_transformers_computes_under_a_twentieth_again(fleet, publisher, tiny_model):  # noqa: F811
    flags = "--model", tiny_model.path, "--engine", "transformers", "--drain-timeout", 100, "--hang-timeout", 30
    workers = await asyncio.gather(fleet.worker(*flags), fleet.worker(*flags))
    request = {"prompt": prompt_of(6000), "temperature": 0, "ignore_eos": True}
    moved = await (await publisher.enqueue(id="r", **request, max_tokens=2000)).reach(1)
    owner, successor = workers if await metric(workers[0], "segue_num_requests_running") else workers[::-1]
    owner.signal(signal.SIGTERM)
    await until_metric(successor, "segue_handoffs_total", 1)
    await moved.reach(len(moved.tokens) + 8)
    await publisher.cancel("r")
    assert await owner.exited() == 0
    await moved.end()

    story = json.loads(await command(fleet, "explain", "r", "--json"))
    (model,) = json.loads(await command(fleet, "status", "--json"))["models"]
    assert await metric(successor, "segue_prefill_tokens_total") < 0.05 * 6000
    assert story["recomputed_tokens"] == model["recomputed_tokens"] > 0
    assert 5968 <= story["fetched_tokens"] <= model["fetched_tokens"]
    assert model["fetched_tokens"] == await metric(successor, "segue_kv_transferred_tokens_total")
    calm = await publisher.enqueue(**request, max_tokens=len(moved.tokens), cache_salt="afresh")
    assert (await calm.end()).tokens == moved.tokens
