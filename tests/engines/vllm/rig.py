"""Runs the installed vLLM for the tests: on a GPU, or through the plugin in `cpu/`. `.ci/vllm` chooses."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import psutil
import yaml

from segue.local.process import free_port
from segue_worker.engines import EngineOptions
from segue_worker.engines.vllm.engine import VllmEngine
from segue_worker.model import Model
from tests.engines.harness import Driver, running

ON_CPU = os.environ.get("SEGUE_TEST_VLLM") == "cpu"
STEP_TOKENS = 256
_OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_num_batched_tokens": STEP_TOKENS,
    "block_size": 32,
    # Several engines share a device.
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.1,
    "kernel_config": {"enable_jit_warmup": not ON_CPU},
}


def options_file(folder: Path, **changes: Any) -> Path:
    file = folder / "vllm.yaml"
    file.write_text(yaml.safe_dump(_OPTIONS | changes))
    return file


def engine_processes(parent: int) -> list[psutil.Process]:
    """vLLM's processes below a process. It gives them titles of its own."""
    return [each for each in psutil.Process(parent).children(recursive=True) if each.name().startswith("VLLM::")]


class Engines:
    """One vLLM for each role, as each takes long to start. Every test gets a new engine around it."""

    def __init__(self, model: Model, folder: Path) -> None:
        self._model = model
        self._folder = folder
        self._loaded: dict[str, VllmEngine] = {}

    @asynccontextmanager
    async def borrow(self, role: str = "both") -> AsyncIterator[Driver]:
        if role not in self._loaded or self._loaded[role]._library.dead:
            self._loaded[role] = await asyncio.to_thread(self._load, role)
        library = self._loaded[role]._library
        await library.llm.reset_prefix_cache()
        engine = VllmEngine(self._model, EngineOptions(role=role))
        engine._library = library
        engine.load = engine.close = lambda: None
        async with running(engine) as driver:
            yield driver
        await library.llm.abort([attempt.name for attempt in engine._attempts.values()])

    def close(self) -> None:
        for engine in self._loaded.values():
            engine.close()

    def _load(self, role: str) -> VllmEngine:
        os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
        changes = {} if role == "both" else {"kv_transfer_config": {"kv_connector": "NixlConnector"}}
        changes["async_scheduling"] = role != "decode"  # vLLM has a scheduler for each way.
        options = EngineOptions(role=role, transfer_timeout_s=6, engine_options=options_file(self._folder, **changes))
        engine = VllmEngine(self._model, options)
        engine.load()
        return engine
