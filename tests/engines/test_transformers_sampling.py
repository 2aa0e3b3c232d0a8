"""Each sampling field, on logits small enough to check by eye."""

import math
from collections import Counter
from typing import Any

import pytest
import torch

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Sampling
from segue_worker.engines.hf.sampling import Sampler

LOGITS = [math.log(probability) for probability in (0.05, 0.5, 0.15, 0.3)]


def sample(
    count: int, logits: list[float], prompt: tuple[int, ...] = (), prefix: tuple[int, ...] = (), **fields: Any
) -> list[int]:
    sampler = Sampler(Sampling(10_000, seed=1, **fields), list(prompt), list(prefix), len(logits), None)
    return [sampler.sample(torch.tensor(logits)) for _ in range(count)]


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [5, 50, 15, 30]),
        ({"temperature": 0.5}, [5**2, 50**2, 15**2, 30**2]),
        ({"top_k": 2}, [0, 50, 0, 30]),
        ({"top_k": 10**12}, [5, 50, 15, 30]),
        ({"top_p": 0.79}, [0, 50, 0, 30]),
        ({"top_p": 0.81}, [0, 50, 15, 30]),
        ({"min_p": 0.2}, [0, 50, 15, 30]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"temperature": 1e300, "top_k": 4}, [1, 1, 1, 1]),
    ],
)
def test_tokens_are_drawn_in_proportion(fields: dict[str, Any], weights: list[int]) -> None:
    counts = Counter(sample(1500, LOGITS, **fields))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    for token, weight in enumerate(weights):
        assert counts[token] / 1500 == pytest.approx(weight / sum(weights), abs=0.04)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-30},
        {"temperature": 5e-324, "top_p": 0.9},
        {"top_p": 0.0},
        {"top_p": 5e-324},
        {"min_p": 1.0},
    ],
)
def test_extreme_values_leave_the_likeliest_token(fields: dict[str, Any]) -> None:
    assert set(sample(20, LOGITS, **fields)) == {1}


def test_extreme_values_never_draw_what_is_forbidden() -> None:
    held_back = {"min_tokens": 50, "stop_token_ids": frozenset({0, 10**9})}
    assert set(sample(50, [1.0, 2.0, 3.0], temperature=1e300, **held_back)) == {1, 2}
    assert set(sample(9, [1.0, 2.0, 3.0], prompt=(2,), repetition_penalty=5e-324, **held_back)) == {2}
    assert sample(1, [1.0, -2.0, -3.0], prompt=(1, 2), repetition_penalty=1e300, **held_back) == [1]


def test_frequency_counts_each_output_token_and_presence_only_the_first() -> None:
    logits = [2.5, 0.0]
    assert sample(4, logits, prompt=(0, 0, 0), temperature=0, frequency_penalty=1) == [0, 0, 0, 1]
    assert sample(2, logits, prefix=(0, 0), temperature=0, frequency_penalty=1) == [0, 1]
    assert sample(4, logits, temperature=0, presence_penalty=2) == [0, 0, 0, 0]
    assert sample(3, [1.5, 0.0], temperature=0, presence_penalty=2) == [0, 1, 0]


@pytest.mark.parametrize("logits", [[3.0, 2.0], [-2.0, -3.0]])
def test_repetition_counts_prompt_prefix_and_output(logits: list[float]) -> None:
    assert sample(2, logits, temperature=0, repetition_penalty=2) == [0, 1]
    assert sample(1, logits, prompt=(0,), temperature=0, repetition_penalty=2) == [1]
    assert sample(1, logits, prefix=(0,), temperature=0, repetition_penalty=2) == [1]


def test_no_stop_token_is_drawn_before_min_tokens() -> None:
    stops = frozenset({1})
    assert sample(3, LOGITS, prefix=(0,), temperature=0, min_tokens=3, stop_token_ids=stops) == [3, 3, 1]


def test_min_tokens_gives_way_when_only_stop_tokens_are_possible() -> None:
    assert sample(1, [-math.inf, 0.0], min_tokens=3, stop_token_ids=frozenset({1})) == [1]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_finite_are_a_request_error(bad: float) -> None:
    with pytest.raises(RequestError, match="engine_error"):
        sample(1, [0.0, bad, 1.0])
