"""No request that the schema accepts can kill an engine."""

import json
import math
import random

import msgspec
import pytest

from segue_schemas.request import Request
from segue_worker.engines.base import Sampling
from segue_worker.model.prompts import sampling_for
from tests.engines.harness import Driver, greedy, prompt_of

INT32 = 2**31 - 1
TINY = [5e-324, 1e-40, 1e-30, 1e-7]
ALMOST_ONE = math.nextafter(1, 0)
EXTREMES = {
    "temperature": [0, *TINY, 1e-6, 2],
    "top_p": [*TINY, ALMOST_ONE, 1],
    "top_k": [-1, 0, 1, 49152, 49153, 2**24, INT32],
    "min_p": [0, *TINY, ALMOST_ONE, 1],
    "seed": [-(2**63), -1, 0, 2**63 - 1, 2**63, 2**64 - 1],
    "presence_penalty": [-2, -5e-324, 2],
    "frequency_penalty": [-2, 5e-324, 2],
    "repetition_penalty": [*TINY, ALMOST_ONE, 100],
    "min_tokens": [0, 1, INT32],
    "stop_token_ids": [[], [0], [INT32], list(range(49000, 50024))],
    "ignore_eos": [False, True],
    "logit_bias": [{"0": -100, "49151": 100}, dict.fromkeys(map(str, range(1024)), 5e-324)],
    "logprobs": [0, 20],
}
PROMPT = prompt_of(4)
TOKENS = 2
"""The second is the first that penalties on the output can touch."""
BATCH = 12


def cases() -> list[dict[str, object]]:
    """Each extreme once among a few others, which could hide it if they were many, and the worst together."""
    chance = random.Random(0)
    mixed = [
        {other: chance.choice(EXTREMES[other]) for other in chance.sample(list(EXTREMES), 2)} | {name: value}
        for name, values in EXTREMES.items()
        for value in values
    ]
    return [*mixed, {"temperature": 1e-6, "repetition_penalty": 5e-324, "frequency_penalty": -2}]


def sampling_of(fields: dict[str, object]) -> Sampling:
    request = msgspec.json.decode(json.dumps({"prompt": PROMPT, **fields}), type=Request)
    return sampling_for(request, TOKENS, frozenset({2}))


async def test_every_extreme_gives_tokens(driver: Driver) -> None:
    everything = cases()
    for start in range(0, len(everything), BATCH):
        batch = everything[start : start + BATCH]
        jobs = [driver.submit(PROMPT, sampling_of(fields), priority=(-1) ** start * 2**63) for fields in batch]
        for fields, job in zip(batch, jobs, strict=True):
            await driver.until(lambda job=job: job in driver.ended)
            assert job.error is None and 1 <= len(driver.output[job]) <= TOKENS, fields
    assert len(await driver.generate(PROMPT, greedy(1))) == 1


def test_portable_seeds_fit_63_bits_and_stay_distinct() -> None:
    seeds = {Sampling(1, seed=seed).portable_seed for seed in EXTREMES["seed"]}
    assert len(seeds) == len(EXTREMES["seed"]) and all(0 <= seed < 2**63 for seed in seeds)
    assert Sampling(1).portable_seed is None


@pytest.mark.parametrize(("temperature", "expected"), [(0, True), (5e-324, True), (9e-7, True), (1e-6, False)])
def test_a_temperature_next_to_zero_is_greedy(temperature: float, expected: bool) -> None:
    assert Sampling(1, temperature=temperature).greedy == expected
