"""The items of a Responses conversation, to a chat's messages and back."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from segue_router.apis.bodies import Ignored, read, unsupported_type
from segue_router.apis.content import Content, content_of, text_of
from segue_router.apis.replies import Json
from segue_router.apis.responses.tools import SEARCH, Toolbox
from segue_router.apis.tools import announcement, as_object, as_text, custom_arguments, custom_input, is_hosted
from segue_router.apis.turns import Turns
from segue_schemas.chat import Message, TextPart
from segue_schemas.images import PICTURE_NOTE, has_images
from segue_schemas.stored import ResponseInput, ToolForm

_CARRIED = "segue.thought."
_BOOKKEEPING = ("type", "id", "call_id", "status")
_RESULTS = ("output", "outputs", "result", "results", "error")
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}


class _Item(Struct, kw_only=True):
    type: str = "message"
    id: str = ""
    status: str = ""


class _Message(_Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class _Reasoning(_Item):
    content: list[Json] = []
    summary: list[Json] = []
    encrypted_content: str = ""


class _Call(_Item):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class _Result(_Item):
    call_id: str
    output: Content = ""


class _Search(_Item):
    """A search or its output. One that a maker's server ran has no `call_id`."""

    call_id: str = SEARCH
    execution: str = ""
    arguments: Any = None
    tools: list[Json] = []


class _Additional(_Item):
    tools: list[Json]
    role: str = ""


def add_item(turns: Turns, toolbox: Toolbox, item: Json, at: str, ignored: Ignored) -> None:
    match item.get("type") or "message":
        case "message":
            message = read(item, _Message, at, ignored)
            turns.say(message.role, content_of(message.content, f"{at}.content", ignored))
        case "reasoning":
            turns.think(_thought(read(item, _Reasoning, at, ignored), at, ignored))
        case "function_call":
            call = read(item, _Call, at, ignored)
            turns.call(call.call_id, toolbox.name_of(ToolForm("function", call.name, call.namespace)), call.arguments)
        case "custom_tool_call":
            call = read(item, _Call, at, ignored)
            name = toolbox.name_of(ToolForm("custom", call.name, call.namespace))
            turns.call(call.call_id, name, custom_arguments(call.input))
        case "function_call_output" | "custom_tool_call_output":
            result = read(item, _Result, at, ignored)
            turns.result(result.call_id, content_of(result.output, f"{at}.output", ignored))
        case "tool_search_call":
            search = read(item, _Search, at, ignored)
            turns.call(search.call_id, toolbox.name_of(ToolForm(SEARCH, SEARCH)), as_text(search.arguments or {}))
        case "tool_search_output":
            search = read(item, _Search, at, ignored)
            turns.result(search.call_id, announcement(toolbox.load(search.tools, f"{at}.tools", ignored)))
        case "additional_tools":
            tools = read(item, _Additional, at, ignored).tools
            functions = toolbox.load(tools, f"{at}.tools", ignored, listed=not turns.begun)
            if turns.begun:
                turns.say("developer", announcement(functions))
        case kind:
            _add_hosted(turns, str(kind), item, at, ignored)


def call_item(forms: dict[str, ToolForm], call_id: str | None, name: str, arguments: str | Json) -> Json:
    """A call in the form of its tool. One of a function that no tool has is a plain function's."""
    form = forms.get(name) or ToolForm("function", name)
    if form.type == SEARCH:
        return {
            "type": "tool_search_call",
            "call_id": call_id,
            "execution": "client",
            "arguments": as_object(arguments),
        }
    named = {"call_id": call_id, "name": form.name} | ({"namespace": form.namespace} if form.namespace else {})
    if form.type == "custom":
        return {"type": "custom_tool_call", **named, "input": custom_input(arguments)}
    return {"type": "function_call", **named, "arguments": as_text(arguments)}


def thought_item(text: str, *, carried: bool = False) -> Json:
    """Some clients return only `encrypted_content`. The caller can read the thought anyway, so it is in base64."""
    item = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}
    return item | {"encrypted_content": _CARRIED + base64.b64encode(text.encode()).decode()} if carried else item


def item_id(kind: str, response_id: str, place: object) -> str:
    return f"{_ID_PREFIXES.get(kind, 'item')}_{response_id.removeprefix('resp_')}_{place}"


def response_of(item_id: str) -> str:
    """The id of the response that an item is from."""
    return f"resp_{item_id.partition('_')[2].rpartition('_')[0]}"


def input_items(given: ResponseInput) -> list[Json]:
    """The conversation before a response, as its model got it."""
    kinds: dict[str | None, str] = {}
    items = [item for message in given.messages for item in _items_of(message, given.forms, kinds)]
    return [
        {"id": item_id(item["type"], given.id, f"in{index}"), "status": "completed", **item}
        for index, item in enumerate(items)
    ]


def _items_of(message: Message, forms: dict[str, ToolForm], kinds: dict[str | None, str]) -> Iterator[Json]:
    """`kinds` has the type of each call so far."""
    if message.role == "tool":
        kind = "custom_tool_call" if kinds.get(message.tool_call_id) == "custom_tool_call" else "function_call"
        yield {"type": f"{kind}_output", "call_id": message.tool_call_id, "output": _output_of(message)}
        return
    if message.reasoning_content:
        yield thought_item(message.reasoning_content)
    if message.content is not None:
        yield {"type": "message", "role": message.role, "content": _parts_of(message)}
    for call in message.tool_calls or ():
        yield (item := call_item(forms, call.id, call.function.name, call.function.arguments or ""))
        kinds[call.id] = item["type"]


def _output_of(result: Message) -> Content:
    return _parts_of(result) if has_images([result]) else result.text


def _parts_of(message: Message) -> list[Json]:
    text: Json = {"type": "output_text", "annotations": []} if message.role == "assistant" else {"type": "input_text"}
    if not (isinstance(message.content, list) and has_images([message])):
        return [text | {"text": message.text}]
    return [
        text | {"text": part.text}
        if isinstance(part, TextPart)
        else {"type": "input_image", "image_url": part.image_url.url, "detail": "auto"}
        for part in message.content
    ]


def _thought(item: _Reasoning, at: str, ignored: Ignored) -> str:
    if item.encrypted_content and not item.content:
        if item.encrypted_content.startswith(_CARRIED):
            with suppress(ValueError):
                return base64.b64decode(item.encrypted_content.removeprefix(_CARRIED), validate=True).decode()
        ignored.withhold(f"{at}.encrypted_content")  # Only its maker can read it.
    return text_of(item.content or item.summary, f"{at}.content", ignored)


def _add_hosted(turns: Turns, kind: str, item: Json, at: str, ignored: Ignored) -> None:
    """A conversation that began at OpenAI has calls of its hosted tools. The model sees them as functions' calls."""
    name, call, output = kind.rpartition("_call")
    if not (call and output in ("", "_output") and is_hosted(name)):
        raise unsupported_type(kind, at, "only messages, reasoning, and tools' calls and their outputs")
    call_id = str(item.get("call_id") or item.get("id") or name)
    results = {key: value for key in _RESULTS if (value := item.get(key)) is not None}
    if name in ("computer", "image_generation") and results:
        ignored.withhold(f"{at}.output")
        results = {"output": PICTURE_NOTE}
    if not output:
        turns.call(call_id, name, {key: value for key, value in item.items() if key not in _BOOKKEEPING + _RESULTS})
    if output or "call_id" not in item:
        turns.result(call_id, as_text(results or {"status": item.get("status")}))
