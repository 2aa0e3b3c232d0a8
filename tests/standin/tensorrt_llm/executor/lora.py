import json
from dataclasses import dataclass
from pathlib import Path

from tensorrt_llm.executor.utils import RequestError


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""

    def __post_init__(self):
        if not Path(self.lora_path).exists():
            raise ValueError(f"lora_path ({self.lora_path}) does not exist")


class LoraManager:
    """Loads an adapter with the first request that has its number, and goes by the number alone from then on."""

    def __init__(self, config):
        self._config = config
        self._shifts = {}

    def shift_for(self, lora):
        if lora is None or self._config is None:  # With no `lora_config`, the base weights answer.
            return 0
        if lora.lora_int_id not in self._shifts:
            settings = json.loads(Path(lora.lora_path, "adapter_config.json").read_text())
            if settings["r"] > self._config.max_lora_rank:
                raise RequestError("the adapter's rank is above max_lora_rank")
            self._shifts[lora.lora_int_id] = settings.get("sim_seed", 0)
        return self._shifts[lora.lora_int_id]
