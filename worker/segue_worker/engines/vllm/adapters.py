"""LoRA adapters on vLLM, which loads and applies them itself."""

from collections.abc import Callable
from itertools import count
from typing import Any

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.adapters import AdapterHost
from segue_worker.model import Model
from segue_worker.model.adapter_files import AdapterFiles

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""Those that vLLM can reserve memory for."""


def lora_arguments(options: EngineOptions) -> dict[str, Any]:
    """Fields of `AsyncEngineArgs`."""
    if not options.lora_enabled:
        return {}
    rank = min((each for each in _RANKS if each >= options.reserved_lora_rank), default=options.reserved_lora_rank)
    counts = {"max_loras": options.max_loras, "max_cpu_loras": options.loaded_loras}
    return {"enable_lora": True, "max_lora_rank": rank, **counts}


class VllmAdapters(AdapterHost[Any]):
    reserves_memory = True

    def __init__(self, model: Model, options: EngineOptions, llm: Callable[[], Any]) -> None:
        """`llm` gives the `AsyncLLM`, once that is loaded."""
        super().__init__(model, options)
        self._llm = llm
        self._numbers = count(1)

    async def unload(self, digest: str) -> None:
        if request := self._handles.pop(digest, None):
            await self._llm().remove_lora(request.lora_int_id)

    async def _load(self, files: AdapterFiles) -> Any:
        from vllm.lora.request import LoRARequest

        allowed = self._llm().vllm_config.lora_config.target_modules
        if allowed and (skipped := sorted(files.layer_kinds - set(allowed))):
            raise SetupError(f"vLLM's `lora_target_modules` leaves out {', '.join(skipped)}")
        # vLLM's cache hashes the name and the path, so both go by the digest, and not by a name that may be reused.
        request = LoRARequest(files.digest, next(self._numbers), str(files.folder))
        await self._llm().add_lora(request)
        return request
