"""The arguments that TensorRT-LLM starts with: Segue's own, overlaid with the user's YAML file."""

from typing import Any

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.options_file import check_tensor_parallel_size, read_options
from segue_worker.engines.tensorrt.adapters import lora_arguments
from segue_worker.model import Model

_FIXED: dict[str, tuple[object, str]] = {
    "model": (None, "name the model on the command line"),
    "tokenizer": (None, "the worker and the engine must both use the model's own"),
    "backend": ("pytorch", "only the pytorch backend is supported"),
    "lora_config": (None, "use the worker's --enable-lora, --max-loras and --max-lora-rank"),
    "num_postprocess_workers": (0, "the worker makes the text itself"),
}
"""Keys that the file may hold with one value only, and why."""
_DEFAULT_BATCH_SIZE = 2048
"""The library's, and its server's."""


def engine_arguments(model: Model, options: EngineOptions) -> list[dict[str, Any]]:
    """The keywords for `LLM`, but for the model: those that Segue prefers, then any to use if the model refuses them.

    The second cache manager evicts whatever the policy says, so the first is preferred. Some models need the second.
    """
    typed = read_options(options.engine_options) if options.engine_options else {}
    _check(typed, options)
    arguments = _overlaid(_defaults(model, options, typed), typed, options)
    if options.role != "prefill":
        arguments["cuda_graph_config"] = _cuda_graphs(arguments)
    cache = arguments["kv_cache_config"]
    if "use_kv_cache_manager_v2" in cache:
        return [arguments]
    return [arguments | {"kv_cache_config": cache | {"use_kv_cache_manager_v2": each}} for each in (False, "auto")]


def _cuda_graphs(arguments: dict[str, Any]) -> object:
    """By default only batches of 1 to 32, 64 and 128 have a graph, and other steps launch each kernel alone."""
    given = arguments.get("cuda_graph_config", {})
    if not isinstance(given, dict):
        return given
    sizes = {} if "batch_sizes" in given else {"max_batch_size": arguments["max_batch_size"]}
    return {"enable_padding": True, **sizes, **given}


def _overlaid(arguments: dict[str, Any], typed: dict[str, Any], options: EngineOptions) -> dict[str, Any]:
    for key, value in typed.items():
        # TensorRT-LLM's own merge replaces whole sections, so one scheduler setting would undo priority.
        if not isinstance(section := arguments.get(key), dict):
            arguments[key] = value
        elif isinstance(value, dict):
            section.update(value)
        elif value is not None:
            raise SetupError(f"{options.engine_options}: `{key}` takes indented `name: value` lines")
    return {key: value for key, value in arguments.items() if key not in _FIXED} | lora_arguments(options)


def _defaults(model: Model, options: EngineOptions, typed: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "tensor_parallel_size": options.tensor_parallel_size,
        "max_seq_len": model.context_length,
        "enable_chunked_prefill": True,
        "enable_iter_perf_stats": True,
        "guided_decoding_backend": "llguidance",
        "max_batch_size": _DEFAULT_BATCH_SIZE,
        "kv_cache_config": {"enable_block_reuse": True},
        "scheduler_config": {"capacity_scheduler_policy": "GUARANTEED_NO_EVICT", "waiting_queue_policy": "priority"},
    }
    if options.role != "prefill" and not options.auto_concurrency:
        # One more for the canary. A prefill engine also needs places for the caches that wait to be fetched.
        arguments["max_batch_size"] = options.max_concurrency + 1
    if options.role != "both" or typed.get("cache_transceiver_config"):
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
