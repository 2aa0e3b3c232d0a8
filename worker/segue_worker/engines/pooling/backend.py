"""What the pooling engine needs of a library."""

import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from prometheus_client.core import Metric

from segue_worker.engines.base import Job, Passage, Pooling
from segue_worker.model.pooler import Pooler


class Row(NamedTuple):
    """One input of a step."""

    passage: Passage
    job: Job
    pooling: Pooling


@dataclass
class Backend:
    """Making one loads the model. That blocks, and raises `SetupError` for what the user can fix."""

    context_length: int
    step_inputs: int
    step_tokens: int
    """A step has at most so many of each, unless one input alone has more tokens."""
    steps_at_once: int = 1

    async def encode(self, rows: Sequence[Row]) -> Any:
        """For each row, a numpy array with its embedding or its one score. All rows have one prompt.

        A row that has failed alone gets a `RequestError` in place of its array. What it raises is fatal.
        """
        raise NotImplementedError

    def metrics(self) -> Iterable[Metric]:
        return ()

    def close(self) -> None:
        pass


def scores_of(logits: Any, pooler: Pooler) -> Any:
    """Applies the model's own activation to a tensor. The libraries would each choose theirs by other rules."""
    return pkgutil.resolve_name(pooler.activation)()(logits.float())
