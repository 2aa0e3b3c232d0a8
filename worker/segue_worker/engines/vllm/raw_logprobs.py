"""Keeps a grammar out of the logprobs. Each of vLLM's processes that runs the model imports this, for `Extension`.

The model runner masks the logits in place, before its sampler takes even the "raw" logprobs from them. So a step
that has both a grammar and a request for logprobs computes its logits once more, and takes the logprobs from those.
"""

import math
from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_masked_sample = GPUModelRunner.sample


class Extension:
    """Naming a class is vLLM's way to bring a module into those processes."""


def _sample(runner: Any, hidden_states: Any, input_batch: Any, grammar_output: Any) -> Any:
    result = _masked_sample(runner, hidden_states, input_batch, grammar_output)
    scores = result[0].logprobs_tensors if grammar_output is not None else None
    if scores is not None and runner.model_config.logprobs_mode == "raw_logprobs":
        logits = runner.model_state.compute_sample_logits(hidden_states[input_batch.logits_indices]).float()
        if runner.masked_token_ids is not None:
            logits.index_fill_(-1, runner.masked_token_ids, -math.inf)
        # Each row has the sampled token, and then the likeliest. Adaptive speculation may have dropped rows.
        logprobs, tokens = logits.log_softmax(-1), scores.logprob_token_ids
        if len(tokens) == len(logprobs):
            tokens[:, 1:] = logprobs.topk(tokens.shape[1] - 1).indices
            scores.logprobs.copy_(logprobs.gather(-1, tokens.long().clamp(min=0)))
    return result


GPUModelRunner.sample = _sample
