"""From a request to token ids and sampling settings."""

import asyncio
import dataclasses
import json
import math
import secrets
import struct
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from msgspec.structs import replace

from segue_schemas.chat import Message, demands_a_call
from segue_schemas.checks import check_fits
from segue_schemas.errors import ContextOverflow, InvalidField, RequestError
from segue_schemas.images import counted_images, has_images, images_in, with_notes
from segue_schemas.pooling import check_task
from segue_schemas.request import Request
from segue_schemas.tenants import salted
from segue_worker.answers.grammar import grammar_for
from segue_worker.answers.layout import Layout
from segue_worker.engines.base import Image, Inputs, Pooling, Sampling
from segue_worker.model.chat import Chat
from segue_worker.model.encoder import Encoder, FastokensEncoder
from segue_worker.model.files import Model
from segue_worker.model.openings import Openings
from segue_worker.model.passages import Passages
from segue_worker.model.vision import Vision
from segue_worker.model.vocabulary import Vocabulary

_SIM_VOCABULARY = 30256
"""The sim engine draws ids below this, whatever the model."""
_FIRST_SLICE_CHARS = 1 << 18
"""Tokenizing megabytes takes seconds and gigabytes, so a text is refused as soon as its start is too long."""
_LEAST_PACKED_TOKENS = 256
_MOST_TOKENIZED = 1 << 20
_UNSURE_TOKENS = 4096
"""Those just after a cut may differ from the whole text's."""
_INLINE_BYTES = 2400
"""A larger request, or one that needs a grammar, is read on a thread, so that it holds up no stream."""
_PLAIN = Layout()
_NO_PICTURE = Message("tool")

Defaults = dict[str, Any]


@dataclasses.dataclass(frozen=True, slots=True)
class Prompt:
    prompt: list[int]
    sampling: Sampling
    layout: Layout = _PLAIN
    ids: bytes = b""
    """The prompt, if it came packed."""
    defaults: Defaults = dataclasses.field(default_factory=dict)
    """The sampling defaults that it was made with."""
    images: tuple[Image, ...] = ()
    unexpanded: list[int] = dataclasses.field(default_factory=list)
    pooling: Pooling | None = None

    def inputs(self, cache_salt: str | None) -> Inputs:
        return Inputs(self.prompt, cache_salt, self.images, self.unexpanded)

    def packed(self, request: Request, most_bytes: int) -> bytes:
        """The prompt's ids for another worker. Empty if they are too many, or if it gets them as quickly itself."""
        if self.images:
            return b""  # The ids alone do not say where each picture is.
        worth_it = _LEAST_PACKED_TOKENS <= len(self.prompt) <= most_bytes // 4 and not isinstance(request.prompt, list)
        worth_it = worth_it and not self.pooling
        return self.ids or struct.pack(f"<{len(self.prompt)}i", *self.prompt) if worth_it else b""


