"""What agents send, from each API's body to a request, and their calls on the way back. There is no I/O."""

import json

import pydantic
import pytest
from msgspec import to_builtins
from openai.types.responses import Response, ResponseStreamEvent

from segue_router.apis.bodies import IGNORED_HEADER, Ignored
from segue_router.apis.messages import body as messages
from segue_router.apis.messages.wire import MessageEncoder
from segue_router.apis.openai import body as chat
from segue_router.apis.openai.cursor import Cursor
from segue_router.apis.openai.wire import OpenAiEncoder
from segue_router.apis.replies import encode
from segue_router.apis.responses import body as responses
from segue_router.apis.responses.wire import ResponseEncoder
from segue_schemas.checks import check
from segue_schemas.delta import Delta, Part, Usage
from segue_schemas.images import with_notes
from segue_schemas.request import Request
from segue_schemas.stored import ResponseHead

HELLO = {"role": "user", "content": "Hello"}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
ADD = {"type": "function", "name": "add", "parameters": SCHEMA}
NOTES = {"type": "namespace", "name": "notes", "description": "A notebook.", "tools": [ADD]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
TEXT = 'a "line"\n\\ 🔥'


def by_chat(**body):
    [request], _, _ = chat.parse_body(encode(body), ignored := Ignored(), True)
    check(request)
    return request, ignored.headers.get(IGNORED_HEADER, "")


def by_messages(**body):
    check(request := messages.parse_body(encode(body), ignored := Ignored()))
    return request, ignored.headers.get(IGNORED_HEADER, "")


def by_responses(**body):
    parsed = responses.parse_body(encode(body))
    check(request := responses.translate(parsed, responses.Earlier()).request)
    return request, parsed.ignored.headers.get(IGNORED_HEADER, "")


def names(request):
    return {tool["function"]["name"]: tool.get("defer_loading", False) for tool in request.tools or ()}


def answer(*calls, thought="", **ending):
    """Deltas of three characters each."""
    parts = [Part("reasoning", thought)] if thought else []
    for index, (name, arguments) in enumerate(calls):
        text = json.dumps(arguments)
        parts += [Part("tool_call", "", index, f"c{index}", name)]
        parts += [Part("tool_call", text[at : at + 3], index) for at in range(0, len(text), 3)]
    deltas = [Delta("r", at, at + 1, part.text, parts=[part]) for at, part in enumerate(parts)]
    return [*deltas, Delta("r", len(parts), len(parts), finish_reason="tool_calls", usage=Usage(5, 5), **ending)]


def events(encoder, deltas):
    lines = (b"".join(encoder.event(0, delta) for delta in deltas) + encoder.tail()).decode().split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def response_encoder(**body):
    parsed = responses.parse_body(encode(body))
    translated = responses.translate(parsed, responses.Earlier())
    settings = encode({"model": "m", **translated.settings})
    head = ResponseHead(1, "resp_1", 0, "", False, settings, translated.toolbox.forms, parsed.carries_thoughts)
    return ResponseEncoder(head)


def chat_encoder(last_event_id=None, custom=()):
    cursor = Cursor(1, last_event_id)
    return OpenAiEncoder("c", "m", 1, cursor, chat=True, usage=False, ids=True, custom=frozenset(custom))


def test_a_picture_in_a_result_is_a_note_in_its_place_in_every_api(monkeypatch):
    # As `as_seen` does once it knows that the model cannot see.
    monkeypatch.setattr(Ignored, "note_picture", Ignored.withhold)

    def around(picture, kind="text"):
        return [{"type": kind, "text": "Before"}, picture, {"type": kind, "text": "After"}]

    unknown = {f"field{number}": 1 for number in range(40)}
    asked = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f"}}]}
    shown = {"role": "tool", "tool_call_id": "c", "content": around({"type": "image_url", "image_url": {"url": "x"}})}
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": around({"type": "image", "source": {}})}
    call = {"type": "function_call", "call_id": "c", "name": "f"}
    output = {"type": "function_call_output", "call_id": "c", "output": around({"type": "input_image"}, "input_text")}
    for (request, header), named in (
        (by_chat(messages=[HELLO, asked, shown], **unknown), "messages[].content[].image_url"),
        (
            by_messages(messages=[HELLO, used, {"role": "user", "content": [result]}], **unknown),
            "messages[].content[].content[].image",
        ),
        (by_responses(input=[HELLO, call, output], **unknown), "input[].output[].input_image"),
    ):
        text = with_notes(request.messages)[-1].text
        assert text == "Before\n[A picture was here, but this model cannot see pictures.]\nAfter"
        assert header.split(", ")[0] == named


def test_a_document_of_text_is_read_and_any_other_is_a_note():
    text = {"type": "document", "title": "Title", "source": {"type": "text", "data": "Words"}}
    found = {"type": "search_result", "source": "a.md", "content": [{"type": "text", "text": "Found"}]}
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBE"}}
    request, header = by_messages(messages=[{"role": "user", "content": [text, found, pdf]}])
    assert request.messages[0].text.startswith("Title\nWords\na.md\nFound\n[A file was attached")
    assert header == "messages[].content[].document"


def test_a_hosted_tool_that_is_only_offered_is_left_out_and_named():
    hosted, dated = {"type": "web_search"}, {"type": "web_search_20250305", "name": "web_search"}
    for (request, header), kind in (
        (by_chat(messages=[HELLO], tools=[hosted, {"type": "function", "function": {"name": "add"}}]), hosted),
        (by_responses(input="Hello", tools=[hosted, ADD]), hosted),
        (by_messages(messages=[HELLO], tools=[dated, {"name": "add", "input_schema": SCHEMA}]), dated),
    ):
        assert (names(request), header) == ({"add": False}, f"tools[].{kind['type']}")


def test_calls_of_hosted_tools_stay_in_a_history_in_their_order():
    searched = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"query": "QUERY"}}
    ran = {"type": "local_shell_call", "call_id": "s", "action": {"command": ["COMMAND"]}}
    output = {"type": "local_shell_call_output", "id": "s", "output": "OUTPUT"}
    request, _ = by_responses(input=[HELLO, searched, ran, output])
    assert [(each.role, each.tool_call_id) for each in request.messages[2::2]] == [("tool", "ws"), ("tool", "s")]
    assert all(word in str(request.messages) for word in ("QUERY", "COMMAND", "OUTPUT"))
    blocks = [
        {"type": "text", "text": "First"},
        {"type": "server_tool_use", "id": "ws", "name": "web_search", "input": {"query": "QUERY"}},
        {"type": "web_search_tool_result", "tool_use_id": "ws", "content": [{"url": "URL", "encrypted_content": "x"}]},
        {"type": "text", "text": "Last"},
    ]
    request, _ = by_messages(messages=[HELLO, {"role": "assistant", "content": blocks}, HELLO])
    assert [each.text for each in request.messages[1:4]] == ["First", '{"url":"URL"}', "Last"]


