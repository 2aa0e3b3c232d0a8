"""How a job is put to TensorRT-LLM, and which jobs are refused. No I/O.

The engine knows nothing of resuming: it takes prompt and prefix as one prompt, so whatever counts from the
first output token is shifted here. A seed and a grammar cannot be shifted, so their prefix is replayed.
"""

import hashlib
import json
import secrets
from dataclasses import dataclass
from typing import Any

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Constraint, Inputs, Job, Sampling
from segue_worker.engines.tensorrt import slices
from segue_worker.engines.tensorrt.capabilities import Capabilities
from segue_worker.engines.tensorrt.processors import EndWithEos, Replay, StopBan
from segue_worker.engines.tensorrt.ticket import Handle
from segue_worker.model import Model

_CHUNK_GUESSES = 4
REPLAY_TRIES = 2 * _CHUNK_GUESSES
"""Each guess at a prompt's chunks is tried on a compact document, and then on one with whitespace."""
_UNSET = Sampling(1)
_NO_END_ID = -1
_SEED_BITS = 63
"""The engine takes an unsigned seed and stores it in a signed 64-bit tensor."""


@dataclass(frozen=True, slots=True)
class Request:
    """One call of `generate_async`. It shares nothing mutable with its job, so any thread may read it."""

    context: list[int]
    echo: list[int]
    """The slice's part of the prefix, if this is a replay: the output must begin with it."""
    end: int
    """The length of the whole answer at which this request ends."""
    sampling: dict[str, Any]
    """The keywords for `SamplingParams`."""
    constraint: Constraint | None
    priority: float
    cache_salt: str | None
    context_only: bool
    handle: Handle | None
    """Makes it a generation-only request."""
    inputs: Inputs


def engine_priority(priority: int) -> float:
    return min(max(5 + priority, 0), 10) / 10


def resumes_exactly(sampling: Sampling) -> bool:
    """Without a replay, which takes a step for each token and can fail."""
    return sampling.constraint is None and (sampling.seed is None or _greedy(sampling))


def check(job: Job, model: Model, capabilities: Capabilities) -> None:
    """Raises `RequestError` for a job that the engine would ignore in part, cut short or crash on."""
    sampling, context = job.sampling, job.prompt + job.prefix
    if not context or min(context) < 0 or max(context) >= model.vocab_size:
        raise RequestError("invalid_request", f"the prompt must be token ids from 0 to {model.vocab_size - 1}")
    if (length := len(job.prompt) + sampling.max_tokens) > capabilities.context_length:
        raise RequestError(
            "invalid_request",
            f"the prompt and `max_tokens` come to {length} tokens, but this engine is limited to "
            f"{capabilities.context_length} of the model's {model.context_length}",
            "max_tokens",
        )
    if refused := sorted(
        name for name in capabilities.refused_fields if getattr(sampling, name) != getattr(_UNSET, name)
    ):
        names = ", ".join(f"`{name}`" for name in refused)
        raise RequestError(
            "invalid_request", f"this engine's speculative decoding does not support {names}", refused[0]
        )
    if sampling.constraint:
        _check_grammar(job, capabilities)


def _check_grammar(job: Job, capabilities: Capabilities) -> None:
    what = "a grammar for tool calls or `structured_outputs`" if job.sampling.grammar else "`response_format`"
    if not capabilities.grammars or (job.sampling.grammar and not capabilities.takes_lark):
        raise RequestError("invalid_request", f"{what} is turned off in this engine's options", "response_format")
    if job.sampling.min_tokens:
        # A finished document admits only the end of text. With that banned, the engine has nothing to draw.
        raise RequestError("invalid_request", f"TensorRT-LLM cannot combine `min_tokens` and {what}", "min_tokens")
    if job.prefix and not capabilities.replays:
        raise RequestError("not_resumable", f"speculative decoding cannot continue {what} begun elsewhere")


def can_replay(job: Job, capabilities: Capabilities, failed_replays: int) -> bool:
    """Whether a job that needs a replay gets one, after `failed_replays` of them missed its prefix."""
    return (
        bool(job.prefix)
        and not resumes_exactly(job.sampling)
        and capabilities.replays
        and failed_replays < REPLAY_TRIES
    )


