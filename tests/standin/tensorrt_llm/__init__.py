"""A strict stand-in for TensorRT-LLM's LLM API, with its signatures, its validators and its awkward habits.

Without a grammar, tokens follow the formula of Segue's sim engine over the whole context.

STANDIN_VERSION       the release to act as (default 1.3.0rc29)
STANDIN_STEP_MS       the time of one step (default 1)
STANDIN_TRANSFER_MS   the time of one KV transfer (default 0)
STANDIN_SHUTDOWN_MS   how long `shutdown` blocks (default 20)
STANDIN_START_ERROR   what the child process fails with as it starts
STANDIN_FIRST_STEP    "hangs", or what the first forward pass fails with

After three tokens, a context that starts with 11 fails its request, and one with 12 kills the engine.
Under a grammar, one that starts with 14 pads with whitespace wherever it may. One that starts with 15 ends its
turn with the model's second end of text, and gives the tokenizer's one no chance while anything else is allowed.
A model whose config.json has `sparse_attention_config` starts only with the second cache manager.
"""

import os

from tensorrt_llm.llmapi import LLM
from tensorrt_llm.sampling_params import SamplingParams

__all__ = ["LLM", "SamplingParams"]


def __getattr__(name):
    # Read at each use, so that one process can test several releases.
    if name == "__version__":
        return os.environ.get("STANDIN_VERSION", "1.3.0rc29")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
