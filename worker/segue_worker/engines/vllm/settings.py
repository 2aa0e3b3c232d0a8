"""What vLLM starts with: Segue's arguments, overlaid with the user's YAML file, and its environment."""

import math
import os
from typing import Any

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.options_file import check_tensor_parallel_size, read_options
from segue_worker.model import Model

_ONE_MACHINE = "a worker is one engine on one machine, so run more workers"
_FIXED: dict[str, tuple[tuple[object, ...], str]] = {
    "model": ((), "name the model with --model"),
    "revision": ((), "name it with --revision"),
    "tokenizer": ((), "the worker and the engine must both use the model's own"),
    "scheduler_cls": ((), "requests resume through Segue's"),
    "scheduling_policy": (("priority",), "priorities and the canary need `priority`"),
    "generation_config": (("vllm",), "use the worker's --generation-config"),
    "override_generation_config": ((), "the worker decides how a request is sampled"),
    "enable_log_requests": ((False,), "prompts are never logged"),
    "max_num_queued_reqs": ((), "requests queue in NATS, and --max-concurrency bounds the rest"),
    "max_num_queued_tokens": ((), "requests queue in NATS, and --max-concurrency bounds the rest"),
    "data_parallel_size": ((1,), _ONE_MACHINE),
    "nnodes": ((1,), _ONE_MACHINE),
    "distributed_executor_backend": (("uni", "mp"), _ONE_MACHINE),
}
"""Keys that the file may hold only with these values, and why."""

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "both": "kv_both"}
_MIN_LEASE_S = 6
"""NIXL renews a lease after a sixth of it, in whole seconds."""


def engine_arguments(model: Model, options: EngineOptions) -> dict[str, Any]:
    """The fields of `AsyncEngineArgs`."""
    arguments = {
        "model": str(model.path),
        "dtype": options.dtype,
        "max_model_len": model.context_length,
        "max_num_seqs": options.max_concurrency + 1,  # The canary takes no slot of the worker's.
        "tensor_parallel_size": options.tensor_parallel_size,
        "scheduling_policy": "priority",
        "generation_config": "vllm",
        "language_model_only": True,
        "disable_log_stats": True,
    } | _from_file(options)
    if isinstance(length := arguments["max_model_len"], int | float) and length > model.context_length:
        limit = f"the {model.context_length} tokens of the model or of --max-model-len"
        raise SetupError(f"{options.engine_options}: `max_model_len` is more than {limit}")
    if isinstance(transfer := arguments.get("kv_transfer_config"), dict):
        transfer.setdefault("kv_role", _KV_ROLES[options.role])
        if isinstance(extra := transfer.setdefault("kv_connector_extra_config", {}), dict):
            extra.setdefault("kv_lease_duration", max(_MIN_LEASE_S, math.ceil(options.transfer_timeout_s)))
    return arguments


def set_environment(options: EngineOptions) -> None:
    """Call it before vLLM is imported. Its processes inherit these."""
    # A forked process would keep the worker's connection to NATS open, and so hide the worker's death.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    if not options.engine_telemetry:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
    defaults = {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        # vLLM leaves a YaRN factor out of the length that it derives, and would refuse the worker's.
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
        "VLLM_MAX_STOP_TOKEN_IDS": "2048",  # A request may have 1,024, and the model's own.
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _from_file(options: EngineOptions) -> dict[str, Any]:
    if (file := options.engine_options) is None:
        return {}
    # A file for `vllm serve` spells its keys as flags.
    typed = {key.replace("-", "_"): value for key, value in read_options(file).items() if value is not None}
    for key, (allowed, reason) in _FIXED.items():
        if key in typed and typed[key] not in allowed:
            raise SetupError(f"{file}: remove `{key}`: {reason}")
    check_tensor_parallel_size(typed, options)
    return typed
