"""Tells from a model's files whether it generates, embeds or scores, and reads the settings of the last two.

The files are those of sentence-transformers, whose rules also say what a model without them is.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from segue_schemas.decoding import decode
from segue_schemas.errors import RequestError, SetupError

Runner = Literal["auto", "generate", "pooling"]
MODULE_FILES = ["[0-9]*_*/*.json"]
MODULE_WEIGHTS = ["[0-9]*_*/*.safetensors"]
"""Each module after the network has a folder of its own, such as `1_Pooling`."""
_LEGACY_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


@dataclass(frozen=True)
class Pooler:
    task: Literal["embed", "score"]
    architecture: str
    hidden_size: int
    modules: tuple[str, ...] = ()
    """The classes that follow the network, such as `Pooling` and `Normalize`. Empty if the files list none."""
    mode: str = ""
    """How the tokens' states become one, such as `mean`, `cls` or `lasttoken`."""
    pools_prompt: bool = True
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict, hash=False)
    default_prompt: str = ""
    dimensions: int | None = None
    """The model's own cut, which is not followed by normalising."""
    activation: str = ""
    """The class in torch that makes a score of a logit."""
    weights: str = ""
    """A hash of the modules' own weights."""

    @property
    def normalizes(self) -> bool:
        return "Normalize" in self.modules


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def read_pooler(path: Path, config: dict[str, Any], runner: Runner, *, known_type: bool) -> Pooler | None:
    """None for a model that generates. `known_type` says that transformers has a class for it."""
    architecture = str(next(iter(config.get("architectures") or ()), ""))
    modules, own = _read(path / "modules.json", list[_Module]), _settings(path / "config_sentence_transformers.json")
    classifies = architecture.endswith("ForSequenceClassification")
    bare = known_type and architecture.endswith(("Model", "ForMaskedLM")) and "LMHead" not in architecture
    if runner == "generate" or not (modules or classifies or bare or runner == "pooling"):
        return None
    kind = own.get("model_type", "CrossEncoder" if classifies and not modules else "SentenceTransformer")
    network = _settings(path / "sentence_bert_config.json")
    _check(kind, modules or [], network, config if classifies else None)
    later = {each.type.rpartition(".")[2]: path / each.path for each in (modules or [])[1:]}
    pooling = _settings(later["Pooling"] / "config.json") if "Pooling" in later else {}
    prompts = {name: text or "" for name, text in (own.get("prompts") or {}).items()}
    scores = kind == "CrossEncoder"
    return Pooler(
        "score" if scores else "embed",
        architecture,
        int(config.get("hidden_size") or config.get("dim") or 0),
        tuple(later),
        "" if scores else _mode(pooling) or ("lasttoken" if architecture.endswith("ForCausalLM") else "mean"),
        bool(pooling.get("include_prompt", True)),
        network.get("max_seq_length"),
        bool(network.get("do_lower_case")),
        prompts,
        prompts.get(own.get("default_prompt_name") or "", ""),
        own.get("truncate_dim"),
        _activation(own, config) if scores else "",
        _hash_of([file for pattern in MODULE_WEIGHTS for file in path.glob(pattern)]),
    )


def _check(kind: str, modules: list[_Module], network: dict[str, Any], classifier: dict[str, Any] | None) -> None:
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise SetupError(f"the model is a {kind}, and only dense embeddings and cross-encoders are served")
    if modules and not (modules[0].type.endswith(".Transformer") and modules[0].path in ("", ".")):
        raise SetupError(f"modules.json must begin with a Transformer in the model's own folder, not {modules[0].type}")
    if "message" in (network.get("modality_config") or ()):
        raise SetupError("the model's inputs go through a chat template, which is not supported for pooling")
    if kind == "CrossEncoder":
        if classifier is None:
            raise SetupError("a cross-encoder's architecture must end in ForSequenceClassification")
        if (labels := len(classifier.get("id2label") or ()) or classifier.get("num_labels", 2)) != 1:
            raise SetupError(f"the model is a classifier with {labels} labels, and a score needs exactly one")


def _mode(pooling: dict[str, Any]) -> str:
    flagged = [name.removeprefix("pooling_mode_") for name, on in pooling.items() if "_mode_" in name and on is True]
    named = pooling.get("pooling_mode") or [_LEGACY_MODES.get(name, name) for name in flagged]
    return named if isinstance(named, str) else "+".join(named)


def _activation(own: dict[str, Any], config: dict[str, Any]) -> str:
    """Each release of the library has kept it in another place. Only torch's own classes are trusted."""
    named = (
        own.get("activation_fn"),
        (config.get("sentence_transformers") or {}).get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    )
    return next((each for each in named if each and each.startswith("torch.nn.")), "torch.nn.Sigmoid")


def _hash_of(files: list[Path]) -> str:
    return "".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files))


def _settings(file: Path) -> dict[str, Any]:
    return _read(file, dict[str, Any]) or {}


def _read(file: Path, kind: Any) -> Any:
    try:
        return decode(file.read_bytes(), kind) if file.is_file() else None
    except RequestError as error:
        raise SetupError(f"cannot read {file}: {error.message}") from None
