"""Logits processors. They are pickled to the engine's child processes, which import this module."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from torch import Tensor

_CERTAIN = 1e9
"""Outweighs any penalty, and stays finite when scaled by the least penalty and temperature."""


class _Processor:
    def __call__(
        self, req_id: int, logits: "Tensor", token_ids: list[list[int]], stream_ptr: int | None, client_id: int | None
    ) -> None:
        self._edit(logits, len(token_ids[0]))

    def shifted(self, tokens: int) -> Self:
        """The same for a context that has become longer by so many tokens."""
        return self

    def _edit(self, logits: "Tensor", length: int) -> None:
        """`length` counts the context and the output. The overlap scheduler shows one token too few."""
        raise NotImplementedError


@dataclass
class Replay(_Processor):
    """Resumes a seed or a grammar, neither of which TensorRT-LLM can start in the middle.

    The request runs again from its prompt, and this makes each draw come out as the next token of the prefix. The
    engine's random offset and its matcher advance as they did the first time.

    It works out the position by counting its calls, as the length can be a token late. It is also called for each chunk
    of the prompt, and nothing tells those calls from the first two draws. So `idle_calls` is an estimate, and whoever
    reads the output must check that it begins with the prefix.
    """

    prefix: tuple[int, ...]
    prompt_length: int
    idle_calls: int
    """Those for the chunks before the last, whose logits are thrown away."""
    calls: int = 0

    def shifted(self, tokens: int) -> Self:
        return replace(self, prompt_length=self.prompt_length + tokens)

    def _edit(self, logits: "Tensor", length: int) -> None:
        position = max(self.calls - self.idle_calls, length - self.prompt_length)
        self.calls += 1
        if position < len(self.prefix):
            # The others stay possible. The grammar's mask comes next, and a row with nothing left kills the engine.
            logits.zero_()
            logits[..., self.prefix[position]] = _CERTAIN


@dataclass(frozen=True)
class StopBan(_Processor):
    """Keeps stop tokens from being drawn early: the engine's `min_tokens` covers only its one `end_id`.

    It has no state, as chunked prefill calls it more than once for a position. So the ban can last a token longer than
    asked, but never a token less.
    """

    stop_token_ids: tuple[int, ...]
    until_length: int

    def shifted(self, tokens: int) -> Self:
        return replace(self, until_length=self.until_length + tokens)

    def _edit(self, logits: "Tensor", length: int) -> None:
        if length < self.until_length:
            # Indexing with a list would copy it to the GPU, and so wait for the forward pass.
            for token in self.stop_token_ids:
                logits[..., token] = -math.inf


@dataclass(frozen=True)
class EndWithEos(_Processor):
    """Lets a model end a grammar with any of its ends of text: the engine's grammars admit only the tokenizer's."""

    eos_token_id: int
    other_eos_ids: tuple[int, ...]

    def _edit(self, logits: "Tensor", length: int) -> None:
        for token in self.other_eos_ids:
            logits[..., self.eos_token_id].clamp_(min=logits[..., token])
