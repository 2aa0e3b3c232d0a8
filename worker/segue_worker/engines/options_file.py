"""Reads the YAML file of `--engine-options`."""

from pathlib import Path
from typing import Any

from segue_fleet.yaml_file import read_yaml
from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions


def read_options(file: Path) -> dict[str, Any]:
    typed = read_yaml(file, "engine options")
    if typed is None:
        return {}
    if not isinstance(typed, dict) or not all(isinstance(key, str) for key in typed):
        raise SetupError(f"{file} must hold `name: value` lines, such as `max_batch_size: 64`")
    return typed


def check_tensor_parallel_size(typed: dict[str, Any], options: EngineOptions) -> None:
    size = typed.get("tensor_parallel_size", options.tensor_parallel_size)
    if options.tensor_parallel_size not in (1, size):
        raise SetupError(
            f"{options.engine_options or 'vLLM'} has `tensor_parallel_size: {size}`, but --tensor-parallel-size is "
            f"{options.tensor_parallel_size}: give it in one place"
        )
