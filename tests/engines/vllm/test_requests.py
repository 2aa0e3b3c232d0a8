"""What the contract leaves open, on the shared engines."""

import json
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Constraint, Inputs, Job, Sampling
from segue_worker.engines.grammar import Grammars
from tests.engines.harness import LocalKv, greedy, prompt_of
from tests.engines.test_contract import ENDLESS, PROMPT, prefilled
from tests.engines.vllm.rig import STEP_TOKENS

EVERYTHING = Sampling(
    10, min_tokens=6, seed=-1, top_k=50, presence_penalty=-2, frequency_penalty=-2, stop_token_ids=frozenset({2})
)
PAIR = json.dumps({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2})


async def test_penalties_count_a_prefix_that_is_already_in_the_cache(driver):
    """As after a drain's warm-up. The cut is past the end of a block, which holds prompt and prefix."""
    prompt = prompt_of(62)
    whole = await driver.generate(prompt, EVERYTHING)
    assert await driver.generate(prompt, EVERYTHING, prefix=whole[:4]) == whole[4:]
    assert driver.engine.stats().cached_tokens == 64


async def test_min_tokens_holds_for_a_resumed_job_with_penalties(driver):
    sampling = greedy(8, presence_penalty=0.01)
    whole = await driver.generate(PROMPT, sampling)
    sampling = replace(sampling, min_tokens=6, stop_token_ids=frozenset({whole[5]}))
    assert (await driver.generate(PROMPT, sampling, prefix=whole[:4]))[:2] != whole[4:6]