def build(
    job: Job, end: int, model: Model, capabilities: Capabilities, handle: Handle | None, failed_replays: int
) -> Request:
    """With a handle, the last token of the prefix leaves the context and is the engine's first output."""
    sampling, replays = job.sampling, can_replay(job, capabilities, failed_replays)
    position = slices.start_of(sampling, len(job.prefix)) if replays else len(job.prefix)
    echo, made = job.prefix[position:], position - (handle is not None)
    fields = {
        "max_tokens": end - made,
        "detokenize": False,
        "prompt_ignore_length": len(job.prompt),
        **_randomness(sampling, position, model),
        **(_grammar_stops(sampling, model, capabilities) if sampling.constraint else _stops(job, made, end, model)),
        **_scoring(job, model),
    }
    if echo:
        length = len(job.prompt) + position
        replay = Replay(tuple(echo), length, _idle_calls(length, capabilities, failed_replays))
        fields["logits_processor"] = [replay, *fields.get("logits_processor", ())]
    # The engine pins a context-only cache until it is fetched. Nobody fetches after the last token, or to replay.
    # A ticket does not carry the first token's logprobs either, without which the decoder's engine fails.
    fetched = len(job.prefix) + 1 < sampling.max_tokens and resumes_exactly(sampling) and sampling.logprobs is None
    fetched = fetched and not job.inputs.images  # Nor does it carry the positions that pictures have shifted.
    # A prefix that will not replay may come from an engine that allows whitespace.
    spaced, schema = failed_replays >= _CHUNK_GUESSES, sampling.json_schema
    unshared = job.canary or job.score_prompt
    return Request(
        context=job.prompt + job.prefix[:made],
        echo=echo,
        end=end,
        sampling=fields,
        constraint=Constraint(_with_layout(schema, spaced=spaced)) if schema else sampling.constraint,
        priority=1.0 if job.canary else engine_priority(job.priority),
        # The engine makes no logits for what it finds in its cache.
        cache_salt=f"{'canary' if job.canary else 'scoring'}-{secrets.token_hex(8)}" if unshared else job.hashed_salt,
        context_only=job.prefill_only and capabilities.transfers_kv and fetched and handle is None,
        handle=handle,
        inputs=job.inputs,
    )


def _idle_calls(prompt_length: int, capabilities: Capabilities, failed_replays: int) -> int:
    if not capabilities.overlaps:
        return prompt_length  # The history is then exact, and this keeps the count from ever being ahead of it.
    # A first try that takes several chunks strays at once, but leaves the prompt in the cache for the second.
    if capabilities.reuses_blocks:
        return 0
    # Other requests take a share of each step, so a busy engine needs more chunks.
    return (prompt_length - 1) // capabilities.chunk_tokens + failed_replays % _CHUNK_GUESSES


def _greedy(sampling: Sampling) -> bool:
    return sampling.greedy or sampling.top_k == 1


def _randomness(sampling: Sampling, position: int, model: Model) -> dict[str, Any]:
    # Neutral values are sent too, as the engine may fill in an unset one from generation_config.json.
    fields = {
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
    }
    if _greedy(sampling):
        return fields | {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
    return fields | {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k if sampling.top_k < model.vocab_size else 0,
        "min_p": sampling.min_p,
        "seed": _seed_at(sampling.seed, position),
    }


def _scoring(job: Job, model: Model) -> dict[str, Any]:
    sampling, fields = job.sampling, dict[str, Any]()
    if sampling.logprobs is not None:
        fields |= {"logprobs": sampling.logprobs, "logprobs_mode": "raw"}
    if job.score_prompt:
        fields["prompt_logprobs"] = sampling.logprobs
    if sampling.logit_bias:
        fields["embedding_bias"] = biases = [0.0] * model.vocab_size
        for token, bias in sampling.logit_bias:
            biases[token] = bias
    return fields


def _seed_at(seed: int | None, position: int) -> int | None:
    """The engine restarts a seed's draws with each request, so each starting position gets its own seed."""
    if seed is None:
        # Every engine starts its shared stream from the same seed, so a fresh one could replay draws too.
        return secrets.randbits(_SEED_BITS) if position else None
    digest = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - _SEED_BITS)


def _stop_ids(sampling: Sampling, model: Model) -> set[int]:
    return {token for token in sampling.stop_token_ids if 0 <= token < model.vocab_size}


def _grammar_stops(sampling: Sampling, model: Model, capabilities: Capabilities) -> dict[str, Any]:
    # Left unset, `end_id` is the tokenizer's, which is also the one that ends the engine's grammars.
    fields: dict[str, Any] = {"stop_token_ids": sorted(_stop_ids(sampling, model)), "include_stop_str_in_output": True}
    eos = capabilities.eos_token_id
    others = tuple(token for token in model.eos_token_ids if token != eos and token < model.vocab_size)
    if others and eos is not None and capabilities.takes_processors:
        fields["logits_processor"] = [EndWithEos(eos, others)]
    return fields


def _stops(job: Job, made: int, end: int, model: Model) -> dict[str, Any]:
    sampling, stops = job.sampling, _stop_ids(job.sampling, model)
    if not stops:
        # An unset `end_id` would bring back the ids in generation_config.json.
        return {"end_id": _NO_END_ID, "ignore_eos": True}
    end_id = min(stops & model.eos_token_ids or stops)
    others = sorted(stops - {end_id})
    fields: dict[str, Any] = {"end_id": end_id, "stop_token_ids": others, "include_stop_str_in_output": True}
    if sampling.min_tokens > made:
        fields["min_tokens"] = min(sampling.min_tokens, end) - made
        if others:
            fields["logits_processor"] = [StopBan(tuple(others), len(job.prompt) + sampling.min_tokens)]
    return fields


def _with_layout(json_schema: str, *, spaced: bool) -> str:
    """Overrules a schema's own `x-guidance`, which can ask for what is not JSON.

    The engine's llguidance cannot bound whitespace, and a model may pad until its budget is gone, so there is none.
    """
    schema = json.loads(json_schema)
    return json.dumps({**(schema if isinstance(schema, dict) else {}), "x-guidance": {"whitespace_flexible": spaced}})
