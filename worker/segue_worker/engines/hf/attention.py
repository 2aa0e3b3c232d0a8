"""One forward pass for many sequences, each with a KV buffer of its own.

The new tokens of all sequences are packed into a single row, so every matrix product is shared and nothing is
padded. Only attention must tell them apart, and the library lets a registered function take its place.
"""

import math
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from segue_worker.engines.hf.vision import Features

ATTENTION = "segue_packed"
_SPARE_TOKENS = 64


@dataclass(frozen=True, slots=True)
class KvLayout:
    layers: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    @property
    def token_bytes(self) -> int:
        return math.prod(self.shape(1)) * self.dtype.itemsize

    def shape(self, tokens: int) -> tuple[int, ...]:
        """The second axis is key or value."""
        return (self.layers, 2, self.heads, tokens, self.head_dim)


class KvBuffer:
    """The keys and values of one sequence's first `length` tokens. It grows as needed, up to `max_tokens`."""

    def __init__(self, layout: KvLayout, max_tokens: int) -> None:
        self._layout = layout
        self._max_tokens = max_tokens
        self.length = 0
        self.data = self._allocate(0)

    def reserve(self, tokens: int) -> None:
        if tokens > self.data.shape[3]:
            grown = self._allocate(min(self._max_tokens, tokens + tokens // 4 + _SPARE_TOKENS))
            grown[..., : self.length, :] = self.view(0, self.length)
            self.data = grown

    def view(self, start: int, end: int) -> Tensor:
        return self.data[..., start:end, :]

    def append(self, kv: Tensor) -> None:
        end = self.length + kv.shape[3]
        self.reserve(end)
        self.view(self.length, end).copy_(kv)
        self.length = end

    def _allocate(self, tokens: int) -> Tensor:
        return torch.empty(self._layout.shape(tokens), dtype=self._layout.dtype, device=self._layout.device)


@dataclass(slots=True, repr=False)
class Span:
    """Tokens that follow those in `kv`, which has room reserved for them."""

    kv: KvBuffer
    tokens: list[int]
    wants_logits: int
    """For how many of its last tokens."""
    features: Features | None = None
    """Of the pictures in its sequence's prompt."""
    masks: dict[int | None, Tensor] = field(default_factory=dict)
    """By window size, as layers share them."""


@dataclass(frozen=True)
class Network:
    module: Any
    layout: KvLayout

    def forward(self, spans: list[Span]) -> Tensor:
        """Extends each span's buffer. Returns a row of float32 CPU logits for each token that wants one."""
        tokens = [token for span in spans for token in span.tokens]
        positions = [span.kv.length + index for span in spans for index in range(len(span.tokens))]
        ends = accumulate(len(span.tokens) for span in spans)
        rows = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.wants_logits, end)]
        device = self.layout.device
        logits: Tensor = self.module(
            **self._inputs(torch.tensor([tokens], device=device), spans),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor(rows, dtype=torch.long, device=device),
            use_cache=False,
            segue_spans=spans,
        ).logits
        for span in spans:
            span.kv.length += len(span.tokens)
        return logits[0].cpu().float()

    def _inputs(self, tokens: Tensor, spans: list[Span]) -> dict[str, Tensor]:
        if not any(span.features for span in spans):
            return {"input_ids": tokens}
        embeddings = self.module.get_input_embeddings()(tokens)
        for span, own in zip(spans, embeddings[0].split([len(span.tokens) for span in spans]), strict=True):
            if span.features:
                span.features.write(own, span.kv.length)
        return {"inputs_embeds": embeddings}


def _packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segue_spans: list[Span],
    scaling: float,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head_dim] and gives [1, tokens, heads, head_dim], as the library expects."""
    sizes = [len(span.tokens) for span in segue_spans]
    queries = torch.unflatten(query[0], 0, (key.shape[1], -1)).split_with_sizes(sizes, dim=2)
    fresh = torch.cat((key, value)).split_with_sizes(sizes, dim=2)
    outputs = [
        _attend(span, module.layer_idx, span_query, span_kv, scaling, sliding_window)
        for span, span_query, span_kv in zip(segue_spans, queries, fresh, strict=True)
    ]
    return torch.cat(outputs, dim=2).flatten(0, 1).transpose(0, 1).unsqueeze(0).contiguous(), None


def _attend(span: Span, layer: int, query: Tensor, fresh: Tensor, scale: float, window: int | None) -> Tensor:
    """`query` is [KV heads, query heads for each, tokens, head_dim], so shared keys are never copied."""
    start, end = span.kv.length, span.kv.length + len(span.tokens)
    first = 0 if window is None else max(0, start - window + 1)
    stored = span.kv.data[layer]
    stored[:, :, start:end] = fresh
    keys, values = stored[:, :, None, first:end].expand(-1, -1, query.shape[1], -1, -1)
    if end - start > 1 and window not in span.masks:
        span.masks[window] = _mask(first, start, end, window, like=query)
    return scaled_dot_product_attention(query, keys, values, attn_mask=span.masks.get(window), scale=scale)


def _mask(first: int, start: int, end: int, window: int | None, *, like: Tensor) -> Tensor:
    """What to add to the scores of queries `start:end` for keys `first:end`."""
    positions = torch.arange(first, end, device=like.device)
    queries = positions[start - first :, None]
    hidden = positions > queries
    if window is not None:
        hidden |= positions <= queries - window
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)


AttentionInterface.register(ATTENTION, _packed_attention)