def test_a_late_system_message_and_a_second_thought_keep_their_places():
    def thought(text):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}

    def said(role, text):
        return {"role": role, "content": text}

    items = [said("developer", "B"), HELLO, said("developer", "C"), thought("D"), said("assistant", "E"), thought("F")]
    request, _ = by_responses(instructions="A", input=[*items, said("assistant", "G"), said("assistant", "H")])
    assert [(each.role, each.reasoning_content, each.text) for each in request.messages] == [
        ("system", None, "A\n\nB"),
        ("user", None, "Hello"),
        ("system", None, "C"),
        ("assistant", "D", "E"),
        ("assistant", "F", "G\nH"),
    ]


def test_calls_come_back_in_the_form_of_their_tools_and_read_back_as_they_were_made():
    calls = [("notes__add", {"text": "x"}), ("patch", {"input": TEXT}), ("tool_search", {"text": "y"}), ("other", {})]
    tools = [NOTES, PATCH, SEARCH]
    request, _ = by_responses(input="Hello", tools=tools)
    assert [*names(request)] == ["notes__add", "patch", "tool_search"]
    assert "A notebook." in str(request.tools[0]) and "a+" in str(request.tools[1])

    streamed = events(response_encoder(input="Hello", tools=tools), answer(*calls))
    assert all(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, streamed))
    added, patched, searched, other = Response.model_validate(streamed[-1]["response"]).output
    assert (added.type, added.namespace, added.name) == ("function_call", "notes", "add")
    assert (patched.type, patched.name, patched.input) == ("custom_tool_call", "patch", TEXT)
    assert (searched.type, searched.execution, searched.arguments) == ("tool_search_call", "client", {"text": "y"})
    assert (other.type, other.namespace, other.name) == ("function_call", None, "other")
    assert [each["delta"] for each in streamed if each["type"] == "response.custom_tool_call_input.delta"] == [TEXT]

    request, _ = by_responses(input=[HELLO, *streamed[-1]["response"]["output"]], tools=tools)
    past = [to_builtins(call.function) for call in request.messages[1].tool_calls]
    assert [(f["name"], a if isinstance(a := f["arguments"], dict) else json.loads(a)) for f in past] == calls


def test_a_choice_may_name_a_custom_tool_or_one_in_a_namespace():
    for choice, name in ((PATCH, "patch"), ({"type": "function", "name": "add", "namespace": "notes"}, "notes__add")):
        assert (
            by_responses(input="Hello", tools=[NOTES, PATCH], tool_choice=choice)[0].tool_choice.function.name == name
        )


