"""From a request for embeddings or scores to token ids. It calls the tokenizer as sentence-transformers does."""

import threading
from typing import Any

from tokenizers import normalizers

from segue_schemas.errors import InvalidField, RequestError
from segue_schemas.pooling import check_inputs_fit, inputs_of
from segue_schemas.request import Request
from segue_worker.engines.base import Passage, Pooling
from segue_worker.model.files import Model
from segue_worker.model.pooler import Pooler

MAX_TOKENS = 1 << 22
"""Of all the inputs of one request, once they are truncated."""
_TEXTS_AT_ONCE = 32
_CHARS_A_TOKEN = 16
_UNSURE_TOKENS = 64
"""Those just before a cut may differ from the whole text's."""


class Passages:
    def __init__(self, model: Model, pooler: Pooler) -> None:
        self._pooler, self._vocab_size = pooler, model.vocab_size
        self._tokenizer = _tokenizer_of(model, pooler)
        self._lock = threading.Lock()
        """Each call sets the tokenizer's truncation."""
        self._counter = _tokenizer_of(model, pooler)
        """It never truncates, and needs no lock, so no request waits while a long text is counted."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """The ids of one input, before it is truncated. Blocks."""
        texts = [self._pooler.default_prompt + text]
        return list(self._counter(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"][0])

    def read(self, request: Request, context_length: int) -> Pooling:
        """Blocks."""
        check_inputs_fit(request, vocab_size=self._vocab_size, context_length=context_length)
        wanted, inputs, query = request.truncate_prompt_tokens or -1, inputs_of(request), request.query
        most = context_length if wanted < 0 else min(wanted, context_length)
        if isinstance(inputs[0], list):
            if request.prompt_name is not None:
                raise InvalidField("prompt_name", "needs texts, and not token ids")
            _check_total(sum(min(len(ids), most) for ids in inputs))
            return Pooling([Passage(ids[:most]) for ids in inputs], request.dimensions)
        if most <= (special := self._tokenizer.num_special_tokens_to_add(pair=query is not None)):
            raise InvalidField("truncate_prompt_tokens", f"must be above {special}, which the model adds by itself")
        prompt, passages, tokens = self._prompt(request.prompt_name), list[Passage](), 0
        shared = [self._clipped(prompt + query, most)] if isinstance(query, str) else None
        for start in range(0, len(inputs), _TEXTS_AT_ONCE):
            texts = inputs[start : start + _TEXTS_AT_ONCE]
            firsts = texts if query is None else query[start : start + _TEXTS_AT_ONCE]
            columns = [shared * len(texts) if shared else [self._clipped(prompt + each, most) for each in firsts]]
            columns += [] if query is None else [[self._clipped(each, most) for each in texts]]
            passages += (more := self._tokenize(columns, most))
            _check_total(tokens := tokens + sum(len(each.tokens) for each in more))
        if not all(each.tokens for each in passages):
            raise InvalidField("input", "has a text that is empty once it is tokenized")
        return Pooling(passages, request.dimensions, prompt)

    def _prompt(self, name: str | None) -> str:
        prompts = self._pooler.prompts
        if name is not None and name not in prompts:
            has = f"only {', '.join(map(repr, prompts))}" if prompts else "no prompts"
            raise InvalidField("prompt_name", f"is {name!r}, but the model has {has}")
        return self._pooler.default_prompt if name is None else prompts[name]

    def _tokenize(self, columns: list[list[str]], most: int) -> list[Passage]:
        encoded = self._call(*columns, truncation="longest_first", max_length=most)
        ids = encoded["input_ids"]
        return list(map(Passage, ids, encoded.get("token_type_ids") or [None] * len(ids)))

    def _clipped(self, text: str, most: int) -> str:
        """Tokenizing megabytes takes seconds and gigabytes, so what is sure to be truncated is cut off first."""
        enough, from_the_end = most + _UNSURE_TOKENS, self._tokenizer.truncation_side == "left"
        chars = _CHARS_A_TOKEN * enough
        while chars < len(text):
            kept = text[-chars:] if from_the_end else text[:chars]
            if len(self._call([kept], truncation=True, max_length=enough)["input_ids"][0]) == enough:
                return kept
            chars *= 4
        return text

    def _call(self, *columns: list[str], **options: Any) -> Any:
        with self._lock:
            return self._tokenizer(*columns, return_attention_mask=False, **options)


def _tokenizer_of(model: Model, pooler: Pooler) -> Any:
    from segue_worker.model.pretrained import load_tokenizer

    tokenizer = load_tokenizer(model.path)
    if pooler.lower_case:
        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return tokenizer


def _check_total(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise RequestError("too_large", f"the inputs have more than {MAX_TOKENS} tokens: send fewer at once")
