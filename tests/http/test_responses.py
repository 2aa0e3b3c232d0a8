"""The Responses API, through OpenAI's SDK."""

import asyncio
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.answers.samples import BOTH, CONTENT, SAYING, THOUGHT, TOOLS
from tests.harness import metric, until
from tests.http.callers import ENDLESS, HELLO, OTHER_KEY

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ASK = {"model": "smol", "input": "Hello", "tools": FUNCTIONS}
PLAIN = {"model": "smol", "input": "Hello", "max_output_tokens": 8, "temperature": 0}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def assert_whole(response):
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == (THOUGHT, CONTENT)
    assert ([(call.name, json.loads(call.arguments)) for call in calls], response.status) == (BOTH, "completed")
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


async def events_of(stream):
    return [event.to_dict() async for event in await stream]


async def until_ended(sdk, response):
    async def ended():
        found = await sdk.responses.retrieve(response.id)
        return found.status not in ("queued", "in_progress") and found

    return await until(ended)


async def test_a_response_is_the_same_whole_streamed_and_retrieved(agent, callers):
    sdk = callers.sdk(agent.router)
    assert_whole(whole := await sdk.responses.create(**ASK, metadata={"a": "b"}, instructions="Be brief"))
    Response.model_validate(whole.to_dict())
    assert await sdk.responses.retrieve(whole.id) == whole
    assert (whole.metadata, whole.instructions, whole.tools[0].name) == ({"a": "b"}, "Be brief", "weather")
    async with sdk.responses.stream(**ASK) as stream:
        assert_whole(await stream.get_final_response())

    events = await events_of(sdk.responses.create(**ASK, stream=True, top_logprobs=1))
    assert [EVENT.validate_python(event).sequence_number for event in events] == [*range(len(events))]
    for kind, text in (("reasoning_text", THOUGHT), ("output_text", CONTENT)):
        assert "".join(each["delta"] for each in events if each["type"] == f"response.{kind}.delta") == text
    assert events[-1]["response"]["output"][1]["content"][0]["logprobs"]
    assert await events_of(sdk.responses.retrieve(events[0]["response"]["id"], stream=True)) == events


