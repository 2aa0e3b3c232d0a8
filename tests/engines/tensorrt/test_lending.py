"""Caches that are lent outside prefill and decode."""

import pytest

from segue_schemas.errors import RequestError
from segue_worker.caches.context import Context
from segue_worker.engines.base import Inputs
from tests.engines.harness import greedy, prompt_of
from tests.engines.tensorrt.rig import StartRig
from tests.engines.test_moving_caches import export

TRANSCEIVER = "cache_transceiver_config: {backend: NIXL}\n"


async def test_a_plain_worker_moves_caches_once_its_options_name_a_backend(start: StartRig) -> None:
    assert not (await start()).engine.stats().kv_transport
    rig = await start(TRANSCEIVER, transfer_timeout_s=7)
    assert rig.engine.stats().kv_transport.endswith("/NIXL")
    assert rig.llm.args.cache_transceiver_config.kv_transfer_timeout_ms == 7000


async def test_a_context_that_later_ones_may_have_evicted_is_not_lent(start: StartRig) -> None:
    rig = await start(TRANSCEIVER + "kv_cache_config: {max_tokens: 2048}\n")
    for seed in range(4):
        await rig.driver.generate(prompt_of(640, seed), greedy(1))
    await export(rig.driver, Context(Inputs(prompt_of(640, 3)), []))
    with pytest.raises(RequestError):
        await export(rig.driver, Context(Inputs(prompt_of(640, 0)), []))
