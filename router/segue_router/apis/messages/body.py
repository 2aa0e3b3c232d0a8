"""From a body of Anthropic's to a request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from segue_router.apis.bodies import Ignored, leave_out, read, take, unsupported
from segue_router.apis.content import Content, content_of, content_of_part, joined
from segue_router.apis.messages.tools import Toolbox, ToolChoice
from segue_router.apis.openai.body import chat_request
from segue_router.apis.replies import Json
from segue_router.apis.tools import as_text
from segue_router.apis.turns import Turns, instructed
from segue_schemas.decoding import decode
from segue_schemas.errors import InvalidField
from segue_schemas.request import Request

_LACKING = ("container", "mcp_servers")
_SPELT_OTHERWISE = ("continue_final_message", "parallel_tool_calls", "stop")
"""Fields of a chat that this API sets from its own."""
_EFFORTS = {"xhigh": "high", "max": "high"}
"""Templates refuse a level that they do not know."""


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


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
    content: Content = ""
    is_error: bool = False


class _Switch(Struct):
    type: str
    budget_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Body(Struct):
    """What differs from a chat's body."""

    messages: list[_Message]
    system: Content = ""
    tools: list[dict[str, Any]] = []
    tool_choice: ToolChoice | None = None
    stop_sequences: list[str] = []
    thinking: _Switch | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None


def parse_body(data: bytes, ignored: Ignored) -> Request:
    fields = decode(data, dict[str, Any])
    for name in _LACKING:
        if fields.pop(name, None):
            raise unsupported(name)
    leave_out(fields, _SPELT_OTHERWISE, ignored)
    body = take(fields, _Body, ignored)
    if not body.messages:
        raise InvalidField("messages", "is empty")
    toolbox = Toolbox(body.tools, ignored)
    fields |= {"messages": _Conversation(toolbox, ignored).read(body), "stop": body.stop_sequences or None}
    fields |= toolbox.fields(body.tool_choice or ToolChoice()) | _output(body, fields.get("chat_template_kwargs") or {})
    # A last message of the assistant's is the start of its answer.
    last = fields["messages"][-1] if fields["messages"] else {}
    fields["continue_final_message"] = last.get("role") == "assistant" and "tool_calls" not in last
    return chat_request(fields | {"clamp_max_tokens": True}, ignored)


class _Conversation:
    def __init__(self, toolbox: Toolbox, ignored: Ignored) -> None:
        self._turns = Turns()
        self._toolbox = toolbox
        self._ignored = ignored

    def read(self, body: _Body) -> list[Json]:
        for number, message in enumerate(body.messages):
            self._add_message(message, f"messages[{number}].content")
        return instructed(content_of(body.system, "system", self._ignored), self._turns.messages())

    def _add_message(self, message: _Message, at: str) -> None:
        """A user's text goes after the message's results, as nothing may come between those and their calls."""
        blocks = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
        texts: list[Content] = []
        for index, block in enumerate(blocks):
            if texts and message.role == "assistant" and block.get("type") != "text":
                self._turns.say(message.role, joined(texts, "\n"))
                texts = []
            if (text := self._add_block(block, f"{at}[{index}]")) is not None:
                texts.append(text)
        if texts:
            self._turns.say(message.role, joined(texts, "\n"))

    def _add_block(self, block: Json, at: str) -> Content | None:
        """Gives what a block adds to its message's content."""
        match block.get("type"):
            case "thinking":
                self._turns.think(read(block, _Thinking, at, self._ignored).thinking)
            case "redacted_thinking":
                self._ignored.withhold(f"{at}.redacted_thinking")
            case "tool_use" | "server_tool_use" | "mcp_tool_use":
                call = read(block, _ToolUse, at, self._ignored)
                self._turns.call(call.id, call.name, call.input)
            case "tool_result" | "mcp_tool_result":
                result = read(block, _ToolResult, at, self._ignored)
                text = self._result_text(result.content, f"{at}.content")
                self._turns.result(result.tool_use_id, joined(["Error: ", text], "") if result.is_error else text)
            case str(kind) if kind.endswith("_tool_result"):  # It was a hosted tool's, before the move to Segue.
                self._turns.result(str(block.get("tool_use_id")), _hosted_result(block.get("content")))
            case "tool_addition" | "tool_removal":
                return self._toolbox.change(block, at)
            case _:
                return content_of_part(block, at, self._ignored)
        return None

    def _result_text(self, content: Content, at: str) -> Content:
        if isinstance(content, list):
            content = [
                {"type": "text", "text": self._toolbox.load(str(part.get("tool_name")))}
                if part.get("type") == "tool_reference"
                else part
                for part in content
            ]
        return content_of(content, at, self._ignored)


def _hosted_result(content: object) -> str:
    """Only Anthropic can read what a search's results have under `encrypted_content`."""
    results = content if isinstance(content, list) else [content]
    for result in results:
        if isinstance(result, dict):
            result.pop("encrypted_content", None)
    return "\n".join(map(as_text, results))


def _output(body: _Body, variables: Any) -> dict[str, Any]:
    config, fields = body.output_config or _OutputConfig(), dict[str, Any]()
    if config.effort:
        fields["reasoning_effort"] = _EFFORTS.get(config.effort, config.effort)
    if body.thinking and body.thinking.type == "disabled":
        fields["reasoning_effort"] = "none"
    elif body.thinking and isinstance(variables, dict):
        fields["chat_template_kwargs"] = {"enable_thinking": True, "thinking": True} | variables
    if body.thinking and body.thinking.type != "disabled" and body.thinking.budget_tokens is not None:
        fields["thinking_token_budget"] = body.thinking.budget_tokens
    if wanted := config.format or body.output_format:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted.schema}}
    return fields
