"""What publishers send."""

import hashlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from segue_schemas.chat import MAX_TOOLS, Function, Message, Tool, ToolChoice, chosen_names
from segue_schemas.decoding import convert
from segue_schemas.delta import ErrorInfo
from segue_schemas.images import as_sent, has_images

MAX_STOPS = 64
MAX_ALTERNATIVES = 20
MAX_BIASED_TOKENS = 1024
_INT32 = 2**31 - 1

RequestId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,128}\Z")]
TenantName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
TokenId = Annotated[int, Meta(ge=0, le=_INT32)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Task = Literal["generate", "embed", "score"]


class Strict(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class JsonSchema(Strict, frozen=True):
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Strict, frozen=True):
    json: dict[str, Any] | None = None
    json_object: bool | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    regex: str | None = None


class Routing(Strict, frozen=True):
    priority: int | None = None


class Request(Strict, frozen=True):
    """What a caller asks for, whichever API it came through. `null` means the default everywhere.

    The order of the fields is part of every stored digest, so a new field goes at the end.
    """

    model: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    max_tokens: Annotated[int, Meta(ge=0, le=_INT32)] | None = None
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
    id: RequestId | None = None
    prompt: str | list[TokenId] | None = None
    messages: list[Message] | None = None
    reply_to: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None
    """Each is a `Tool`, kept as it came: a template prints its keys in their order."""
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Annotated[str, Meta(pattern=r"^[a-z]{1,32}\Z")] | None = None
    think_first: bool | None = None
    """A model that thinks may do so before `response_format` applies, and the text is then more than JSON."""
    structured_outputs: StructuredOutputs | None = None
    logprobs: bool | Alternatives | None = None
    top_logprobs: Alternatives | None = None
    echo: bool | None = None
    logit_bias: Annotated[dict[TokenId, Bias], Meta(max_length=MAX_BIASED_TOKENS)] | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=_INT32)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    clamp_max_tokens: bool | None = None
    """A `max_tokens` that does not fit the context is lowered, not refused."""
    tenant: TenantName | None = None
    """As its publisher names it. It moves to the envelope."""
    thinking_token_budget: Annotated[int, Meta(ge=-1, le=_INT32)] | None = None
    """A thought is closed for the model once it has so many tokens. -1 sets no limit."""
    input: str | list[str | TokenId | list[TokenId]] | None = None
    """What to embed: a text, token ids, or a list of either. See `pooling` for this and the next five."""
    dimensions: Annotated[int, Meta(ge=1, le=_INT32)] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    query: str | list[str] | None = None
    documents: str | list[str] | None = None
    prompt_name: Annotated[str, Meta(max_length=256)] | None = None

    @property
    def task(self) -> Task:
        if self.input is not None:
            return "embed"
        return "generate" if self.query is None and self.documents is None else "score"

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
        wanted, structured = self.response_format, self.structured_outputs
        if structured:
            return {"type": "object"} if structured.json_object else structured.json
        if wanted is None or wanted.type == "text":
            return None
        return wanted.json_schema.schema if wanted.type == "json_schema" and wanted.json_schema else {"type": "object"}

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens come with each token's logprob. None: no logprobs."""
        if isinstance(self.logprobs, bool):
            return self.top_logprobs or 0 if self.logprobs else None
        return self.logprobs

    def callable_functions(self) -> list[Function]:
        """Those that `tool_choice` leaves open."""
        if not self.tools or self.tool_choice == "none":
            return []
        functions = [tool.function for tool in convert(self.tools, list[Tool], at="tools")]
        names = chosen_names(self.tool_choice)
        return functions if names is None else [each for each in functions if each.name in names]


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
    unknown: bool = False
    """No request has the id yet. The cancel applies to one that arrives."""


def digest(request: Request, model: str) -> str:
    """Equal for two messages that ask for the same thing, however they came and wherever the answer goes.

    Digests are stored, so what they leave out must never change.
    """
    essence = replace(
        request,
        messages=as_sent(request.messages or []) if has_images(request.messages) else request.messages,
        think_first=None,
        clamp_max_tokens=None,
        thinking_token_budget=None,  # A router leaves it out for older workers, but perhaps not from a retry.
        reasoning_effort=None if request.reasoning_effort == "none" else request.reasoning_effort,
        id=None,
        model=model,
        stream=None,
        reply_to=None,
        tenant=None,
        routing=None,
        priority=request.urgency or None,
    )
    return hashlib.sha256(msgspec.json.encode(essence)).hexdigest()[:32]
