"""Every route, as the OpenAI SDK sees it."""

import openai
import pytest
from pydantic import BaseModel

from tests.harness import greedy_tokens
from tests.http.callers import HELLO, PROMPT, greedy, greedy_text, read_text, start, texts
from tests.http.inspected import look_inside

CHAT = {"model": "smol", "messages": HELLO, "max_tokens": 12, "temperature": 0}


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


async def test_models_are_listed_and_retrieved(sdk):
    [model] = (await sdk.models.list()).data
    assert (model.id, model.object, model.max_model_len) == ("smol", "model", 8192)
    assert await sdk.models.retrieve("smol") == model


async def test_a_whole_completion(sdk, tokenizer):
    answer = await sdk.completions.create(**greedy(20))
    openai.types.Completion.model_validate(answer.to_dict())
    [choice] = answer.choices
    assert (choice.text, choice.finish_reason) == (greedy_text(tokenizer, 20), "length")
    assert (answer.model, answer._request_id, counts(answer.usage)) == ("smol", answer.id, (3, 20, 23))


async def test_a_streamed_completion(sdk, tokenizer):
    stream = await sdk.completions.create(**greedy(50, "Once upon"), stream=True)
    assert await read_text(stream) == greedy_text(tokenizer, 50, tokenizer.encode("Once upon").ids)


async def test_a_chat_is_the_same_streamed_and_whole(sdk):
    whole = await sdk.chat.completions.create(**CHAT)
    chunks = [chunk async for chunk in await sdk.chat.completions.create(**CHAT, stream=True)]
    for each in (whole, *chunks):
        type(each).model_validate(each.to_dict())
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content != ""
    assert [choice.delta.role for choice in choices] == ["assistant", *[None] * (len(chunks) - 1)]
    assert [choice.finish_reason for choice in choices] == [*[None] * (len(chunks) - 1), "length"]
    assert len({chunk.id for chunk in chunks}) == 1
    assert not any(chunk.usage for chunk in chunks)


async def test_usage_comes_in_one_last_chunk_when_asked_for(sdk):
    stream = await sdk.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True})
    *others, last = [chunk async for chunk in stream]
    assert all(chunk.choices and not chunk.usage for chunk in others)
    assert last.choices == []
    assert last.usage == (await sdk.chat.completions.create(**CHAT)).usage


async def test_seeded_choices_differ_from_each_other_and_not_from_call_to_call(sdk):
    call = CHAT | {"n": 3, "temperature": 1, "seed": 7, "max_tokens": 30}
    whole = await sdk.chat.completions.create(**call)
    async with sdk.chat.completions.stream(**call) as stream:
        streamed = await stream.until_done()
    answers = [choice.message.content for choice in whole.choices]
    assert len(set(answers)) == 3
    assert [choice.message.content for choice in streamed.current_completion_snapshot.choices] == answers
    assert counts(whole.usage)[:2] == ((await sdk.chat.completions.create(**CHAT)).usage.prompt_tokens, 90)


@pytest.mark.parametrize("prompts", [["Once upon", "a time, far away"], [[300, 301], [400, 401, 402]]])
async def test_each_prompt_gets_its_choices_in_order(shared, sdk, callers, tokenizer, prompts):
    ids = [tokenizer.encode(each).ids if isinstance(each, str) else each for each in prompts]
    wanted = [greedy_text(tokenizer, 10, each) for each in ids for _ in range(2)]
    answer = await sdk.completions.create(**greedy(10, prompts), n=2)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(wanted))
    assert counts(answer.usage)[:2] == (sum(map(len, ids)), 40)
    streamed = await callers.post(shared.router, greedy(10, prompts, n=2, stream=True))
    assert texts(await streamed.events()) == wanted


async def test_a_completion_has_sixteen_tokens_by_default(sdk):
    assert (await sdk.completions.create(model="smol", prompt=PROMPT)).usage.completion_tokens == 16


async def test_stop_may_be_one_string(sdk, tokenizer):
    text = greedy_text(tokenizer, 20)
    stop = text[30:42]
    [choice] = (await sdk.completions.create(**greedy(20), stop=stop)).choices
    assert (choice.text, choice.finish_reason) == (text[:30], "stop")


async def test_extra_fields_reach_the_engine(sdk):
    tokens = greedy_tokens(PROMPT, 20)
    extra = {"stop_token_ids": [tokens[2], tokens[9]], "min_tokens": 5, "min_p": 0.1, "repetition_penalty": 1.1}
    assert (await sdk.completions.create(**greedy(20), extra_body=extra)).usage.completion_tokens == 10


async def test_what_clients_commonly_send_is_understood(sdk):
    plain = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    fancy = [
        {"role": "user", "name": "ann", "content": [{"type": "text", "text": "Hello"}]},
        {"role": "assistant", "content": "Hi", "refusal": None, "tool_calls": [], "annotations": [], "audio": None},
        *HELLO,
    ]
    nulls = dict.fromkeys(["max_tokens", "n", "seed", "stop", "stream", "stream_options", "top_p", "logit_bias"])
    harmless = {"user": "ann", "store": False, "metadata": {"a": "b"}, "service_tier": "auto", "top_k": -1}
    neutral = {"logprobs": False, "tools": [], "tool_choice": "none", "modalities": ["text"]}
    extra = nulls | harmless | neutral | {"response_format": {"type": "text"}, "nvext": {"ignore_eos": True}}
    answer = await sdk.chat.completions.create(
        model="smol", messages=fancy, max_completion_tokens=12, temperature=0, extra_body=extra
    )
    assert answer.choices == (await sdk.chat.completions.create(**CHAT | {"messages": plain})).choices


async def test_a_connection_is_reused_and_has_no_nagle_delay(shared, callers, tokenizer):
    connection = await callers.connect(shared.router)
    for _ in range(2):
        connection.send(greedy(5, stream=True))
        events = await connection.events()
        assert (texts(events), events[-1].data) == ([greedy_text(tokenizer, 5)], "[DONE]")
        assert connection.headers["content-type"] == "text/event-stream"
    assert set((await look_inside(shared.router))["no_delay"]) == {True}


async def test_a_proxy_that_speaks_http_1_0_gets_no_chunks(shared, callers):
    connection = await callers.post(shared.router, greedy(5, stream=True), line="POST /v1/completions HTTP/1.0")
    assert await connection.head() == 200
    *events, last, rest = (await connection.reader.read()).split(b"\n\n")
    assert {event[:7] for event in events} == {b"data: {"}
    assert (last, rest) == (b"data: [DONE]", b"")


async def test_the_real_model_keeps_to_a_response_format(fleet, callers):
    class Verdict(BaseModel):
        is_blue: bool
        is_green: bool

    router, _ = await start(fleet, worker=("--engine", "transformers"))
    messages = [{"role": "user", "content": "What colour is the sky? Answer in JSON."}]
    answer = await callers.sdk(router).chat.completions.parse(
        model="smol", messages=messages, response_format=Verdict, temperature=0, max_tokens=60
    )
    assert isinstance(answer.choices[0].message.parsed, Verdict)
    assert answer.choices[0].finish_reason == "stop"
