"""LoRA adapters for the packed forward pass.

PEFT builds and fills an adapter's layers, but beside the model and not in it. So loading needs no turn on the engine's
thread. PEFT can mix adapters only by a batch's rows, and here all sequences share one row, so a hook gives each
adapter's layers the tokens that are theirs.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model, set_peft_model_state_dict
from peft.utils.other import get_pattern_key
from safetensors import safe_open
from torch import Tensor, nn

from segue_worker.engines.adapters import AdapterHost
from segue_worker.engines.threads import on_daemon_thread
from segue_worker.model.adapter_checks import PREFIX
from segue_worker.model.adapter_files import WEIGHTS, AdapterFiles

_NAME = "default"
_SCALING = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
_LAYERS_A_TURN = 8


@dataclass(frozen=True, eq=False)
class Lora:
    layers: dict[nn.Module, Any]
    """PEFT's layer for each of the model's that the adapter changes."""


class PeftAdapters(AdapterHost[Lora]):
    module: nn.Module
    """Set once the model is loaded."""

    async def _load(self, files: AdapterFiles) -> Lora:
        def build() -> Lora:
            return _build(self.module, files)

        return await asyncio.wrap_future(on_daemon_thread(build))


@contextmanager
def adapted(spans: Iterable[tuple[Lora | None, int]]) -> Iterator[None]:
    """For one forward pass. `spans` has the adapter and the number of tokens of each sequence, in their order."""
    places, start = defaultdict[Lora, list[int]](list), 0
    for lora, tokens in spans:
        if lora:
            places[lora] += range(start, start + tokens)
        start += tokens
    with ExitStack() as hooks:
        for lora, positions in places.items():
            index = torch.tensor(positions, device=next(next(iter(lora.layers)).parameters()).device)
            for base, layer in lora.layers.items():
                hooks.enter_context(base.register_forward_hook(partial(_add_update, layer, index)))
        yield


def _add_update(layer: Any, index: Tensor, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    update = layer.lora_B[_NAME](layer.lora_A[_NAME](inputs[0].index_select(-2, index)))
    output.index_add_(-2, index, update, alpha=layer.scaling[_NAME])


def _build(module: nn.Module, files: AdapterFiles) -> Lora:
    """A few layers at a time, with rests between, as the engine's thread needs the GIL for every operation."""
    config = LoraConfig(**{name: files.config[name] for name in _SCALING if files.config.get(name) is not None})
    layers: dict[nn.Module, Any] = {}
    with safe_open(files.folder / WEIGHTS, "pt") as weights:
        for _, turn in groupby(enumerate(files.ranks), lambda each: each[0] // _LAYERS_A_TURN):
            began = time.monotonic()
            layers |= _build_some({name: module.get_submodule(name) for _, name in turn}, config, weights)
            time.sleep(time.monotonic() - began)
    return Lora(layers)


def _build_some(bases: dict[str, nn.Module], config: LoraConfig, weights: Any) -> dict[nn.Module, Any]:
    frame, first = _frame_around(bases), next(iter(bases.values()))
    config = replace(
        config,
        target_modules=list(bases),
        fan_in_fan_out=not isinstance(first, nn.Linear),
        rank_pattern=_matching(config.rank_pattern or {}, bases),
        alpha_pattern=_matching(config.alpha_pattern or {}, bases),
    )
    inject_adapter_in_model(config, frame)
    names = (f"{name}.lora_{half}.weight" for name in bases for half in "AB")
    result: Any = set_peft_model_state_dict(frame, {name: weights.get_tensor(PREFIX + name) for name in names})
    if result.unexpected_keys:
        raise ValueError(f"PEFT has no place for {result.unexpected_keys[0]}")
    return {base: frame.get_submodule(name) for name, base in bases.items()}


def _matching(patterns: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """PEFT warns of any pattern that matches none of the layers that it is given."""
    matched = {get_pattern_key(list(patterns), name) for name in names}
    return {pattern: value for pattern, value in patterns.items() if pattern in matched}


def _frame_around(bases: dict[str, nn.Module]) -> nn.Module:
    """A module that has only these layers of the model, under their names, for PEFT to wrap."""
    frame = nn.Module()
    for name, base in bases.items():
        parent, (*path, last) = frame, name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, base)
    return frame
