"""How a job is put to TensorRT-LLM, and which jobs are refused. No I/O.

The engine knows nothing of resuming: it takes prompt and prefix as one prompt, so whatever counts from the
first output token is shifted here.
"""

import hashlib
import json
import secrets
from dataclasses import dataclass
from typing import Any

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Job, Sampling
from segue_worker.engines.grammar import MAX_WHITESPACE_CHARS
from segue_worker.engines.tensorrt.stop_ban import StopBan
from segue_worker.engines.tensorrt.ticket import Handle
from segue_worker.model import Model

_NO_END_ID = -1
_SEED_BITS = 63
"""The engine takes an unsigned seed and stores it in a signed 64-bit tensor."""


@dataclass(frozen=True)
class Abilities:
    """What the loaded engine can do, given its release and the user's options."""

    release: str
    legacy: bool
    """TensorRT-LLM 1.2."""
    context_length: int
    grammars: bool
    sends_kv: bool
    receives_kv: bool
    transfer_timeout_s: float


@dataclass(frozen=True, slots=True)
class Request:
    """One call of `generate_async`. It shares nothing mutable with its job, so any thread may read it."""

    context: list[int]
    sampling: dict[str, Any]
    """The keywords for `SamplingParams`."""
    json_schema: str | None
    priority: float
    cache_salt: str | None
    context_only: bool
    handle: Handle | None
    """Makes it a generation-only request."""


def engine_priority(priority: int) -> float:
    return min(max(5 + priority, 0), 10) / 10


def resumes_exactly(sampling: Sampling) -> bool:
    return sampling.json_schema is None and (sampling.seed is None or _greedy(sampling))


def check(job: Job, model: Model, abilities: Abilities) -> None:
    """Raises `RequestError` for a job that the engine would ignore in part, cut short or crash on."""
    sampling, context = job.sampling, job.prompt + job.prefix
    if not context or min(context) < 0 or max(context) >= model.vocab_size:
        raise RequestError("invalid_request", f"the prompt must be token ids from 0 to {model.vocab_size - 1}")
    if (length := len(job.prompt) + sampling.max_tokens) > abilities.context_length:
        raise RequestError(
            "invalid_request",
            f"the prompt and `max_tokens` come to {length} tokens, but this engine is limited to "
            f"{abilities.context_length} of the model's {model.context_length}",
        )
    if abilities.legacy and (ignored := _ignored_by_legacy(job)):
        raise RequestError(
            "invalid_request",
            f"TensorRT-LLM {abilities.release} does not support {', '.join(f'`{name}`' for name in ignored)}",
        )
    if sampling.json_schema is not None:
        _check_grammar(job, abilities)


def _ignored_by_legacy(job: Job) -> list[str]:
    sampling = job.sampling
    used = {
        "presence_penalty": sampling.presence_penalty != 0,
        "frequency_penalty": sampling.frequency_penalty != 0,
        "repetition_penalty": sampling.repetition_penalty != 1,
        "min_p": sampling.min_p != 0 and not _greedy(sampling),
        "seed": sampling.seed is not None and not _greedy(sampling),
        "min_tokens": sampling.min_tokens != 0,
        "priority": job.priority != 0 and not job.canary,
    }
    return [name for name, is_used in used.items() if is_used]


def _check_grammar(job: Job, abilities: Abilities) -> None:
    if not abilities.grammars:
        raise RequestError("invalid_request", "`response_format` is turned off in this engine's options")
    if job.sampling.min_tokens:
        # A finished document admits only the end of text. With that banned, the engine has nothing to draw.
        raise RequestError("invalid_request", "TensorRT-LLM cannot combine `min_tokens` and `response_format`")
    if job.prefix:
        # The engine's matcher would open a second document. A logits processor cannot stand in for it, as
        # under the overlap scheduler it does not see the latest token.
        raise RequestError("not_resumable", "TensorRT-LLM cannot continue a `response_format` begun elsewhere")


