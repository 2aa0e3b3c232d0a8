"""Pooling on vLLM, whose pooling runner reads the model's sentence-transformers files by itself."""

import asyncio
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from prometheus_client.core import Metric

from segue_schemas.errors import RequestError, SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.pooling.backend import Backend, Row, scores_of
from segue_worker.engines.vllm.engine import vllm_metrics
from segue_worker.engines.vllm.settings import engine_arguments, importing_vllm
from segue_worker.model import Model
from segue_worker.model.pooler import Pooler

_MODES = {"mean": "MEAN", "cls": "CLS", "lasttoken": "LAST"}
_MODULES = {"Pooling", "Dense", "Normalize"}
_STEPS_AT_ONCE = 2
"""vLLM has the next step's inputs while the worker collects the last one's."""


class Vllm(Backend):
    def __init__(self, model: Model, pooler: Pooler, options: EngineOptions) -> None:
        _check(pooler)
        with importing_vllm(options):
            from vllm import PoolingParams
            from vllm.config import PoolerConfig
            from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

            from segue_worker.engines.vllm.library import Library
        self._pooler, self._params, self._compress = pooler, PoolingParams, compress_token_type_ids
        arguments = {**options.vllm_arguments, "runner": "pooling"}
        if pooler.task == "embed" and "pooler_config" not in engine_arguments(model, options):
            # For a model with no modules.json, vLLM's defaults differ from those of sentence-transformers.
            settings = {"seq_pooling_type": _MODES[pooler.mode], "use_activation": pooler.normalizes}
            arguments["pooler_config"] = PoolerConfig(**settings)
        # The worker's slots count requests, each of which has many of vLLM's.
        self._library = Library(model, replace(options, vllm_arguments=arguments, auto_concurrency=True))
        config = self._library.llm.vllm_config
        self._gives_logits = config.model_config.pooler_config.use_activation is False
        tokens = config.scheduler_config.max_num_batched_tokens
        super().__init__(self._library.context_length, self._library.max_jobs, tokens, _STEPS_AT_ONCE)

    async def encode(self, rows: Sequence[Row]) -> Any:
        return await asyncio.gather(*map(self._encode, rows))

    def metrics(self) -> Iterable[Metric]:
        return vllm_metrics()

    def close(self) -> None:
        self._library.shutdown()

    async def _encode(self, row: Row) -> Any:
        name, types = secrets.token_hex(8), row.passage.types
        salt = name if row.job.canary else row.job.hashed_salt
        prompt = {"type": "token", "prompt_token_ids": row.passage.tokens, "cache_salt": salt}
        if self._pooler.task == "embed":
            params = self._params(task="embed")
        else:
            extra = {"compressed_token_type_ids": self._compress(types)} if types else None
            params = self._params(task="classify", use_activation=False, extra_kwargs=extra)
        try:
            vector = (await self._library.encode(name, prompt, params)).float()
        except RequestError as error:
            return error
        raw = self._pooler.task == "embed" or self._gives_logits
        return (vector if raw else scores_of(vector[None], self._pooler)[0]).numpy()


def _check(pooler: Pooler) -> None:
    """vLLM would leave these out without a word."""
    lacking = [f"the module {name}" for name in pooler.modules if name not in _MODULES or pooler.task == "score"]
    if pooler.task == "embed" and pooler.mode not in _MODES:
        lacking.append(f"{pooler.mode} pooling")
    if not pooler.pools_prompt and any(pooler.prompts.values()):
        lacking.append("pooling that leaves out the prompt")
    if lacking:
        raise SetupError(f"the model needs {' and '.join(lacking)}, which vLLM lacks: use --engine transformers")


load = Vllm
