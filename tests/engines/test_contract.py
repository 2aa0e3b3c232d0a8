"""What a worker may count on from every engine."""

import asyncio
import json
import re
import threading
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Inputs, Job, Sampling, TransferError
from segue_worker.engines.grammar import Grammars, tokenizer_of
from segue_worker.model import Model
from segue_worker.tokens.budget import begin_with
from tests.engines.conftest import Start
from tests.engines.harness import Driver, LocalKv, greedy, prompt_of

PROMPT = prompt_of(70)
ENDLESS = greedy(4000)
SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {"name": {"type": "string", "pattern": "^[a-z]{24}$"}},
        "required": ["name"],
        "additionalProperties": False,
    }
)


def first_new_token(tokens: list[int], start: int) -> int:
    """The first index from `start` whose token has not come before, so that a stop on it falls there."""
    return next(index for index in range(start, len(tokens)) if tokens[index] not in tokens[:index])


async def test_a_job_makes_exactly_its_budget(driver: Driver) -> None:
    assert len(await driver.generate(PROMPT, Sampling(20))) == 20
    assert driver.engine.stats().progress > 0
    await driver.idle()


async def test_the_budget_counts_the_prefix(driver: Driver) -> None:
    assert len(await driver.generate(PROMPT, Sampling(20), prefix=prompt_of(8))) == 12
    assert len(await driver.generate(PROMPT, Sampling(20), prefix=prompt_of(19))) == 1


async def test_jobs_in_a_batch_do_not_affect_each_other(driver: Driver) -> None:
    prompts = [prompt_of(1 + 30 * seed, seed) for seed in range(5)]
    jobs = [driver.submit(prompt, greedy(8)) for prompt in prompts]
    together = [await driver.collect(job) for job in jobs]
    assert together == [await driver.generate(prompt, greedy(8)) for prompt in prompts]


async def test_a_stop_token_ends_the_job_and_is_its_last_token(driver: Driver) -> None:
    whole = await driver.generate(PROMPT, greedy(20))
    stop = first_new_token(whole, 3)
    sampling = greedy(20, stop_token_ids=frozenset({whole[stop]}))
    assert await driver.generate(PROMPT, sampling) == whole[: stop + 1]


async def test_no_stop_token_ends_a_job_before_min_tokens(driver: Driver) -> None:
    whole = await driver.generate(PROMPT, greedy(20))
    sampling = greedy(20, min_tokens=10, stop_token_ids=frozenset({whole[9]}))
    assert len(await driver.generate(PROMPT, sampling)) > 10


async def test_min_tokens_counts_the_prefix(driver: Driver) -> None:
    whole = await driver.generate(PROMPT, greedy(30))
    stop = first_new_token(whole, 10)
    sampling = greedy(30, min_tokens=stop, stop_token_ids=frozenset({whole[stop]}))
    assert await driver.generate(PROMPT, sampling, prefix=whole[:8]) == whole[8 : stop + 1]


async def test_requests_without_a_seed_differ(driver: Driver) -> None:
    jobs = [driver.submit(PROMPT, Sampling(24)) for _ in range(5)]
    assert len({tuple(await driver.collect(job)) for job in jobs}) == 5


@pytest.mark.parametrize("seed", [0, -(2**63), 2**64 - 1])
async def test_a_seed_decides_the_tokens(driver: Driver, seed: int) -> None:
    tokens = await driver.generate(PROMPT, Sampling(24, seed=seed))
    assert await driver.generate(PROMPT, Sampling(24, seed=seed)) == tokens
    assert await driver.generate(PROMPT, Sampling(24, seed=1234)) != tokens


@pytest.mark.parametrize(
    "sampling",
    [
        greedy(12),
        Sampling(12, seed=5),
        greedy(12, presence_penalty=-2, frequency_penalty=-2, repetition_penalty=1.1),
    ],
    ids=["greedy", "seed", "penalties"],
)
async def test_a_resumed_job_goes_on_as_the_engine_says(driver: Driver, sampling: Sampling) -> None:
    whole = await driver.generate(PROMPT, sampling)
    for cut in (1, 5, 11):
        rest = await driver.generate(PROMPT, sampling, prefix=whole[:cut])
        assert len(rest) == 12 - cut
        if driver.engine.resumes_exactly(sampling):
            assert rest == whole[cut:]


