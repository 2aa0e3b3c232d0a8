"""Bodies as clients really send them, and what vLLM's callers expect."""

import json

import openai
import pytest

from tests.answers.samples import TOOLS
from tests.harness import greedy_tokens
from tests.http.callers import HELLO, PROMPT, greedy, greedy_text

CHAT = {"line": "POST /v1/chat/completions HTTP/1.1"}
GREEDY = {"model": "smol", "messages": HELLO, "max_tokens": 8, "temperature": 0}


@pytest.fixture
def post(shared, callers):
    async def post(path, body):
        connection = await callers.post(shared.router, body, line=f"POST {path} HTTP/1.1")
        return await connection.json(), connection

    return post


@pytest.mark.parametrize(
    ("fields", "ignored"),
    [
        ({"max_tokens": 8.0}, None),
        ({"max_tokens": "8", "stream": "false", "n": 1.0}, None),
        ({"temperature": 0.0, "top_p": 0, "logprobs": False, "logit_bias": {}, "tools": [], "stop": None}, None),
        ({"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False}, None),
        ({"verbosity": "low", "prompt_cache_options": {"a": 1}}, "verbosity, prompt_cache_options"),
        ({"id": "mine", "x\r\nSet-Cookie: é": 1}, "id, x__Set-Cookie___"),
        ({"stream_options": {"include_obfuscation": False}}, "stream_options.include_obfuscation"),
        ({"response_format": {"type": "text", "extra": 1}}, "response_format.extra"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello", "cache_control": {}}]}]},
            "messages[].content[].cache_control",
        ),
    ],
)
async def test_an_ordinary_body_gives_what_a_clean_one_does_and_names_what_was_ignored(post, fields, ignored):
    clean, _ = await post("/v1/chat/completions", GREEDY)
    answer, connection = await post("/v1/chat/completions", GREEDY | fields)
    assert (answer["choices"], answer["usage"]) == (clean["choices"], clean["usage"])
    assert connection.headers.get("segue-ignored-fields") == ignored


@pytest.mark.parametrize(
    ("path", "body", "fields"),
    [
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 1}, {"logprobs": True, "reasoning_effort": "none"}),
        ("/v1/messages", GREEDY, {"continue_final_message": True, "parallel_tool_calls": False, "stop": ["a"]}),
    ],
)
async def test_a_field_of_chat_that_another_api_spells_differently_is_named(post, path, body, fields):
    _, connection = await post(path, body | fields)
    assert (connection.status, connection.headers.get("segue-ignored-fields")) == (200, ", ".join(fields))


async def test_a_background_response_names_its_pool(post):
    _, connection = await post("/v1/responses", {"input": "Hello", "max_output_tokens": 1, "background": True})
    assert connection.headers.get("segue-pool") == "smol"


async def test_a_body_with_a_bom_is_understood(post, tokenizer):
    answer, _ = await post("/v1/completions", ("\ufeff" + json.dumps(greedy(3), indent=1) + "\r\n").encode())
    assert answer["choices"][0]["text"] == greedy_text(tokenizer, 3)


async def test_the_sdks_own_message_can_be_sent_back(sdk):
    message = (await sdk.chat.completions.create(**GREEDY)).choices[0].message
    sent = {**message.model_dump(), "parsed": {"a": 1}, "reasoning_content": "Hm"}
    plain = {"role": "assistant", "content": message.content}
    answers = [await sdk.chat.completions.create(**GREEDY | {"messages": [*HELLO, m, *HELLO]}) for m in (sent, plain)]
    assert answers[0].choices == answers[1].choices


async def test_half_an_emoji_is_named(post):
    answer, _ = await post("/v1/completions", rb'{"prompt": "\\ud83c \ud83c\udf89 fine \ud83c"}')
    assert r"\ud83c at byte 38 is a lone surrogate" in answer["error"]["message"]


@pytest.mark.parametrize("fields", [{"prompt": " a" * 9000}, {"prompt": [5] * 9000}, greedy(8190)], ids=len)
async def test_an_overflow_is_one_that_clients_recognise(sdk, fields):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192 tokens") as caught:
        await sdk.completions.create(**{"model": "smol"} | fields)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", [*fields][-2:][0])


async def test_an_answer_can_keep_its_stop_string_and_its_special_tokens(sdk, tokenizer):
    async def text(**fields):
        return (await sdk.completions.create(**greedy(4), extra_body=fields)).choices[0].text

    stop = tokenizer.decode(greedy_tokens(PROMPT, 3)[2:])
    assert await text(stop=stop) == greedy_text(tokenizer, 2)
    assert await text(stop=stop, include_stop_str_in_output=True) == greedy_text(tokenizer, 3)
    assert await text(logit_bias={"1": 100}) == ""
    assert await text(logit_bias={"1": 100}, skip_special_tokens=False) == "<|im_start|>" * 4


async def test_tokenize_and_detokenize_agree_with_what_is_generated_from(post, tokenizer):
    text = "größer 🔥<|im_end|>"
    answer, _ = await post("/tokenize", {"model": "smol", "prompt": text, "return_token_strs": True})
    encoded = tokenizer.encode(text)
    assert answer == {"count": len(encoded), "max_model_len": 8192, "tokens": encoded.ids, "token_strs": encoded.tokens}
    assert (await post("/detokenize", {"tokens": encoded.ids}))[0] == {"prompt": text}
    chat = {"messages": HELLO, "tools": TOOLS}
    counted, used = (await post("/tokenize", chat))[0], (await post("/v1/chat/completions", GREEDY | chat))[0]
    assert counted["count"] == used["usage"]["prompt_tokens"] > 100
    assert (await post("/tokenize", {"prompt": " a" * 9000}))[0]["count"] == 9000
    assert (await post("/tokenize", {"prompt": ""}))[0]["count"] == 0
    assert (await post("/detokenize", {"tokens": [1 << 20]}))[0]["error"]["param"] == "tokens"


async def test_health_needs_no_key(shared):
    assert (await shared.router.get("/health"))[0] == 200


async def test_only_an_allowed_origin_passes_a_preflight_and_needs_no_key_for_it(shared, fleet, callers):
    router = await fleet.router("--cors-origin", "https://app.example/", "--api-key", "k", "--declare-model", "smol")

    async def call(router, method, origin):
        headers = {"Origin": origin, "Authorization": None, "Access-Control-Request-Headers": "authorization,x-a"}
        connection = await callers.post(router, b"", headers, line=f"{method} /v1/chat/completions HTTP/1.1")
        names = ("access-control-allow-origin", "access-control-allow-headers")
        return await connection.head(), *map(connection.headers.get, names)

    assert await call(router, "OPTIONS", "https://app.example") == (204, "https://app.example", "authorization,x-a")
    assert await call(router, "POST", "https://app.example") == (401, "https://app.example", None)
    assert await call(router, "OPTIONS", "https://other.example") == (401, None, None)
    assert await call(shared.router, "OPTIONS", "https://app.example") == (401, None, None)
