"""The arguments that TensorRT-LLM starts with: Segue's own, overlaid with the user's YAML file."""

from typing import Any

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.options_file import check_tensor_parallel_size, read_options
from segue_worker.model import Model

_FIXED: dict[str, tuple[object, str]] = {
    "model": (None, "name the model on the command line"),
    "tokenizer": (None, "the worker and the engine must both use the model's own"),
    "backend": ("pytorch", "only the pytorch backend is supported"),
    "num_postprocess_workers": (0, "the worker makes the text itself"),
}
"""Keys that the file may hold with one value only, and why."""


def engine_arguments(model: Model, options: EngineOptions) -> dict[str, Any]:
    """The keywords for `LLM`, but for the model."""
    arguments = _defaults(model, options)
    if options.engine_options is None:
        return arguments
    typed = read_options(options.engine_options)
    _check(typed, options)
    for key, value in typed.items():
        # TensorRT-LLM's own merge replaces whole sections, so one scheduler setting would undo priority.
        if not isinstance(section := arguments.get(key), dict):
            arguments[key] = value
        elif isinstance(value, dict):
            section.update(value)
        elif value is not None:
            raise SetupError(f"{options.engine_options}: `{key}` takes indented `name: value` lines")
    return {key: value for key, value in arguments.items() if key not in _FIXED}


def _defaults(model: Model, options: EngineOptions) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "tensor_parallel_size": options.tensor_parallel_size,
        "max_seq_len": model.context_length,
        "enable_chunked_prefill": True,
        "enable_iter_perf_stats": True,
        "guided_decoding_backend": "llguidance",
        # The second cache manager, which the library prefers for many models, evicts whatever the policy says.
        "kv_cache_config": {"enable_block_reuse": True, "use_kv_cache_manager_v2": False},
        "scheduler_config": {"capacity_scheduler_policy": "GUARANTEED_NO_EVICT", "waiting_queue_policy": "priority"},
    }
    if options.role != "prefill":
        # One more for the canary. A prefill engine also needs places for the caches that wait to be fetched.
        arguments["max_batch_size"] = options.max_concurrency + 1
    if options.role != "both":
        arguments["cache_transceiver_config"] = {
            "backend": "DEFAULT",
            "kv_transfer_timeout_ms": max(1, round(options.transfer_timeout_s * 1000)),
        }
    return arguments


def _check(typed: dict[str, Any], options: EngineOptions) -> None:
    file = options.engine_options
    for key, (allowed, reason) in _FIXED.items():
        if typed.get(key) not in (None, allowed):
            raise SetupError(f"{file}: remove `{key}`: {reason}")
    check_tensor_parallel_size(typed, options)
