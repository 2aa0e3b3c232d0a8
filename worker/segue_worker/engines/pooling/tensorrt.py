"""Pooling on TensorRT-LLM, through `encode_only` and `LLM.encode`, which runs one packed forward pass and blocks."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

import torch

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.options_file import read_options
from segue_worker.engines.pooling.backend import Backend, Row, scores_of
from segue_worker.engines.threads import on_daemon_thread
from segue_worker.model import Model
from segue_worker.model.pooler import Pooler

_STEP_INPUTS, _STEP_TOKENS = 256, 8192
_QWEN3 = ("Qwen3ForCausalLM", "Qwen3Model")
_FIXED = ("model", "tokenizer", "backend", "encode_only")


class TensorRt(Backend):
    def __init__(self, model: Model, pooler: Pooler, options: EngineOptions) -> None:
        arguments = _arguments(model, pooler, options)
        if not options.engine_telemetry:
            os.environ["TRTLLM_NO_USAGE_STATS"] = "1"
        from segue_worker.engines.tensorrt.library import start_encoder

        self._pooler, self._llm = pooler, start_encoder(model, arguments)
        args = self._llm.args
        length = min(model.context_length, args.max_seq_len, args.max_num_tokens)
        super().__init__(length, args.max_batch_size, args.max_num_tokens)

    async def encode(self, rows: Sequence[Row]) -> Any:
        def pool() -> Any:
            return self._step(rows)

        return await asyncio.wrap_future(on_daemon_thread(pool))

    def close(self) -> None:
        self._llm.shutdown()

    def _step(self, rows: Sequence[Row]) -> Any:
        passages, extra = [row.passage for row in rows], {}
        if self._pooler.task == "score":
            types = [kind for each in passages for kind in each.types or [0] * len(each.tokens)]
            device = "cuda" if torch.cuda.is_available() else "cpu"
            extra["token_type_ids"] = torch.tensor(types, dtype=torch.int32, device=device)
        outputs = self._llm.encode([{"prompt_token_ids": each.tokens} for each in passages], **extra)
        logits = torch.stack([each.logits for each in outputs]).float()
        return (scores_of(logits, self._pooler) if extra else torch.nn.functional.normalize(logits)).numpy()


def _arguments(model: Model, pooler: Pooler, options: EngineOptions) -> dict[str, Any]:
    """The library reads no sentence-transformers files. Its own classes do the pooling, and it has two."""
    arguments: dict[str, Any] = {
        "encode_only": True,
        "max_batch_size": _STEP_INPUTS,
        "max_seq_len": model.context_length,
        "max_num_tokens": max(_STEP_TOKENS, model.context_length),
    }
    like_qwen = (pooler.mode, pooler.modules) == ("lasttoken", ("Pooling", "Normalize"))
    if pooler.task == "embed" and pooler.architecture in _QWEN3 and like_qwen:
        arguments["model_kwargs"] = {"architectures": ["Qwen3ForTextEmbedding"]}
    elif pooler.task == "score" and pooler.architecture == "BertForSequenceClassification" and not pooler.modules:
        arguments["cuda_graph_config"] = None  # A graph cannot take the types of the tokens.
    else:
        serves = "embeds only with Qwen3-Embedding, and scores only with BERT cross-encoders"
        raise SetupError(f"TensorRT-LLM {serves}: use --engine vllm or transformers for this {pooler.architecture}")
    typed = read_options(options.engine_options) if options.engine_options else {}
    if fixed := [key for key in _FIXED if key in typed]:
        raise SetupError(f"{options.engine_options}: remove `{fixed[0]}`: the worker sets it for this model")
    if max(options.tensor_parallel_size, typed.get("tensor_parallel_size") or 1) > 1:
        raise SetupError("TensorRT-LLM embeds and scores on one GPU: run a worker for each")
    return arguments | typed


load = TensorRt