def build(job: Job, model: Model, abilities: Abilities, handle: Handle | None = None) -> Request:
    """With a handle, the last token of the prefix leaves the context and is the engine's first output."""
    sampling = job.sampling
    made = len(job.prefix) - (handle is not None)
    context = job.prompt + job.prefix[:made]
    fields = {
        "max_tokens": 1 + (handle is not None) if job.prefill_only else sampling.max_tokens - made,
        "detokenize": False,
        "prompt_ignore_length": len(job.prompt),
        **_penalties(sampling),
        **_randomness(sampling, len(job.prefix), model, abilities),
        **_stops(sampling, len(job.prompt), made, model),
    }
    # The engine pins a context-only cache until it is fetched, and nobody fetches after the last token.
    goes_on = len(job.prefix) + 1 < sampling.max_tokens and sampling.json_schema is None
    return Request(
        context=context,
        sampling=fields,
        json_schema=None if sampling.json_schema is None else _with_layout(sampling.json_schema),
        priority=1.0 if job.canary else engine_priority(job.priority),
        cache_salt=f"canary-{secrets.token_hex(8)}" if job.canary else None,
        context_only=job.prefill_only and abilities.sends_kv and goes_on and handle is None,
        handle=handle,
    )


def _greedy(sampling: Sampling) -> bool:
    return sampling.temperature == 0 or sampling.top_k == 1 or sampling.top_p == 0


def _penalties(sampling: Sampling) -> dict[str, Any]:
    # Unset, rather than neutral, lets the engine skip the work.
    return {
        "presence_penalty": sampling.presence_penalty or None,
        "frequency_penalty": sampling.frequency_penalty or None,
        "repetition_penalty": None if sampling.repetition_penalty == 1 else sampling.repetition_penalty,
    }


def _randomness(sampling: Sampling, position: int, model: Model, abilities: Abilities) -> dict[str, Any]:
    if _greedy(sampling):
        return {"temperature": 0.0}
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p if sampling.top_p < 1 else None,
        "top_k": sampling.top_k if 0 < sampling.top_k < model.vocab_size else None,
        "min_p": sampling.min_p or None,
        "seed": None if abilities.legacy else _seed_at(sampling.seed, position),
    }


def _seed_at(seed: int | None, position: int) -> int | None:
    """The engine restarts a seed's draws with each request, so each starting position gets its own seed."""
    if seed is None:
        # Every engine starts its shared stream from the same seed, so a fresh one could replay draws too.
        return secrets.randbits(_SEED_BITS) if position else None
    digest = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - _SEED_BITS)


def _stops(sampling: Sampling, prompt_length: int, made: int, model: Model) -> dict[str, Any]:
    stops = {token for token in sampling.stop_token_ids if 0 <= token < model.vocab_size}
    if sampling.json_schema is not None:
        # Left unset, `end_id` is the tokenizer's, which is also the one that ends the engine's grammars.
        return {"stop_token_ids": sorted(stops), "include_stop_str_in_output": True}
    if not stops:
        # An unset `end_id` would bring back the ids in generation_config.json.
        return {"end_id": _NO_END_ID, "ignore_eos": True}
    end_id = min(stops & model.eos_token_ids or stops)
    others = sorted(stops - {end_id})
    fields: dict[str, Any] = {"end_id": end_id, "stop_token_ids": others, "include_stop_str_in_output": True}
    if sampling.min_tokens > made:
        fields["min_tokens"] = sampling.min_tokens - made
        if others:
            fields["logits_processor"] = StopBan(tuple(others), prompt_length + sampling.min_tokens)
    return fields


def _with_layout(json_schema: str) -> str:
    """Bounds whitespace, and overrules a schema's own `x-guidance`, which can ask for what is not JSON."""
    schema = json.loads(json_schema)
    layout = {"whitespace_pattern": rf"[\x20\x0A\x0D\x09]{{1,{MAX_WHITESPACE_CHARS}}}"}
    return json.dumps({**(schema if isinstance(schema, dict) else {}), "x-guidance": layout})
