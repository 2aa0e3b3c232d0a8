import shutil

import pytest


@pytest.fixture
def folder(model_folder, tmp_path):
    """A copy of the default model's small files, to edit."""
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        shutil.copy(model_folder / f"{name}.json", tmp_path)
    return tmp_path