def test_a_chats_custom_call_is_whole_wherever_its_stream_is_cut():
    custom = {"type": "custom", "custom": {"name": "patch"}}
    past = {
        "role": "assistant",
        "tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "patch", "input": "x"}}],
    }
    request, _ = by_chat(messages=[HELLO, past], tools=[custom], tool_choice=custom)
    assert (request.tool_choice.function.name, request.messages[1].tool_calls[0].function.arguments) == (
        "patch",
        {"input": "x"},
    )
    deltas = answer(("add", {"text": "x"}), ("patch", {"input": TEXT}), ("add", {}))
    wanted = {"id": "c1", "type": "custom", "custom": {"name": "patch", "input": TEXT}}
    whole = json.loads(chat_encoder(custom=["patch"]).whole([deltas]))
    assert whole["choices"][0]["message"]["tool_calls"][1] == wanted

    def calls(last_event_id, deltas):
        encoder = chat_encoder(last_event_id, ["patch"])
        chunks = events(encoder, deltas[encoder.offsets[0] :])
        return [call for each in chunks for call in each["choices"][0]["delta"].get("tool_calls", ())]

    assert wanted | {"index": 1} in (uncut := calls(None, deltas))
    for cut in range(1, len(deltas)):
        assert calls(None, deltas[:cut]) + calls(str(cut), deltas) == uncut


def test_a_tool_that_a_search_finds_is_described_there_and_leaves_the_list_as_it_was():
    later = NOTES | {"tools": [ADD | {"defer_loading": True}]}
    search = {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"text": "notes"}}
    found = {"type": "tool_search_output", "call_id": "s", "execution": "client", "tools": [later]}
    assert names(by_responses(input="Hello", tools=[SEARCH, later])[0]) == {"tool_search": False}
    request, _ = by_responses(input=[HELLO, search, found], tools=[SEARCH, later])
    assert names(request) == {"tool_search": False, "notes__add": True}
    assert '"name":"notes__add"' in request.messages[-1].text

    tools = [{"name": "find", "input_schema": {}}, {"name": "add", "input_schema": SCHEMA, "defer_loading": True}]
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "s", "name": "find", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "s", "content": [{"type": "tool_reference", "tool_name": "add"}]}
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "add"}}
    assert names(by_messages(messages=[HELLO], tools=tools)[0]) == {"find": False}
    for history in ([used, {"role": "user", "content": [result]}], [{"role": "system", "content": [addition]}]):
        request, _ = by_messages(messages=[HELLO, *history], tools=tools)
        assert names(request) == {"find": False, "add": True}
        assert encode(SCHEMA).decode() in request.messages[-1].text


def test_tools_that_only_a_hosted_search_could_find_are_listed():
    request, _ = by_responses(input="Hello", tools=[{"type": "tool_search"}, ADD | {"defer_loading": True}])
    assert names(request) == {"add": False}
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "search"}
    own = [{"name": "now", "input_schema": {}}, {"name": "add", "input_schema": {}, "defer_loading": True}]
    assert names(by_messages(messages=[HELLO], tools=[hosted, *own])[0]) == {"now": False, "add": False}


def test_additional_tools_are_listed_only_ahead_of_the_conversation():
    first, second = ({"type": "additional_tools", "role": "developer", "tools": [each]} for each in (ADD, PATCH))
    request, _ = by_responses(input=[first, HELLO, second])
    assert (names(request), '"patch"' in request.messages[-1].text) == ({"add": False, "patch": True}, True)


@pytest.mark.parametrize("asks", [{"store": False}, {"include": ["reasoning.encrypted_content"]}])
def test_a_thought_comes_back_from_its_encrypted_content_alone(asks):
    [item] = events(response_encoder(input="Hello", **asks), answer(thought=TEXT))[-1]["response"]["output"]
    back = {"type": "reasoning", "summary": [], "encrypted_content": item["encrypted_content"]}
    assert by_responses(input=[HELLO, back])[0].messages[1].reasoning_content == TEXT
    request, header = by_responses(input=[HELLO, back | {"encrypted_content": "gAAAA"}])
    assert (len(request.messages), header) == (1, "input[].encrypted_content")


def test_every_api_can_set_a_thinking_budget():
    for request, _ in (
        by_chat(messages=[HELLO], thinking_token_budget=64),
        by_responses(input="Hello", thinking_token_budget=64),
        by_messages(messages=[HELLO], thinking={"type": "enabled", "budget_tokens": 64}),
    ):
        assert request.thinking_token_budget == 64


@pytest.mark.parametrize("changed", [False, True])
def test_every_api_says_when_an_answer_went_on_under_other_weights(changed):
    def message_encoder():
        return MessageEncoder(Request(id="m"), -1, ids=False)

    deltas = answer(thought="Hm", revision_changed=changed)
    bodies = [
        json.loads(each.whole([deltas])) for each in (chat_encoder(), message_encoder(), response_encoder(input="a"))
    ]
    bodies += [events(chat_encoder(), deltas)[-1], events(message_encoder(), deltas)[-2]]
    bodies += [events(response_encoder(input="a"), deltas)[-1]["response"]]
    assert [body.get("revision_changed") for body in bodies] == [changed or None] * 6
