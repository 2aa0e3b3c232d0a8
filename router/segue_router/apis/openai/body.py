"""From an OpenAI request body to requests. A known feature is honoured or refused by name, and the rest is ignored."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from segue_router.apis.bodies import Ignored, known_fields, take, unsupported
from segue_router.apis.content import content_of_part
from segue_router.apis.openai.custom import read_past_calls, read_tools
from segue_schemas.bodies import MAX_BODY_BYTES, encode_body
from segue_schemas.chat import Tool
from segue_schemas.checks import MAX_SCHEMA_BYTES
from segue_schemas.decoding import convert, decode
from segue_schemas.errors import InvalidField, RequestError
from segue_schemas.pooling import POOLING_FIELDS
from segue_schemas.request import Request, TokenId

MAX_CHOICES = 128
_COMPLETION_TOKENS = 16
_LEAST_TOP_P = 1e-9
_MAX_SCHEMA_TEXT_BYTES = 4 * MAX_SCHEMA_BYTES
"""A schema that comes as text may be indented."""
_NO_SEED = -1
"""As in vLLM and llama.cpp."""
_LACKING: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_grammar": (),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "suffix": ("",),
    "use_beam_search": (False,),
    "web_search_options": (),
}
"""Features that Segue lacks, with the values that ask for nothing."""
_NEUTRAL = {
    "add_generation_prompt": True,
    "chat_template_kwargs": {},
    "continue_final_message": False,
    "echo": False,
    "include_stop_str_in_output": False,
    "logit_bias": {},
    "parallel_tool_calls": True,
    "skip_special_tokens": True,
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
}
"""Values that ask for nothing. Stored digests were made without them, so a retry must leave them out too."""
_OLD_NAMES = {"guided_json": "json", "guided_choice": "choice", "guided_regex": "regex"}
_PROMPT: Any = str | list[TokenId]
_NOT_FROM_A_BODY = ("id", "reply_to", "tenant", *POOLING_FIELDS)
_SPECIAL = frozenset((*_LACKING, *_NEUTRAL, *_OLD_NAMES, *_NOT_FROM_A_BODY, "structured_outputs"))


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _AgentHints(Struct):
    priority: int | None = None


class _NvExt(Struct):
    agent_hints: _AgentHints | None = None
    ignore_eos: bool | None = None


class Extras(Struct):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_completion_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    stream_options: _StreamOptions | None = None
    nvext: _NvExt | None = None


def parse_body(data: bytes, ignored: Ignored, chat: bool) -> tuple[list[Request], Extras, frozenset[str]]:
    """A request for each prompt, the body's fields that no request has, and the names of its custom tools."""
    fields = decode(data, dict[str, Any])
    extras, custom = take(fields, Extras, ignored), read_tools(fields, ignored)
    wanted, other = ("messages", "prompt") if chat else ("prompt", "messages")
    fields = request_fields(fields, ignored)
    if other in fields:
        raise unsupported(other, f"this route takes `{wanted}`")
    if wanted not in fields:
        raise InvalidField(wanted, "is required")
    first, *others = [fields["messages"]] if chat else _prompts(fields["prompt"])
    if (1 + len(others)) * extras.n > MAX_CHOICES:
        raise InvalidField("n", f"times the number of prompts may be at most {MAX_CHOICES}")
    request = _with_extras(convert(fields | {wanted: first}, Request, lax=True), extras, chat)
    return [request, *_with_prompts(request, others)], extras, custom


def request_fields(fields: dict[str, Any], ignored: Ignored, *, translated: bool = False) -> dict[str, Any]:
    """The body's fields as a `Request` has them. Messages that are `translated` from another API have that form."""
    if "messages" in fields and not translated:
        _read_messages(fields["messages"], ignored)
    if _SPECIAL.isdisjoint(fields):
        fields = known_fields(fields, Request, ignored)
    else:
        fields = _with_special_fields(fields, ignored)
    if fields.get("top_p") in (0, "0", "0.0"):
        fields["top_p"] = _LEAST_TOP_P
    return fields


