"""Pooling on the transformers engine. sentence-transformers loads the model's modules, and runs them."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from segue_schemas.errors import SetupError
from segue_schemas.request import Request
from segue_worker.engines import EngineOptions
from segue_worker.engines.base import Passage
from segue_worker.engines.hf.loading import choose_device, choose_dtype
from segue_worker.engines.pooling.backend import Backend, Row
from segue_worker.engines.threads import on_daemon_thread
from segue_worker.model import Model
from segue_worker.model.passages import Passages
from segue_worker.model.pooler import Pooler

_STEP_INPUTS, _STEP_TOKENS = 128, 8192
_FREE_PADDING = 64
"""A forward pass costs about as much as so many tokens on a CPU, so less padding than that is not worth another."""
_GPU_FREE_PADDING = 4096
_SAMPLES = ("  It's Größe,\tISN'T it?\n", "word " * 64)
_SAMPLE_TOKENS = 32


class SentenceTransformers(Backend):
    def __init__(self, model: Model, pooler: Pooler, options: EngineOptions) -> None:
        super().__init__(model.context_length, _STEP_INPUTS, _STEP_TOKENS)
        if options.threads:
            torch.set_num_threads(options.threads)
        self._scores = pooler.task == "score"
        self._network = _load_network(model, pooler, options)
        self._free_padding = _FREE_PADDING if self._network.device.type == "cpu" else _GPU_FREE_PADDING
        self._compare_tokens(model, pooler)

    async def encode(self, rows: Sequence[Row]) -> Any:
        def pool() -> Any:
            return self._step([row.passage for row in rows], rows[0].pooling.prompt)

        return await asyncio.wrap_future(on_daemon_thread(pool))

    @torch.inference_mode()
    def _step(self, passages: list[Passage], prompt: str) -> Any:
        # Some models leave the prompt's tokens out of the pooling, and the library says how many those are.
        known = self._network.preprocess(["a"], prompt=prompt) if prompt and not self._scores else {}
        extra = {name: known[name] for name in ("prompt_length",) if name in known}
        groups = list(self._groups(passages))
        vectors = torch.cat([self._forward([passages[at] for at in group], extra) for group in groups])
        return vectors[torch.tensor([at for group in groups for at in group]).argsort()].numpy()

    def _groups(self, passages: list[Passage]) -> Iterator[list[int]]:
        """The places of passages of about one length, which share a forward pass."""
        group, padding = list[int](), 0
        for at in sorted(range(len(passages)), key=lambda at: (passages[at].types is None, -len(passages[at].tokens))):
            first, passage = passages[group[0] if group else at], passages[at]
            padding += len(first.tokens) - len(passage.tokens)
            if padding > self._free_padding or (first.types is None) != (passage.types is None):
                yield group
                group, padding = [], 0
            group.append(at)
        yield group

    def _forward(self, passages: list[Passage], extra: dict[str, Any]) -> Any:
        network, columns = self._network, dict[str, Any](input_ids=[each.tokens for each in passages])
        if passages[0].types is not None:
            columns["token_type_ids"] = [each.types for each in passages]
        padded = network.tokenizer.pad(columns, return_tensors="pt", verbose=False).to(network.device)
        features = network({**padded, **extra})
        if self._scores:
            return network.activation_fn(features["scores"].float()).reshape(-1, 1).cpu()
        return features["sentence_embedding"].float().cpu()

    def _compare_tokens(self, model: Model, pooler: Pooler) -> None:
        """The worker tokenizes for every engine. A setting that it does not know must not change results unnoticed."""
        most, passages = min(_SAMPLE_TOKENS, model.context_length), Passages(model, pooler)
        self._network[0].max_seq_length = most
        for text in _SAMPLES:
            request = Request(query=_SAMPLES[0], documents=[text]) if self._scores else Request(input=text)
            given = (request.query, text) if self._scores else text
            theirs = self._network.preprocess([given], prompt=pooler.default_prompt or None)["input_ids"]
            if theirs.flatten().tolist() != passages.read(request, most).passages[0].tokens:
                raise SetupError("sentence-transformers tokenizes this model's inputs in a way that is not supported")
        self._network[0].max_seq_length = model.context_length


def _load_network(model: Model, pooler: Pooler, options: EngineOptions) -> Any:
    try:
        from sentence_transformers import CrossEncoder, SentenceTransformer
    except ImportError as error:
        advice = "install Segue with its `transformers` extra"
        raise SetupError(f"this model needs sentence-transformers: {advice} ({error})") from error
    device = choose_device(options.device)
    loading = {"dtype": choose_dtype(options.dtype, device), "use_safetensors": True}
    kind: Any = CrossEncoder if pooler.task == "score" else SentenceTransformer
    try:
        network = kind(str(model.path), device=str(device), local_files_only=True, model_kwargs=loading).eval()
    except Exception as error:
        raise SetupError(f"sentence-transformers cannot load {model.path}: {error}") from error
    network[0].unpad_inputs = False
    if network.tokenizer.pad_token is None:
        raise SetupError("the model's tokenizer has no padding token: set `pad_token` in tokenizer_config.json")
    return network


load = SentenceTransformers
