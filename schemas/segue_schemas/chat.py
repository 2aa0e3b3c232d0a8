"""Messages and tools, as in OpenAI's chat. Fields that are not listed are ignored, as clients add many."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_TOOLS = 1024
FunctionName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:/-]{1,128}\Z")]


class Lenient(Struct, frozen=True, omit_defaults=True):
    pass


class TextPart(Lenient, frozen=True, tag="text"):
    text: str


class ImageUrl(Lenient, frozen=True):
    url: str
    fetched: str | None = None
    """The `data:` URL of the file that a router found at a remote `url`."""

    @property
    def source(self) -> str:
        return self.fetched or self.url


class ImagePart(Lenient, frozen=True, tag="image_url"):
    image_url: ImageUrl


class FunctionCall(Lenient, frozen=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Lenient, frozen=True):
    function: FunctionCall
    id: str | None = None
    type: Literal["function"] | None = None


class Message(Lenient, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart] | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    @property
    def text(self) -> str:
        """Without its pictures."""
        if isinstance(content := self.content or "", str):
            return content
        return "\n".join(part.text for part in content if isinstance(part, TextPart))


class Function(Lenient, frozen=True):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Lenient, frozen=True):
    type: Literal["function"]
    function: Function
    defer_loading: bool | None = None
    """It can be called, but the prompt does not list it, as a message describes it."""


class Named(Lenient, frozen=True):
    name: str


class NamedTool(Lenient, frozen=True, tag="function"):
    function: Named


class _Allowed(Lenient, frozen=True):
    tools: list[NamedTool]
    mode: Literal["auto", "required"] = "auto"


class AllowedTools(Lenient, frozen=True, tag="allowed_tools"):
    allowed_tools: _Allowed


ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedTools


def chosen_names(choice: ToolChoice | None) -> list[str] | None:
    """None if the choice leaves all tools open."""
    if isinstance(choice, NamedTool):
        return [choice.function.name]
    return [each.function.name for each in choice.allowed_tools.tools] if isinstance(choice, AllowedTools) else None


def demands_a_call(choice: ToolChoice | None) -> bool:
    mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
    return mode == "required" or isinstance(choice, NamedTool)
