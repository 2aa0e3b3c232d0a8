"""From a body of the Responses API to a request."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct, to_builtins

from segue_router.apis.bodies import Ignored, read, take, unsupported
from segue_router.apis.openai.body import chat_request
from segue_router.apis.replies import Json
from segue_router.apis.turns import Turns, not_supported, text_of
from segue_schemas.chat import Message
from segue_schemas.decoding import convert, decode
from segue_schemas.errors import InvalidField
from segue_schemas.request import Request

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]
_Content = str | list[Json]
_LACKING = ("conversation", "prompt", "context_management", "messages")
_LOGPROBS = "message.output_text.logprobs"


class _Item(Struct, kw_only=True):
    type: str = "message"
    id: str = ""
    status: str = ""


class _Message(_Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _Reasoning(_Item):
    content: list[Json] = []
    summary: list[Json] = []


class _Call(_Item):
    call_id: str
    name: str
    arguments: str = ""


class _Result(_Item):
    call_id: str
    output: _Content = ""


class _Function(Struct, omit_defaults=True):
    type: str
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Named(Struct):
    type: Literal["function"]
    name: str


class _Allowed(Struct):
    type: str
    tools: list[_Named]
    mode: Literal["auto", "required"] = "auto"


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

    input: _Content = []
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
    def references(self) -> dict[int, str]:
        """By their place, the ids of items that stand for an earlier response's."""
        bare = ((at, item) for at, item in enumerate(self.items) if not ("role" in item or "call_id" in item))
        return {at: str(item.get("id")) for at, item in bare if item.get("type") in (None, "item_reference")}


@dataclass(frozen=True)
class Translated:
    request: Request
    messages: list[Message]
    """Without the instructions."""
    settings: Json


def parse_body(data: bytes) -> Parsed:
    fields, ignored = decode(data, Json), Ignored()
    for name in _LACKING:
        if fields.pop(name, None):
            raise unsupported(name, "send `input`, and `previous_response_id` to go on")
    body = take(fields, _Body, ignored)
    if body.background and not body.store:
        raise InvalidField("background", "needs `store`")
    if not (body.input or body.previous_response_id):
        raise InvalidField("input", "is required")
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    return Parsed(body, fields, items, ignored)


def translate(parsed: Parsed, before: list[Message], earlier_output: list[Json]) -> Translated:
    """The conversation is that of the previous response, that one's output, and the input."""
    body, ignored, turns = parsed.body, parsed.ignored, Turns(to_builtins(before))
    for item in earlier_output:
        _add_item(turns, item, "", Ignored())
    for index, item in enumerate(parsed.items):
        _add_item(turns, item, f"input[{index}]", ignored)
    functions = [_function(tool, f"tools[{index}]", ignored) for index, tool in enumerate(body.tools)]
    wanted, messages = (body.text and body.text.format) or _Format("text"), turns.messages()
    fields = parsed.others | {
        "messages": _instructed(body.instructions, messages),
        "tools": [{"type": each.pop("type"), "function": each} for each in to_builtins(functions)],
        "tool_choice": _tool_choice(body.tool_choice, ignored),
        "max_tokens": body.max_output_tokens or parsed.others.get("max_tokens"),
        "reasoning_effort": body.reasoning and body.reasoning.effort,
        "logprobs": _LOGPROBS in body.include or bool(parsed.others.get("top_logprobs")),
    }
    if wanted.type != "text":
        fields["response_format"] = {"type": wanted.type, "json_schema": {"schema": wanted.schema}}
    request = chat_request(fields, ignored)
    return Translated(request, convert(messages, list[Message]), _settings(body, request, functions, wanted))


def _add_item(turns: Turns, item: Json, at: str, ignored: Ignored) -> None:
    match item.get("type") or "message":
        case "message":
            message = read(item, _Message, at, ignored)
            turns.say(message.role, text_of(message.content, f"{at}.content", ignored))
        case "reasoning":
            thought = read(item, _Reasoning, at, ignored)
            turns.think(text_of(thought.content or thought.summary, f"{at}.content", ignored))
        case "function_call":
            call = read(item, _Call, at, ignored)
            turns.call(call.call_id, call.name, call.arguments)
        case "function_call_output":
            result = read(item, _Result, at, ignored)
            turns.result(result.call_id, text_of(result.output, f"{at}.output", ignored))
        case kind:
            raise not_supported(kind, at, "only messages, reasoning, and function calls and their outputs")


def _instructed(instructions: str | None, messages: list[Json]) -> list[Json]:
    turns, systems = Turns(), int(bool(messages) and messages[0]["role"] == "system")
    for text in filter(None, (instructions, *(each["content"] for each in messages[:systems]))):
        turns.say("system", text)
    return turns.messages() + messages[systems:]


def _function(tool: Json, at: str, ignored: Ignored) -> _Function:
    if tool.get("type") != "function":
        raise not_supported(tool.get("type"), at, "only functions that the caller runs")
    return read(tool, _Function, at, ignored)


def _tool_choice(choice: str | Json, ignored: Ignored) -> str | Json:
    def as_in_a_chat(named: _Named) -> Json:
        return {"type": "function", "function": {"name": named.name}}

    if isinstance(choice, str):
        return choice
    if choice.get("type") != "allowed_tools":
        return as_in_a_chat(read(choice, _Named, "tool_choice", ignored))
    allowed = read(choice, _Allowed, "tool_choice", ignored)
    return {"type": allowed.type, "allowed_tools": {"mode": allowed.mode, "tools": [*map(as_in_a_chat, allowed.tools)]}}


def _settings(body: _Body, request: Request, functions: list[_Function], wanted: _Format) -> Json:
    repeated = ("background", "instructions", "max_output_tokens", "metadata", "previous_response_id", "store")
    return {name: getattr(body, name) for name in (*repeated, "tool_choice")} | {
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "reasoning": {"effort": request.reasoning_effort, "summary": None},
        "temperature": 1.0 if request.temperature is None else request.temperature,
        "text": {"format": wanted},
        "tools": [{"parameters": None, "strict": False} | each for each in to_builtins(functions)],
        "top_p": request.top_p or 1.0,
        "truncation": "disabled",
    }
