"""The transformers engine, beyond the contract. It runs on CUDA or MPS where there is one."""

import asyncio
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from segue_schemas.errors import RequestError
from segue_worker.engines import EngineOptions, create_engine
from segue_worker.engines.base import Sampling
from segue_worker.engines.hf import engine as hf_engine
from segue_worker.engines.hf.attention import KvBuffer, Network
from segue_worker.model import Model
from tests.engines.conftest import Start
from tests.engines.harness import Driver, LocalKv, greedy, prompt_of

PROMPT = prompt_of(40)
LONG = 4000
SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {"name": {"type": "string", "minLength": 20, "maxLength": 30}},
        "required": ["name"],
        "additionalProperties": False,
    }
)


@pytest.fixture
def engine_name() -> str:
    return "transformers"


@pytest.fixture(scope="module")
def tokenizer(real_model: Model) -> Tokenizer:
    return Tokenizer.from_file(str(real_model.path / "tokenizer.json"))


async def test_the_real_model_agrees_with_generate_wherever_it_runs(
    launch: Start, real_model: Model, tokenizer: Tokenizer
) -> None:
    prompt = tokenizer.encode("<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n").ids
    first, second = await launch("transformers", real_model), await launch("transformers", real_model)
    stock = AutoModelForCausalLM.from_pretrained(real_model.path, dtype=torch.float32)
    expected = stock.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0, len(prompt) :].tolist()

    whole = first.submit(prompt, greedy(12))
    resumed = first.submit(prompt, greedy(12), prefix=expected[:5])
    prefill = first.submit(prompt, greedy(12), prefill_only=True)
    assert await first.collect(whole) == expected
    assert await first.collect(resumed) == expected[5:]
    assert await first.collect(prefill) == expected[:1]
    kv = LocalKv(first.engine, prefill.ticket, chunk_bytes=1 << 16)
    assert await second.generate(prompt, greedy(12), prefix=expected[:1], kv=kv) == expected[1:]
    assert second.engine.stats().prefilled_tokens == 0


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(16, seed=3, temperature=1.3, top_p=0.9, top_k=500, min_p=0.001),
        Sampling(16, seed=3, top_k=8, presence_penalty=-2, frequency_penalty=-2, repetition_penalty=0.7),
        Sampling(60, seed=3, json_schema=SCHEMA),
    ],
    ids=["seed", "penalties", "schema"],
)
async def test_a_resume_at_any_token_gives_the_same_tokens(start_engine: Start, sampling: Sampling) -> None:
    first, second = await start_engine(), await start_engine()
    whole = await first.generate(PROMPT, sampling)
    assert whole != await first.generate(PROMPT, Sampling(len(whole), seed=3))
    jobs = [second.submit(PROMPT, sampling, prefix=whole[:cut]) for cut in range(1, len(whole))]
    for job in jobs:
        assert job.prefix + await second.collect(job) == whole


async def test_a_complete_document_ends_the_job_despite_min_tokens(driver: Driver, tokenizer: Tokenizer) -> None:
    sampling = greedy(200, min_tokens=200, json_schema=SCHEMA)
    tokens = await driver.generate(PROMPT, sampling)
    assert len(tokens) < 200
    assert 20 <= len(json.loads(tokenizer.decode(tokens))["name"]) <= 30
    assert await driver.generate(PROMPT, sampling, prefix=tokens) == []


async def test_chunked_and_cached_prefills_give_the_same_tokens(start_engine: Start, tiny_model: Model) -> None:
    driver, prompt = await start_engine(), prompt_of(2100)
    stock = AutoModelForCausalLM.from_pretrained(tiny_model.path)
    expected = stock.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)[0, 2100:].tolist()
    jobs = [driver.submit(prompt, greedy(8)) for _ in range(3)]
    assert [await driver.collect(job) for job in jobs] == [expected] * 3
    stats = driver.engine.stats()
    assert stats.cached_tokens >= 2096
    assert stats.cached_tokens + stats.prefilled_tokens == 3 * 2100


