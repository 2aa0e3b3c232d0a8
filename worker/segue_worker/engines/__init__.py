"""Engines by name. Each is imported only when chosen, as its libraries are optional and slow to load."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segue_schemas.errors import SetupError
from segue_worker.engines.base import Engine
from segue_worker.model import Model

_MODULES = {"tensorrt-llm": ("tensorrt_llm",), "vllm": ("vllm",), "transformers": ("torch",), "sim": ()}
ENGINES = tuple(_MODULES)


@dataclass(frozen=True)
class EngineOptions:
    max_concurrency: int = 32
    auto_concurrency: bool = False
    """Nobody chose `max_concurrency`, so an engine that knows what fills its GPU runs that many instead."""
    pool: str = ""
    """The first name that the model is served under."""
    role: str = "both"
    transfer_timeout_s: float = 30.0
    stall_timeout_s: float = 60.0
    lora_modules: tuple[str, ...] = ()
    """Each is NAME=PATH."""
    enable_lora: bool = False
    max_loras: int = 8
    max_cpu_loras: int | None = None
    max_lora_rank: int | None = None
    usual_lora_rank: int = 16
    """What an engine reserves memory for if there is no `max_lora_rank`."""
    # transformers
    device: str = "auto"
    dtype: str = "auto"
    threads: int | None = None
    prefix_cache_tokens: int = 32768
    # tensorrt-llm and vllm
    tensor_parallel_size: int = 1
    engine_options: Path | None = None
    engine_telemetry: bool = False
    # vllm
    batch_invariant: bool = False
    vllm_arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What `--config` and the flags after `--` ask of the engine, as fields of `AsyncEngineArgs`."""
    # sim
    sim_step_ms: float = 20.0
    sim_prefill_ms_per_1k: float = 0.0
    sim_transfer_ms_per_1k: float | None = None
    sim_prefill_blocks: bool = False
    sim_cache_tokens: int | None = None
    sim_faults: bool = False
    sim_say: str | None = None
    sim_script: Path | None = None

    @property
    def adapter_sources(self) -> dict[str, str]:
        return dict(each.split("=", 1) for each in self.lora_modules)

    @property
    def lora_enabled(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    @property
    def loaded_loras(self) -> int:
        return max(self.max_loras, self.max_cpu_loras or 0)

    @property
    def reserved_lora_rank(self) -> int:
        return self.max_lora_rank or self.usual_lora_rank

    @property
    def sim_scripted(self) -> bool:
        return self.sim_say is not None or self.sim_script is not None


def choose_engine(name: str | None) -> str:
    """The engine to run, checked to be installed."""
    chosen = name or next(filter(_installed, ("tensorrt-llm", "vllm")), "transformers")
    if not _installed(chosen):
        raise SetupError(
            f"the {chosen} engine is not installed: install Segue with its `{chosen}` extra, "
            f"as in `pip install '.[{chosen}]'` in a checkout"
        )
    return chosen


def create_engine(name: str, model: Model, options: EngineOptions) -> Engine:
    """An engine that is not loaded yet. The imports are slow, so call this off the event loop."""
    if options.batch_invariant and name != "vllm":
        raise SetupError(f"--batch-invariant is for the vllm engine, not for {name}")
    if model.pooler:
        from segue_worker.engines.pooling.engine import PoolingEngine

        return PoolingEngine(name, model, model.pooler, options)
    if name == "tensorrt-llm":
        from segue_worker.engines.json_check import JsonChecked
        from segue_worker.engines.tensorrt.engine import TensorRtEngine

        # It keeps a grammar's state itself, and can lose it. The other engines follow Segue's own guides.
        return JsonChecked(TensorRtEngine(model, options), model)
    if name == "vllm":
        from segue_worker.engines.vllm.engine import VllmEngine

        return VllmEngine(model, options)
    if name == "transformers":
        from segue_worker.engines.hf.engine import TransformersEngine

        return TransformersEngine(model, options)
    from segue_worker.engines.sim import SimEngine

    return SimEngine(model, options)


def _installed(name: str) -> bool:
    return all(importlib.util.find_spec(module) for module in _MODULES[name])
