"""Copies an adapter's two files into a cache that goes by their digest. Every call here blocks.

Engines load only the copy. So they get exactly the weights that the digest names, even if the source has changed since,
and never a pickle that lay beside those. Workers on one machine share the cache.
"""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from segue_schemas.errors import SetupError
from segue_worker.model.adapter_checks import check_config, check_weights
from segue_worker.model.files import Model, download

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_CACHE_BYTES = 8 << 30
_MAX_CONFIG_BYTES = 1 << 20
_ABANDONED_S = 3600.0


class AdapterFiles:
    """A checked copy. The cache keeps it for as long as this object lives."""

    def __init__(self, folder: Path, model: Model, revision: str | None = None) -> None:
        descriptor = os.open(folder / CONFIG, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(folder)
        self.folder, self.revision = folder, revision
        self.digest = _digest_of(folder)
        self.config = _read_config(folder)
        self.ranks = check_weights(folder / WEIGHTS, self.config, model)
        """By the name of each layer that it changes."""

    @property
    def rank(self) -> int:
        return max(self.ranks.values())

    @property
    def layer_kinds(self) -> set[str]:
        """Such as `q_proj`."""
        return {name.rpartition(".")[2] for name in self.ranks}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "segue" / "adapters"


def fetch_adapter(source: str, model: Model, revision: str | None = None) -> AdapterFiles:
    """What a folder or a name on Hugging Face holds now. Raises `SetupError`, which says what is wrong with it."""
    try:
        origin, commit = _locate(source, revision)
        config = _read_config(origin)
        if not (origin / WEIGHTS).is_file():
            raise SetupError(f"it has no {WEIGHTS}. Only safetensors are loaded, as a pickle can run code")
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=cache_folder()) as staging:
            (copy := Path(staging, "copy")).mkdir()
            (copy / CONFIG).write_text(json.dumps(config, sort_keys=True))
            shutil.copyfile(origin / WEIGHTS, copy / WEIGHTS)
            files = AdapterFiles(copy, model, commit)
            files.folder = cache_folder() / files.digest
            _keep(copy, files)
        _prune()
        return AdapterFiles(files.folder, model, commit)
    except OSError as error:
        raise SetupError(f"its files cannot be copied to {cache_folder()}: {error}") from error


def find_adapter(digest: str, source: str, revision: str | None, model: Model) -> AdapterFiles:
    """The weights with this digest, from the cache or else from their source."""
    with suppress(OSError, SetupError):
        if (files := AdapterFiles(cache_folder() / digest, model)).digest == digest:
            return files
    with suppress(SetupError):  # A mirror of the Hub may know only the branch.
        if revision and (files := fetch_adapter(source, model, revision)).digest == digest:
            return files
    if (files := fetch_adapter(source, model)).digest != digest:
        raise SetupError("its files have changed since it was added: add it again")
    return files


def _locate(source: str, revision: str | None) -> tuple[Path, str | None]:
    """A folder, and its commit if it comes from Hugging Face."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder, None
    if source.startswith(("/", ".", "~")):
        raise SetupError("there is no such folder on the worker")
    _read_config(download(source, weights=False, revision=revision))  # Or a whole model might be downloaded.
    folder = download(source, weights=True, revision=revision)
    return folder, folder.name


def _read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise SetupError(f"it has no {CONFIG}, so it is not an adapter that PEFT has saved")
    try:
        with (folder / CONFIG).open("rb") as file:
            config = json.loads(file.read(_MAX_CONFIG_BYTES), parse_float=_whole_if_so)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"its {CONFIG} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise SetupError(f"its {CONFIG} is not a JSON object")
    check_config(config)
    return config


def _whole_if_so(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _digest_of(folder: Path) -> str:
    with (folder / WEIGHTS).open("rb") as file:
        weights = hashlib.file_digest(file, "sha256").digest()
    return hashlib.sha256(weights + (folder / CONFIG).read_bytes()).hexdigest()[:32]


def _keep(copy: Path, files: AdapterFiles) -> None:
    """Moves the files one by one, since the folder may exist: another worker's may be in use, or damaged."""
    files.folder.mkdir(exist_ok=True)
    (copy / WEIGHTS).replace(files.folder / WEIGHTS)
    config = files.folder / CONFIG
    if not config.is_file() or config.read_bytes() != (copy / CONFIG).read_bytes():  # Others hold locks on it.
        (copy / CONFIG).replace(config)


def _prune() -> None:
    """Deletes the copies that were used longest ago, and what a killed worker had half copied."""
    copies = []
    for folder in cache_folder().iterdir():
        with suppress(OSError):
            if not folder.name.startswith("."):
                copies.append((folder.stat().st_mtime, (folder / WEIGHTS).stat().st_size, folder))
            elif time.time() - folder.stat().st_mtime > _ABANDONED_S:
                shutil.rmtree(folder)
    excess = sum(size for _, size, _ in copies) - MAX_CACHE_BYTES
    for _, size, folder in sorted(copies)[:-1]:
        if excess > 0:
            with suppress(OSError), (folder / CONFIG).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
                excess -= size