class Prompts:
    def __init__(self, model: Model, *, fastokens: bool = False) -> None:
        self._model = model
        self.sampling_defaults = dict(model.sampling_defaults)
        self._encoder = (FastokensEncoder if fastokens else Encoder)(model.path / "tokenizer.json")
        self._chat = Chat(model)
        self._openings = Openings(self._encoder, (model.chat_template or "") + (model.tool_template or ""))
        self._passages = Passages(model, model.pooler) if model.pooler else None
        self._threads = ThreadPoolExecutor(2, "tokenizer")
        self._vision = model.sight and Vision(model.sight, {})
        self._vision_thread = ThreadPoolExecutor(1, "pictures")
        """A processor can take a second for a picture, and no prompt of text should wait for that."""
        size = max(model.vocab_size, _SIM_VOCABULARY)
        self.vocabulary = Vocabulary(self._encoder.tokenizer, size, model.special_tokens)

    def limit_context(self, context_length: int) -> None:
        """For an engine that takes less than the model's whole context."""
        self._model = dataclasses.replace(self._model, context_length=context_length)

    def limit_sight(self, image_options: Mapping[str, Any] | None) -> None:
        """For an engine that gives the model's processor options of its own, or that takes no pictures."""
        if sight := self._model.sight:
            self._vision = None if image_options is None else Vision(sight, image_options)

    @property
    def sees_images(self) -> bool:
        return self._vision is not None

    async def prepare(
        self,
        request: Request,
        queued_at: float,
        known_tokens: int = 0,
        ids: bytes = b"",
        size: float = math.inf,
        scope: str = "",
        defaults: Defaults | None = None,
    ) -> Prompt:
        """`known_tokens` is the length of the prompt as an earlier owner truncated it, and `ids` its `packed` ones."""
        defaults = self.sampling_defaults if defaults is None else defaults
        check_task(request.task, self._model.task, request.model)
        if self._passages:
            read = partial(self._prepare_pooling, self._passages, request, defaults)
            return await asyncio.get_running_loop().run_in_executor(self._threads, read)
        prepare = partial(self._prepare, request, queued_at, known_tokens, ids, scope, defaults)
        if self._vision and has_images(request.messages):
            return await asyncio.get_running_loop().run_in_executor(self._vision_thread, prepare)
        if _is_quick(request, size) or (ids and request.prompt and not request.structured_outputs):
            return prepare()
        return await asyncio.get_running_loop().run_in_executor(self._threads, prepare)

    def tokenize(self, request: Request, now: float) -> list[int]:
        """The whole prompt, even if it does not fit the context. Blocks."""
        most = max(_MOST_TOKENIZED, self._model.context_length)
        try:
            return self._read(self._as_seen(request), now, most, None)[0].tokens
        except ContextOverflow:
            raise RequestError("too_large", f"at most {most} tokens can be counted, and this text has more") from None

    def knows(self, tokens: list[int]) -> bool:
        return min(tokens, default=0) >= 0 and max(tokens, default=0) < self._model.vocab_size

    def _prepare_pooling(self, passages: Passages, request: Request, defaults: Defaults) -> Prompt:
        pooling = passages.read(request, self._model.context_length)
        tokens = [token for each in pooling.passages for token in each.tokens]
        return Prompt(tokens, Sampling(1), defaults=defaults, pooling=pooling)

    def _prepare(
        self, request: Request, queued_at: float, known_tokens: int, ids: bytes, scope: str, defaults: Defaults
    ) -> Prompt:
        model, most, request = self._model, request.truncate_prompt_tokens, self._as_seen(request)
        if ids and not has_images(request.messages):
            read = Inputs(list(struct.unpack(f"<{len(ids) // 4}i", ids)))
            layout = self._chat.show(request, queued_at).layout if request.messages else _PLAIN
        else:
            read, layout = self._read(request, queued_at, model.context_length, scope, tail=bool(most))
        prompt = read.tokens
        if most:
            kept = known_tokens or (most if most > 0 else _room_for_prompt(request, model.context_length))
            prompt = prompt[-kept:]
        if not prompt:
            raise RequestError("invalid_request", "the prompt is empty once it is tokenized")
        check_fits(request, prompt, vocab_size=model.vocab_size, context_length=model.context_length)
        grammar = grammar_for(request, layout, self.vocabulary.added_ids)
        sampling = self._sampling(request, model.context_length - len(prompt), grammar, defaults)
        return Prompt(prompt, sampling, layout, b"" if most else ids, defaults, read.images, read.unexpanded)

    def _as_seen(self, request: Request) -> Request:
        """Only over HTTP can a header say that a picture became a note. A tool's screenshot must not end a run."""
        if not has_images(request.messages):
            return request
        if self._vision is None:
            asked = [message if message.role != "tool" else _NO_PICTURE for message in request.messages or ()]
            if found := next(images_in(asked), None):
                raise InvalidField.because(found[0], "this model cannot see pictures: it reads only text")
            return replace(request, messages=with_notes(request.messages or []))
        counted_images(request.messages)
        if request.truncate_prompt_tokens:
            raise InvalidField("truncate_prompt_tokens", "cannot be combined with pictures, as it could cut one")
        return request

    def _sampling(self, request: Request, room: int, grammar: str | None, defaults: Defaults) -> Sampling:
        model, special_ids = self._model, self.vocabulary.special_ids
        unset = {name: value for name, value in defaults.items() if getattr(request, name, False) is None}
        if "max_tokens" in unset:
            unset["max_tokens"] = min(room, max(unset["max_tokens"], request.min_tokens or 0))
        # A special token has no text in which a stop string could be found.
        named = [special_ids[stop] for stop in request.stops if stop in special_ids and self.knows([special_ids[stop]])]
        if named or unset:
            request = replace(request, stop_token_ids=[*(request.stop_token_ids or ()), *named], **unset)
        return sampling_for(request, room, model.eos_token_ids, grammar)

    def _encoding(self, request: Request, scope: str | None) -> Callable[[str], list[int]]:
        special = request.messages is None if request.add_special_tokens is None else request.add_special_tokens
        if self._passages and request.messages is None:
            return partial(self._passages.encode, add_special_tokens=special)
        if special or scope is None:
            return partial(self._encoder.encode, add_special_tokens=special)
        return partial(self._openings.encode, salt=salted(scope, request.cache_salt))

    def _read(
        self, request: Request, queued_at: float, most: int, scope: str | None, *, tail: bool = False
    ) -> tuple[Inputs, Layout]:
        if isinstance(request.prompt, list):
            return Inputs(request.prompt), _PLAIN
        field = "messages" if request.messages else "prompt"
        encode = partial(_encoded, self._encoding(request, scope), most, field, tail)
        if request.prompt is not None:
            return Inputs(encode(request.prompt)), _PLAIN
        text, layout, placeholder, order = self._chat.show(request, queued_at)
        if not (order and self._vision):
            return Inputs(encode(text)), layout
        # A count of tokens has no caller's scope, so it shares nothing.
        salt = secrets.token_hex(8) if scope is None else salted(scope, request.cache_salt)
        images = list(images_in(request.messages))
        return self._vision.read(text, placeholder, [images[number] for number in order], encode, most, salt), layout


