"""A wrong adapter is refused with its cause, and a right one is kept by its digest."""

import json
import shutil
from dataclasses import replace

import numpy
import pytest

from segue_schemas.errors import SetupError
from segue_worker.model import Model, adapter_files
from segue_worker.model.adapter_files import CONFIG, WEIGHTS, fetch_adapter, find_adapter
from tests.adapters import write_adapter

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def model(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_files, "cache_folder", lambda: tmp_path / "cache")
    return Model(model_folder, 49152, 8192, frozenset(), "")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "only LORA"),
        ({"use_dora": True}, "`use_dora`"),
        ({"modules_to_save": ["lm_head"]}, "`modules_to_save`"),
        ({"bias": "all"}, "`bias`"),
        ({"init_lora_weights": "pissa"}, "`init_lora_weights`"),
        ({"r": 8}, "has rank 4, but its `r` is 8"),
        ({"lora_alpha": None}, "`lora_alpha`"),
        ({"layers": {"model.layers.0.self_attn.k_proj": (576, 576)}}, "another model.* 576 by 576.* 192 by 576"),
        ({"layers": {"model.layers.30.self_attn.q_proj": (576, 576)}}, "the base model has no model.layers.30"),
        ({"layers": {"lm_head": (8, 576)}}, "lm_head.* only the linear layers"),
        ({"layers": {}, "target_modules": ["q_proj"]}, "no weights"),
        ({"tensors": {f"{Q}.lora_B.weight": numpy.zeros((576, 5), "float32")}}, "matching pair"),
        ({"tensors": {f"{Q}.lora_B.weight": numpy.full((576, 4), numpy.nan, "float16")}}, "NaN"),
    ],
)
def test_a_wrong_adapter_is_refused_with_its_cause(model, tmp_path, changes, cause):
    with pytest.raises(SetupError, match=cause):
        fetch_adapter(str(write_adapter(tmp_path / "a", 1, **changes)), model)
    assert not list(tmp_path.glob("cache/*"))


def test_broken_and_pickled_files_are_refused(model, tmp_path):
    def refused(cause):
        with pytest.raises(SetupError, match=cause):
            fetch_adapter(str(tmp_path / "a"), model)

    refused("no such folder")
    folder = write_adapter(tmp_path / "a", 1)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1])
    refused("not a whole safetensors file")
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    refused("Only safetensors")
    (folder / CONFIG).write_text("{")
    refused("not valid JSON")


def test_a_model_without_readable_weights_is_matched_by_its_configuration(model, tmp_path):
    shutil.copy(model.path / "config.json", tmp_path)
    fetch_adapter(str(write_adapter(tmp_path / "a", 1)), bare := replace(model, path=tmp_path))
    with pytest.raises(SetupError, match="hidden size of 64, not 576"):
        fetch_adapter(str(write_adapter(tmp_path / "a", 1, {"model.layers.0.self_attn.q_proj": (64, 64)})), bare)


def test_a_digest_gives_its_own_weights_or_none(model, tmp_path, monkeypatch):
    source = str(folder := write_adapter(tmp_path / "a", 1))
    held = fetch_adapter(source, model)
    untidy = json.dumps(json.loads((folder / CONFIG).read_text()) | {"r": 4.0}, indent=2)
    (folder / CONFIG).write_text("\ufeff" + untidy, newline="\r\n")
    assert fetch_adapter(source, model).digest == held.digest

    second = fetch_adapter(str(write_adapter(folder, 2)), model).digest
    assert find_adapter(held.digest, source, None, model).config["sim_seed"] == 1
    monkeypatch.setattr(adapter_files, "MAX_CACHE_BYTES", 0)
    third = fetch_adapter(str(write_adapter(folder, 3)), model)
    assert set(tmp_path.glob("cache/*")) == {held.folder, third.folder}
    with pytest.raises(SetupError, match="changed since it was added"):
        find_adapter(second, source, None, model)
