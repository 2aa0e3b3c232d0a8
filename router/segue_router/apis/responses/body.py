"""From a body of the Responses API to a request."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct, to_builtins

from segue_router.apis.bodies import Ignored, leave_out, take, unsupported
from segue_router.apis.content import Content
from segue_router.apis.openai.body import chat_request
from segue_router.apis.replies import Json
from segue_router.apis.responses.items import add_item
from segue_router.apis.responses.tools import Toolbox
from segue_router.apis.turns import Turns, instructed
from segue_schemas.chat import Message
from segue_schemas.decoding import convert, decode
from segue_schemas.errors import InvalidField
from segue_schemas.request import Request
from segue_schemas.stored import ToolForm

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]
_LACKING = ("conversation", "prompt", "context_management", "messages")
_SPELT_OTHERWISE = ("logprobs", "reasoning_effort")
"""Fields of a chat that this API sets from its own."""
_LOGPROBS = "message.output_text.logprobs"


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    description: str | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Effort(Struct):
    effort: str | None = None


class _Body(Struct):
    """What differs from a chat's body."""

    input: Content = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    max_output_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    text: _Text | None = None
    reasoning: _Effort | None = None
    include: list[str] = []
    metadata: Metadata = {}


@dataclass(frozen=True)
class Parsed:
    """A body, before what it refers to has been read."""

    body: _Body
    others: Json
    items: list[Json]
    ignored: Ignored

    @property
    def carries_thoughts(self) -> bool:
        """The AI SDK asks for that only from models that it knows, but drops a thought without it from any."""
        return "reasoning.encrypted_content" in self.body.include or not self.body.store

    @cached_property
    def references(self) -> dict[int, str]:
        """By their place, the ids of items that stand for an earlier response's."""
        bare = ((at, item) for at, item in enumerate(self.items) if not ("role" in item or "call_id" in item))
        return {at: str(item.get("id")) for at, item in bare if item.get("type") in (None, "item_reference")}


@dataclass(frozen=True)
class Earlier:
    """What a body's previous response passes on."""

    messages: list[Message] = field(default_factory=list)
    output: list[Json] = field(default_factory=list)
    forms: dict[str, ToolForm] = field(default_factory=dict)
    loaded: list[Json] = field(default_factory=list)


@dataclass(frozen=True)
class Translated:
    request: Request
    messages: list[Message]
    """Without the instructions."""
    settings: Json
    toolbox: Toolbox


def parse_body(data: bytes) -> Parsed:
    fields, ignored = decode(data, Json), Ignored()
    for name in _LACKING:
        if fields.pop(name, None):
            raise unsupported(name, "send `input`, and `previous_response_id` to go on")
    leave_out(fields, _SPELT_OTHERWISE, ignored)
    body = take(fields, _Body, ignored)
    if body.background and not body.store:
        raise InvalidField("background", "needs `store`")
    if not (body.input or body.previous_response_id):
        raise InvalidField("input", "is required")
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    return Parsed(body, fields, items, ignored)


def translate(parsed: Parsed, earlier: Earlier) -> Translated:
    """The conversation is that of the previous response, that one's output, and the input."""
    body, ignored, turns = parsed.body, parsed.ignored, Turns(to_builtins(earlier.messages))
    toolbox = Toolbox(earlier.forms, earlier.loaded)
    toolbox.offer(body.tools, ignored)
    for item in earlier.output:
        add_item(turns, toolbox, item, "", Ignored())
    for index, item in enumerate(parsed.items):
        add_item(turns, toolbox, item, f"input[{index}]", ignored)
    wanted, messages = (body.text and body.text.format) or _Format("text"), turns.messages()
    fields = parsed.others | {
        "messages": instructed(body.instructions, messages),
        "tools": toolbox.tools(),
        "tool_choice": toolbox.choice(body.tool_choice, ignored),
        "max_tokens": body.max_output_tokens or parsed.others.get("max_tokens"),
        "reasoning_effort": body.reasoning and body.reasoning.effort,
        "logprobs": _LOGPROBS in body.include or bool(parsed.others.get("top_logprobs")),
    }
    if wanted.type != "text":
        fields["response_format"] = {"type": wanted.type, "json_schema": {"schema": wanted.schema}}
    request = chat_request(fields, ignored)
    return Translated(request, convert(messages, list[Message]), _settings(body, request, toolbox, wanted), toolbox)


def _settings(body: _Body, request: Request, toolbox: Toolbox, wanted: _Format) -> Json:
    repeated = ("background", "instructions", "max_output_tokens", "metadata", "previous_response_id", "store")
    return {name: getattr(body, name) for name in (*repeated, "tool_choice")} | {
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "reasoning": {"effort": request.reasoning_effort, "summary": None},
        "temperature": 1.0 if request.temperature is None else request.temperature,
        "text": {"format": wanted},
        "tools": toolbox.accepted,
        "top_p": request.top_p or 1.0,
        "truncation": "disabled",
    }