def _encoded(encode: Callable[[str], list[int]], most: int, field: str, tail: bool, text: str) -> list[int]:
    """Reads only as much as shows that there are more than `most` tokens. For the `tail`, that is no error."""
    chars = _FIRST_SLICE_CHARS
    while True:
        ids = encode(text[-chars:] if tail else text[:chars])
        if chars >= len(text) or (tail and len(ids) > most + _UNSURE_TOKENS):
            return ids
        if len(ids) > most + 1 and not tail:
            need = f"the prompt has {len(ids)} tokens in its first {chars} of {len(text)} characters"
            raise ContextOverflow(need, most, field)
        chars *= 4


def _room_for_prompt(request: Request, context_length: int) -> int:
    """A `max_tokens` that fits beside no prompt at all is about to be lowered or refused, so it takes no room."""
    fitting = (each for each in (request.max_tokens, request.min_tokens) if each and each < context_length)
    return context_length - next(fitting, 1)


def sampling_for(request: Request, room: int, eos_token_ids: frozenset[int], grammar: str | None = None) -> Sampling:
    schema = None if grammar else request.output_schema
    return Sampling(
        max_tokens=room if request.max_tokens is None else max(1, min(room, request.max_tokens)),
        min_tokens=request.min_tokens or 0,
        temperature=1.0 if request.temperature is None else request.temperature,
        top_p=request.top_p or 1.0,
        top_k=max(request.top_k or 0, 0),
        min_p=request.min_p or 0.0,
        seed=request.seed,
        stop_token_ids=frozenset(request.stop_token_ids or ()).union(() if request.ignore_eos else eos_token_ids),
        presence_penalty=request.presence_penalty or 0.0,
        frequency_penalty=request.frequency_penalty or 0.0,
        repetition_penalty=request.repetition_penalty or 1.0,
        json_schema=None if schema is None else json.dumps(schema),
        grammar=grammar,
        logit_bias=tuple(request.logit_bias.items()) if request.logit_bias else (),
        logprobs=request.alternatives,
    )


def _is_quick(request: Request, size: float) -> bool:
    if request.chat_template_kwargs or request.structured_outputs:
        return False
    if size > _INLINE_BYTES:
        return isinstance(request.prompt, list)
    strict = request.tools and any(tool["function"].get("strict") for tool in request.tools)
    return not (strict or demands_a_call(request.tool_choice))
