"""Seeds and grammars, which the engine can only start from the beginning."""

import json
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from segue_worker.engines.base import Sampling
from segue_worker.engines.sim import follows_formula
from segue_worker.engines.tensorrt.request import REPLAY_TRIES
from segue_worker.model import Model
from tests.engines.harness import greedy, prompt_of
from tests.engines.tensorrt.rig import HYBRID, PROMPT, Rig, StartRig

ENDS = frozenset({0, 2})
SEEDED = Sampling(40, seed=7)


def word_of(letters: int) -> Sampling:
    word = {"type": "string", "pattern": f"^[a-z]{{{letters}}}$"}
    schema = {"type": "object", "properties": {"word": word}, "required": ["word"]}
    return Sampling(letters + 20, seed=7, stop_token_ids=ENDS, json_schema=json.dumps(schema))


@pytest.fixture(scope="module")
def tokenizer(weightless_model: Model) -> Tokenizer:
    return Tokenizer.from_file(str(weightless_model.path / "tokenizer.json"))


@pytest.mark.parametrize("yaml", [None, "disable_overlap_scheduler: true", "stream_interval: 4"])
@pytest.mark.parametrize(
    "sampling",
    [SEEDED, word_of(20), replace(SEEDED, min_tokens=30, stop_token_ids=ENDS, repetition_penalty=0, temperature=1e-6)],
    ids=["seed", "grammar", "extremes"],
)
async def test_a_replay_goes_on_with_the_same_tokens(start: StartRig, yaml: str | None, sampling: Sampling) -> None:
    rig = await start(yaml)
    whole = await rig.driver.generate(PROMPT, sampling)
    for cut in (1, 2, 3, 11, len(whole) - 1):
        assert await rig.driver.generate(PROMPT, sampling, prefix=whole[:cut]) == whole[cut:]
    assert len(rig.executor.received) == 6


@pytest.mark.parametrize(
    ("yaml", "files", "requests"),
    [("", None, 2), ("disable_overlap_scheduler: true", None, 1), ("", HYBRID, 1)],
    ids=["cached by the first try", "exact history", "no block reuse"],
)
async def test_a_prompt_of_several_chunks_is_replayed(
    start: StartRig, rig: Rig, yaml: str, files: object, requests: int
) -> None:
    # Without its seed, the engine would not draw the prefix by itself.
    prompt, sampling = prompt_of(500), word_of(20)
    prefix = (await rig.driver.generate(prompt, replace(sampling, seed=8)))[:15]
    expected = await rig.driver.generate(prompt, sampling, prefix=prefix)
    heir = await start(f"max_num_tokens: 128\n{yaml}", files)
    assert await heir.driver.generate(prompt, sampling, prefix=prefix) == expected
    assert len(heir.executor.received) == requests
    await heir.driver.until(lambda: not heir.executor.active)


async def test_a_replay_finds_its_place_on_a_busy_engine_that_reuses_no_blocks(start: StartRig, rig: Rig) -> None:
    prompt, sampling = prompt_of(500), word_of(20)
    prefix = (await rig.driver.generate(prompt, replace(sampling, seed=8)))[:15]
    expected = await rig.driver.generate(prompt, sampling, prefix=prefix)
    heir = await start("max_num_tokens: 128", HYBRID)
    heir.llm.args.max_num_tokens = 90  # As if other requests took the rest of each step.
    assert await heir.driver.generate(prompt, sampling, prefix=prefix) == expected


async def test_a_replay_counts_as_progress(rig: Rig) -> None:
    job = rig.driver.submit(PROMPT, Sampling(90_000, seed=1), prefix=prompt_of(80_000))
    await rig.driver.until(lambda: rig.engine.stats().progress > 20)
    assert not rig.driver.output[job]


async def test_a_document_with_whitespace_from_another_engine_goes_on(rig: Rig, tokenizer: Tokenizer) -> None:
    prefix = tokenizer.encode('{ "word": "al').ids
    rest = await rig.driver.generate(PROMPT, word_of(9), prefix=prefix)
    assert len(json.loads(tokenizer.decode(prefix + rest))["word"]) == 9


async def test_a_prefix_that_the_grammar_forbids_kills_nothing(rig: Rig, tokenizer: Tokenizer) -> None:
    error = await rig.error_of(word_of(9), prefix=tokenizer.encode('{"word":"AL').ids)
    assert (error.code, len(rig.executor.received)) == ("not_resumable", REPLAY_TRIES)
    assert len(await rig.driver.generate(PROMPT, greedy(1))) == 1


async def test_a_seed_that_cannot_be_replayed_still_goes_on(rig: Rig, monkeypatch: pytest.MonkeyPatch) -> None:
    prefix = await rig.driver.generate(PROMPT, Sampling(20, seed=8))
    monkeypatch.setattr(rig.llm._model, "process_logits", lambda request: None)
    tokens = prefix + await rig.driver.generate(PROMPT, SEEDED, prefix=prefix)
    assert len(tokens) == SEEDED.max_tokens and follows_formula(PROMPT, tokens)


@pytest.mark.parametrize("evicting", [False, True])
async def test_a_full_kv_cache_never_gives_broken_json(start: StartRig, tokenizer: Tokenizer, evicting: bool) -> None:
    rig = await start(f"kv_cache_config: {{max_tokens: 320{', use_kv_cache_manager_v2: true' * evicting}}}")
    rig.llm.args.max_batch_size = 0
    first, second = (rig.driver.submit(PROMPT, word_of(200)) for _ in range(2))
    await rig.driver.until(lambda: len(rig.executor.waiting) == 2)
    rig.llm.args.max_batch_size = 2
    await rig.driver.until(lambda: first.done and second.done)
    whole = [job for job in (first, second) if job.error is None]
    assert [len(json.loads(tokenizer.decode(rig.driver.output[job]))["word"]) for job in whole] == [200] * len(whole)
    assert [job.error.code for job in (first, second) if job.error] == ["engine_error"] * evicting
