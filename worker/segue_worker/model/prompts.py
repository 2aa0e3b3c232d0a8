"""From a request to token ids and sampling settings. This is the only place where text is tokenized."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from segue_schemas.errors import RequestError, SetupError
from segue_schemas.request import Message, Request, check_fits
from segue_worker.engines.base import Sampling
from segue_worker.model.detokenizer import Vocabulary
from segue_worker.model.encoder import Encoder
from segue_worker.model.files import Model, read_json

_SIM_VOCABULARY = 30256
"""The sim engine draws ids below this, whatever the model."""
_FIRST_SLICE_CHARS = 1 << 18
"""Tokenizing megabytes takes seconds and gigabytes, so a text is refused as soon as its start is too long."""
_INLINE_CHARS = 2000
"""Longer texts are tokenized on a thread, so that they hold up no stream."""


@dataclass(frozen=True, slots=True)
class Prepared:
    prompt: list[int]
    sampling: Sampling


class Prompts:
    def __init__(self, model: Model, *, fastokens: bool = True) -> None:
        self._model = model
        self._encoder = Encoder(model.path / "tokenizer.json", fast=fastokens)
        config = read_json(model.path / "tokenizer_config.json")
        self._template = _load_template(model, config)
        self._special = {name: _content(value) for name, value in config.items() if name.endswith("_token") and value}
        self._threads = ThreadPoolExecutor(2, "tokenizer")
        self.vocabulary = Vocabulary(self._encoder.tokenizer, max(model.vocab_size, _SIM_VOCABULARY))

    async def prepare(self, request: Request, queued_at: float) -> Prepared:
        model = self._model
        if isinstance(request.prompt, list):
            prompt = request.prompt
        elif _size(request) <= _INLINE_CHARS:
            prompt = self._tokenize(request, queued_at)
        else:
            prompt = await asyncio.get_running_loop().run_in_executor(self._threads, self._tokenize, request, queued_at)
        if not prompt:
            raise RequestError("invalid_request", "the prompt is empty once it is tokenized")
        check_fits(request, prompt, vocab_size=model.vocab_size, context_length=model.context_length)
        return Prepared(prompt, sampling_for(request, model.context_length - len(prompt), model.eos_token_ids))

    def knows(self, tokens: list[int]) -> bool:
        return all(0 <= token < self._model.vocab_size for token in tokens)

    def _tokenize(self, request: Request, queued_at: float) -> list[int]:
        text = str(request.prompt) if request.messages is None else self._render(request.messages, queued_at)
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

    def _render(self, messages: list[Message], queued_at: float) -> str:
        if self._template is None:
            raise RequestError("invalid_request", "this model has no chat template: send `prompt`, not `messages`")
        # A template that prints the date must give every owner of the request the same prompt.
        strftime = datetime.fromtimestamp(queued_at, UTC).strftime
        try:
            chat = [_plain(message) for message in messages]
            return self._template.render(
                self._special, messages=chat, add_generation_prompt=True, strftime_now=strftime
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


def _size(request: Request) -> int:
    return len(request.prompt or "") + sum(len(_plain(message)["content"]) + 20 for message in request.messages or ())


def _plain(message: Message) -> dict[str, str]:
    content = message.content if isinstance(message.content, str) else "\n".join(part.text for part in message.content)
    plain = {"role": "system" if message.role == "developer" else message.role, "content": content}
    return plain | {"name": message.name} if message.name else plain


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _load_template(model: Model, config: dict[str, Any]) -> jinja2.Template | None:
    file = model.path / "chat_template.jinja"
    source = file.read_text(encoding="utf-8") if file.is_file() else config.get("chat_template")
    if isinstance(source, list):
        source = next((each["template"] for each in source if each["name"] == "default"), None)
    if source is None:
        return None
    # The template comes with the model, so it is a stranger's code.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    sandbox.globals["raise_exception"] = _raise_exception
    # `generation` blocks only mark text for training.
    source = source.replace("endgeneration ", "endif ").replace("{% generation ", "{% if true ")
    try:
        return sandbox.from_string(source.replace("{%- generation ", "{%- if true "))
    except jinja2.TemplateError as error:
        raise SetupError(f"the chat template in {model.path} does not compile: {error}") from error


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