async def test_a_seeded_document_goes_on_the_same_from_any_token(driver, tokenizer):
    sampling = Sampling(60, seed=3, json_schema=PAIR, frequency_penalty=1)
    whole = await driver.generate(PROMPT, sampling)
    assert len(json.loads(tokenizer.decode(whole, skip_special_tokens=False))) == 2
    cuts = {cut: driver.submit(PROMPT, sampling, prefix=whole[:cut]) for cut in (1, len(whole) // 2, len(whole))}
    for cut, job in cuts.items():
        assert await driver.collect(job) == whole[cut:]


async def test_a_grammar_outranks_min_tokens_and_a_forced_stop_token_does_not_end_it(driver, tokenizer):
    stops = frozenset({2, tokenizer.token_to_id("1")})
    sampling = greedy(50, min_tokens=50, stop_token_ids=stops, json_schema='{"const": 212}')
    assert tokenizer.decode(await driver.generate(PROMPT, sampling), skip_special_tokens=False) == "212"


async def test_a_prefix_that_does_not_fit_the_schema_is_not_resumable(driver, tokenizer):
    with pytest.raises(RequestError) as refusal:
        await driver.generate(PROMPT, greedy(9, json_schema=PAIR), prefix=tokenizer.encode("[7").ids)
    assert refusal.value.code == "not_resumable"


def test_draft_tokens_leave_no_trace_on_a_grammar(real_model, tokenizer: Tokenizer):
    import torch

    from segue_worker.engines.vllm.internals import _Grammar

    def mask():
        bitmask = torch.zeros(1, real_model.vocab_size // 32, dtype=torch.int32)
        grammar.fill_bitmask(bitmask, 0)
        return bitmask.tolist()

    rest, space = [*tokenizer.encode("true,false]").ids, 2], tokenizer.encode(" ").ids
    grammar = _Grammar(Grammars(real_model), Constraint(PAIR), tokenizer.encode("[").ids, real_model.eos_token_ids)
    before = mask()
    assert grammar.validate_tokens([*rest, 5]) == rest
    assert grammar.validate_tokens(space * 30) == space * 20
    assert not grammar.accept_tokens("", [rest[0], 2])
    assert grammar.accept_tokens("", rest) and grammar.is_terminated()
    grammar.rollback(len(rest))
    assert mask() == before and not grammar.is_terminated()


async def test_more_stop_tokens_than_vllm_can_hold_back_end_a_job_only_after_min_tokens(driver):
    whole = await driver.generate(PROMPT, greedy(6))
    many = frozenset(range(3, 300))
    assert await driver.generate(PROMPT, greedy(6, min_tokens=3, stop_token_ids=many | {whole[4]})) == whole[:5]
    held = await driver.generate(PROMPT, greedy(3, min_tokens=3, stop_token_ids=many | {whole[1]}))
    assert len(held) == 3 and whole[1] not in held


@pytest.mark.parametrize("prompt", [[60_000], prompt_of(9000)], ids=["unknown-token", "too-long"])
async def test_what_vllm_refuses_ends_only_its_own_job(driver, prompt):
    other = driver.submit(PROMPT, greedy(3))
    with pytest.raises(RequestError) as refusal:
        await driver.generate(prompt, greedy(1))
    assert refusal.value.code == "invalid_request"
    assert len(await driver.collect(other)) == 3


async def test_a_long_prefill_is_progress_and_waiting_jobs_follow_it_by_priority(driver):
    stats, prompt = driver.engine.stats(), prompt_of(24 * STEP_TOKENS)
    first = driver.submit(prompt, greedy(1))
    await driver.until(lambda: stats.progress >= 2)
    assert not driver.output[first]
    # Each takes more than a step, so they end in the order in which they start.
    low, top, normal, canary = (
        driver.submit(prompt_of(STEP_TOKENS + 40, seed), greedy(1), **fields)
        for seed, fields in enumerate([{"priority": -1}, {"priority": 2**31 - 1}, {}, {"canary": True}], 1)
    )
    await driver.collect(low)
    assert driver.ended == [first, canary, top, normal, low]


async def test_an_aborted_job_leaves_vllm_and_frees_its_blocks(driver):
    job = driver.submit(prompt_of(2000), ENDLESS)
    await driver.until(lambda: driver.output[job])
    held = driver.engine.stats().kv_usage
    driver.engine.abort(job)
    small = driver.submit(PROMPT, ENDLESS)
    await driver.until(lambda: len(driver.output[small]) >= 2)
    assert driver.engine.stats().kv_usage < held / 10


async def test_a_decoder_goes_on_exactly_from_a_fetched_cache(driver, start_engine):
    prefiller, decoder = await start_engine(role="prefill"), await start_engine(role="decode")
    job = prefiller.submit(PROMPT, EVERYTHING, prefill_only=True)
    first, kv = await prefiller.collect(job), LocalKv(prefiller.engine, job.ticket)
    rest = await decoder.generate(PROMPT, EVERYTHING, prefix=first, kv=kv)
    assert (first + rest, kv.closes) == (await driver.generate(PROMPT, EVERYTHING), [True])


async def test_without_a_connector_no_cache_is_offered_or_taken(driver, start_engine):
    job = driver.submit(PROMPT, greedy(3), prefill_only=True)
    assert (len(await driver.collect(job)), job.ticket) == (1, None)
    first, kv = await prefilled(await start_engine(role="prefill"))
    assert len(await driver.generate(PROMPT, greedy(3), prefix=first, kv=kv)) == 2
    assert kv.closes == [False]


async def test_a_decoder_recomputes_when_the_prefill_engine_has_died(driver, start_engine):
    """Its worker still offers the cache. This ends the shared prefill engine, so it comes last."""
    prefiller, decoder = await start_engine(role="prefill"), await start_engine(role="decode")
    first, kv = await prefilled(prefiller)
    prefiller.engine._library.shutdown()
    with pytest.raises(RuntimeError, match="has died"):
        await prefiller.until(lambda: False)
    rest = await decoder.generate(PROMPT, greedy(4), prefix=first, kv=kv)
    assert (first + rest, kv.closes) == (await driver.generate(PROMPT, greedy(4)), [False])
    assert decoder.engine.stats().prefilled_tokens == len(PROMPT) + 1


async def test_the_engine_asks_for_no_more_jobs_than_its_kv_memory_holds(driver):
    capacity = driver.engine._library.kv_capacity_tokens
    assert driver.engine.stats().job_limit == capacity // driver.engine.context_length
    driver.engine.submit(job := Job(Inputs(prompt_of(8000)), greedy(1)))
    stats = driver.engine.stats()
    assert stats.job_limit == stats.fitting_jobs == pytest.approx(0.95 * capacity / 8000, abs=1)
    driver.engine.abort(job)
    assert driver.engine.stats().fitting_jobs is None