async def cached(driver: Driver, prompt: list[int]) -> int:
    before = driver.engine.stats().cached_tokens
    await driver.generate(prompt, greedy(1))
    return driver.engine.stats().cached_tokens - before


async def test_the_cache_drops_the_end_of_its_oldest_context(start_engine: Start) -> None:
    driver = await start_engine(prefix_cache_tokens=160)
    old, new, huge = prompt_of(97, 1), prompt_of(97, 2), prompt_of(400, 3)
    assert [await cached(driver, prompt) for prompt in (old, new, new, old)] == [0, 0, 96, 64]
    assert [await cached(driver, prompt) for prompt in (huge, huge, old)] == [0, 160, 0]


async def test_a_cached_block_serves_only_after_the_same_tokens(driver: Driver) -> None:
    one, two, three = (prompt_of(16, seed) for seed in range(3))
    prompts = [[*one, *two, 5], [*three, 5], [*three, *two, 5], one + two]
    assert [await cached(driver, prompt) for prompt in prompts] == [0, 0, 16, 16]


async def test_memory_bounds_the_cache_and_uncollected_tickets(
    start_engine: Start, monkeypatch: pytest.MonkeyPatch
) -> None:
    token_bytes = 2 * 2 * 2 * 8 * 4
    monkeypatch.setattr("segue_worker.engines.hf.engine.memory_bytes", lambda _: 8 * 96 * token_bytes)
    driver = await start_engine()
    assert [await cached(driver, prompt_of(400)) for _ in range(2)] == [0, 96]
    jobs = [driver.submit(PROMPT, greedy(8), prefill_only=True) for _ in range(3)]
    assert [len(await driver.collect(job)) for job in jobs] == [1, 1, 1]
    assert [job.ticket is not None for job in jobs] == [True, True, False]


async def test_streams_go_on_during_a_long_prefill(driver: Driver) -> None:
    stream = driver.submit(PROMPT, greedy(LONG))
    await driver.until(lambda: driver.output[stream])
    long = driver.submit(prompt_of(LONG, 1), greedy(1))
    await driver.collect(long)
    assert len(driver.output[stream]) >= LONG // 512


async def test_prefill_goes_canary_first_then_warm_resumes_then_by_priority(
    driver: Driver, monkeypatch: pytest.MonkeyPatch
) -> None:
    await driver.generate(PROMPT, greedy(1))
    all_submitted, forward = threading.Event(), Network.forward
    monkeypatch.setattr(Network, "forward", lambda *args: all_submitted.wait() and forward(*args))
    blocker = driver.submit(prompt_of(LONG), greedy(1), priority=99)
    low, none, high = (
        driver.submit(prompt_of(600, seed), greedy(1), priority=priority)
        for seed, priority in enumerate((-1, 0, 10), 1)
    )
    canary = driver.submit([400], greedy(1), canary=True, priority=-9)
    warm = driver.submit(PROMPT, greedy(2), prefix=[400], priority=-5)
    all_submitted.set()
    await driver.collect(low)
    assert driver.ended[1:] == [canary, warm, blocker, high, none, low]


async def test_a_job_aborted_in_mid_step_does_not_get_its_token(
    driver: Driver, monkeypatch: pytest.MonkeyPatch
) -> None:
    stepping, aborted, forward = threading.Event(), threading.Event(), Network.forward

    def forward_after_abort(*args: Any) -> torch.Tensor:
        stepping.set()
        aborted.wait()
        return forward(*args)

    monkeypatch.setattr(Network, "forward", forward_after_abort)
    job = driver.submit(PROMPT, greedy(8))
    await driver.until(stepping.is_set)
    driver.engine.abort(job)
    aborted.set()
    await driver.generate(PROMPT, greedy(1))
    assert not driver.output[job] and not job.tokens


