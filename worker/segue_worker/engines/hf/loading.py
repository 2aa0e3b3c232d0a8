"""Loads a model that the packed forward pass is known to compute correctly, and refuses any other.

A model with recurrent or convolutional layers would run without complaint, and mix up its sequences.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.hf.attention import ATTENTION, KvLayout, Network
from segue_worker.model.pretrained import stated_config

ARCHITECTURES = ("gemma3_text", "gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3")
VISION_ARCHITECTURES = ("idefics3", "llava", "smolvlm")
"""Each puts a picture's features in the place of its tokens, before one of the language models above."""
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
"""`dynamic` and `longrope` follow the longest sequence in a batch, so one request would change another."""

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def load_network(path: Path, options: EngineOptions) -> Network:
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    config = _checked_config(path)
    if options.threads:
        torch.set_num_threads(options.threads)
    module = _load_weights(path, config, dtype)
    try:
        module.to(device)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"the model does not fit in the memory of {device}") from error
    config = config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Network(module, KvLayout(config.num_hidden_layers, heads, head_dim, module.dtype, device))


def memory_bytes(device: torch.device) -> int:
    """All the memory that this process could have on a device."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in _CONTAINER_LIMITS:
        # Outside a limited container the file is missing or says "max".
        with suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    return total


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"torch cannot use the device {name}: {cause}") from error


def choose_dtype(name: str, device: torch.device) -> torch.dtype | str:
    if name == "auto":
        return torch.float32 if device.type == "cpu" else "auto"
    if name not in _DTYPES:
        raise SetupError(f"the dtype must be auto, {', '.join(_DTYPES)}, not {name}")
    return _DTYPES[name]


def _checked_config(path: Path) -> Any:
    _check_architecture(stated_config(path).get("model_type"))
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:
        raise SetupError(f"transformers rejects {path / 'config.json'}: {error}") from error
    # The library reads some configurations as another architecture than the one they name.
    _check_architecture(config.model_type)
    text = config.get_text_config()
    _check_architecture(text.model_type)
    if getattr(config, "quantization_config", None):
        raise SetupError("the transformers engine does not run quantized models")
    if getattr(text, "use_bidirectional_attention", False):
        raise SetupError("the transformers engine does not run models with bidirectional attention")
    for rope_type in _rope_types(text):
        if rope_type not in ROPE_TYPES:
            raise SetupError(
                f"the transformers engine does not run {rope_type} rope scaling, only {', '.join(ROPE_TYPES)}"
            )
    return config


def _check_architecture(model_type: object) -> None:
    if model_type not in (known := ARCHITECTURES + VISION_ARCHITECTURES):
        raise SetupError(f"the transformers engine does not run {model_type} models, only {', '.join(known)}")


def _rope_types(config: Any) -> list[str]:
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return [parameters.get("rope_type", "default") for parameters in (rope, *by_layer_type)]


def _load_weights(path: Path, config: Any, dtype: torch.dtype | str) -> Any:
    sees = config.model_type in VISION_ARCHITECTURES
    try:
        loaded: Any = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
            path,
            config=config,
            dtype=dtype,
            attn_implementation={"text_config": ATTENTION} if sees else ATTENTION,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise SetupError(f"cannot load safetensors weights from {path}: {error}") from error
    module, report = loaded
    # The library fills missing weights with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise SetupError(f"the weights in {path} lack {len(missing)} tensors, such as {missing[0]}")
    return module