async def test_a_schema_resumed_inside_a_string_gives_one_document(
    driver: Driver, engine_name: str, real_model: Model
) -> None:
    sampling = greedy(200, json_schema=SCHEMA, stop_token_ids=real_model.eos_token_ids)
    tokenizer = Tokenizer.from_file(str(real_model.path / "tokenizer.json"))
    prefix = tokenizer.encode('{"name":"al').ids
    try:
        rest = await driver.generate(PROMPT, sampling, prefix=prefix)
    except RequestError as error:
        if engine_name == "sim":
            assert error.code == "invalid_request"
        else:
            assert error.code == "not_resumable"
            assert not driver.engine.resumes_exactly(sampling)
    else:
        assert len(json.loads(tokenizer.decode(prefix + rest))["name"]) == 24


async def test_a_grammar_is_followed_and_resumed(driver: Driver, engine_name: str, real_model: Model) -> None:
    if engine_name == "sim":
        pytest.skip("it follows no grammar")
    tokenizer = Tokenizer.from_file(str(real_model.path / "tokenizer.json"))
    grammar = 'start: "<a>" <[5]> number "</a>"\nnumber: %json {"type": "integer", "minimum": 100, "maximum": 999}'
    sampling = Sampling(20, seed=1, grammar=grammar, stop_token_ids=real_model.eos_token_ids)
    whole = await driver.generate(PROMPT, sampling)
    assert re.fullmatch(r"<a>\d{3}</a>", tokenizer.decode(whole)) and 5 in whole
    cut = whole.index(5) + 2
    assert await driver.generate(PROMPT, sampling, prefix=whole[:cut]) == whole[cut:]


async def test_a_bias_forces_or_bans_a_token(driver: Driver) -> None:
    [first] = await driver.generate(PROMPT, greedy(1))
    assert await driver.generate(PROMPT, greedy(1, logit_bias=((first, -100),))) != [first]
    assert await driver.generate(PROMPT, Sampling(3, logit_bias=((777, 100),)), prefix=[first]) == [777, 777]


@pytest.mark.parametrize("count", [0, 20])
async def test_each_token_has_scores_and_a_resumed_job_has_the_same(driver: Driver, count: int) -> None:
    sampling = Sampling(5, seed=3, logprobs=count)
    whole = driver.submit(PROMPT, sampling)
    rest = driver.submit(PROMPT, sampling, prefix=(await driver.collect(whole))[:3])
    assert await driver.collect(rest) == driver.output[whole][3:]
    for scores in whole.scores:
        values = [value for _, value in scores.top]
        assert len(values) == count and values == sorted(values, reverse=True)
        assert all(scores.logprob <= value <= 0 for value in values[:1])
    assert [each.logprob for each in rest.scores] == pytest.approx([e.logprob for e in whole.scores[3:]], abs=1e-3)


async def test_a_prompt_is_scored_as_its_tokens_were_although_it_is_cached(driver: Driver) -> None:
    made = driver.submit(PROMPT, greedy(3, logprobs=2))
    prompt = PROMPT + await driver.collect(made)
    scored = driver.submit(prompt, greedy(1, logprobs=2), score_prompt=True)
    await driver.collect(scored)
    scores = [scored.prompt_scores(at) for at in range(1, len(prompt))]
    assert [each.logprob for each in scores[-3:]] == pytest.approx([each.logprob for each in made.scores], abs=1e-3)
    assert [token for token, _ in scores[-1].top] == [token for token, _ in made.scores[-1].top]


async def test_scores_are_the_models_own_whatever_the_sampling(driver: Driver, engine_name: str, tiny_model) -> None:
    if engine_name == "sim":
        pytest.skip("it has no model")
    job = driver.submit(PROMPT, Sampling(1, temperature=2, top_k=9, logit_bias=((777, 100),), logprobs=3))
    await driver.collect(job)
    if engine_name == "tensorrt-llm":
        # Its page states this exception: the library biases the logits before it takes their logprobs.
        assert job.scores[0].logprob == pytest.approx(0, abs=1e-3)
        return
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_model.path)(torch.tensor([PROMPT])).logits
    expected = logits[0, -1].log_softmax(0)
    assert job.scores[0].logprob == pytest.approx(expected[777].item(), abs=1e-3)
    assert [token for token, _ in job.scores[0].top] == expected.topk(3).indices.tolist()


async def test_a_grammar_leaves_the_scores_as_they_were(driver: Driver, engine_name: str) -> None:
    if engine_name not in ("transformers", "vllm"):
        pytest.skip("it has no model")
    free = driver.submit(PROMPT, greedy(1, logprobs=3))
    held = driver.submit(PROMPT, greedy(1, logprobs=3, grammar="start: <[777]>"))
    await driver.collect(free)
    assert await driver.collect(held) == [777]
    assert dict(held.scores[0].top) == pytest.approx(dict(free.scores[0].top), abs=1e-3)
    assert held.scores[0].logprob < free.scores[0].logprob


