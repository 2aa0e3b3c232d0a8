"""Thoughts, calls and logprobs are the same however their answer moves, through every door."""

import asyncio
import json
import signal

import pytest

from segue_schemas.parts import calls_in
from segue_worker.engines.sim import scores_after
from tests.answers.samples import BOTH, CONTENT, SAYING, SCRIPT, THOUGHT, TOOLS
from tests.fleet.load import MOVES
from tests.fleet.test_later_releases import store, stored
from tests.fleet.test_long_answers import roomy  # noqa: F401
from tests.harness import greedy_tokens, metric, until, until_metric
from tests.http.callers import HELLO

ASK = {"model": "smol", "messages": HELLO, "tools": TOOLS}
CHAT = {"line": "POST /v1/chat/completions HTTP/1.1"}


def assert_whole(message):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert (message.reasoning_content, message.reasoning, message.content, calls) == (THOUGHT, THOUGHT, CONTENT, BOTH)
    assert len({call.id for call in message.tool_calls}) == 2


@pytest.mark.parametrize("move", MOVES)
async def test_an_answer_moves_inside_a_call(fleet, publisher, client, callers, tokenizer, move):
    router, first = await asyncio.gather(fleet.router(), fleet.worker(*SAYING, "--sim-step-ms", 40))
    await fleet.worker(*SAYING, "--sim-step-ms", 1, "--role", "decode")
    sdk, scored = callers.sdk(router), ASK | {"logprobs": True, "top_logprobs": 2}

    async def streamed():
        async with sdk.chat.completions.stream(**scored) as stream:
            return await stream.get_final_completion()

    others = asyncio.gather(sdk.chat.completions.create(**scored), streamed(), client.generate(**scored))
    await until_metric(first, "segue_num_requests_running", 3)
    heard = await publisher.generate(**ASK)
    await until(lambda: "city" in heard.parts.get(("tool_call", 0), ""))
    first.signal(MOVES[move])
    await fleet.worker(*SAYING, "--sim-step-ms", 1)
    whole, gathered, answer = await others
    calm = await client.generate(**scored)

    for completion in (whole, gathered):
        assert_whole(completion.choices[0].message)
        assert completion.choices[0].finish_reason == "tool_calls"
        assert [each.logprob for each in completion.choices[0].logprobs.content] == [e.logprob for e in calm.logprobs]
    assert (answer.migrations, answer.logprobs, answer.usage) == (1, calm.logprobs, calm.usage)
    assert (answer.text, answer.reasoning, answer.content) == (SCRIPT, THOUGHT, CONTENT)
    assert [(call.name, json.loads(call.arguments)) for call in answer.tool_calls] == BOTH
    assert (
        calls_in([part async for frame in client.attach(answer.id) for part in frame.parts or ()]) == answer.tool_calls
    )
    thought_tokens = len(tokenizer.encode(SCRIPT[: SCRIPT.index("</think>") + 8]))
    assert 0 <= thought_tokens - whole.usage.completion_tokens_details.reasoning_tokens <= 2
    await heard.end()
    assert (heard.text, heard.last["migrations"], heard.last["finish_reason"]) == (SCRIPT, 1, "tool_calls")
    assert [*heard.parts.values()][-2:] == [call.arguments for call in calm.tool_calls]


async def test_a_stream_goes_on_through_another_router_from_any_event(fleet, callers):
    first, second, _ = await asyncio.gather(fleet.router(), fleet.router(), fleet.worker(*SAYING, "--sim-step-ms", 10))
    key, body = {"Idempotency-Key": "k"}, ASK | {"stream": True, "logprobs": True}

    async def after(events, router=second):
        last = {"Last-Event-ID": events[-1].id} if events else {}
        return await callers.post(router, body, key | last, **CHAT)

    def said(events):
        return [(event.id, event.data["choices"]) for event in events if event.data != "[DONE]"]

    call, before = await after([], first), []
    while "tool_calls" not in str(said(before[-1:])):
        before += await call.events(1)
    first.kill()
    events = before + await (await after(before)).events()
    assert said(events) == said(await (await after([])).events())
    for cut in range(1, len(events) - 1, 7):
        assert said(await (await after(events[:cut])).events()) == said(events[cut:])
    deltas = [call for _, [choice] in said(events) for call in choice["delta"].get("tool_calls", ())]
    assert json.loads("".join(each["function"]["arguments"] for each in deltas if each["index"] == 0)) == BOTH[0][1]
    assert [each["function"]["name"] for each in deltas if "id" in each] == ["weather", "now"]


async def test_a_call_that_is_cut_short_ends_with_length_and_can_be_sent_back(fleet, callers, tokenizer):
    router, _ = await asyncio.gather(fleet.router(), fleet.worker(*SAYING, "--sim-step-ms", 2))
    sdk, most = callers.sdk(router), len(tokenizer.encode(SCRIPT[: SCRIPT.index("Paulo")]))
    [cut] = (await sdk.chat.completions.create(**ASK, max_tokens=most)).choices
    [call] = cut.message.tool_calls
    assert cut.finish_reason == "length" and call.function.arguments.startswith('{"city": "S')
    messages = [*HELLO, cut.message, {"role": "tool", "tool_call_id": call.id, "content": "That is no JSON"}]
    assert_whole((await sdk.chat.completions.create(**ASK | {"messages": messages})).choices[0].message)
    async with sdk.chat.completions.stream(**ASK) as stream:
        assert_whole((await stream.get_final_completion()).choices[0].message)
    [one] = (await sdk.chat.completions.create(**ASK, parallel_tool_calls=False)).choices
    assert (len(one.message.tool_calls), one.finish_reason) == (1, "tool_calls")


