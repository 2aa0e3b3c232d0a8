"""LoRA adapters on TensorRT-LLM. It loads one with the first request that names it, and evicts by itself."""

import asyncio
from collections.abc import Callable
from typing import Any

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.adapters import AdapterHost
from segue_worker.engines.threads import on_daemon_thread
from segue_worker.model import Model
from segue_worker.model.adapter_files import AdapterFiles

_LAYERS = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_dense": "o_proj",
    "mlp_h_to_4h": "gate_proj",
    "mlp_gate": "up_proj",
    "mlp_4h_to_h": "down_proj",
}
"""By the library's names. It would skip any other layer with only a warning."""


def lora_arguments(options: EngineOptions) -> dict[str, Any]:
    """Keywords for `LLM`."""
    config = {
        "lora_target_modules": list(_LAYERS),
        "trtllm_modules_to_hf_modules": dict(_LAYERS),
        "max_lora_rank": options.reserved_lora_rank,
        "max_loras": options.max_loras,
        "max_cpu_loras": options.loaded_loras,
    }
    return {"lora_config": config} if options.lora_enabled else {}


class TensorRtAdapters(AdapterHost[None]):
    reserves_memory = True

    def __init__(self, model: Model, options: EngineOptions, add: Callable[[AdapterFiles], None]) -> None:
        """`add` gives an adapter to the loaded library, and blocks."""
        super().__init__(model, options)
        self._add = add

    def check(self, files: AdapterFiles) -> None:
        super().check(files)
        if skipped := sorted(files.layer_kinds - set(_LAYERS.values())):
            raise SetupError(f"TensorRT-LLM would skip its {', '.join(skipped)}")
        if files.config.get("alpha_pattern"):
            raise SetupError("TensorRT-LLM would ignore its `alpha_pattern`")

    async def _load(self, files: AdapterFiles) -> None:
        def add() -> None:
            self._add(files)

        async with asyncio.timeout(self.options.stall_timeout_s):
            await asyncio.wrap_future(on_daemon_thread(add))
