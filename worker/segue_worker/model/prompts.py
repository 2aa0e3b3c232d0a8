"""From a request to token ids and sampling settings. This is the only place where text is tokenized."""

import asyncio
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import accumulate, chain

from msgspec.structs import replace

from segue_schemas.errors import RequestError
from segue_schemas.request import Message, Request, check_fits
from segue_worker.engines.base import Sampling
from segue_worker.model.encoder import Encoder, FastokensEncoder
from segue_worker.model.files import Model
from segue_worker.model.vocabulary import Vocabulary

_SIM_VOCABULARY = 30256
"""The sim engine draws ids below this, whatever the model."""
_FIRST_SLICE_CHARS = 1 << 18
"""Tokenizing megabytes takes seconds and gigabytes, so a text is refused as soon as its start is too long."""
_INLINE_CHARS = 2000
"""Longer texts are tokenized on a thread, so that they hold up no stream."""
_NO_TEMPLATE = "this model has no chat template: send `prompt`, not `messages`, or give its workers --chat-template"


@dataclasses.dataclass(frozen=True, slots=True)
class Prepared:
    prompt: list[int]
    sampling: Sampling


class Prompts:
    def __init__(self, model: Model, *, fastokens: bool = False) -> None:
        from segue_worker.model.pretrained import compile_template

        self._model = model
        self._encoder = (FastokensEncoder if fastokens else Encoder)(model.path / "tokenizer.json")
        self._template = compile_template(model.chat_template) if model.chat_template else None
        self._threads = ThreadPoolExecutor(2, "tokenizer")
        size = max(model.vocab_size, _SIM_VOCABULARY)
        self.vocabulary = Vocabulary(self._encoder.tokenizer, size, model.special_tokens)

    def limit_context(self, context_length: int) -> None:
        """For an engine that takes less than the model's whole context."""
        self._model = dataclasses.replace(self._model, context_length=context_length)

    async def prepare(self, request: Request, queued_at: float) -> Prepared:
        model = self._model
        if isinstance(request.prompt, list):
            prompt = request.prompt
        elif _is_short(request):
            prompt = self._tokenize(request, queued_at)
        else:
            prompt = await asyncio.get_running_loop().run_in_executor(self._threads, self._tokenize, request, queued_at)
        if not prompt:
            raise RequestError("invalid_request", "the prompt is empty once it is tokenized")
        check_fits(request, prompt, vocab_size=model.vocab_size, context_length=model.context_length)
        return Prepared(prompt, self._sampling(request, model.context_length - len(prompt)))

    def knows(self, tokens: list[int]) -> bool:
        return min(tokens, default=0) >= 0 and max(tokens, default=0) < self._model.vocab_size

    def _sampling(self, request: Request, room: int) -> Sampling:
        model, special_ids = self._model, self.vocabulary.special_ids
        unset = {name: value for name, value in model.sampling_defaults.items() if getattr(request, name) is None}
        if "max_tokens" in unset:
            unset["max_tokens"] = min(room, max(unset["max_tokens"], request.min_tokens or 0))
        # A special token has no text in which a stop string could be found.
        named = [special_ids[stop] for stop in request.stops if stop in special_ids and self.knows([special_ids[stop]])]
        request = replace(request, stop_token_ids=[*(request.stop_token_ids or ()), *named], **unset)
        return sampling_for(request, room, model.eos_token_ids)

    def _tokenize(self, request: Request, queued_at: float) -> list[int]:
        text = str(request.prompt) if request.messages is None else self._render(request, queued_at)
        context_length, chars = self._model.context_length, _FIRST_SLICE_CHARS
        while True:
            ids = self._encoder.encode(text[:chars], add_special_tokens=request.messages is None)
            if chars >= len(text):
                return ids
            if len(ids) > context_length + 1:
                raise RequestError(
                    "invalid_request",
                    f"the prompt has {len(ids)} tokens in its first {chars} of {len(text)} characters, "
                    f"but the model's context holds {context_length}",
                )
            chars *= 4

    def _render(self, request: Request, queued_at: float) -> str:
        if self._template is None:
            raise RequestError("invalid_request", _NO_TEMPLATE)
        # A template that prints the date must give every owner of the request the same prompt.
        strftime = datetime.fromtimestamp(queued_at, UTC).strftime
        try:
            return self._template.render(
                {**self._model.named_tokens, **(request.chat_template_kwargs or {})},
                messages=[_plain(message) for message in request.messages or ()],
                tools=None,
                documents=None,
                add_generation_prompt=True,
                strftime_now=strftime,
            )
        except Exception as error:
            raise RequestError("invalid_request", f"the model's chat template refused `messages`: {error}") from None


def sampling_for(request: Request, room: int, eos_token_ids: frozenset[int]) -> Sampling:
    schema = request.output_schema
    return Sampling(
        max_tokens=request.max_tokens or room,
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
    )


def _is_short(request: Request) -> bool:
    """Reads no more of a long request than it takes to tell."""
    contents = (message.content for message in request.messages or ())
    texts = chain.from_iterable([each] if isinstance(each, str) else (part.text for part in each) for each in contents)
    sizes = accumulate((len(text) + 20 for text in texts), initial=len(request.prompt or ""))
    few = len(request.messages or ()) * 20 <= _INLINE_CHARS
    return few and not request.chat_template_kwargs and all(size <= _INLINE_CHARS for size in sizes)


def _plain(message: Message) -> dict[str, str]:
    content = message.content if isinstance(message.content, str) else "\n".join(part.text for part in message.content)
    plain = {"role": "system" if message.role == "developer" else message.role, "content": content}
    return plain | {"name": message.name} if message.name else plain
