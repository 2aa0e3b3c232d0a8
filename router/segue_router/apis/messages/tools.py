"""The tools of a Messages body. A deferred one reaches the model where the conversation refers to it."""

from typing import Literal

from msgspec import Struct

from segue_router.apis.bodies import Ignored, read, unsupported_type
from segue_router.apis.replies import Json
from segue_router.apis.tools import announcement, chat_tools, hosted_demanded, is_hosted


class _Tool(Struct):
    name: str
    input_schema: Json
    type: str = "custom"
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool = False


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Change(Struct):
    """The tool that is added or removed."""

    type: str
    name: str = ""
    definition: Json | None = None


class Toolbox:
    def __init__(self, tools: list[Json], ignored: Ignored) -> None:
        self._ignored = ignored
        self._hosted: list[object] = []
        self._loaded: dict[str, Json] = {}
        found = [each for index, tool in enumerate(tools) if (each := self._read(tool, f"tools[{index}]"))]
        # Segue runs no hosted search, so the tools that only such a search could find are listed with the others.
        searches = any(str(tool.get("type")).startswith("tool_search") for tool in tools)
        lists_all = searches or all(tool.defer_loading for tool in found)
        self._listed = [_function(tool) for tool in found if lists_all or not tool.defer_loading]
        self._deferred = {tool.name: _function(tool) for tool in found if tool.defer_loading and not lists_all}

    def load(self, name: str) -> str:
        """What the model reads in the place of a reference. A tool is described only once."""
        if name in self._loaded or name not in self._deferred:
            return f"Found the function {name}."
        self._loaded[name] = self._deferred[name]
        return announcement([self._loaded[name]])

    def change(self, block: Json, at: str) -> str:
        """The same for a block that adds or removes a tool."""
        change = read(block.get("tool"), _Change, f"{at}.tool", self._ignored)
        if block["type"] == "tool_removal":
            return f"The function {change.name} can no longer be called."
        if change.definition and (tool := self._read(change.definition, f"{at}.tool.definition")):
            self._loaded[tool.name] = _function(tool)
            return announcement([self._loaded[tool.name]])
        return self.load(change.name) if change.name else ""

    def fields(self, choice: ToolChoice) -> Json:
        """Those of a chat's body. Call it after the conversation has been read."""
        listed = self._listed
        if choice.type == "tool" and choice.name in self._hosted:
            raise hosted_demanded(choice.name)
        if choice.type == "tool" and choice.name in self._deferred:
            listed = [*listed, self._deferred[choice.name]]
        named = {"type": "function", "function": {"name": choice.name}}
        return {
            "tools": chat_tools(listed, self._loaded.values()),
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }

    def _read(self, tool: Json, at: str) -> _Tool | None:
        if (kind := tool.get("type")) in (None, "custom"):
            return read(tool, _Tool, at, self._ignored)
        if not is_hosted(kind):
            raise unsupported_type(kind, at, "only the caller's own tools")
        self._ignored.withhold(f"{at}.{kind}")
        self._hosted.append(tool.get("name"))
        return None


def _function(tool: _Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
