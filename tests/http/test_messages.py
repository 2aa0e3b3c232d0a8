"""Anthropic's API, through its SDK."""

import asyncio

import anthropic
import pytest

from tests.answers.samples import BOTH, CONTENT, SAYING, THOUGHT, TOOLS
from tests.http.callers import HELLO, KEY

OWN_TOOLS = [
    {"name": each["name"], "description": each["description"], "input_schema": each.get("parameters", {})}
    for each in (tool["function"] for tool in TOOLS)
]
ASK = {"model": "smol", "messages": HELLO, "max_tokens": 400, "tools": OWN_TOOLS}
PLAIN = {"model": "smol", "messages": HELLO, "max_tokens": 8, "extra_body": {"temperature": 0}}
SEARCH = {"type": "web_search_20250305", "name": "s"}
ROUTE = {"line": "POST /v1/messages HTTP/1.1"}


def assert_whole(message):
    anthropic.types.Message.model_validate(message.to_dict())
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, [(call.name, call.input) for call in calls]) == (THOUGHT, CONTENT, BOTH)
    assert (message.stop_reason, bool(thought.signature)) == ("tool_use", True)


async def test_thoughts_text_and_calls_come_whole_and_streamed_with_cached_tokens(agent, callers):
    sdk, ask = callers.anthropic(agent.router), ASK | {"system": "Of these two calls, the second finds a cache."}
    assert_whole(whole := await sdk.messages.create(**ask))
    async with sdk.messages.stream(**ask, thinking={"type": "enabled", "budget_tokens": 1024}) as stream:
        kinds = [event.type async for event in stream if event.type.startswith(("message_", "content_block_s"))]
        assert_whole(streamed := await stream.get_final_message())
    assert kinds == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]
    counted = await sdk.messages.count_tokens(**{name: value for name, value in ask.items() if name != "max_tokens"})
    for usage in (whole.usage, streamed.usage):
        assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert streamed.usage.cache_read_input_tokens > streamed.usage.input_tokens
    assert streamed.usage.output_tokens == whole.usage.output_tokens > 100


async def test_a_conversation_is_the_prompt_that_the_same_chat_is(shared, callers):
    def text(*texts):
        return [{"type": "text", "text": each, "cache_control": {"type": "ephemeral"}} for each in texts]

    call = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    said = [{"type": "thinking", "thinking": "Hm", "signature": "s"}, *text("Wait"), call]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": text("Rain")}
    messages = [*HELLO, {"role": "assistant", "content": said}, {"role": "user", "content": [result, *text("And?")]}]
    system = text("x-anthropic-billing-header: cch=1;", "Be brief")
    ours = await callers.anthropic(shared.router).messages.create(
        **PLAIN | {"messages": messages, "system": system, "tools": OWN_TOOLS[:1]}
    )
    past = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat = [
        {"role": "system", "content": "Be brief"},
        *HELLO,
        {"role": "assistant", "content": "Wait", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
        {"role": "user", "content": "And?"},
    ]
    theirs = await callers.sdk(shared.router).chat.completions.create(**PLAIN | {"messages": chat, "tools": TOOLS[:1]})
    assert (ours.content[0].text, ours.stop_reason) == (theirs.choices[0].message.content, "max_tokens")


async def test_a_last_message_of_the_assistants_is_continued(shared, callers):
    begun = PLAIN | {"messages": [*HELLO, {"role": "assistant", "content": "It is"}]}
    ours = await callers.anthropic(shared.router).messages.create(**begun)
    begun["extra_body"] = {"temperature": 0, "continue_final_message": True}
    theirs = await callers.sdk(shared.router).chat.completions.create(**begun)
    assert ours.content[0].text == theirs.choices[0].message.content


async def test_each_way_to_end_has_its_reason(agent, callers):
    async def ending(**fields):
        message = await callers.anthropic(agent.router).messages.create(**ASK | fields)
        return message.stop_reason, message.stop_sequence, message.content[-1]

    reason, stop, last = await ending(stop_sequences=["never", "<up>"])
    assert (reason, stop, last.text) == ("stop_sequence", "<up>", "Let me look ")
    assert (await ending(tools=[]))[:2] == ("end_turn", None)
    reason, _, last = await ending(max_tokens=70)
    assert (reason, last.name, last.input) == ("max_tokens", "weather", {})
    assert (await ending(tool_choice={"type": "any", "disable_parallel_tool_use": True}))[2].name == "weather"
    full = [{"role": "user", "content": " a" * 8150}]
    assert (await ending(messages=full, tools=[]))[0] == "model_context_window_exceeded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "kind", "cause"),
    [
        ({"messages": [{"role": "user", "content": " a" * 9000}]}, 400, "invalid_request_error", "prompt is too long"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "s"}}, 400, "invalid_request_error", "hosted"),
        ({"messages": [{"role": "user", "content": [{"type": "smell"}]}]}, 400, "invalid_request_error", "'smell'"),
        ({"messages": []}, 400, "invalid_request_error", "`messages` is empty"),
        ({"model": "other"}, 404, "not_found_error", "serves smol"),
    ],
)
async def test_errors_are_anthropics(shared, callers, fields, status, kind, cause, stream):
    with pytest.raises(anthropic.APIStatusError) as caught:
        await callers.anthropic(shared.router).messages.create(**PLAIN | fields, stream=stream)
    body = caught.value.body
    assert (caught.value.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert cause in body["error"]["message"]


async def test_only_a_known_key_is_let_in(shared, callers):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        await callers.anthropic(shared.router, api_key="wrong").messages.create(**PLAIN)
    await callers.anthropic(shared.router, api_key=None, auth_token=KEY).messages.create(**PLAIN)


async def test_a_failure_in_mid_stream_raises(shared, callers):
    slow = PLAIN | {"max_tokens": 8000, "extra_body": {"timeout_s": 1.5}}
    sdk = callers.anthropic(shared.router)
    with pytest.raises(anthropic.APIStatusError, match="timeout_error"):
        _ = [event async for event in await sdk.messages.create(**slow, stream=True)]


async def test_a_stream_goes_on_from_any_event_after_its_worker_and_its_router_die(fleet, callers):
    first, second, worker = await asyncio.gather(
        fleet.router(), fleet.router(), fleet.worker(*SAYING, "--sim-step-ms", 30)
    )

    async def after(events, router=second, key="k"):
        last = {"Last-Event-ID": events[-1].id} if events else {}
        return await callers.post(router, ASK | {"stream": True}, {"Idempotency-Key": key, **last}, **ROUTE)

    before = await (await after([], first)).events(12)
    first.kill(), worker.kill()
    await fleet.worker(*SAYING)
    events = before + await (await after(before)).events()
    assert [int(event.id) for event in events] == [*range(len(events))] and events[-1].name == "message_stop"
    for cut in (*range(0, len(events), 9), len(events) - 1):
        assert await (await after(events[:cut])).events() == events[cut:]
    assert await (await after(before, key="unknown")).head() == 404
    assert_whole(await callers.anthropic(second).messages.create(**ASK, extra_headers={"Idempotency-Key": "k"}))