async def test_aborted_prompts_are_not_prefilled(driver: Driver) -> None:
    jobs = [driver.submit(prompt_of(LONG, seed), greedy(8)) for seed in range(10)]
    await driver.until(lambda: driver.engine.stats().prefilled_tokens)
    for job in jobs:
        driver.engine.abort(job)
    before = driver.engine.stats().prefilled_tokens
    await driver.generate(PROMPT, greedy(1))
    assert driver.engine.stats().prefilled_tokens - before <= 2048 + len(PROMPT)
    await driver.idle()


@pytest.mark.parametrize("prompt", [[], [-1], [49152], [400] * 8192], ids=["empty", "low", "high", "long"])
async def test_a_context_that_cannot_be_computed_is_refused(driver: Driver, prompt: list[int]) -> None:
    with pytest.raises(RequestError, match="invalid_request"):
        driver.submit(prompt, greedy(1))


async def test_a_job_ends_when_the_context_is_full(launch: Start, tiny_model: Model) -> None:
    driver = await launch("transformers", replace(tiny_model, context_length=50))
    assert len(await driver.generate(PROMPT, greedy(100))) == 10


async def test_nan_logits_end_only_their_own_job(launch: Start, tiny_model: Model, tmp_path: Path) -> None:
    shutil.copytree(tiny_model.path, tmp_path, dirs_exist_ok=True)
    weights = load_file(tiny_model.path / "model.safetensors")
    weights["model.embed_tokens.weight"][7] = torch.nan
    save_file(weights, tmp_path / "model.safetensors")
    driver = await launch("transformers", replace(tiny_model, path=tmp_path))
    expected = await driver.generate(PROMPT, greedy(10))
    other = driver.submit(PROMPT, greedy(10))
    with pytest.raises(RequestError, match="engine_error"):
        await driver.generate([7, *PROMPT], greedy(10))
    assert await driver.collect(other) == expected


async def test_a_context_that_does_not_fit_the_device_ends_only_its_own_job(
    driver: Driver, monkeypatch: pytest.MonkeyPatch
) -> None:
    reserve = KvBuffer.reserve

    def reserve_up_to_500(kv: KvBuffer, tokens: int) -> None:
        if tokens > 500:
            raise torch.OutOfMemoryError
        reserve(kv, tokens)

    monkeypatch.setattr(KvBuffer, "reserve", reserve_up_to_500)
    other = driver.submit(PROMPT, greedy(10))
    with pytest.raises(RequestError, match="no memory"):
        await driver.generate(prompt_of(600), greedy(1))
    assert len(await driver.collect(other)) == 10


async def test_a_failed_forward_pass_is_fatal(start_engine: Start, monkeypatch: pytest.MonkeyPatch) -> None:
    def fail(*_: Any) -> None:
        raise RuntimeError("the device is lost")

    driver = await start_engine()
    prefill = driver.submit(PROMPT, greedy(8), prefill_only=True)
    first = await driver.collect(prefill)
    kv = LocalKv(driver.engine, prefill.ticket)
    kv.flowing.clear()
    driver.submit(PROMPT, greedy(8), prefix=first, kv=kv)
    monkeypatch.setattr(Network, "forward", fail)
    with pytest.raises(RuntimeError, match="the device is lost"):
        await driver.generate(PROMPT, greedy(1))
    assert kv.closes == [False]


def test_stats_and_close_work_without_a_model_loaded(tiny_model: Model) -> None:
    engine = create_engine("transformers", tiny_model, EngineOptions())
    engine.close()
    assert engine.stats().kv_usage == 0


async def test_an_idle_cpu_starts_a_burst_in_one_step(start_engine: Start, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(hf_engine, "_BURST_GAP_S", 60)
    monkeypatch.setattr(hf_engine, "_BURST_S", 2)
    driver = await start_engine(device="cpu")
    first = driver.submit(PROMPT, greedy(1))
    await asyncio.sleep(0.1)
    await driver.generate(prompt_of(40, 1), greedy(1))
    assert await driver.collect(first)
    assert driver.engine.stats().progress == 1
