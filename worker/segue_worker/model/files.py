"""A model's files, and the facts about it that every engine shares."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from segue_schemas.errors import SetupError
from segue_schemas.request import Request
from segue_worker.model import revision as revisions
from segue_worker.model.context_length import context_length
from segue_worker.model.pooler import MODULE_FILES, MODULE_WEIGHTS, Pooler, Runner, read_pooler

log = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 8
_SMALL_FILES = ["*.json", "*.jinja", *MODULE_FILES]
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class Parsers(NamedTuple):
    """The names of the answers' formats. None leaves the choice to the chat template."""

    tool_call: str | None = None
    reasoning: str | None = None


@dataclass(frozen=True)
class ModelOptions:
    revision: str | None = None
    """A branch, tag or commit on Hugging Face."""
    max_model_len: int | None = None
    chat_template: Path | None = None
    generation_config: Literal["none", "auto"] = "auto"
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    runner: Runner = "auto"


_DEFAULTS = ModelOptions()


class Sight(NamedTuple):
    """How a model takes pictures."""

    processor: Any
    """That of `transformers`."""
    tokens: tuple[str, ...]
    """The texts that it takes for placeholders, with a picture's first."""
    feature_id: int
    """The token that a picture's features take the place of."""


@dataclass(frozen=True)
class Model:
    path: Path
    vocab_size: int
    context_length: int
    eos_token_ids: frozenset[int]
    revision: str
    """A hash of its files."""
    chat_template: str | None = None
    named_tokens: Mapping[str, str] = field(default_factory=dict, hash=False)
    """`bos_token` and the like, for the template."""
    special_tokens: frozenset[str] = frozenset()
    """Tokens that add no text to an answer, beside those that tokenizer.json marks."""
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Values for fields that a request leaves unset."""
    tool_template: str | None = None
    """For chats with tools, if the model has a template of its own for those."""
    parsers: Parsers = field(default_factory=Parsers)
    output_revision: str = ""
    """Equal for two workers that would give the same answer. Sampling defaults travel with an answer instead."""
    revision_with_defaults: str = ""
    tokenizer_revision: str = ""
    """Equal for two whose token ids mean the same."""
    sight: Sight | None = field(default=None, compare=False)
    pooler: Pooler | None = None
    """Set for a model that embeds or scores."""

    @property
    def task(self) -> str:
        return self.pooler.task if self.pooler else "generate"

    def as_run(self, context_length: int, image_options: Mapping[str, Any] | None) -> "Model":
        """The model as an engine with this limit, and these options for its processor, runs it."""
        revised = partial(revisions.with_image_options, options=image_options if self.sight else None)
        output, with_defaults = revised(self.output_revision), revised(self.revision_with_defaults)
        return replace(
            self, context_length=context_length, output_revision=output, revision_with_defaults=with_defaults
        )


def download(source: str, *, weights: bool, revision: str | None = None) -> Path:
    """The folder for a Hugging Face name or a path, fetched if need be."""
    if Path(source).expanduser().is_dir():
        if revision:
            log.warning("--revision has no effect, as %s is a folder", source)
        return Path(source).expanduser()
    if source.startswith(("/", ".", "~")):
        raise SetupError(f"the model folder {source} does not exist")
    try:
        return _fetch(source, revision, [*_SMALL_FILES, "*.safetensors", *MODULE_WEIGHTS] if weights else _SMALL_FILES)
    except Exception as error:
        wanted = f"its revision {revision}" if revision else "it"
        raise SetupError(f"{source} is no folder, and Hugging Face did not supply {wanted}: {error}") from error


def _fetch(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """File by file, since `snapshot_download` asks for the files by commit, and a mirror may list only a branch."""
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    cached = partial(snapshot_download, name, revision=revision, local_files_only=True)
    try:
        listed = list_repo_files(name, revision=revision)
    except Exception:  # A worker starts from its cache while the Hub is away.
        with suppress(LocalEntryNotFoundError):
            return Path(cached(allow_patterns=list(patterns), ignore_patterns=["*/*"]))
        raise
    wanted = [file for file in listed if any(_matches(file, each) for each in patterns)]
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
        paths = threads.map(partial(hf_hub_download, name, revision=revision), wanted)
        folders = {Path(path).parents[file.count("/")] for file, path in zip(wanted, paths, strict=True)}
    if len(folders) != 1:
        raise LookupError("it changed during the download" if folders else "it has none of a model's files")
    return folders.pop()


def _matches(file: str, pattern: str) -> bool:
    return file.count("/") == pattern.count("/") and fnmatch(file, pattern)


def load_model(source: str, *, weights: bool, options: ModelOptions = _DEFAULTS) -> Model:
    path = download(source, weights=weights, revision=options.revision)
    for name in ("config.json", "tokenizer.json"):
        if not (path / name).is_file():
            raise SetupError(f"the model {source} has no {name}")
    from segue_worker.model import pretrained

    config, generation = pretrained.text_config(path), pretrained.generation_config(path)
    if not config.get("vocab_size"):
        raise SetupError(f"config.json of {source} gives no vocab_size")
    vocab_size, tokenizer = int(config["vocab_size"]), pretrained.load_tokenizer(path)
    stated = pretrained.stated_config(path)
    eos = _end_ids(stated, generation, tokenizer.eos_token_id)
    own_template = _named_template(tokenizer.chat_template, "default")
    sight = _sight(path)
    template = _named_template(sight and sight.processor.chat_template, "default") or own_template
    template = _read_template(options.chat_template) if options.chat_template else template
    defaults = _sampling_defaults(generation) if options.generation_config == "auto" else {}
    overrides = {} if template == own_template else {"chat_template": template}
    pooler = read_pooler(path, stated, options.runner, known_type=pretrained.knows_type(stated))
    length = context_length(config, options.max_model_len)
    if pooler and not options.max_model_len:
        length = min(length, pooler.max_tokens or tokenizer.model_max_length)
    model = Model(
        path,
        vocab_size,
        length,
        frozenset(token for token in eos if 0 <= token < vocab_size),
        revisions.of_files(path, overrides, weights=weights),
        template,
        dict(tokenizer.special_tokens_map),
        frozenset(token.content for token in tokenizer.added_tokens_decoder.values() if token.special),
        defaults,
        None if options.chat_template else _named_template(tokenizer.chat_template, "tool_use"),
        Parsers(options.tool_call_parser, options.reasoning_parser),
        sight=sight,
        pooler=pooler,
    )
    vocabulary, templates = revisions.of_tokenizer(path), (template, model.tool_template, model.named_tokens)
    settings = vocabulary, templates, sorted(model.eos_token_ids), sorted(model.special_tokens)
    pooling = (pooler, length) if pooler else ()
    vision = [processor] if (processor := revisions.of_processor(path, stated)) else []
    of_output = partial(revisions.of_output, path, stated, weights=weights)
    essence = of_output((*settings, {}, *pooling, *vision))
    with_defaults = of_output((*settings, defaults, *vision)) if defaults else ""
    return replace(model, output_revision=essence, revision_with_defaults=with_defaults, tokenizer_revision=vocabulary)


def _sight(path: Path) -> Sight | None:
    """A model whose processor cannot be had still serves text, and is told where a picture was."""
    from segue_worker.model import pretrained

    try:
        if (processor := pretrained.load_processor(path)) is None:
            return None
        if (feature_id := pretrained.image_token_id(path, processor)) is None:
            raise SetupError("its files name no token for pictures")
    except SetupError as error:
        log.warning("the model will see no pictures: %s", error)
        return None
    named = (getattr(processor, f"{kind}_token", None) for kind in ("image", "boi", "video", "audio"))
    tokens = [*map(str, filter(None, named)), processor.tokenizer.convert_ids_to_tokens(feature_id)]
    return Sight(processor, tuple(dict.fromkeys(filter(None, tokens))), feature_id)


def _end_ids(stated: dict[str, Any], generation: dict[str, Any], of_tokenizer: int | None) -> set[int]:
    """Every end of text that some file names. A config class's default is left out: it may be an ordinary token."""
    named = [each.get("eos_token_id") for each in (stated, stated.get("text_config") or {}, generation)]
    ids = (token for each in (*named, of_tokenizer) for token in (each if isinstance(each, list) else [each]))
    try:
        return {int(token) for token in ids if token is not None}
    except (TypeError, ValueError) as error:
        raise SetupError(f"the model's eos_token_id is not a token id: {error}") from error


def _named_template(templates: str | dict[str, str] | None, name: str) -> str | None:
    template = (templates if isinstance(templates, dict) else {"default": templates}).get(name)
    return template.removeprefix("\ufeff") if template else None


def _read_template(file: Path) -> str:
    try:
        template = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read the chat template {file} as UTF-8: {error}") from error
    if not template.strip():
        raise SetupError(f"the chat template {file} is empty")
    return template


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    values = {name: generation.get(name) for name in _SAMPLING} | {"max_tokens": generation.get("max_new_tokens")}
    if generation.get("do_sample") is False:
        values["temperature"] = 0
    try:
        checked = msgspec.convert(values, Request, strict=False)
    except msgspec.ValidationError as error:
        fault = "the model's generation_config.json has a value that no request may have"
        raise SetupError(f"{fault}: {error}. Mend it, or set --generation-config none") from error
    return {name: getattr(checked, name) for name, value in values.items() if value is not None}
