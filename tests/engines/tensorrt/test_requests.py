"""How jobs reach TensorRT-LLM, and which never do."""

import itertools
import json
from typing import Any

import pytest
from tokenizers import Tokenizer

from segue_worker.engines.base import Sampling
from segue_worker.engines.sim import follows_formula
from segue_worker.engines.tensorrt import slices
from segue_worker.model import Model
from tests.engines.harness import greedy, prompt_of
from tests.engines.tensorrt.rig import PROMPT, Rig, StartRig

SCHEMA = json.dumps({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]})


async def test_priority_reaches_the_engine_clamped(rig: Rig) -> None:
    table = {0: 0.5, 1: 0.6, 2: 0.7, 5: 1.0, 50: 1.0, -5: 0.0, -50: 0.0}
    assert {given: (await rig.sent(greedy(1), priority=given)).priority for given in table} == table


async def test_a_higher_priority_leaves_the_queue_first(start: StartRig) -> None:
    rig = await start("max_batch_size: 1")
    blocker = rig.driver.submit(PROMPT, greedy(90_000))
    await rig.driver.until(lambda: rig.driver.output[blocker])
    low, normal, high = (rig.driver.submit(PROMPT, greedy(2), priority=priority) for priority in (-1, 0, 1))
    await rig.driver.until(lambda: len(rig.executor.waiting) == 3)
    rig.engine.abort(blocker)
    await rig.driver.collect(low)
    assert rig.driver.ended == [high, normal, low]


async def test_priority_and_the_canary_go_first_when_the_kv_cache_is_full(start: StartRig, monkeypatch) -> None:
    monkeypatch.setattr(slices, "FIRST_TOKENS", 90_000)  # So that one request reserves nearly all of it.
    rig = await start("kv_cache_config: {max_tokens: 99968}")
    large = greedy(90_000)
    blocker = rig.driver.submit(PROMPT, large)
    await rig.driver.until(lambda: rig.driver.output[blocker])
    low = rig.driver.submit(PROMPT, large, priority=-1)
    # Requests that arrive within one step are ordered by the engine itself.
    await rig.driver.until(lambda: len(rig.executor.active) == 2)
    normal, high = (rig.driver.submit(PROMPT, large, priority=priority) for priority in (0, 1))
    assert len(await rig.driver.generate(PROMPT, greedy(1), canary=True)) == 1
    for ending, following in itertools.pairwise([blocker, high, normal, low]):
        assert not rig.driver.output[following]
        rig.engine.abort(ending)
        await rig.driver.until(lambda job=following: rig.driver.output[job])


async def test_the_canary_does_not_restart_a_long_prefill(start: StartRig) -> None:
    rig = await start("max_num_tokens: 40\nkv_cache_config: {max_tokens: 20032}")
    job = rig.driver.submit(prompt_of(20_000), greedy(1))
    await rig.driver.until(lambda: rig.executor.active and rig.executor.active[0].computed)
    await rig.driver.generate(PROMPT, greedy(1), canary=True)
    await rig.driver.collect(job)
    assert len(rig.executor.received) == 2


async def test_each_canary_has_top_priority_and_its_own_salt(rig: Rig) -> None:
    canaries = [await rig.sent(greedy(1), canary=True, priority=-5) for _ in range(2)]
    assert [canary.priority for canary in canaries] == [1.0, 1.0]
    assert len({None, *(canary.cache_salt for canary in canaries)}) == 3


async def test_every_sampling_field_reaches_the_engine(rig: Rig) -> None:
    fields: dict[str, Any] = {
        "temperature": 0.7,
        "top_p": 0.9,
        "top_k": 40,
        "min_p": 0.05,
        "presence_penalty": 0.1,
        "frequency_penalty": -0.2,
        "repetition_penalty": 1.3,
    }
    params = (await rig.sent(Sampling(3, **fields))).params
    assert {name: getattr(params, name) for name in fields} == fields
    assert (params.prompt_ignore_length, params.detokenize) == (len(PROMPT), False)


async def test_values_that_the_engine_rejects_are_translated(rig: Rig) -> None:
    assert follows_formula(PROMPT, await rig.driver.generate(PROMPT, Sampling(9, temperature=1e-40)), greedy=True)
    assert (await rig.sent(Sampling(1, top_k=50_000))).params.top_k == 0


async def test_a_resume_shifts_the_budgets_but_not_the_prompt_length(rig: Rig) -> None:
    prefix = prompt_of(4, seed=1)
    sent = await rig.sent(greedy(10, min_tokens=7, stop_token_ids=frozenset({2})), prefix=prefix)
    assert sent.prompt == PROMPT + prefix
    assert (sent.params.max_tokens, sent.params.min_tokens, sent.params.prompt_ignore_length) == (6, 3, 70)


async def test_a_resume_without_a_replay_never_repeats_early_draws(start: StartRig) -> None:
    rig = await start("speculative_config: {decoding_type: MTP}")
    seeded, unseeded = Sampling(9, seed=1), Sampling(9)
    seeds = [(await rig.sent(seeded, prefix=prompt_of(made))).params.seed for made in (0, 1, 2)]
    seeds += [(await rig.sent(unseeded, prefix=prompt_of(1))).params.seed for _ in range(2)]
    assert len({None, *seeds}) == 6


async def test_only_seeded_sampling_and_grammars_would_rather_not_move(rig: Rig) -> None:
    exact = [Sampling(1), greedy(1, seed=1), Sampling(1, top_k=1, seed=1), Sampling(1, presence_penalty=1)]
    assert all(map(rig.engine.resumes_exactly, exact))
    assert not any(map(rig.engine.resumes_exactly, [Sampling(1, seed=0), greedy(1, json_schema=SCHEMA)]))


