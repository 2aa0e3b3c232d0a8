"""From an OpenAI request body to requests. A field that would change the answer is honoured or refused by name."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from segue_schemas.errors import RequestError
from segue_schemas.request import Request, Strict, decode

MAX_CHOICES = 128
_COMPLETION_TOKENS = 16
_HARMLESS = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "annotations": ([],),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
"""Features that Segue lacks, with the values that ask for nothing."""


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _AgentHints(Struct):
    priority: int | None = None


class _NvExt(Strict, frozen=True):
    agent_hints: _AgentHints | None = None
    ignore_eos: bool | None = None


class _Extras(Struct):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_completion_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    stream_options: _StreamOptions | None = None
    nvext: _NvExt | None = None


class Body(Struct, frozen=True):
    prompts: list[Request]
    n: int
    stream: bool
    include_usage: bool


def parse_body(data: bytes, chat: bool) -> Body:
    fields = _meaningful(decode(data, dict[str, Any]))
    wanted, other = ("messages", "prompt") if chat else ("prompt", "messages")
    for name in ("id", "reply_to", other):
        if name in fields:
            raise _unsupported(name)
    if wanted not in fields:
        raise RequestError("invalid_request", f"`{wanted}` is required")
    try:
        extras = msgspec.convert(
            {name: fields.pop(name) for name in _Extras.__struct_fields__ if name in fields}, _Extras
        )
        variants = [_messages(fields["messages"])] if chat else _prompts(fields["prompt"])
        if len(variants) * extras.n > MAX_CHOICES:
            raise RequestError("invalid_request", f"`n` times the number of prompts may be at most {MAX_CHOICES}")
        requests = [msgspec.convert(fields | {wanted: variant}, Request) for variant in variants]
    except msgspec.ValidationError as error:
        raise RequestError("invalid_request", str(error)) from None
    usage = bool(extras.stream_options and extras.stream_options.include_usage)
    return Body([_with_extras(each, extras, chat) for each in requests], extras.n, bool(requests[0].stream), usage)


def choice(request: Request, request_id: str, index: int) -> Request:
    """One of a prompt's `n` answers. Each has a seed of its own, or they would all be the same."""
    seed = request.seed if request.seed is None or not index else (request.seed + index) % 2**64
    return replace(request, id=request_id, seed=seed)


def _meaningful(fields: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in fields.items():
        if value is None or name in _HARMLESS:
            continue
        if name not in _NEUTRAL:
            kept[name] = value
        elif not any(type(value) is type(neutral) and value == neutral for neutral in _NEUTRAL[name]):
            raise _unsupported(name)
    return kept


def _messages(messages: Any) -> Any:
    """Clients send back the assistant's messages with every field that their library knows."""
    if not isinstance(messages, list):
        return messages
    return [_meaningful(each) if isinstance(each, dict) else each for each in messages]


def _prompts(prompt: Any) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return list(prompt) if several else [prompt]


def _with_extras(request: Request, extras: _Extras, chat: bool) -> Request:
    nvext = extras.nvext or _NvExt()
    hinted = nvext.agent_hints.priority if nvext.agent_hints else None
    if None not in (hinted, request.priority) and hinted != request.priority:
        raise RequestError("invalid_request", "`priority` and `nvext.agent_hints.priority` disagree")
    default = None if chat else max(_COMPLETION_TOKENS, request.min_tokens or 0)
    return replace(
        request,
        max_tokens=extras.max_completion_tokens or request.max_tokens or default,
        priority=request.priority if hinted is None else hinted,
        ignore_eos=request.ignore_eos or nvext.ignore_eos,
    )


def _unsupported(name: str) -> RequestError:
    return RequestError("invalid_request", f"`{name}` is not supported")
