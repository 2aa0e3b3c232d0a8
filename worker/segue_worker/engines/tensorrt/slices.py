"""Cuts a long answer into several requests to the engine. No I/O.

TensorRT-LLM reserves KV blocks for all of `max_tokens`, and a chat without one may fill the rest of the context. So a
few chats would reserve a whole GPU. Each slice goes on from the last as a moved answer does, from the prefix cache.
"""

from segue_worker.engines.base import Sampling
from segue_worker.engines.tensorrt.capabilities import Capabilities

FIRST_TOKENS = 512
GRAMMAR_TOKENS = 8192
_GRAMMAR_GROWTH = 4
_GRAMMAR_SHARE = 1 / 16


def start_of(sampling: Sampling, made: int) -> int:
    """Where the slice with the token after `made` begins, in tokens of output. A replay starts there."""
    # A seed starts afresh with each slice, so the cuts are at the same places on every worker.
    return 0 if sampling.constraint or made < FIRST_TOKENS else FIRST_TOKENS << (made // FIRST_TOKENS).bit_length() - 1


def end_of(sampling: Sampling, made: int, capabilities: Capabilities, free_tokens: float) -> int:
    """Where it ends. Each is as long as all before it, so a long answer is cut only a few times."""
    if not sampling.constraint:
        return min(max(FIRST_TOKENS, 2 * start_of(sampling, made)), sampling.max_tokens)
    if not (capabilities.replays and capabilities.reuses_blocks):
        return sampling.max_tokens
    # A grammar goes on only by a replay, during which the client hears nothing. So it takes all that can be spared.
    return int(min(max(GRAMMAR_TOKENS, _GRAMMAR_GROWTH * made, _GRAMMAR_SHARE * free_tokens), sampling.max_tokens))
