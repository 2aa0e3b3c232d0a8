"""Tells from its files whether an adapter is a plain LoRA that fits a model. Each check raises `SetupError`.

Libraries skip much of what they do not understand, and would answer with a part of the adapter. So only what every
engine computes in full is let through.
"""

import json
import math
import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from segue_schemas.errors import SetupError
from segue_worker.model.files import Model

PREFIX = "base_model.model."
_VARIANTS = """use_dora lora_bias modules_to_save trainable_token_indices target_parameters layer_replication use_qalora
    alora_invocation_tokens use_bdlora arrow_config kasa_config megatron_config"""
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")
"""The other values of `init_lora_weights` change the base weights too."""
_TENSOR = re.compile(re.escape(PREFIX) + r"(.+)\.lora_([AB])\.weight")
_IN_BLOCK = re.compile(r"(?:^|\.)((\d+)\..+)")
_NOT_TEXT = re.compile(r"vision|visual|audio|connector|projector")
_EXPONENTS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}
"""A number is infinite, or no number, if all the bits of its exponent are set."""
_READ_BYTES = 4 << 20
_READS_HIDDEN = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj")
_WRITES_HIDDEN = ("o_proj", "down_proj")


class _Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def check_config(config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise SetupError(f"its `peft_type` is {config.get('peft_type')}, and only LORA is served")
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise SetupError(f"its `task_type` is {config['task_type']}, and only CAUSAL_LM is served")
    unusual = [name for name in _VARIANTS.split() if config.get(name)]
    unusual += ["bias"] * (config.get("bias", "none") != "none")
    unusual += ["init_lora_weights"] * (str(config.get("init_lora_weights", True)).lower() not in _PLAIN_STARTS)
    if unusual:
        setting = f"`{unusual[0]}` to {json.dumps(config[unusual[0]])}"
        raise SetupError(f"it sets {setting}, which is more than a plain LoRA: merge it into a copy of the model")
    if type(config.get("r")) is not int or config["r"] < 1:
        raise SetupError("its `r` is not a whole number above 0")
    if type(config.get("lora_alpha")) not in (int, float) or not math.isfinite(config["lora_alpha"]):
        raise SetupError("its `lora_alpha` is not a number")
    if not config.get("target_modules"):
        raise SetupError("it has no `target_modules`")


def check_weights(file: Path, config: dict[str, Any], model: Model) -> dict[str, int]:
    """Gives the rank of each layer that the adapter changes."""
    tensors, ranks = _tensors_in(file), {}
    layers = defaultdict[str, dict[str, tuple[int, ...]]](dict)
    for name, tensor in tensors.items():
        if not (parts := _TENSOR.fullmatch(name)) or not _IN_BLOCK.search(parts[1]) or _NOT_TEXT.search(name):
            raise SetupError(f"it has {name}, but may change only the linear layers in the language model's blocks")
        layers[parts[1]][parts[2]] = tensor.shape
    for layer, halves in layers.items():
        down, up = halves.get("A", ()), halves.get("B", ())
        if len(down) != 2 or len(up) != 2 or down[0] != up[1] or not down[0]:
            raise SetupError(f"its {layer} lacks a matching pair of lora_A and lora_B")
        if down[0] != config["r"] and not config.get("rank_pattern"):
            raise SetupError(f"its {layer} has rank {down[0]}, but its `r` is {config['r']}")
        if misfit := _misfit(layer, down[1], up[0], model):
            raise SetupError(f"it was made for another model: {misfit}")
        ranks[layer] = down[0]
    if not ranks:
        raise SetupError("it has no weights")
    _check_numbers(file, tensors)
    return ranks


def _misfit(layer: str, inputs: int, outputs: int, model: Model) -> str | None:
    place, block = _IN_BLOCK.findall(layer)[0]
    shapes, config = _base_of(model.path)
    if shapes:
        if place not in shapes:
            return f"the base model has no {layer}"
        # GPT-2 stores its matrices the other way round.
        if ((inputs, outputs) if config.get("model_type") == "gpt2" else (outputs, inputs)) not in shapes[place]:
            theirs = " by ".join(map(str, max(shapes[place])))
            return f"its {layer} has the shape {outputs} by {inputs}, and the base model's has {theirs}"
        return None
    kind, hidden = layer.rpartition(".")[2], config.get("hidden_size")
    if int(block) >= config.get("num_hidden_layers", math.inf):
        return f"the base model has no {layer}"
    width = inputs if kind in _READS_HIDDEN else outputs if kind in _WRITES_HIDDEN else hidden
    return (
        f"its {layer} has the shape for a hidden size of {width}, not {hidden}" if hidden and width != hidden else None
    )


@cache
def _base_of(path: Path) -> tuple[dict[str, set[tuple[int, ...]]], dict[str, Any]]:
    """The shapes of a model's matrices from the block's number on, as a checkpoint's names may begin otherwise.

    Quantized weights are packed, and `sim` may have none. Then there is only the configuration to go by.
    """
    from segue_worker.model import pretrained

    shapes = defaultdict[str, set[tuple[int, ...]]](set)
    packed = pretrained.stated_config(path).get("quantization_config") or (path / "hf_quant_config.json").exists()
    for file in () if packed else path.glob("*.safetensors"):
        for name, tensor in _tensors_in(file).items():
            if len(tensor.shape) == 2 and (place := _IN_BLOCK.search(name.removesuffix(".weight"))):
                shapes[place[1]].add(tensor.shape)
    return dict(shapes), pretrained.text_config(path)


def _tensors_in(file: Path) -> dict[str, _Tensor]:
    from safetensors import SafetensorError, safe_open

    try:
        safe_open(file, "numpy")  # It checks the header against the file, but does not say where the tensors are.
    except SafetensorError as error:
        raise SetupError(f"{file.name} is not a whole safetensors file: {error}") from None
    with file.open("rb") as handle:
        length = int.from_bytes(handle.read(8), "little")
        header = json.loads(handle.read(length))
    return {
        name: _Tensor(each["dtype"], tuple(each["shape"]), *(8 + length + at for at in each["data_offsets"]))
        for name, each in header.items()
        if name != "__metadata__"
    }


def _check_numbers(file: Path, tensors: dict[str, _Tensor]) -> None:
    """One NaN in the logits can end an engine, with every other stream in it."""
    import numpy

    with file.open("rb") as handle:
        for name, tensor in tensors.items():
            if tensor.dtype not in _EXPONENTS:
                raise SetupError(f"its {name} is in {tensor.dtype}, and only {', '.join(_EXPONENTS)} are served")
            kind, exponent = _EXPONENTS[tensor.dtype]
            handle.seek(tensor.start)
            while data := handle.read(min(_READ_BYTES, tensor.end - handle.tell())):
                if (numpy.frombuffer(data, kind) & exponent == exponent).any():
                    raise SetupError(f"its {name} holds NaN or infinity")
