"""The tools of a Responses body: functions, custom tools, namespaces of those, and tool search."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, to_builtins

from segue_router.apis.bodies import Ignored, read, unsupported_type
from segue_router.apis.replies import Json
from segue_router.apis.tools import chat_tools, custom_function, hosted_demanded, is_hosted
from segue_schemas.checks import check_shape
from segue_schemas.stored import ToolForm

SEARCH = "tool_search"


class _Tool(Struct, kw_only=True, omit_defaults=True):
    type: str
    name: Annotated[str, Meta(max_length=128)]
    """That of a namespace is repeated for each of its tools."""
    description: str | None = None
    defer_loading: bool = False


class _Function(_Tool):
    parameters: Json | None = None
    strict: bool | None = None


class _Custom(_Tool):
    format: Json | None = None


class _Namespace(_Tool):
    tools: list[Json]


class _Search(Struct, omit_defaults=True):
    type: str
    execution: str
    description: str | None = None
    parameters: Json | None = None


class _Chosen(Struct):
    type: str
    name: str = SEARCH
    namespace: str | None = None


class _Allowed(Struct):
    type: str
    tools: list[_Chosen]
    mode: Literal["auto", "required"] = "auto"


class Toolbox:
    """Gives each tool one function, and remembers the form in which its calls go back."""

    def __init__(self, forms: dict[str, ToolForm], loaded: list[Json]) -> None:
        """Both come from the previous response."""
        self.forms = dict(forms)
        self.loaded = list(loaded)
        """The functions that the conversation has announced."""
        self.accepted: list[Json] = []
        """The body's tools, as a response repeats them."""
        self._listed: list[Json] = []
        self._names: set[str] = set()
        """Those of the listed functions."""

    def offer(self, tools: list[Json], ignored: Ignored) -> None:
        """Unless the caller can search, nothing would ever load a deferred tool, so it is listed with the others."""
        check_shape("tools", tools)
        searches = any(map(_is_search, tools))
        for index, tool in enumerate(tools):
            if found := self._read(tool, f"tools[{index}]", ignored, hide=searches):
                self.accepted.append(found[0])
                self._listed += found[1]
        self._names = {each["name"] for each in self._listed}

    def load(self, tools: list[Json], at: str, ignored: Ignored, *, listed: bool = False) -> list[Json]:
        """For tools that come within the conversation. It gives their functions."""
        check_shape(at, tools)
        found = [self._read(tool, f"{at}[{index}]", ignored, hide=False) for index, tool in enumerate(tools)]
        functions = [function for each in found if each for function in each[1]]
        self.loaded += functions
        for function in functions if listed else ():
            if function["name"] not in self._names:
                self._names.add(function["name"])
                self._listed.append(function)
        return functions

    def name_of(self, form: ToolForm) -> str:
        """What the model calls it. Every family's format for calls can spell underscores, but not every one a dot."""
        name = f"{form.namespace.removesuffix('__')}__{form.name}" if form.namespace else form.name
        if name in self._names:  # An earlier call may have had another form.
            return name
        if form.namespace or form.type != "function":
            self.forms[name] = form
        else:
            self.forms.pop(name, None)
        return name

    def tools(self) -> list[Json]:
        return chat_tools(self._listed, self.loaded)

    def choice(self, choice: str | Json, ignored: Ignored) -> str | Json:
        if isinstance(choice, str):
            return choice
        if choice.get("type") != "allowed_tools":
            if named := self._named(read(choice, _Chosen, "tool_choice", ignored)):
                return named
            raise hosted_demanded(choice["type"])
        allowed = read(choice, _Allowed, "tool_choice", ignored)
        tools = [*filter(None, map(self._named, allowed.tools))]
        return {"type": allowed.type, "allowed_tools": {"mode": allowed.mode, "tools": tools}}

    def _named(self, chosen: _Chosen) -> Json | None:
        """None for a hosted tool."""
        if chosen.type == SEARCH and SEARCH in self.forms:
            name = SEARCH
        elif is_hosted(chosen.type):
            return None
        elif chosen.type in ("function", "custom"):
            name = self.name_of(ToolForm(chosen.type, chosen.name, chosen.namespace))
        else:
            raise unsupported_type(chosen.type, "tool_choice", "only a function or a custom tool")
        return {"type": "function", "function": {"name": name}}

    def _read(self, tool: Json, at: str, ignored: Ignored, *, hide: bool) -> tuple[Json, list[Json]] | None:
        """The tool as it is repeated, and its functions. With `hide`, those that are deferred are left out."""
        if _is_search(tool):
            search = to_builtins(read(tool, _Search, at, ignored))
            return search, [_function(self.name_of(ToolForm(SEARCH, SEARCH)), search)]
        if is_hosted(kind := tool.get("type")):
            ignored.withhold(f"{at}.{kind}")
            return None
        if kind != "namespace":
            repeated, function = self._read_callable(tool, None, at, ignored)
            return repeated, [] if hide and repeated.get("defer_loading") else [function]
        space = read(tool, _Namespace, at, ignored)
        inner = [
            self._read_callable(each, space.name, f"{at}.tools[{n}]", ignored) for n, each in enumerate(space.tools)
        ]
        functions = [each for its, each in inner if not (hide and (space.defer_loading or its.get("defer_loading")))]
        if functions and space.description:  # Once is enough, as its functions stand together.
            functions[0]["description"] = f"{space.description}\n\n{functions[0].get('description') or ''}".rstrip()
        return {"description": "", **to_builtins(space), "tools": [its for its, _ in inner]}, functions

    def _read_callable(self, tool: Json, namespace: str | None, at: str, ignored: Ignored) -> tuple[Json, Json]:
        if tool.get("type") == "custom":
            custom = read(tool, _Custom, at, ignored)
            name = self.name_of(ToolForm("custom", custom.name, namespace))
            return to_builtins(custom), custom_function(name, custom.description, custom.format)
        if tool.get("type") != "function":
            raise unsupported_type(tool.get("type"), at, "only functions, custom tools and namespaces of those")
        fields = to_builtins(read(tool, _Function, at, ignored))
        name = self.name_of(ToolForm("function", fields["name"], namespace))
        return {"parameters": None, "strict": False} | fields, _function(name, fields)


def _is_search(tool: Json) -> bool:
    return tool.get("type") == SEARCH and tool.get("execution") == "client"


def _function(name: str, fields: Json) -> Json:
    return {"name": name} | {key: fields[key] for key in ("description", "parameters", "strict") if key in fields}