async def test_only_jobs_with_the_same_salt_share_a_cache(driver: Driver) -> None:
    for salt in (None, "a/é", "b"):
        await driver.generate(PROMPT, greedy(1), cache_salt=salt)
    assert driver.engine.stats().cached_tokens == 0
    await driver.collect(job := driver.submit(PROMPT, greedy(1), cache_salt="a/é"))
    assert driver.engine.stats().cached_tokens == job.cached_tokens > 0


async def test_a_bad_schema_ends_only_its_own_job(driver: Driver) -> None:
    other = driver.submit(PROMPT, greedy(30))
    with pytest.raises(RequestError) as refusal:
        await driver.generate(PROMPT, greedy(8, json_schema='{"type": "colour"}'))
    assert refusal.value.code == "invalid_request"
    assert len(await driver.collect(other)) == 30
    await driver.idle()


@pytest.mark.parametrize("after_tokens", [0, 3])
async def test_an_aborted_job_never_changes_again(driver: Driver, after_tokens: int) -> None:
    job = driver.submit(PROMPT, ENDLESS)
    await driver.until(lambda: len(driver.output[job]) >= after_tokens)
    driver.engine.abort(job)
    seen = driver.output[job] + job.tokens
    await driver.generate(PROMPT, greedy(10))
    assert driver.output[job] + job.tokens == seen
    assert (job.done, job.error) == (False, None)
    await driver.idle()


async def test_abort_accepts_a_job_in_any_state(driver: Driver) -> None:
    finished = driver.submit(PROMPT, greedy(1))
    await driver.collect(finished)
    for job in (finished, finished, Job(Inputs(PROMPT), ENDLESS)):
        driver.engine.abort(job)
    assert len(await driver.generate(PROMPT, greedy(2))) == 2


async def test_a_running_job_counts_as_kv_usage(driver: Driver) -> None:
    driver.submit(PROMPT, ENDLESS)
    await driver.until(lambda: 0 < driver.engine.stats().kv_usage <= 1)


async def test_a_warm_up_leaves_little_to_prefill(driver: Driver) -> None:
    prompt, prefix = prompt_of(600), prompt_of(50, seed=1)
    await driver.generate(prompt, greedy(51), prefix=prefix)
    warm = replace(driver.engine.stats())
    await driver.generate(prompt, greedy(60), prefix=[*prefix, 400, 401])
    stats = driver.engine.stats()
    assert (warm.context_tokens, warm.cached_tokens, warm.prefilled_tokens) == (650, 0, 650)
    assert stats.context_tokens == stats.cached_tokens + stats.prefilled_tokens == 650 + 652
    assert stats.prefilled_tokens - warm.prefilled_tokens <= 64


async def test_an_aborted_job_leaves_its_context_in_the_cache(driver: Driver) -> None:
    job = driver.submit(prompt_of(600), ENDLESS)
    await driver.until(lambda: driver.output[job])
    driver.engine.abort(job)
    await driver.generate(prompt_of(600), greedy(1))
    assert driver.engine.stats().cached_tokens >= 600 - 64


async def test_a_canary_shares_no_cache_and_is_not_counted(driver: Driver) -> None:
    assert len(await driver.generate(PROMPT, greedy(1), canary=True)) == 1
    stats = driver.engine.stats()
    assert stats.progress > 0
    assert (stats.context_tokens, stats.prefilled_tokens) == (0, 0)
    await driver.generate(PROMPT, greedy(1))
    await driver.generate(PROMPT, greedy(1), canary=True)
    assert driver.engine.stats().cached_tokens == 0


async def prefilled(prefiller: Driver) -> tuple[list[int], LocalKv]:
    job = prefiller.submit(PROMPT, greedy(12), prefill_only=True)
    first = await prefiller.collect(job)
    assert len(first) == 1
    return first, LocalKv(prefiller.engine, job.ticket)


async def test_a_decoder_with_the_cache_does_no_prefill(driver: Driver, start_engine: Start) -> None:
    prefiller, decoder = await start_engine(role="prefill"), await start_engine(role="decode")
    first, kv = await prefilled(prefiller)
    assert prefiller.engine.stats().kv_usage > 0
    rest = await decoder.generate(PROMPT, greedy(12), prefix=first, kv=kv)
    assert first + rest == await driver.generate(PROMPT, greedy(12))
    assert decoder.engine.stats().prefilled_tokens == 0
    assert kv.closes == [True]
    await prefiller.idle()
    await decoder.idle()


