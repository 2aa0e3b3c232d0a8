"""Output held to a JSON schema or a grammar, for any engine that lets its logits be edited.

A guide's state follows from the schema and the tokens so far, so another worker rebuilds it from a prefix.

TensorRT-LLM pins llguidance 0.7 and vLLM 1.7, so only what those have is used. Before 1.9 a whitespace pattern
may repeat without end, and 0.7 knows one end of text, so a guide sees to both itself.
"""

import asyncio
import math
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from segue_fleet.isolation import FailingAlone
from segue_schemas.errors import RequestError
from segue_worker.engines.base import Constraint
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
_KEPT_GRAMMARS = 16
_QUOTATION = re.compile(r"\n(?:<state>| *\d+ \|)")
_T = TypeVar("_T")

COMPILERS = ThreadPoolExecutor(4, "grammar")
"""Slow schemas must not fill the event loop's default executor, on which every large request is read."""


def on_compiler(call: Callable[..., _T], *arguments: object) -> asyncio.Future[_T]:
    return asyncio.wrap_future(COMPILERS.submit(call, *arguments))


@dataclass(frozen=True)
class _Vocabulary:
    tokenizer: LLTokenizer
    other_eos_ids: frozenset[int]
    """The end-of-text ids besides the tokenizer's one."""
    whitespace: dict[int, int]
    """The lengths of the tokens that are all whitespace."""
    newline: int


class Guide:
    """One job's place in its grammar. Use it from one thread at a time."""

    def __init__(self, matcher: LLMatcher, vocabulary: _Vocabulary, *, bounds_padding: bool) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._whitespace = vocabulary.whitespace if bounds_padding else {}
        self._padding = 0

    @property
    def complete(self) -> bool:
        """Nothing may follow. A document that could go on, such as a number, needs an end of text first."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def mask(self, logits: "Tensor") -> None:
        """Sets the 1-D `logits` of forbidden tokens to minus infinity. Raises `RequestError`."""
        import torch

        allowed = self.allowed()
        # Engines pad their logits, and some tokenizers have more tokens than their model.
        size = min(len(allowed), len(logits))
        forbidden = torch.frombuffer(allowed, dtype=torch.uint8)[:size] == 0
        logits[:size].masked_fill_(forbidden.to(logits.device), -math.inf)
        logits[size:] = -math.inf

    def accept(self, token: int) -> None:
        """Moves past a token that `mask` allowed. Raises `RequestError`."""
        vocabulary = self._vocabulary
        if not self._matcher.consume_token(
            vocabulary.tokenizer.eos_token if token in vocabulary.other_eos_ids else token
        ):
            # The library's own message quotes the token, and errors reach logs.
            raise RequestError("engine_error", "a token does not fit the schema or grammar")
        self._padding = self._padding + self._whitespace[token] if token in self._whitespace else 0

    def rewind(self, tokens: int) -> None:
        """Takes tokens back from the matcher. Go on with a shallow copy of the guide from before them."""
        self._matcher.rollback(tokens)

    def allowed(self) -> bytearray:
        """A byte for each token, 0 if it is forbidden. Raises `RequestError`."""
        vocabulary = self._vocabulary
        allowed = bytearray(self._matcher.compute_logit_bias())
        if self._matcher.is_error():
            raise RequestError("engine_error", f"the schema or grammar cannot be followed: {_cause(self._matcher)}")
        for token in vocabulary.other_eos_ids:
            allowed[token] = allowed[vocabulary.tokenizer.eos_token]
        # A string may hold any number of spaces, but no bare newline.
        if self._padding >= MAX_WHITESPACE_CHARS and allowed[vocabulary.newline]:
            for token in vocabulary.whitespace:
                allowed[token] = 0
        return allowed


class Grammars:
    """Compiles schemas for one model. Any thread may use it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._compiled: dict[Constraint, Future[LLMatcher]] = {}
        """The latest few. A job gets a copy, so a call's choices and an agent's turns compile theirs once."""

    def start(self, constraint: Constraint, prefix: list[int]) -> Guide:
        """A guide that stands after `prefix`, which may already complete it. Raises `RequestError`.

        Blocks for up to seconds, so call it `on_compiler`.
        """
        with FailingAlone("compiling a grammar"):
            guide = Guide(self._matcher(constraint), self._vocabulary(), bounds_padding=not constraint.lark)
        try:
            with FailingAlone("resuming a grammar"):
                for token in prefix:
                    guide.accept(token)
        except RequestError:
            raise RequestError("not_resumable", "the output so far does not fit the schema or grammar") from None
        return guide

    def _matcher(self, constraint: Constraint) -> LLMatcher:
        with self._lock:
            known = self._compiled.pop(constraint, None)
            compiled = self._compiled[constraint] = known or Future()
            if len(self._compiled) > _KEPT_GRAMMARS:
                del self._compiled[next(iter(self._compiled))]
        if known is None:
            try:
                compiled.set_result(self._compile(constraint))
            except BaseException as error:
                compiled.set_exception(error)
        matcher = compiled.result()
        with self._lock:
            return matcher.deep_copy()

    def _compile(self, constraint: Constraint) -> LLMatcher:
        source, lark = constraint
        unusable = "a schema or pattern in the request cannot be used" if lark else "the JSON schema cannot be used"
        try:
            grammar = (
                LLMatcher.grammar_from_lark(source)
                if lark
                else LLMatcher.grammar_from_json_schema(source, overrides=_LAYOUT)
            )
        except ValueError as error:
            raise RequestError("invalid_request", f"{unusable}: {error}") from error
        matcher = LLMatcher(self._vocabulary().tokenizer, grammar, log_level=0)
        # A schema that admits no document, such as one that only refers to itself, fails at its first mask.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError("invalid_request", f"{unusable}: {_cause(matcher)}")
        return matcher

    def _vocabulary(self) -> _Vocabulary:
        with self._lock:
            return _load_vocabulary(self._model)


def preload(model: Model) -> None:
    """Loading holds the interpreter for long enough that a worker which served meanwhile might be taken for hung."""
    with suppress(RequestError):
        _load_vocabulary(model)


@lru_cache(maxsize=1)
def tokenizer_of(model: Model) -> Tokenizer:
    source = Tokenizer.from_file(str(model.path / "tokenizer.json"))
    source.no_padding()
    source.no_truncation()
    return source


@lru_cache(maxsize=1)
def _load_vocabulary(model: Model) -> _Vocabulary:
    source = tokenizer_of(model)
    size = max(model.vocab_size, source.get_vocab_size())
    ends = {token for token in model.eos_token_ids if token < size}
    try:
        tokenizer = LLTokenizer(source.to_str(), n_vocab=size, eos_token=min(ends, default=None))
    except ValueError as error:
        raise RequestError(
            "invalid_request", f"this model's tokenizer does not support schemas and grammars: {error}"
        ) from error
    whitespace = {token: len(text) for token in range(size) if (text := tokenizer.decode_bytes([token])).isspace()}
    return _Vocabulary(tokenizer, frozenset(ends - {tokenizer.eos_token}), whitespace, tokenizer.tokenize_str("\n")[-1])


def _cause(matcher: LLMatcher) -> str:
    """The library's whole message, up to where it quotes the grammar or the output so far."""
    cause = " ".join(_QUOTATION.split(matcher.get_error(), 1)[0].split())
    # Its `stop_reason` is the same for every failure, so only the message tells this one.
    return "no document fits it" if cause.startswith("NoExtension") else cause
