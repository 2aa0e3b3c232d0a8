"""A drained request takes its cache from one real vLLM to another."""

import signal

from segue.local.process import free_port
from tests.engines.harness import prompt_of
from tests.engines.vllm.rig import options_file
from tests.harness import metric, until, until_metric

PATIENCE_S = 600


async def test_under_a_twentieth_of_a_drained_context_is_computed_again(fleet, publisher, tiny_model, tmp_path):
    options = options_file(tmp_path, max_model_len=8192, kv_transfer_config={"kv_connector": "NixlConnector"})
    flags = "--model", tiny_model.path, "--engine", "vllm", "--engine-options", options, "--drain-timeout", PATIENCE_S
    workers = []
    for _ in range(2):
        fleet.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
        workers.append(fleet.launch("worker", *flags))
    for worker in workers:
        await worker.ready(timeout_s=PATIENCE_S)
    request = {"prompt": prompt_of(4000), "temperature": 0, "ignore_eos": True, "max_tokens": 4000}
    moved = await publisher.enqueue(id="moved", **request)
    await until(lambda: moved.tokens, PATIENCE_S)
    owner, successor = workers if await metric(workers[0], "segue_num_requests_running") else workers[::-1]
    owner.signal(signal.SIGTERM)
    await until_metric(successor, "segue_handoffs_total", 1)
    await moved.reach(len(moved.tokens) + 8)
    await publisher.cancel("moved")
    assert await owner.exited() == 0
    assert await metric(successor, "segue_kv_transferred_tokens_total") >= 4000
    assert await metric(successor, "segue_prefill_tokens_total") < 0.05 * 4000

    await moved.end()
    calm = await publisher.enqueue(**request | {"max_tokens": len(moved.tokens), "cache_salt": "afresh"})
    assert (await calm.end(PATIENCE_S)).tokens == moved.tokens
