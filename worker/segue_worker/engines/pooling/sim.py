"""Pooling without weights. A vector is a function of its tokens, so anyone can check an answer and its order."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy

from segue_schemas.pooling import PART_INPUTS
from segue_worker.engines import EngineOptions
from segue_worker.engines.pooling.backend import Backend, Row
from segue_worker.engines.sim import fold
from segue_worker.model import Model
from segue_worker.model.pooler import Pooler

_STEP_TOKENS = 8192


def vector_for(tokens: list[int], dimensions: int) -> Any:
    """An embedding has length 1. With one dimension it is a score, from 0 to 1."""
    vector = numpy.random.default_rng(fold(tokens)).random(dimensions, numpy.float32)
    return vector if dimensions == 1 else vector / numpy.linalg.norm(vector)


class Simulated(Backend):
    def __init__(self, model: Model, pooler: Pooler, options: EngineOptions) -> None:
        super().__init__(model.context_length, PART_INPUTS, _STEP_TOKENS)
        self._dimensions = 1 if pooler.task == "score" else pooler.hidden_size or 64
        self._options = options

    async def encode(self, rows: Sequence[Row]) -> Any:
        options, tokens = self._options, sum(len(row.passage.tokens) for row in rows)
        await asyncio.sleep((options.sim_step_ms + tokens * options.sim_prefill_ms_per_1k / 1000) / 1000)
        return [vector_for(row.passage.tokens, self._dimensions) for row in rows]


load = Simulated
