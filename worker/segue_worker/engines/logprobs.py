"""Log-probabilities as vLLM and TensorRT-LLM both give them: for each position, a mapping from tokens to entries."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from segue_worker.engines.base import Scores


class _Entry(Protocol):
    logprob: float


Position = Mapping[int, _Entry]


def scores_of(token: int, position: Position, count: int) -> Scores:
    """A position has the chosen token, and the `count` likeliest."""
    ranked = sorted(((each, entry.logprob) for each, entry in position.items()), key=lambda pair: -pair[1])
    return Scores(position[token].logprob, ranked[:count])


def prompt_scores(prompt: list[int], positions: Sequence[Position], count: int, first: int) -> Callable[[int], Scores]:
    """The first of the `positions` is that of the prompt's token number `first`."""
    return lambda at: scores_of(prompt[at], positions[at - first], count)
