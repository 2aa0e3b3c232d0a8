"""Reads a YAML file that a user has written."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from segue_schemas.errors import SetupError


def read_yaml(file: Path, what: str) -> Any:
    try:
        # From bytes, the parser tells UTF-8 from UTF-16 by the byte order mark.
        return yaml.load(file.expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise SetupError(f"cannot read the {what} in {file}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{file}{line} is not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{file} is not text that YAML allows: save it as UTF-8") from error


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
