"""The engine is full, though it reserves KV blocks for all that a request may make."""

import json
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from segue_worker.engines.base import Sampling
from segue_worker.engines.sim import follows_formula
from segue_worker.engines.tensorrt import slices
from tests.engines.harness import greedy, prompt_of
from tests.engines.tensorrt.rig import PROMPT
from tests.engines.tensorrt.test_replay import ENDS, word_of


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(slices, "FIRST_TOKENS", 8)
    monkeypatch.setattr(slices, "GRAMMAR_TOKENS", 8)


@pytest.mark.parametrize("sampling", [Sampling(1), Sampling(1, seed=1), word_of(5000)], ids=["plain", "seed", "schema"])
async def test_chats_that_may_fill_the_context_run_together_and_in_graphs(start, sampling):
    rig = await start("kv_cache_config: {max_tokens: 450000}", auto_concurrency=True)
    jobs = []
    for _ in range(34):
        jobs.append(job := rig.driver.submit(PROMPT, replace(sampling, max_tokens=99_000)))
        await rig.driver.until(lambda job=job: rig.driver.output[job])
    assert not any(job.done for job in jobs)
    assert (rig.executor.largest_batch, rig.executor.steps_without_graph) == (34, 0)


@pytest.mark.parametrize(
    ("yaml", "options", "jobs"),
    [
        (None, {"auto_concurrency": True}, 2048),
        ("max_batch_size: 64", {"auto_concurrency": True}, 64),
        ("max_batch_size: 64", {"max_concurrency": 100}, 64),
        ("cuda_graph_config: {batch_sizes: [1, 4]}", {"max_concurrency": 100}, 100),
    ],
)
async def test_the_worker_takes_as_many_as_the_engine_runs(start, yaml, options, jobs):
    assert (await start(yaml, **options)).engine.stats().max_jobs == jobs


async def test_graphs_can_be_turned_off(start):
    assert (await start("cuda_graph_config: null")).llm.args.cuda_graph_config is None


async def test_slices_join_up_with_their_scores_and_limits(rig, short_slices):
    job = rig.driver.submit(PROMPT, greedy(70, logprobs=1, min_tokens=20, stop_token_ids=ENDS), score_prompt=True)
    tokens = await rig.driver.collect(job)
    assert len(tokens) == len(job.scores) == 70 and follows_formula(PROMPT, tokens, greedy=True)
    sent = [(each.params.max_tokens, each.params.min_tokens) for each in rig.executor.received]
    assert sent == [(8, 8), (8, 8), (16, 4), (32, None), (6, None)]
    assert rig.engine.stats().prefilled_tokens == len(PROMPT)
    # The engine reports a stop token at the very end of a slice as "length".
    assert await rig.driver.generate(PROMPT, greedy(70, stop_token_ids=frozenset({2, tokens[15]}))) == tokens[:16]


async def test_a_seed_resumes_the_same_in_any_slice_and_replays_only_that_one(rig, short_slices):
    whole = await rig.driver.generate(PROMPT, sampling := Sampling(40, seed=7))
    for cut, slice_start in ((3, 0), (8, 8), (15, 8), (17, 16), (39, 32)):
        rig.executor.received.clear()
        assert await rig.driver.generate(PROMPT, sampling, prefix=whole[:cut]) == whole[cut:]
        assert rig.executor.received[0].prompt == PROMPT + whole[:slice_start]


async def test_a_document_goes_on_across_slices_when_memory_is_short(start, short_slices, weightless_model):
    roomy, short = await start(), await start("kv_cache_config: {max_tokens: 320}")
    whole = await roomy.driver.generate(PROMPT, word_of(60))
    assert await short.driver.generate(PROMPT, word_of(60)) == whole
    assert (len(roomy.executor.received), len(short.executor.received) > 1) == (1, True)
    tokenizer = Tokenizer.from_file(str(weightless_model.path / "tokenizer.json"))
    assert len(json.loads(tokenizer.decode(whole))["word"]) == 60


async def test_no_job_is_asked_for_that_would_wait_for_reserved_blocks(start):
    rig = await start("kv_cache_config: {max_tokens: 12000}", auto_concurrency=True)
    jobs = []
    while len(jobs) < rig.engine.stats().job_limit:
        jobs.append(rig.driver.submit(prompt_of(500, len(jobs)), Sampling(11_000)))
    await rig.driver.until(lambda: len(rig.driver.output[jobs[0]]) > 50)
    stats = rig.engine.stats()
    assert stats.kv_usage < 0.9
    assert rig.executor.largest_batch == 11 and len(jobs) == stats.job_limit == 12


async def test_a_model_ends_a_grammar_with_its_second_end_of_text(rig):
    tokens = await rig.driver.generate([15, *PROMPT], greedy(50, grammar="start: /[a-z]+/", stop_token_ids=ENDS))
    assert len(tokens) == 2 and tokens[-1] in ENDS


async def test_the_context_is_no_longer_than_the_kv_memory_holds(start):
    assert (await start("kv_cache_config: {max_tokens: 4096}")).engine.context_length == 4096
