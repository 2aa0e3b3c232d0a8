"""Errors, limits and API keys."""

import gzip
import json

import openai
import pytest

from segue_worker.engines.sim import FAULT_REQUEST
from tests.http.callers import ENDLESS, HELLO, KEY, OTHER_KEY, greedy, greedy_text, texts

TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [TOOL, TOOL]}, "tools"),
        ({"tools": [{"type": "funtion"}]}, "tools[0].type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"5": 101}}, "logit_bias[...]"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"echo": True}, "echo"),
        ({"best_of": 2}, "best_of"),
        ({"max_tokens": 8.5}, "max_tokens"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"structured_outputs": {"grammar": "start: /a/"}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"prompt": "Hello"}, "prompt"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "4"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "hologram"}]}]}, "messages[0].content[0].type"),
        ({"temperature": 3}, "temperature"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop": "x" * 1025}, "stop"),
        ({"priority": 1, "nvext": {"agent_hints": {"priority": 2}}}, "priority"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
    ],
)
async def test_a_bad_or_unsupported_field_is_refused_by_name(sdk, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        await sdk.chat.completions.create(model="smol", messages=HELLO, max_tokens=1, extra_body=fields)
    error = caught.value
    assert (error.type, error.code, error.param) == ("invalid_request_error", "invalid_request", param)


async def test_the_limits_themselves_are_allowed(sdk):
    stops = [f"{index:x>1024}" for index in range(64)]
    assert len((await sdk.completions.create(**greedy(1), n=128, stop=stops)).choices) == 128


async def test_the_limit_on_choices_counts_every_prompt(sdk):
    with pytest.raises(openai.BadRequestError, match="at most 128"):
        await sdk.completions.create(**greedy(1, ["a", "b"]), n=65)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_workers_refusal_is_a_400_that_gives_both_lengths(sdk, stream):
    with pytest.raises(openai.BadRequestError, match=r"9000 tokens.*holds 8192"):
        await sdk.completions.create(**greedy(5, " a" * 9000), stream=stream)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 100_000])
async def test_a_body_that_is_no_request_is_a_400(shared, callers, body):
    assert await (await callers.post(shared.router, body)).error() == (400, "invalid_request")


@pytest.mark.parametrize("kind", ["json_schema", "json_object", "text"])
async def test_deep_nesting_is_a_400_at_any_depth(shared, callers, kind):
    connection = await callers.connect(shared.router)
    body = json.dumps(greedy(1, response_format={"type": kind, "json_schema": {"schema": "here"}}))
    for depth in (65, *range(940, 1000), 100_000):  # Python's own limit lies in the middle range.
        connection.send(body.replace('"here"', '{"a":' * depth + "1" + "}" * depth).encode())
        assert await connection.head() == 400, depth
        assert "nested" in (await connection.json())["error"]["message"]


async def test_a_large_body_is_refused_before_it_is_sent(shared, callers):
    connection = await callers.post(shared.router, b"", {"Content-Length": (32 << 20) + 1})
    assert await connection.error() == (413, "too_large")


async def test_a_body_that_inflates_past_the_limit_is_refused(shared, callers):
    body = gzip.compress(json.dumps(greedy(1, user="x" * (33 << 20))).encode())
    assert await (await callers.post(shared.router, body, {"Content-Encoding": "gzip"})).error() == (413, "too_large")


async def test_an_unknown_model_is_a_404(sdk):
    for call in (sdk.completions.create(**greedy(1, model="org/other")), sdk.models.retrieve("org/other")):
        with pytest.raises(openai.NotFoundError, match=r"org/other.*serves smol") as caught:
            await call
        assert caught.value.code == "model_not_found"


async def test_other_routes_and_methods_get_openai_errors(shared, callers):
    for line, wanted in (
        ("POST /v1/moderations HTTP/1.1", (404, "not_found")),
        ("GET /v1/completions HTTP/1.1", (405, "method_not_allowed")),
    ):
        assert await (await callers.post(shared.router, b"", line=line)).error() == wanted


async def test_only_a_known_key_is_let_in(shared, callers):
    for key in (KEY, OTHER_KEY):
        assert (await callers.sdk(shared.router, api_key=key).models.list()).data
    for key in (KEY[:-1], KEY + "x"):
        with pytest.raises(openai.AuthenticationError):
            await callers.sdk(shared.router, api_key=key).models.list()
    for header in (None, "Bearer ", f"Basic {KEY}", "Bearer é"):
        connection = await callers.post(shared.router, greedy(1), {"Authorization": header})
        assert await connection.error() == (401, "invalid_api_key")
    assert [(await shared.router.get(path))[0] for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3


async def test_a_failure_in_mid_stream_is_an_error_event(shared, sdk, callers, tokenizer):
    call = greedy(20, [FAULT_REQUEST, 300], stream=True)
    *events, last = await (await callers.post(shared.router, call)).events()
    assert greedy_text(tokenizer, 3, call["prompt"]).startswith(*texts(events))
    assert (last.name, last.data["error"]["code"]) == ("error", "engine_error")
    stream = await sdk.completions.create(**call)
    with pytest.raises(openai.APIError, match="simulated request error"):
        _ = [chunk async for chunk in stream]


async def test_a_failure_in_a_whole_answer_is_a_500(sdk):
    with pytest.raises(openai.InternalServerError) as caught:
        await sdk.completions.create(**greedy(20, [FAULT_REQUEST, 300]))
    assert (caught.value.status_code, caught.value.type, caught.value.code) == (500, "server_error", "engine_error")


async def test_a_deadline_is_a_504_that_the_sdk_does_not_retry(shared, callers):
    with pytest.raises(openai.InternalServerError) as caught:
        sdk = callers.sdk(shared.router, max_retries=2)
        await sdk.completions.create(**greedy(ENDLESS), extra_body={"timeout_s": 0.2})
    assert (caught.value.status_code, caught.value.code) == (504, "deadline_exceeded")
    assert caught.value.request.headers["X-Stainless-Retry-Count"] == "0"
