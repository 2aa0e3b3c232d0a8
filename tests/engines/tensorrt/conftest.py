import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from benchmarks.model import MODEL
from segue_worker.engines.tensorrt import runner
from segue_worker.model import Model, download, load_model
from tests.engines.conftest import REAL_TENSORRT, STANDIN, Start
from tests.engines.tensorrt.rig import Rig, StartRig


@pytest.fixture(scope="session")
def weightless_model(tmp_path_factory: pytest.TempPathFactory) -> Model:
    folder = tmp_path_factory.mktemp("weightless")
    shutil.copy(download(MODEL, weights=False) / "tokenizer.json", folder)
    config = {"vocab_size": 49152, "max_position_embeddings": 100_000, "eos_token_id": [2, 0]}
    (folder / "config.json").write_text(json.dumps(config))
    return load_model(str(folder), weights=False)


def _with_files(model: Model, files: dict[str, Any] | None, tmp_path: Path) -> Model:
    if not files:
        return model
    folder = shutil.copytree(model.path, tmp_path / "model")
    for name, fields in files.items():
        file = folder / name
        file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))
    return replace(model, path=folder)


@pytest.fixture
def start(launch: Start, weightless_model: Model, monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> StartRig:
    """`await start(yaml, **options)` gives the adapter on the stand-in, with `yaml` as its options file.

    `files` holds fields to add to the model's JSON files, by file name.
    """
    if REAL_TENSORRT:
        pytest.skip("these tests look inside the stand-in")
    monkeypatch.syspath_prepend(STANDIN)
    monkeypatch.setenv("STANDIN_SHUTDOWN_MS", "0")
    monkeypatch.setenv("TRTLLM_NO_USAGE_STATS", "0")
    monkeypatch.setattr(runner, "POLL_S", 0.01)
    monkeypatch.setattr(runner, "ABORT_RETRY_S", 0.01)
    monkeypatch.setattr(runner, "BUSY_RETRY_S", 0.001)

    async def start_rig(yaml: str | bytes | None = None, files: dict[str, Any] | None = None, **options: Any) -> Rig:
        if yaml is not None:
            options["engine_options"] = tmp_path / "engine.yaml"
            options["engine_options"].write_bytes(yaml.encode() if isinstance(yaml, str) else yaml)
        driver = await launch("tensorrt-llm", _with_files(weightless_model, files, tmp_path), **options)
        rig = Rig(driver, sys.modules["tensorrt_llm"].LLM.running[-1])
        rig.executor.received.clear()  # Of the requests that loading made.
        return rig

    return start_rig


@pytest.fixture
async def rig(start: StartRig) -> Rig:
    return await start()
