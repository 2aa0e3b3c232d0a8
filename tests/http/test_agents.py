"""What coding agents need of a fleet. `tests/clients` runs their own programs."""

import asyncio
import json
from pathlib import PurePosixPath

import openai
import pytest
from openai.types.responses import ResponseItemList

from segue_schemas.checks import MAX_PRINTED_VALUES
from tests.http.callers import HELLO, OTHER_KEY, greedy, greedy_text, texts

ROUTES = {
    "chat/completions": {"messages": HELLO, "max_tokens": 12},
    "messages": {"messages": HELLO, "max_tokens": 12},
    "responses": {"input": HELLO, "max_output_tokens": 12},
}
PLAIN = {"model": "smol", "input": "Hello", "max_output_tokens": 4}


@pytest.fixture
def post(shared, callers):
    async def post(route, fields, headers=None, router=shared.router):
        body = {"model": "smol", **ROUTES.get(route, {}), **fields}
        return await callers.post(router, body, headers, line=f"POST {PurePosixPath('/v1', route)} HTTP/1.1")

    return post


def text_in(body):
    return (
        body["choices"][0]["message"]["content"]
        if "choices" in body
        else str(body.get("content") or body["output"][0]["content"])
    )


@pytest.mark.parametrize("route", ROUTES)
async def test_a_seed_of_minus_one_is_no_seed(post, route):
    async def answers(seed):
        return {text_in(await call.json()) for call in [await post(route, {"seed": seed}) for _ in range(5)]}

    assert (len(await answers(-1)), len(await answers(-2))) == (5, 1)


@pytest.mark.parametrize("route", ROUTES)
async def test_an_agents_max_tokens_is_lowered_and_only_a_long_prompt_overflows(post, route):
    async def ask(words):
        conversation, limit = ROUTES[route]
        return await post(route, {conversation: [{"role": "user", "content": " a" * words}], limit: 32_000})

    usage = (await (await ask(8150)).json())["usage"]
    assert 0 < usage.get("completion_tokens", usage.get("output_tokens")) < 42
    message = (await (overflow := await ask(9000)).json())["error"]["message"]
    assert (overflow.status, "maximum context length" in message) == (400, True)
    assert ("tokens > 8192 maximum" in message) == (route == "messages")


async def test_an_earlier_call_with_too_many_numbers_is_refused_at_every_door(post, tokenizer):
    """A worker would parse them while it holds the GIL. tests/fleet/test_bad_input.py has the doors over NATS."""
    other = await post("completions", greedy(500, stream=True))
    numbers = [1] * (MAX_PRINTED_VALUES + 1)
    text = f'{{"a": [{"1," * (14 << 20)}1]}}'
    chat = {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": text}}]}]}
    used = {
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": numbers}}]}
        ]
    }
    called = {"input": [{"type": "function_call", "call_id": "c", "name": "f", "arguments": text}]}
    for route, fields in (
        ("chat/completions", chat),
        ("/tokenize", chat),
        ("messages", used),
        ("messages/count_tokens", used),
        ("responses", called),
        ("responses/input_tokens", called),
    ):
        message = (await (call := await post(route, fields)).json())["error"]["message"]
        assert (call.status, "arguments of all earlier calls" in message) == (400, True), route
    assert texts(await other.events()) == [greedy_text(tokenizer, 500)]


async def test_message_start_has_the_inputs_tokens(post):
    for max_tokens in (1, 12):
        first, *_, last, _ = await (await post("messages", {"stream": True, "max_tokens": max_tokens})).events()
        total = last.data["usage"]["input_tokens"] + last.data["usage"]["cache_read_input_tokens"]
        assert first.data["message"]["usage"]["input_tokens"] == total > 0


async def test_streams_that_wait_get_events_and_keep_their_numbers(fleet, post, callers):
    router = await fleet.router("--declare-model", "smol", "--keep-alive", 0.05)
    response, message = [await post(route, {"stream": True}, router=router) for route in ("responses", "messages")]

    async def by_the_sdk():
        async with callers.sdk(router).responses.stream(**PLAIN) as stream:
            return [event.type async for event in stream]

    reading = asyncio.create_task(by_the_sdk())
    early = await response.events(3)
    assert [event.name for event in early] == ["response.created", "keepalive", "keepalive"]
    assert [event.name for event in await message.events(2)] == ["ping", "ping"]
    await fleet.worker()
    numbers = [event.data["sequence_number"] for event in early + await response.events() if event.name != "keepalive"]
    assert numbers == [*range(len(numbers))]
    assert (await message.events())[-1].name == "message_stop"
    assert "keepalive" in (kinds := await reading) and kinds[-1] == "response.incomplete"


