"""Hashes by which a worker tells whether it may continue another's answer.

They go by what the files say, with no defaults from a library, so that an upgrade of that changes none.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

_IDENTITY_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_WEIGHT_SAMPLES = 64
_WEIGHT_SAMPLE_BYTES = 4096
_MOST_TENSORS = 2048
_MOST_HEADER_BYTES = 100 << 20
_IDLE_SETTINGS = frozenset(
    (
        *("use_cache", "pad_token_id", "bos_token_id", "eos_token_id", "initializer_range", "gradient_checkpointing"),
        *("return_dict", "output_attentions", "output_hidden_states", "id2label", "label2id", "task_specific_params"),
        *("transformers.js_config", "auto_map", "architectures"),
    )
)
"""They have no part in the next token. An end of text counts by what all the files make of it."""
_NAMES_CODE = ("type", "act", "method", "func", "mode", "algo", "format")
"""Any other text in a config is a label, such as a version or a path."""


def of_files(path: Path, overrides: dict[str, Any], *, weights: bool) -> str:
    """Workers of other releases compare theirs with it, so it must stay the same for the same folder."""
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
    if overrides:
        digest.update(json.dumps(overrides, sort_keys=True).encode())
    return digest.hexdigest()[:16]


def of_tokenizer(path: Path) -> str:
    stated = msgspec.json.decode((path / "tokenizer.json").read_bytes())
    return _hash({name: value for name, value in stated.items() if name not in ("version", "truncation", "padding")})


def of_output(path: Path, config: dict[str, Any], settings: object, *, weights: bool) -> str:
    return _hash((_essence(config), settings, _sample_tensors(path) if weights else None))


def of_processor(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The settings by which a model expands a picture. Empty for one that has no vision."""
    settings: dict[str, Any] = {}
    for name in PROCESSOR_FILES if "vision_config" in config else ():
        if (path / name).is_file():
            data = (path / name).read_bytes()
            try:
                settings[name] = _essence(dict(json.loads(data)), labels=False)
            except (ValueError, TypeError):  # The model still serves text.
                settings[name] = data
    return settings


def with_image_options(revision: str, options: Mapping[str, Any] | None) -> str:
    """An engine's options overrule the processor's files."""
    return _hash((revision, _essence(options, labels=False))) if revision and options else revision


def _essence(config: Mapping[str, Any], *, labels: bool = True) -> dict[str, Any]:
    """With no `labels`, every text but a version is a setting."""
    kept = {}
    for name, value in config.items():
        names_code = any(word in name for word in _NAMES_CODE) if labels else "version" not in name
        label = isinstance(value, str) and not names_code
        if not (value is None or label or name.startswith("_") or name in _IDLE_SETTINGS or "dropout" in name):
            number = float(value) if type(value) is int else value
            essence = _essence(value, labels=labels) if isinstance(value, dict) else number
            kept[name.replace("torch_dtype", "dtype")] = essence
    return kept


def _sample_tensors(path: Path) -> str:
    """By name, so that it does not matter how they are divided among files."""
    places: dict[str, tuple[Path, int, int]] = {}
    for file in path.glob("*.safetensors"):
        with file.open("rb") as handle:
            length = int.from_bytes(handle.read(8), "little")
            try:
                header = json.loads(handle.read(min(length, _MOST_HEADER_BYTES)))
                spans = {name: each["data_offsets"] for name, each in header.items() if name != "__metadata__"}
            except (ValueError, KeyError, TypeError, AttributeError):
                length, spans = -8, {file.name: (0, file.stat().st_size)}  # The engine will say what is wrong.
        places |= {name: (file, 8 + length + start, end - start) for name, (start, end) in spans.items()}
    digest = hashlib.sha256()
    for name in sorted(places)[:: 1 + len(places) // _MOST_TENSORS | 1]:
        file, start, size = places[name]
        with file.open("rb") as handle:
            handle.seek(start + size // 2)
            digest.update(f"{name} {size}".encode() + handle.read(min(_WEIGHT_SAMPLE_BYTES, size - size // 2)))
    return digest.hexdigest()


def _hash(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