async def test_a_decoder_recomputes_a_cache_that_is_gone(driver: Driver, start_engine: Start) -> None:
    prefiller, decoder = await start_engine(role="prefill"), await start_engine(role="decode")
    first, kv = await prefilled(prefiller)
    prefiller.engine.free_kv(kv.ticket)
    rest = await decoder.generate(PROMPT, greedy(12), prefix=first, kv=kv)
    assert first + rest == await driver.generate(PROMPT, greedy(12))
    assert decoder.engine.stats().prefilled_tokens >= len(PROMPT)
    assert kv.closes == [False]


async def test_a_job_with_scores_passes_from_a_prefiller_to_a_decoder(driver: Driver, start_engine: Start) -> None:
    prefiller, decoder = await start_engine(role="prefill"), await start_engine(role="decode")
    sampling = greedy(3, logprobs=1)
    first, whole = prefiller.submit(PROMPT, sampling, prefill_only=True), driver.submit(PROMPT, sampling)
    prefix = await prefiller.collect(first)
    rest = decoder.submit(PROMPT, sampling, prefix=prefix, kv=first.ticket and LocalKv(prefiller.engine, first.ticket))
    assert prefix + await decoder.collect(rest) == await driver.collect(whole)
    moved, calm = ([each.logprob for each in scores] for scores in (first.scores + rest.scores, whole.scores))
    assert moved == pytest.approx(calm, abs=1e-3)


@pytest.mark.parametrize("reads", [0, 1], ids=["before", "during"])
async def test_an_abort_around_a_transfer_frees_both_sides(start_engine: Start, reads: int) -> None:
    prefiller, decoder = await start_engine(role="prefill"), await start_engine(role="decode")
    first, kv = await prefilled(prefiller)
    kv.flowing.clear()
    job = decoder.submit(PROMPT, greedy(12), prefix=first, kv=kv)
    await decoder.until(lambda: kv.reads >= reads)
    decoder.engine.abort(job)
    decoder.engine.abort(job)
    await decoder.until(lambda: kv.closes)
    await prefiller.idle()
    await decoder.idle()
    assert kv.closes == [False]
    assert not decoder.output[job] and not job.done


async def test_a_freed_cache_cannot_be_read(start_engine: Start) -> None:
    prefiller = await start_engine(role="prefill")
    _, kv = await prefilled(prefiller)
    for ticket in (kv.ticket, kv.ticket, b"unknown"):
        prefiller.engine.free_kv(ticket)
        with pytest.raises(TransferError):
            await prefiller.engine.read_kv(ticket, 0, 1024)
    await prefiller.idle()


THOUGHT_THEN_ANSWER = 'start: thought "yes"\nthought[lazy]: /(?s:.*)<\\/think>/'


async def test_a_grammar_goes_on_after_a_thinking_budget(driver: Driver, engine_name: str, tiny_model: Model) -> None:
    if engine_name == "sim":
        pytest.skip("it has no grammars")
    tokenizer = tokenizer_of(tiny_model)
    thought, closing = (tokenizer.encode(text, add_special_tokens=False).ids for text in ("Let me see", "</think>"))
    sampling = Sampling(30, seed=1, stop_token_ids=tiny_model.eos_token_ids, grammar=THOUGHT_THEN_ANSWER, logprobs=1)
    begin_with(job := Job(Inputs(prompt_of(8)), sampling, thought), closing)
    driver.engine.submit(job)
    assert tokenizer.decode(await driver.collect(job)) == "</think>yes"


async def test_slow_schemas_leave_the_loops_threads_to_other_requests(
    driver: Driver, engine_name: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    if engine_name == "sim":
        pytest.skip("it has no grammars")
    compiling, may_end, real = threading.Event(), threading.Event(), Grammars.start
    monkeypatch.setattr(Grammars, "start", lambda *each: (compiling.set(), may_end.wait(), real(*each))[-1])
    jobs = [driver.submit(prompt_of(8), greedy(4, grammar='start: "a"')) for _ in range(32)]
    try:
        await driver.until(compiling.is_set)
        await asyncio.wait_for(asyncio.to_thread(int), 10)
    finally:
        for job in jobs:
            driver.engine.abort(job)
        may_end.set()