async def test_a_stop_id_besides_the_end_id_stays_in_the_output(rig: Rig) -> None:
    whole = await rig.driver.generate(PROMPT, greedy(9))
    sampling = greedy(9, stop_token_ids=frozenset({0, 2, whole[4]}))
    assert await rig.driver.generate(PROMPT, sampling) == whole[:5]
    params = rig.executor.received[-1].params
    assert {params.end_id, *params.stop_token_ids} == sampling.stop_token_ids


async def test_a_job_without_stop_ids_gets_none_from_the_model(rig: Rig) -> None:
    params = (await rig.sent(greedy(1))).params
    assert (params.end_id, params.stop_token_ids) == (-1, None)


@pytest.mark.parametrize("overlap", [True, False])
async def test_min_tokens_holds_back_every_stop_id(start: StartRig, overlap: bool) -> None:
    rig = await start(f"disable_overlap_scheduler: {not overlap}")
    whole = await rig.driver.generate(PROMPT, greedy(12))
    stops = frozenset({2, whole[6], 10**9})
    held = await rig.driver.generate(PROMPT, greedy(12, min_tokens=7, stop_token_ids=stops), prefix=whole[:2])
    assert len(held) == 10 and whole[6] not in held
    freed = greedy(12, min_tokens=6 - overlap, stop_token_ids=stops)
    assert await rig.driver.generate(PROMPT, freed, prefix=whole[:2]) == whole[2:7]


async def test_steps_of_several_tokens_join_up(start: StartRig) -> None:
    rig = await start("stream_interval: 4")
    tokens = await rig.driver.generate(PROMPT, Sampling(30))
    assert len(tokens) == 30 and follows_formula(PROMPT, tokens)


@pytest.mark.parametrize("stops", [frozenset({0, 2}), frozenset()], ids=["eos", "ignore_eos"])
async def test_a_grammar_gives_one_document(rig: Rig, weightless_model: Model, stops: frozenset[int]) -> None:
    schema = json.dumps({**json.loads(SCHEMA), "x-guidance": {"key_separator": "="}})
    tokens = await rig.driver.generate(PROMPT, greedy(50, json_schema=schema, stop_token_ids=stops))
    assert (tokens[-1] == 2) == bool(stops)
    tokenizer = Tokenizer.from_file(str(weightless_model.path / "tokenizer.json"))
    assert json.loads(tokenizer.decode(tokens)) == {"n": 1}


@pytest.mark.parametrize(
    ("yaml", "fields", "prefix", "code"),
    [
        ("speculative_config: {decoding_type: MTP}", {}, [107], "not_resumable"),
        (None, {"min_tokens": 1}, [], "invalid_request"),
        ("guided_decoding_backend: null", {}, [], "invalid_request"),
        ("skip_tokenizer_init: true", {}, [], "invalid_request"),
        ("scheduler_config: {capacity_scheduler_policy: MAX_UTILIZATION}", {}, [], "invalid_request"),
    ],
)
async def test_a_grammar_that_could_go_wrong_is_refused(
    start: StartRig, yaml: str | None, fields: dict[str, Any], prefix: list[int], code: str
) -> None:
    rig = await start(yaml)
    assert (await rig.error_of(greedy(50, json_schema=SCHEMA, **fields), prefix=prefix)).code == code
    assert not rig.executor.received


@pytest.mark.parametrize("prompt", [[], [300, -1], [300, 49152]])
async def test_a_bad_prompt_never_reaches_the_engine(rig: Rig, prompt: list[int]) -> None:
    assert (await rig.error_of(greedy(1), prompt)).code == "invalid_request"


async def test_a_job_beyond_the_engines_context_is_refused_with_both_lengths(start: StartRig) -> None:
    rig = await start("max_seq_len: 80")
    assert len(await rig.driver.generate(PROMPT, greedy(10))) == 10
    error = await rig.error_of(greedy(11))
    assert error.code == "invalid_request"
    assert "81 tokens" in error.message and "80 of the model's 100000" in error.message


async def test_neutral_values_are_not_replaced_by_the_models(start: StartRig) -> None:
    theirs = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}
    rig = await start("generation_config: auto", {"generation_config.json": theirs})
    params = (await rig.sent(Sampling(1))).params
    assert [getattr(params, name) for name in theirs] == [1, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("settings", "refused"),
    [
        ("decoding_type: MTP", {"min_tokens", "presence_penalty", "frequency_penalty", "repetition_penalty"}),
        ("decoding_type: MTP, enable_penalty: true, advanced_sampling_mode: no_topk", {"min_tokens", "min_p"}),
        ("decoding_type: NGram", set()),
    ],
)
async def test_what_speculation_rejects_is_refused_by_name(start: StartRig, settings: str, refused: set[str]) -> None:
    rig = await start(f"speculative_config: {{{settings}}}")
    used = {"min_tokens": 1, "min_p": 0.5, "presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 2}
    for name, value in used.items():
        sampling = Sampling(3, stop_token_ids=frozenset({2}), **{name: value})
        if name in refused:
            error = await rig.error_of(sampling)
            assert error.code == "invalid_request" and f"`{name}`" in error.message
        else:
            assert len(await rig.driver.generate(PROMPT, sampling)) == 3


async def test_a_model_cannot_pad_a_document(rig: Rig, weightless_model: Model) -> None:
    tokens = await rig.driver.generate([14, *PROMPT], greedy(50, json_schema=SCHEMA))
    assert Tokenizer.from_file(str(weightless_model.path / "tokenizer.json")).decode(tokens) == '{"n":1}'
