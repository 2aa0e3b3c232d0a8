"""What publishers send, and every check that needs no tokenizer."""

import hashlib
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from segue_schemas.delta import ErrorInfo
from segue_schemas.errors import RequestError

MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_BYTES = 256 << 10
_MAX_BRACKETS = 250_000
_INT32 = 2**31 - 1
_TEMPLATE_INPUTS = frozenset({"messages", "tools", "documents", "add_generation_prompt", "strftime_now"})

RequestId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,128}\Z")]
TokenId = Annotated[int, Meta(ge=0, le=_INT32)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
_T = TypeVar("_T")


class Strict(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class TextPart(Strict, frozen=True):
    type: Literal["text"]
    text: str


class Message(Strict, frozen=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None


class JsonSchema(Strict, frozen=True):
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Routing(Strict, frozen=True):
    priority: int | None = None


class Generation(Strict, frozen=True):
    """The fields that the NATS and the HTTP API have in common. `null` means the default everywhere."""

    model: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=_INT32)] | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=_INT32)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=_INT32)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    response_format: ResponseFormat | None = None
    priority: int | None = None
    routing: Routing | None = None
    stream: bool | None = None
    timeout_s: Annotated[float, Meta(gt=0, le=30 * 86400)] | None = None


class Request(Generation, frozen=True):
    id: RequestId | None = None
    prompt: str | list[TokenId] | None = None
    messages: list[Message] | None = None
    reply_to: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def urgency(self) -> int:
        """`priority` under either of its names, clamped to what every store and engine can hold."""
        priority = self.routing.priority if self.priority is None and self.routing else self.priority
        return max(-_INT32, min(_INT32, priority or 0))

    @property
    def output_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        return wanted.json_schema.schema if wanted.type == "json_schema" and wanted.json_schema else {"type": "object"}


class Attach(Strict, frozen=True):
    id: RequestId
    offset: Annotated[int, Meta(ge=0, le=_INT32)] = 0
    stream: bool = True


class Cancel(Strict, frozen=True):
    id: RequestId


class Cancelled(Struct, frozen=True, omit_defaults=True):
    """The answer to a cancel. A refusal comes as an error frame, which also reads as one of these."""

    id: str
    cancelled: bool = False
    error: ErrorInfo | None = None


def decode(data: bytes, kind: type[_T]) -> _T:
    # Building millions of lists would hold up every stream of the process.
    if len(data) > _MAX_BRACKETS and data.count(b"[") + data.count(b"{") > _MAX_BRACKETS:
        raise RequestError("too_large", f"the JSON has more than {_MAX_BRACKETS} opening brackets")
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise RequestError("invalid_request", str(error)) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError("invalid_request", f"not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError("invalid_request", "the JSON is nested too deeply") from None


def check(request: Request) -> None:
    """The rules that span several fields."""
    if fault := _prompt_fault(request) or _limit_fault(request) or _format_fault(request) or _template_fault(request):
        raise RequestError("invalid_request", fault)


def check_fits(request: Request, prompt: list[int], *, vocab_size: int, context_length: int) -> None:
    wanted = request.max_tokens or request.min_tokens or 1
    if len(prompt) + wanted > context_length:
        raise RequestError(
            "invalid_request",
            f"the prompt has {len(prompt)} tokens and the answer needs {wanted} (`max_tokens`), "
            f"but the model's context holds {context_length}",
        )
    for name, ids in (("prompt", prompt), ("stop_token_ids", request.stop_token_ids)):
        if ids and (highest := max(ids)) >= vocab_size:
            raise RequestError(
                "invalid_request", f"`{name}` has token id {highest}, but the vocabulary ends at {vocab_size - 1}"
            )


def digest(request: Request, model: str) -> str:
    """Equal for two messages that ask for the same thing, however they came and wherever the answer goes."""
    essence = replace(
        request, id=None, model=model, stream=None, reply_to=None, routing=None, priority=request.urgency or None
    )
    return hashlib.sha256(msgspec.json.encode(essence)).hexdigest()[:32]


def _prompt_fault(request: Request) -> str | None:
    if (request.prompt is None) == (request.messages is None):
        return "give either `prompt` or `messages`"
    if not request.prompt and not request.messages:
        return "`prompt` is empty" if request.messages is None else "`messages` is empty"
    return None


def _limit_fault(request: Request) -> str | None:
    if request.min_tokens and request.max_tokens and request.min_tokens > request.max_tokens:
        return f"`min_tokens` ({request.min_tokens}) is above `max_tokens` ({request.max_tokens})"
    if request.seed is not None and not -(2**63) <= request.seed < 2**64:
        return "`seed` must fit in 64 bits"
    if any(not 0 < len(stop) <= MAX_STOP_CHARS for stop in request.stops):
        return f"each `stop` string must have 1 to {MAX_STOP_CHARS} characters"
    if request.routing and len({request.priority, request.routing.priority} - {None}) > 1:
        return "`priority` and `routing.priority` disagree"
    return None


def _format_fault(request: Request) -> str | None:
    wanted = request.response_format
    if wanted is None:
        return None
    schema = wanted.json_schema.schema if wanted.json_schema else None
    if wanted.type == "json_schema" and schema is None:
        return "`response_format` of type `json_schema` needs `json_schema.schema`"
    if request.ignore_eos and wanted.type != "text":
        return "`response_format` cannot be combined with `ignore_eos`"
    return _size_fault("the `response_format` schema", schema)  # One that the type leaves unused is still stored.


def _template_fault(request: Request) -> str | None:
    variables = request.chat_template_kwargs
    if not variables:
        return None
    if request.messages is None:
        return "`chat_template_kwargs` needs `messages`"
    if taken := sorted(_TEMPLATE_INPUTS & variables.keys()):
        return f"`chat_template_kwargs` cannot set `{taken[0]}`"
    return _size_fault("`chat_template_kwargs`", variables)


def _size_fault(what: str, document: dict[str, Any] | None) -> str | None:
    if not document:
        return None
    try:
        if len(msgspec.json.encode(document)) > MAX_SCHEMA_BYTES:
            return f"{what} takes more than {MAX_SCHEMA_BYTES} bytes"
    except RecursionError:
        return f"{what} is nested too deeply"
    level: list[Any] = [document]
    for _ in range(MAX_SCHEMA_DEPTH):
        nested = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for children in nested for child in children if isinstance(child, dict | list)]
    return f"{what} is nested more than {MAX_SCHEMA_DEPTH} deep" if level else None
