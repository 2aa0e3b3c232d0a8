"""What vLLM starts with: Segue's arguments, overlaid with the user's, and its environment."""

import importlib.metadata
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from segue_schemas.errors import SetupError
from segue_schemas.images import MAX_IMAGES
from segue_worker.engines import EngineOptions
from segue_worker.engines.options_file import check_tensor_parallel_size, read_options
from segue_worker.engines.vllm import serve_flags
from segue_worker.engines.vllm.adapters import lora_arguments
from segue_worker.model import Model

SUPPORTED_RELEASE = "0.35"
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "both": "kv_both"}
_MIN_LEASE_S = 6
"""NIXL renews a lease after a sixth of it, in whole seconds."""


def engine_arguments(model: Model, options: EngineOptions) -> dict[str, Any]:
    """The fields of `AsyncEngineArgs`."""
    arguments = {
        "model": str(model.path),
        "dtype": options.dtype,
        "max_model_len": model.context_length,
        "served_model_name": options.pool or None,
        "tensor_parallel_size": options.tensor_parallel_size,
        "scheduling_policy": "priority",
        "generation_config": "vllm",
        "language_model_only": model.sight is None,
        # vLLM sets memory aside for the largest input of each kind that it may get.
        "limit_mm_per_prompt": {"image": MAX_IMAGES, "video": 0, "audio": 0},
        **lora_arguments(options),
    } | _from_user(options)
    if isinstance(length := arguments["max_model_len"], int | float) and length > model.context_length:
        limit = f"the {model.context_length} tokens of the model or of --max-model-len"
        raise SetupError(f"vLLM's `max_model_len` is more than {limit}. Put rope scaling in the model's config.json")
    _check_pooling(arguments, model)
    if transfer := arguments.get("kv_transfer_config"):
        arguments["kv_transfer_config"] = _with_role(transfer, options)
    return arguments


def _check_pooling(arguments: dict[str, Any], model: Model) -> None:
    pooler = arguments.get("pooler_config")
    if not model.pooler and (pooler or arguments.get("convert", "auto") not in ("auto", "none")):
        raise SetupError("vLLM's `pooler_config` and `convert` are for embeddings and scores: add --runner pooling")
    if (pooler if isinstance(pooler, dict) else getattr(pooler, "__dict__", {})).get("enable_chunked_processing"):
        raise SetupError("remove `enable_chunked_processing`, which is for vLLM's HTTP server: split long texts first")


def _with_role(transfer: Any, options: EngineOptions) -> Any:
    """It is a mapping from the options file, or an object from vLLM's parser, which has demanded a role."""
    if isinstance(transfer, dict):
        transfer.setdefault("kv_role", _KV_ROLES[options.role])
        extra = transfer.setdefault("kv_connector_extra_config", {})
    else:
        extra = getattr(transfer, "kv_connector_extra_config", None)
    if isinstance(extra, dict):
        extra.setdefault("kv_lease_duration", max(_MIN_LEASE_S, math.ceil(options.transfer_timeout_s)))
    return transfer


@contextmanager
def importing_vllm(options: EngineOptions) -> Iterator[None]:
    set_environment(options)
    try:
        if not (version := importlib.metadata.version("vllm")).startswith(f"{SUPPORTED_RELEASE}."):
            raise SetupError(f"vLLM {version} is installed, but Segue supports only {SUPPORTED_RELEASE}.x")
        yield
    except ImportError as error:
        raise SetupError(f"vLLM {SUPPORTED_RELEASE} cannot be imported: {error}") from error


def set_environment(options: EngineOptions) -> None:
    """Call it before vLLM is imported. Its processes inherit these."""
    # A forked process would keep the worker's connection to NATS open, and so hide the worker's death.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    if not options.engine_telemetry:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
    if options.batch_invariant:
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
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


def _from_user(options: EngineOptions) -> dict[str, Any]:
    typed = _from_file(options)
    if twice := [name for name, value in options.vllm_arguments.items() if typed.get(name, value) != value]:
        raise SetupError(f"`{twice[0]}` is in {options.engine_options} and among vLLM's flags: give it in one place")
    typed |= options.vllm_arguments
    check_tensor_parallel_size(typed, options)
    if options.dtype not in ("auto", typed.get("dtype", options.dtype)):
        raise SetupError(f"vLLM's `dtype` is {typed['dtype']}, but --dtype is {options.dtype}: give it in one place")
    return typed


def _from_file(options: EngineOptions) -> dict[str, Any]:
    if (file := options.engine_options) is None:
        return {}
    typed = {key.replace("-", "_"): value for key, value in read_options(file).items() if value is not None}
    for key, value in typed.items():
        flag = serve_flags.WORKER_FLAGS.get(key)
        if advice := f"use the worker's {flag}" if flag else serve_flags.refusal(key, value):
            raise SetupError(f"{file}: remove `{key}`: {advice}")
    return typed
