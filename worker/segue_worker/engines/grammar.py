"""Output held to a JSON schema, for any engine that lets its logits be edited.

A guide's state follows from the schema and the tokens so far, so another worker rebuilds it from a prefix.
"""

import math
import threading
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from segue_schemas.errors import RequestError
from segue_worker.model import Model

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions
    from torch import Tensor

MAX_WHITESPACE_CHARS = 20
"""Enough for indented output. With no bound, a small model pads until its budget is gone."""

# These outrank a schema's own `x-guidance` options, with which it could ask for something that is not JSON.
_LAYOUT: "JsonCompileOptions" = {
    "whitespace_pattern": rf"[\x20\x0A\x0D\x09]{{1,{MAX_WHITESPACE_CHARS}}}",
    "item_separator": ",",
    "key_separator": ":",
}


class Guide:
    """One job's place in its grammar. Use it from one thread at a time."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def complete(self) -> bool:
        """Nothing may follow. A document that could go on, such as a number, needs an end of text first."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def mask(self, logits: "Tensor") -> None:
        """Sets the 1-D `logits` of forbidden tokens to minus infinity. Raises `RequestError`."""
        import torch

        allowed = bytearray(self._matcher.compute_logit_bias())
        self._check()
        # Engines pad their logits, and some tokenizers have more tokens than their model.
        size = min(len(allowed), len(logits))
        forbidden = torch.frombuffer(allowed, dtype=torch.uint8)[:size] == 0
        logits[:size].masked_fill_(forbidden.to(logits.device), -math.inf)
        logits[size:] = -math.inf

    def accept(self, token: int) -> None:
        """Moves past a token that `mask` allowed. Raises `RequestError`."""
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError("engine_error", f"the JSON schema cannot be followed: {_cause(self._matcher)}")


class Grammars:
    """Compiles schemas for one model. Any thread may use it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def start(self, json_schema: str, prefix: list[int]) -> Guide:
        """A guide that stands after `prefix`, which may already complete it. Raises `RequestError`.

        Blocks for up to seconds, so call it off the event loop.
        """
        matcher = self._compile(json_schema)
        if prefix and not matcher.consume_tokens(prefix):
            raise RequestError("not_resumable", "the output so far does not fit the JSON schema")
        return Guide(matcher)

    def _compile(self, json_schema: str) -> LLMatcher:
        try:
            grammar = LLMatcher.grammar_from_json_schema(json_schema, overrides=_LAYOUT)
        except ValueError as error:
            raise RequestError("invalid_request", f"the JSON schema cannot be used: {error}") from error
        # Verbose errors quote the output so far, and errors reach logs.
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary(), grammar, log_level=0, limits=limits)
        # A schema that admits no document, such as one that only refers to itself, fails at its first mask.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError("invalid_request", f"the JSON schema cannot be used: {_cause(matcher)}")
        return matcher

    def _vocabulary(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = _load_vocabulary(self._model)
            return self._tokenizer


def _load_vocabulary(model: Model) -> LLTokenizer:
    tokenizer = Tokenizer.from_file(str(model.path / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    size = max(model.vocab_size, tokenizer.get_vocab_size())
    try:
        return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=sorted(model.eos_token_ids) or None)
    except ValueError as error:
        raise RequestError(
            "invalid_request", f"this model's tokenizer does not support `response_format`: {error}"
        ) from error


def _cause(matcher: LLMatcher) -> str:
    cause = matcher.get_error().partition("\n")[0]
    return "no document fits it" if cause.startswith("NoExtension") else cause
