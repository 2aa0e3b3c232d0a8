"""Models and engines for the engine tests.

With SEGUE_TEST_REAL_TENSORRT=1 the installed TensorRT-LLM takes the place of its stand-in.
With SEGUE_TEST_VLLM, which `.ci/vllm` sets, the engine under test is the installed vLLM.
"""

import importlib.util
import os
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any

import pytest

from benchmarks.model import MODEL
from segue_worker.engines import EngineOptions, create_engine
from segue_worker.model import Model, load_model
from tests.engines.harness import Driver, running
from tests.engines.vllm.rig import Engines

STANDIN = Path(__file__).parents[1] / "standin"
REAL_TENSORRT = os.environ.get("SEGUE_TEST_REAL_TENSORRT") == "1"
VLLM = "SEGUE_TEST_VLLM" in os.environ

collect_ignore = [] if VLLM else ["vllm"]

Start = Callable[..., Awaitable[Driver]]


@pytest.fixture(scope="session")
def real_model() -> Model:
    return load_model(MODEL, weights=True)


@pytest.fixture(scope="session")
def tiny_model(real_model: Model, tmp_path_factory: pytest.TempPathFactory) -> Model:
    """A random llama with the real model's tokenizer. Large weights make each token depend on context."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=real_model.vocab_size,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64 if VLLM else 8,  # vLLM's attention kernels take no less.
        max_position_embeddings=8192,
        initializer_range=0.4,
        eos_token_id=min(real_model.eos_token_ids),
    )
    folder = tmp_path_factory.mktemp("tiny-llama")
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_model.path / name, folder)
    return load_model(str(folder), weights=True)


@pytest.fixture
async def launch() -> AsyncIterator[Start]:
    """`await launch(name, model, **options)` gives a running engine that lasts as long as the test."""
    async with AsyncExitStack() as stack:

        async def start(name: str, model: Model, **options: Any) -> Driver:
            defaults = {"threads": 1, "dtype": "float32", "sim_step_ms": 1.0, "sim_prefill_ms_per_1k": 1.0}
            engine = create_engine(name, model, EngineOptions(**defaults | options))
            return await stack.enter_async_context(running(engine))

        yield start


@pytest.fixture(scope="session")
def vllm_engines(tiny_model: Model, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engines]:
    with closing(Engines(tiny_model, tmp_path_factory.mktemp("vllm"))) as engines:
        yield engines


@pytest.fixture
async def borrow_vllm(vllm_engines: Engines) -> AsyncIterator[Start]:
    async with AsyncExitStack() as stack:
        yield lambda **options: stack.enter_async_context(vllm_engines.borrow(**options))


@pytest.fixture(params=["vllm"] if VLLM else ["sim", "transformers", "tensorrt-llm"])
def engine_name(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture
def start_engine(
    engine_name: str,
    launch: Start,
    real_model: Model,
    tiny_model: Model,
    monkeypatch: pytest.MonkeyPatch,
    tmp_path: Path,
    borrow_vllm: Start,
) -> Start:
    """`await start_engine(**options)` gives one more engine of the kind under test."""
    if engine_name == "vllm":
        return borrow_vllm
    if engine_name == "tensorrt-llm" and REAL_TENSORRT:
        if importlib.util.find_spec("tensorrt_llm") is None:
            pytest.fail("SEGUE_TEST_REAL_TENSORRT is set, but tensorrt_llm is not installed")
        # A prefill and a decode engine share the GPU.
        settings = tmp_path / "engine.yaml"
        settings.write_text("kv_cache_config:\n  free_gpu_memory_fraction: 0.2\n")
        return lambda **options: launch(engine_name, real_model, engine_options=settings, **options)
    if engine_name == "tensorrt-llm":
        monkeypatch.syspath_prepend(STANDIN)
    return lambda **options: launch(engine_name, tiny_model, **options)


@pytest.fixture
async def driver(start_engine: Start) -> Driver:
    return await start_engine()