async def test_a_responses_input_can_be_counted_and_listed(shared, sdk, callers):
    first = await sdk.responses.create(**PLAIN | {"input": [{"role": "developer", "content": "Be brief"}, *HELLO]})
    items = [
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "Text"},
        {"type": "function_call", "call_id": "b", "name": "add", "namespace": "notes", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Patched"},
        {"type": "function_call_output", "call_id": "b", "output": "Added"},
    ]
    ask = {"model": "smol", "input": items, "previous_response_id": first.id, "instructions": "Not an item"}
    second = await sdk.responses.create(**ask, max_output_tokens=1)
    assert (await sdk.responses.input_tokens.count(**ask)).input_tokens == second.usage.input_tokens

    listed = [each.to_dict() async for each in sdk.responses.input_items.list(second.id, order="asc", limit=2)]
    said = [(each["role"], each["content"][0]["text"]) for each in listed[:3]]
    assert said == [("developer", "Be brief"), ("user", "Hello"), ("assistant", first.output_text)]
    assert [{name: each[name] for name in item} for each, item in zip(listed[3:], items, strict=True)] == items
    newest = await sdk.responses.input_items.list(second.id)
    assert [each.id for each in ResponseItemList.model_validate(newest.to_dict()).data] == [
        each["id"] for each in listed[::-1]
    ]
    with pytest.raises(openai.NotFoundError):
        await callers.sdk(shared.router, api_key=OTHER_KEY).responses.input_items.list(second.id)


async def test_only_a_turn_of_codex_that_compaction_can_shorten_is_told_that_its_context_is_full(post):
    async def ask(kind, role):
        fields = {"input": [{"role": role, "content": " a" * 9000}, *HELLO], "stream": True, "store": False}
        return await post("responses", fields, {"X-Codex-Turn-Metadata": kind and f'{{"request_kind": "{kind}"}}'})

    for kind, role in (("turn", "user"), ("compaction", "assistant"), ('"', "assistant"), (None, "assistant")):
        assert await (await ask(kind, role)).error() == (400, "context_length_exceeded")
    call = await ask("turn", "assistant")
    assert await call.head() == 200
    events = await call.reader.readexactly(int(call.headers["content-length"]))
    full = json.loads(events.rpartition(b"data: ")[2])["response"]
    assert (full["output"], full["end_turn"], full["usage"]["total_tokens"] > 272_000) == ([], False, True)


async def test_deep_nesting_in_what_agents_send_is_never_a_500(shared, callers):
    search = {"type": "tool_search", "execution": "client"}
    hidden = {"type": "function", "name": "f", "defer_loading": True, "parameters": "HERE"}
    hosted = {"type": "web_search_tool_result", "tool_use_id": "c", "content": "HERE"}
    connection = await callers.connect(shared.router)
    for route, fields in (
        ("responses", {"tools": [search, hidden]}),
        ("responses", {"input": [{"type": "tool_search_call", "arguments": "HERE"}]}),
        ("responses", {"input": [{"type": "web_search_call", "id": "HERE", "results": "HERE"}]}),
        ("messages", {"messages": [{"role": "user", "content": [hosted]}]}),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "HERE"}]}]}),
        ("chat/completions", {"tools": [{"type": "custom", "name": "f", "format": {"definition": "HERE"}}]}),
    ):
        body = json.dumps({"model": "unknown", **ROUTES[route], **fields})
        for depth in range(940, 1000, 2):  # Python's own limit lies in this range.
            nested = '{"a":' * depth + "1" + "}" * depth
            connection.send(body.replace('"HERE"', nested).encode(), line=f"POST /v1/{route} HTTP/1.1")
            assert await connection.head() in (400, 404), (fields, depth)
            await connection.json()
