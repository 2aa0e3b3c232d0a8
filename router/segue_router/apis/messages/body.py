"""From a body of Anthropic's to a request."""

from typing import Any, Literal

from msgspec import Struct

from segue_router.apis.bodies import Ignored, read, take, unsupported
from segue_router.apis.openai.body import chat_request
from segue_router.apis.turns import Turns, not_supported, text_of
from segue_schemas.chat import TextPart
from segue_schemas.decoding import decode
from segue_schemas.errors import InvalidField
from segue_schemas.request import Request

_Content = str | list[dict[str, Any]]
_LACKING = ("container", "mcp_servers")
_EFFORTS = {"xhigh": "high", "max": "high"}
"""Templates refuse a level that they do not know."""


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: _Content


class _Thinking(Struct):
    type: str
    thinking: str = ""
    signature: str = ""


class _ToolUse(Struct):
    type: str
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct):
    type: str
    tool_use_id: str
    content: _Content = ""
    is_error: bool = False


class _Tool(Struct):
    name: str
    input_schema: dict[str, Any]
    type: str = "custom"
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Switch(Struct):
    type: str


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Body(Struct):
    """What differs from a chat's body."""

    messages: list[_Message]
    system: _Content = ""
    tools: list[dict[str, Any]] = []
    tool_choice: _ToolChoice | None = None
    stop_sequences: list[str] = []
    thinking: _Switch | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None


def parse_body(data: bytes, ignored: Ignored) -> Request:
    fields = decode(data, dict[str, Any])
    for name in _LACKING:
        if fields.pop(name, None):
            raise unsupported(name)
    body = take(fields, _Body, ignored)
    if not body.messages:
        raise InvalidField("messages", "is empty")
    fields |= {"messages": _messages(body, ignored), "stop": body.stop_sequences or None}
    fields |= _tools(body, ignored) | _output(body, fields.get("chat_template_kwargs") or {})
    # A last message of the assistant's is the start of its answer.
    last = fields["messages"][-1] if fields["messages"] else {}
    fields["continue_final_message"] = last.get("role") == "assistant" and "tool_calls" not in last
    return chat_request(fields | {"clamp_max_tokens": True}, ignored)


def _messages(body: _Body, ignored: Ignored) -> list[dict[str, Any]]:
    turns = Turns()
    if system := text_of(body.system, "system", ignored):
        turns.say("system", system)
    for number, message in enumerate(body.messages):
        blocks = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
        texts = [
            text
            for index, block in enumerate(blocks)
            if (text := _add_block(turns, block, f"messages[{number}].content[{index}]", ignored)) is not None
        ]
        if texts:
            turns.say(message.role, "\n".join(texts))
    return turns.messages()


def _add_block(turns: Turns, block: dict[str, Any], at: str, ignored: Ignored) -> str | None:
    """Gives the text of a block of text, which goes after a message's results."""
    match block.get("type"):
        case "text":
            return read(block, TextPart, at, ignored).text
        case "thinking":
            turns.think(read(block, _Thinking, at, ignored).thinking)
        case "tool_use":
            call = read(block, _ToolUse, at, ignored)
            turns.call(call.id, call.name, call.input)
        case "tool_result":
            result = read(block, _ToolResult, at, ignored)
            text = text_of(result.content, f"{at}.content", ignored)
            turns.result(result.tool_use_id, f"Error: {text}" if result.is_error else text)
        case kind if kind != "redacted_thinking":
            raise not_supported(kind, at, "only text, thinking, tool_use and tool_result")
    return None


def _tools(body: _Body, ignored: Ignored) -> dict[str, Any]:
    tools, choice = [], body.tool_choice or _ToolChoice()
    for index, each in enumerate(body.tools):
        if each.get("type") not in (None, "custom"):
            raise not_supported(each["type"], f"tools[{index}]", "only the caller's own tools")
        tool = read(each, _Tool, f"tools[{index}]", ignored)
        function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
        tools.append({"type": "function", "function": function | {"strict": tool.strict}})
    named = {"type": "function", "function": {"name": choice.name}}
    wanted = {"any": "required", "tool": named}.get(choice.type, choice.type)
    return {"tools": tools, "tool_choice": wanted, "parallel_tool_calls": not choice.disable_parallel_tool_use}


def _output(body: _Body, variables: Any) -> dict[str, Any]:
    config, fields = body.output_config or _OutputConfig(), dict[str, Any]()
    if config.effort:
        fields["reasoning_effort"] = _EFFORTS.get(config.effort, config.effort)
    if body.thinking and body.thinking.type == "disabled":
        fields["reasoning_effort"] = "none"
    elif body.thinking and isinstance(variables, dict):
        fields["chat_template_kwargs"] = {"enable_thinking": True, "thinking": True} | variables
    if wanted := config.format or body.output_format:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted.schema}}
    return fields