@pytest.mark.usefixtures("roomy")
async def test_30000_tokens_with_20_alternatives_each_move_and_replay(fleet, client):
    _, first = await asyncio.gather(fleet.router(), fleet.worker("--sim-step-ms", 0))
    logprobs = []

    async def move(owner, how, step_ms):
        owner.signal(signal.SIGSTOP)  # It is not to run far ahead while its successor starts.
        successor = await fleet.worker("--sim-step-ms", step_ms)
        owner.signal(how), owner.signal(signal.SIGCONT)
        await until(lambda: metric(successor, "segue_generation_tokens_total"))
        return successor

    async for frame in client.stream([300], id="r", temperature=0, logprobs=20, ignore_eos=True):
        before = len(logprobs)
        logprobs += frame.logprobs or ()
        if before < 3_000 <= len(logprobs):
            first = await move(first, signal.SIGTERM, 0)
        if before < 30_000 <= len(logprobs):
            await move(first, signal.SIGKILL, 20)
            await client.cancel("r")
    tokens = greedy_tokens([300], len(logprobs))
    assert (frame.migrations, frame.usage.completion_tokens) == (2, len(tokens))
    assert len(tokens) > 30_000 and [each.id for each in logprobs] == tokens
    for previous, each in list(zip([300, *tokens], logprobs, strict=False))[::97]:
        assert (each.logprob, [(top.id, top.logprob) for top in each.top]) == scores_after(previous, each.id, 20)
    assert [each async for frame in client.attach("r") for each in frame.logprobs or ()] == logprobs
    assert not [each.name for each in fleet.processes if "ERROR" in each.log.read_text()]


@pytest.mark.usefixtures("roomy")
@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_an_echo_moves(fleet, publisher, move):
    first, prompt = await fleet.worker("--sim-step-ms", 200), list(range(300, 3300))
    request = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 300, "temperature": 0}
    heard = await (await publisher.enqueue(**request)).reach(1)
    first.signal(MOVES[move])
    await fleet.worker("--sim-step-ms", 0)
    calm = await (await publisher.enqueue(**request)).end()
    assert (await heard.end()).tokens == calm.tokens == prompt + greedy_tokens(prompt, 300)
    assert (heard.logprobs, heard.text, heard.last["migrations"]) == (calm.logprobs, calm.text, 1)


async def test_a_thought_ends_at_its_budget_with_the_same_tokens_if_it_moves_before_or_after(fleet, publisher):
    slow = (*SAYING, "--sim-step-ms", 40, "--sim-cache-tokens", 4096)
    first = await fleet.worker(*slow)
    after = await (await publisher.enqueue(**ASK, thinking_token_budget=5)).reach(12)
    before = await (await publisher.enqueue(**ASK, thinking_token_budget=16)).reach(1)
    first.kill()
    second = await fleet.worker(*SAYING, "--sim-step-ms", 0, "--sim-cache-tokens", 4096)
    for moved, budget in (after, 5), (before, 16):
        await moved.end()
        calm = await (await publisher.enqueue(**ASK, thinking_token_budget=budget)).end()
        assert (moved.tokens, moved.parts, moved.last["migrations"]) == (calm.tokens, calm.parts, 1)
        thought, content, *calls = calm.parts.values()
        assert THOUGHT.startswith(thought) and 0 < len(thought) < len(THOUGHT)
        assert (content, list(map(json.loads, calls))) == (CONTENT, [arguments for _, arguments in BOTH])
        assert calm.last["cached_tokens"] > 0
    await until_metric(second, "segue_kv_cache_usage_perc", 0)


async def test_an_answer_in_a_format_that_a_worker_lacks_is_left_to_others(fleet, publisher):
    """The claim is changed as if a later release, with one format more, had begun the answer."""
    first = await fleet.worker(*SAYING, "--sim-step-ms", 40, "--drain-timeout", 0)
    heard = await (await publisher.enqueue(id="r", **ASK)).reach(3)
    first.signal(signal.SIGTERM)
    await first.exited()
    claim = await stored(publisher, "claims", "claim.r")
    later = claim["output"] | {"splitter": claim["output"]["splitter"].replace(b"hermes", b"future")}
    await store(publisher, "claim.r", claim | {"output": later})
    await fleet.worker(*SAYING, "--sim-step-ms", 0)
    assert (await (await publisher.enqueue(**ASK)).end()).text == SCRIPT
    assert (heard.last, (await stored(publisher, "claims", "claim.r"))["epoch"]) == (None, claim["epoch"])
    await store(publisher, "claim.r", claim)
    assert (await heard.end()).text == SCRIPT
