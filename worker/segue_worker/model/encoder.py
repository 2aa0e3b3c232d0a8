"""From text to token ids, by one library: Hugging Face's `tokenizers`, which defines the right ids, or fastokens."""

import os
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from segue_schemas.errors import RequestError, SetupError

_SAMPLES = (
    "",
    "It's 1234567.89, isn't it?  I'LL see:\r\n\r\n\tdef fooBar(x_1):\n        return x_1 // 2   \n",
    " Größe, e\u0301te\u0301, \ufb01n, \u00a0½ ² ٣ привет 你好世界 こんにちは 한국어 नमस्ते 👩\u200d🚀\x00\u2028",
)
_SAMPLED_ADDED_TOKENS = 2048


class Encoder:
    def __init__(self, file: Path) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The engine needs the other cores.
        try:
            self.tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:
            raise SetupError(f"cannot read {file.name} in {file.parent}: {error}") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Of the library's calls, only those for a batch let go of the interpreter lock.
        ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids


class FastokensEncoder(Encoder):
    """Several times faster for many BPE vocabularies. It must give the right ids for a sample, or it does not start."""

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        try:
            import fastokens  # type: ignore[import-untyped]
        except ImportError:
            raise SetupError("--fastokens needs that library: install Segue with its `fastokens` extra") from None
        try:
            self._fast: Any = fastokens.Tokenizer.from_file(str(file))
            self._fast.no_truncation()
            self._fast.no_padding()
            self._compare()
        except (ValueError, RequestError) as error:
            raise SetupError(f"fastokens cannot serve this model, so leave out --fastokens: {error}") from error

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            ids: list[int] = self._fast.encode(text, add_special_tokens).ids
        except BaseException as error:  # A panic in Rust is no `Exception`. Any message may quote the text.
            cause = f"{type(error).__name__}; it may hold a character that the vocabulary lacks"
            raise RequestError("invalid_request", f"fastokens cannot tokenize the prompt ({cause})") from None
        return ids

    def _compare(self) -> None:
        added = [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]
        around = [f"{token}a{token} b {token}{token}\n c" for token in added[:_SAMPLED_ADDED_TOKENS]]
        for text in (*_SAMPLES, *around):
            for special in (True, False):
                if self.encode(text, add_special_tokens=special) != super().encode(text, add_special_tokens=special):
                    raise ValueError(f"it gives other ids than tokenizer.json for {text!r}")