def _with_special_fields(fields: dict[str, Any], ignored: Ignored) -> dict[str, Any]:
    _refuse_what_is_lacking(fields)
    for name in fields.keys() & _NOT_FROM_A_BODY:
        del fields[name]
        ignored.add(name)
    if old := {new: value for name, new in _OLD_NAMES.items() if (value := fields.pop(name, None)) is not None}:
        fields["structured_outputs"] = fields.get("structured_outputs") or old
    fields = known_fields(fields, Request, ignored)
    fields = {name: value for name, value in fields.items() if name not in _NEUTRAL or value != _NEUTRAL[name]}
    if "tools" in fields:
        convert(fields["tools"], list[Tool], at="tools", lax=True)
        fields["tools"] = known_fields(fields["tools"], list[Tool], ignored, "tools")
    if "tools" not in fields or fields.get("tool_choice") == "none":
        fields = {name: value for name, value in fields.items() if name not in ("tools", "parallel_tool_calls")}
        if fields.get("tool_choice") == "none":
            del fields["tool_choice"]
    if isinstance(structured := fields.get("structured_outputs"), dict) and isinstance(structured.get("json"), str):
        if len(schema := structured["json"].encode()) > _MAX_SCHEMA_TEXT_BYTES:
            raise InvalidField("structured_outputs", f"takes more than {MAX_SCHEMA_BYTES} bytes")
        structured["json"] = decode(schema, dict[str, Any])
    return fields


def chat_request(fields: dict[str, Any], ignored: Ignored) -> Request:
    """For another API's body, once that is written as a chat's."""
    if "prompt" in fields:
        raise unsupported("prompt")
    fields = request_fields(fields, ignored, translated=True)
    return _with_extras(convert(fields, Request, lax=True), Extras(), chat=True)


def choice(request: Request, request_id: str, index: int) -> Request:
    """One of a prompt's `n` answers. Each has a seed of its own, or they would all be the same."""
    seed = request.seed if request.seed is None or not index else (request.seed + index) % 2**64
    return replace(request, id=request_id, seed=seed)


def _refuse_what_is_lacking(fields: dict[str, Any]) -> None:
    for name in sorted(fields.keys() & _LACKING.keys()):
        if (value := fields.pop(name)) is not None and value not in _LACKING[name]:
            raise unsupported(name, "use `tools` and `tool_choice`" if name.startswith("function") else "")
    structured = fields.get("structured_outputs")
    for name in ("grammar", "structural_tag") if isinstance(structured, dict) else ():
        if structured and structured.get(name):
            raise unsupported(f"structured_outputs.{name}", "use `json`, `choice` or `regex`")


def _read_messages(messages: object, ignored: Ignored) -> None:
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict):
            _read_message(message, f"messages[{index}]", ignored)


def _read_message(message: dict[str, Any], at: str, ignored: Ignored) -> None:
    for name in ("function_call", "audio"):
        if message.get(name):
            raise unsupported(f"{at}.{name}")
    if message.get("tool_calls") == []:
        del message["tool_calls"]
    if isinstance(message.get("tool_calls"), list):
        read_past_calls(message["tool_calls"], f"{at}.tool_calls", ignored)
    if isinstance(parts := message.get("content"), list):
        read = (_read_part(part, f"{at}.content[{index}]", ignored) for index, part in enumerate(parts))
        message["content"] = [part for each in read for part in each]


def _read_part(part: Any, at: str, ignored: Ignored) -> list[Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str) or kind == "text":
        return [part]
    content = content_of_part(part, at, ignored)
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _prompts(prompt: Any) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt[: MAX_CHOICES + 1] if several else [prompt]


def _with_prompts(request: Request, prompts: list[Any]) -> list[Request]:
    """The requests share all their other fields, but each is stored with a copy of those."""
    if prompts and len(prompts) * len(encode_body(replace(request, prompt=None))) > MAX_BODY_BYTES:
        raise RequestError("too_large", f"the other fields, once for each prompt, take over {MAX_BODY_BYTES} bytes")
    return [replace(request, prompt=convert(each, _PROMPT, at="prompt", lax=True)) for each in prompts]


def _with_extras(request: Request, extras: Extras, chat: bool) -> Request:
    nvext = extras.nvext or _NvExt()
    hinted = nvext.agent_hints.priority if nvext.agent_hints else None
    if None not in (hinted, request.priority) and hinted != request.priority:
        raise InvalidField("priority", "and `nvext.agent_hints.priority` disagree")
    max_tokens = extras.max_completion_tokens or request.max_tokens
    if max_tokens is None and not chat:
        max_tokens = max(_COMPLETION_TOKENS, request.min_tokens or 0)
    # Over HTTP a thought is kept apart from the content, so it cannot spoil the JSON.
    thinks = chat and request.think_first is None and request.response_format and request.output_schema is not None
    return replace(
        request,
        max_tokens=max_tokens,
        seed=None if request.seed == _NO_SEED else request.seed,
        priority=request.priority if hinted is None else hinted,
        ignore_eos=request.ignore_eos or nvext.ignore_eos,
        think_first=True if thinks else request.think_first,
        logprobs=None if request.logprobs is False else request.logprobs,
    )
