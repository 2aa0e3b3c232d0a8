"""A model's files, and the facts about it that every engine shares."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segue_schemas.errors import SetupError

_SMALL_FILES = ["*.json", "*.jinja"]
_IDENTITY_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
_WEIGHT_SAMPLES = 64
_WEIGHT_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Model:
    path: Path
    vocab_size: int
    context_length: int
    eos_token_ids: frozenset[int]
    revision: str
    """Equal for two workers only if one may continue the other's output."""


def download(source: str, *, weights: bool) -> Path:
    """The folder for a Hugging Face name or a path, fetched if need be."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser()
    if source.startswith(("/", ".", "~")):
        raise SetupError(f"the model folder {source} does not exist")
    from huggingface_hub import snapshot_download

    patterns = [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES
    try:
        return Path(snapshot_download(source, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        raise SetupError(f"{source} is no folder, and Hugging Face did not supply it: {error}") from error


def load_model(source: str, *, weights: bool) -> Model:
    path = download(source, weights=weights)
    for name in ("config.json", "tokenizer.json"):
        if not (path / name).is_file():
            raise SetupError(f"the model {source} has no {name}")
    config = read_json(path / "config.json")
    config = {**config, **(config.get("text_config") or {})}
    context_length = config.get("max_position_embeddings") or config.get("n_positions")
    if not context_length or "vocab_size" not in config:
        raise SetupError(f"config.json of {source} must give vocab_size and max_position_embeddings")
    eos = _ids(config.get("eos_token_id")) | _ids(read_json(path / "generation_config.json").get("eos_token_id"))
    return Model(path, config["vocab_size"], context_length, eos, _revision(path, weights=weights))


def read_json(file: Path) -> dict[str, Any]:
    """The object in one of a model's JSON files; empty if the model has no such file."""
    if not file.is_file():
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{file} is not a JSON object: {error}") from error


def _ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or ())


def _revision(path: Path, *, weights: bool) -> str:
    digest = hashlib.sha256()
    for name in _IDENTITY_FILES:
        if (path / name).is_file():
            digest.update((path / name).read_bytes())
    # Hashing hundreds of gigabytes would add minutes to every start, so weights are sampled.
    for file in sorted(path.glob("*.safetensors")) if weights else ():
        size = file.stat().st_size
        digest.update(str(size).encode())
        with file.open("rb") as handle:
            for sample in range(_WEIGHT_SAMPLES):
                handle.seek(size * sample // _WEIGHT_SAMPLES)
                digest.update(handle.read(_WEIGHT_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
