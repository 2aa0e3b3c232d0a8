"""Logits processors for stop tokens. They are pickled to the engine's child processes, which import this module."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class StopBan:
    """Keeps stop tokens from being drawn early: the engine's `min_tokens` covers only its one `end_id`.

    It has no state, as chunked prefill calls it more than once for a position. The overlap scheduler shows
    it one token too few, so the ban can last a token longer than asked, but never a token less.
    """

    stop_token_ids: tuple[int, ...]
    until_length: int
    """Context included."""

    def __call__(
        self,
        req_id: int,
        logits: "Tensor",
        token_ids: list[list[int]],
        stream_ptr: int | None,
        client_id: int | None,
    ) -> None:
        if len(token_ids[0]) < self.until_length:
            # Indexing with a list would copy it to the GPU, and so wait for the forward pass.
            for token in self.stop_token_ids:
                logits[..., token] = -math.inf


@dataclass(frozen=True)
class EndWithEos:
    """Lets a model end a grammar with any of its ends of text: the engine's grammars admit only the tokenizer's."""

    eos_token_id: int
    other_eos_ids: tuple[int, ...]

    def __call__(
        self,
        req_id: int,
        logits: "Tensor",
        token_ids: list[list[int]],
        stream_ptr: int | None,
        client_id: int | None,
    ) -> None:
        for token in self.other_eos_ids:
            logits[..., self.eos_token_id].clamp_(min=logits[..., token])