async def test_a_conversation_is_the_prompt_that_the_same_chat_is_however_it_is_given(sdk):
    first = await sdk.responses.create(**PLAIN, instructions="Left behind")
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    call = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"city": "Oslo"}'}
    more = [call, {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "Rain"}]}]
    ask = PLAIN | {"instructions": "Be brief", "tools": FUNCTIONS}
    answers = [
        await sdk.responses.create(**ask | {"input": more, "previous_response_id": first.id}),
        await sdk.responses.create(**ask | {"input": [*HELLO, *first.output, *more]}),
        await sdk.responses.create(**ask | {"input": [*HELLO, {"id": first.output[0].id}, *more]}),
    ]
    past = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": call["arguments"]}}
    chat = [
        {"role": "system", "content": "Be brief"},
        *HELLO,
        {"role": "assistant", "content": first.output_text, "tool_calls": [past]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    ]

    async def chatted(messages):
        answer = await sdk.chat.completions.create(
            model="smol", messages=messages, tools=TOOLS, max_tokens=8, temperature=0
        )
        return answer.choices[0].message.content

    assert {each.output_text for each in answers} == {await chatted(chat)}
    await sdk.responses.delete(first.id)
    third = await sdk.responses.create(**ask, previous_response_id=answers[0].id)
    assert third.output_text == await chatted([*chat, {"role": "assistant", "content": answers[0].output_text}, *HELLO])


async def test_structured_output_is_parsed(fleet, callers):
    class Place(pydantic.BaseModel):
        city: str

    router, _ = await asyncio.gather(fleet.router(), fleet.worker("--sim-say", '{"city": "Oslo"}'))
    parsed = await callers.sdk(router).responses.parse(model="smol", input="Where?", text_format=Place)
    assert (parsed.output_parsed, parsed.text.format.name) == (Place(city="Oslo"), "Place")


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": [{"type": "funtion"}]}, "tools[0].type", "funtion"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice", "hosted"),
        ({"input": [{"role": "user", "content": [{"type": "hologram"}]}]}, "input[0].content[0].type", "hologram"),
        ({"input": [{"type": "function_call_output"}]}, "input[0]", "call_id"),
        ({"input": [{"type": "compaction"}]}, "input[0].type", "compaction"),
        ({"input": []}, "input", "required"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"previous_response_id": "resp_.>"}, "previous_response_id", "not stored"),
        ({"background": True, "store": False}, "background", "store"),
        ({"text": {"format": {"type": "json_schema", "name": "n", "schema": {}}}}, "response_format", "sim engine"),
        ({"input": " a" * 9000}, "messages", "maximum context length"),
    ],
)
async def test_what_cannot_be_served_is_refused_by_name(sdk, fields, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        await sdk.responses.create(**PLAIN, extra_body=fields)
    assert caught.value.param == param


async def test_only_its_own_key_finds_a_response_and_only_while_it_is_stored(shared, sdk, callers):
    stranger, kept = callers.sdk(shared.router, api_key=OTHER_KEY), await sdk.responses.create(**PLAIN)
    unstored, deleted = await sdk.responses.create(**PLAIN, store=False), await sdk.responses.create(**PLAIN)
    await sdk.responses.delete(deleted.id)
    for client, response in ((stranger, kept), (sdk, unstored), (sdk, deleted)):
        for call in (client.responses.retrieve, client.responses.cancel, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                await call(response.id)
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            await client.responses.create(**PLAIN, previous_response_id=response.id)
    assert await sdk.responses.retrieve(kept.id) == kept


async def test_a_background_response_is_cancelled_with_what_it_has(sdk):
    response = await sdk.responses.create(**PLAIN | {"max_output_tokens": ENDLESS}, background=True)
    assert (response.status, response.output) == ("queued", [])
    stream = await sdk.responses.retrieve(response.id, stream=True)
    seen = [await anext(stream) for _ in range(8)]
    assert (await sdk.responses.retrieve(response.id)).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        await sdk.responses.create(**PLAIN, previous_response_id=response.id)
    cancelled = await sdk.responses.cancel(response.id)
    *_, last = seen = seen + [event async for event in stream]
    said = "".join(event.delta for event in seen if event.type == "response.output_text.delta")
    assert (cancelled.status, cancelled.output_text, last.response) == ("cancelled", said, cancelled)
    assert await sdk.responses.cancel(response.id) == cancelled


async def test_a_background_response_that_fails_says_so(sdk):
    failed = await until_ended(sdk, await sdk.responses.create(**PLAIN | {"input": " a" * 9000}, background=True))
    assert (failed.status, failed.error.code) == ("failed", "context_length_exceeded")
    assert (await events_of(sdk.responses.retrieve(failed.id, stream=True)))[-1]["type"] == "response.failed"


async def test_a_retry_with_the_same_key_gets_the_same_response(sdk):
    sampled = PLAIN | {"temperature": 1, "extra_headers": {"Idempotency-Key": "k"}}
    assert await sdk.responses.create(**sampled) == await sdk.responses.create(**sampled)
    with pytest.raises(openai.ConflictError):
        await sdk.responses.create(**sampled | {"input": "Other"})


async def test_another_router_reads_on_with_the_same_numbers_after_router_and_worker_die(fleet, callers):
    first, second, worker = await asyncio.gather(
        fleet.router(), fleet.router(), fleet.worker(*SAYING, "--sim-step-ms", 30)
    )
    stream = await callers.sdk(first).responses.create(**ASK, background=True, stream=True)
    before = [(await anext(stream)).to_dict() for _ in range(15)]
    first.kill(), worker.kill()
    await stream.close()
    await fleet.worker(*SAYING)
    sdk, response_id = callers.sdk(second), before[0]["response"]["id"]
    events = before + await events_of(sdk.responses.retrieve(response_id, stream=True, starting_after=14))
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    for cut in (*range(1, len(events), 11), len(events)):
        assert await events_of(sdk.responses.retrieve(response_id, stream=True, starting_after=cut - 1)) == events[cut:]
    assert_whole(await sdk.responses.retrieve(response_id))


async def test_responses_that_nobody_reads_outlast_their_claims_and_their_router(fleet, publisher, callers):
    fleet.env["SEGUE_RETENTION"] = "4"
    first, second = await asyncio.gather(*(fleet.router("--declare-model", "smol") for _ in range(2)))
    long = PLAIN | {"max_output_tokens": 6000, "top_logprobs": 5}
    response = await callers.sdk(first).responses.create(**long, background=True)
    first.kill()
    worker = await fleet.worker("--sim-step-ms", 0)

    async def forgotten():
        return await metric(worker, "segue_generation_tokens_total") == 6000 and not await publisher.stored("claims")

    await until(forgotten)
    sdk = callers.sdk(second)
    kept = await sdk.responses.retrieve(response.id)
    assert (kept.usage.output_tokens, kept.output_text) == (6000, (await sdk.responses.create(**long)).output_text)
    route = f"GET /v1/responses/{response.id}?stream=true HTTP/1.1"
    events = await (await callers.post(second, b"", line=route)).events()
    assert "".join(event.data.get("delta", "") for event in events) == kept.output_text
    assert (await sdk.responses.create(**PLAIN, previous_response_id=response.id)).usage.input_tokens > 5000
