"""Reads the YAML file of `--engine-options`."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions


def read_options(file: Path) -> dict[str, Any]:
    try:
        # From bytes, the parser tells UTF-8 from UTF-16 by the byte order mark.
        typed = yaml.load(file.expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise SetupError(f"cannot read the engine options in {file}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{file}{line} is not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise SetupError(f"{file} is not text that YAML allows: save it as UTF-8") from error
    if typed is None:
        return {}
    if not isinstance(typed, dict) or not all(isinstance(key, str) for key in typed):
        raise SetupError(f"{file} must hold `name: value` lines, such as `max_batch_size: 64`")
    return typed


def check_tensor_parallel_size(typed: dict[str, Any], options: EngineOptions) -> None:
    size = typed.get("tensor_parallel_size", options.tensor_parallel_size)
    if options.tensor_parallel_size not in (1, size):
        raise SetupError(
            f"{options.engine_options} has `tensor_parallel_size: {size}`, but --tensor-parallel-size is "
            f"{options.tensor_parallel_size}: give it in one place"
        )


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is repeated", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)
