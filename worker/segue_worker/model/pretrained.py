"""A model's folder as `transformers` reads it. No code from the folder is run, and torch is not needed.

Importing the library takes a second, or several with torch, so others import this module only when they use it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jinja2
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_tokenizers import TokenizersBackend
from transformers.utils.chat_template_utils import _compile_jinja_template

from segue_schemas.errors import SetupError
from segue_worker.model.revision import PROCESSOR_FILES

# Its warnings go through the process's own log format.
transformers.logging.disable_default_handler()
transformers.logging.enable_propagation()


def stated_config(path: Path) -> dict[str, Any]:
    """What config.json says, with no defaults."""
    with _reading(path, "config.json"):
        return dict(PreTrainedConfig.get_config_dict(path)[0])


def knows_type(stated: dict[str, Any]) -> bool:
    return stated.get("model_type") in CONFIG_MAPPING


def text_config(path: Path) -> dict[str, Any]:
    """The language model's settings. An engine may know a type that the library does not, which gets no defaults."""
    stated = stated_config(path)
    with _reading(path, "config.json"):
        if not knows_type(stated):
            return stated | (stated.get("text_config") or {})
        return dict(AutoConfig.from_pretrained(path, trust_remote_code=False).get_text_config().to_dict())


def generation_config(path: Path) -> dict[str, Any]:
    """The settings that generation_config.json gives, if there is one."""
    if not (path / "generation_config.json").is_file():
        return {}
    with _reading(path, "generation_config.json"):
        return dict(GenerationConfig.from_pretrained(path).to_diff_dict())


def load_tokenizer(path: Path) -> Any:
    """For its special tokens and templates. Its ids can differ from tokenizer.json's, and only pooling uses them."""
    # The model's own class knows special tokens that the files leave out. But that class may be the folder's code,
    # or another library's, and then the files say all there is. A fault in them shows again below.
    with suppress(Exception):
        if isinstance(tokenizer := AutoTokenizer.from_pretrained(path, trust_remote_code=False), TokenizersBackend):
            return tokenizer
    with _reading(path, "tokenizer.json, tokenizer_config.json or special_tokens_map.json"):
        return TokenizersBackend.from_pretrained(path)


def load_processor(path: Path) -> Any:
    """That of a model which takes pictures, or None. It raises `SetupError` if there is one that cannot be loaded."""
    has_files = any((path / name).is_file() for name in PROCESSOR_FILES)
    if not (has_files and "vision_config" in stated_config(path)):
        return None
    with _reading(path, "the processor's files"):
        processor = transformers.AutoProcessor.from_pretrained(path, trust_remote_code=False)  # type: ignore[no-untyped-call]
    return processor if hasattr(processor, "image_processor") else None


def image_token_id(path: Path, processor: Any) -> int | None:
    """The token that a picture's features take the place of."""
    with _reading(path, "config.json"):
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    found = (getattr(each, "image_token_id", None) for each in (config, processor))
    return next((int(each) for each in found if each is not None), None)


def compile_template(source: str) -> jinja2.Template:
    """The template in the library's sandbox. `apply_chat_template` would use it too, but lets nobody set the date."""
    try:
        template: jinja2.Template = _compile_jinja_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"the chat template does not compile: line {error.lineno}: {error.message}") from error
    return template


def byte_level_alphabet() -> dict[int, int]:
    """The byte that each character stands for in the names of a byte-level vocabulary's tokens."""
    return {ord(character): byte for byte, character in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]


@contextmanager
def _reading(path: Path, names: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The library says only that a file is not JSON. The parser says why.
        cause = error.__context__ if isinstance(error, OSError) and error.__context__ else error
        raise SetupError(f"transformers rejects {names} in {path}: {cause}") from error
