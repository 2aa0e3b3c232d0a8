"""Resumes a seed or a grammar, neither of which TensorRT-LLM can start in the middle.

The request runs again from its prompt, and a logits processor makes each draw come out as the next token of the
prefix. The engine's random offset and its matcher advance as they did the first time. The processor is pickled
to the engine's child processes, which import this module.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_CERTAIN = 1e9
"""Outweighs any penalty, and stays finite when scaled by the least penalty and temperature."""


@dataclass
class Replay:
    """Works out the position by counting its calls, as the history that it is shown can be a token late.

    It is also called for each chunk of the prompt, and nothing tells those calls from the first two draws. So
    `idle_calls` is an estimate, and whoever reads the output must check that it begins with the prefix.
    """

    prefix: tuple[int, ...]
    prompt_length: int
    idle_calls: int
    """Those for the chunks before the last, whose logits are thrown away."""
    calls: int = 0

    def __call__(
        self,
        req_id: int,
        logits: "Tensor",
        token_ids: list[list[int]],
        stream_ptr: int | None,
        client_id: int | None,
    ) -> None:
        position = max(self.calls - self.idle_calls, len(token_ids[0]) - self.prompt_length)
        self.calls += 1
        if position < len(self.prefix):
            # The others stay possible. The grammar's mask comes next, and a row with nothing left kills the engine.
            logits.zero_()
            logits[..., self.prefix[position]] = _CERTAIN
