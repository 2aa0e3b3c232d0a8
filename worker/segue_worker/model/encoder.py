"""From text to token ids.

Hugging Face's `tokenizers` defines the right ids. `fastokens` gives the same several times faster for most BPE models,
and is used where it proves that on a sample.
"""

import logging
import os
from pathlib import Path

import fastokens  # type: ignore[import-untyped]
from tokenizers import Tokenizer

from segue_schemas.errors import SetupError

log = logging.getLogger(__name__)

_SAMPLES = (
    "",
    "It's 1234567.89, isn't it?  I'LL see:\r\n\r\n\tdef fooBar(x_1):\n        return x_1 // 2   \n",
    " Größe, e\u0301te\u0301, \ufb01n, \u00a0½ ² ٣ привет 你好世界 こんにちは 한국어 नमस्ते 👩\u200d🚀\x00\u2028",
)
_SAMPLED_ADDED_TOKENS = 2048


class Encoder:
    def __init__(self, file: Path, *, fast: bool) -> None:
        # The engine needs the other cores.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        try:
            self.tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:
            raise SetupError(f"cannot read {file.name} in {file.parent}: {error}") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._fast: fastokens.Tokenizer | None = None
        if fast:
            try:
                self._fast = self._proven(fastokens.Tokenizer.from_file(str(file)))
            except ValueError as error:
                log.info("tokenizing without fastokens: %s", error)

    @property
    def fast(self) -> bool:
        return self._fast is not None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Lets go of the interpreter lock for a long text."""
        if (fast := self._fast) is not None:
            try:
                return list(fast.encode(text, add_special_tokens).ids)
            except ValueError:
                pass  # It refuses a few texts, such as one with a byte that the vocabulary lacks.
            except BaseException as error:  # A panic in Rust is no `Exception`. Its message may quote the text.
                log.warning("tokenizing without fastokens from now on: it raised %s", type(error).__name__)
                self._fast = None
        return self._reference(text, add_special_tokens)

    def _reference(self, text: str, add_special_tokens: bool) -> list[int]:
        # Of the library's calls, only those for a batch let go of the lock.
        [encoding] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _proven(self, fast: fastokens.Tokenizer) -> fastokens.Tokenizer:
        fast.no_truncation()
        fast.no_padding()
        added = [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]
        around = [f"{token}a{token} b {token}{token}\n c" for token in added[:_SAMPLED_ADDED_TOKENS]]
        for text in (*_SAMPLES, *around):
            for special in (True, False):
                if fast.encode(text, special).ids != self._reference(text, special):
                    raise ValueError(f"it gives other ids for {text!r}")
        return fast
