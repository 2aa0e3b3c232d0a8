"""SmolLM2 through the fleet: a moved request is the same request, and equals the library's own answer."""

import json
import signal

import jsonschema
import pytest

from tests.fleet.load import MOVES
from tests.harness import metric, until, until_metric

REAL = ("--engine", "transformers", "--dtype", "float32")
CHAT = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
TOKENS = 120
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "minLength": 450, "maxLength": 470}, "age": {"enum": [1, 2]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
REQUESTS = {
    "greedy": {"messages": CHAT, "temperature": 0, "max_tokens": TOKENS},
    "seed": {"messages": CHAT, "seed": 7, "top_p": 0.9, "max_tokens": TOKENS, "ignore_eos": True},
    "penalties": {"messages": CHAT, "temperature": 0, "max_tokens": TOKENS, "min_tokens": TOKENS}
    | {"frequency_penalty": 0.7, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    "characters": {"prompt": "你有点聪明🔥" * 4, "temperature": 0, "max_tokens": TOKENS, "ignore_eos": True},
    "schema": {"messages": CHAT, "temperature": 0, "max_tokens": 400}
    | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "call": {"messages": CHAT, "seed": 1, "max_tokens": 400, "tool_choice": "required", "logprobs": 2}
    | {"tools": [{"type": "function", "function": {"name": "save", "parameters": SCHEMA}}]},
}


@pytest.fixture(scope="module")
def library_tokens(model_folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    chat = AutoTokenizer.from_pretrained(model_folder).apply_chat_template
    inputs = chat(CHAT, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    return model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.timeout(480)
async def test_requests_that_are_drained_killed_and_frozen_equal_undisturbed_ones(fleet, publisher, library_tokens):
    workers = [fleet.launch("worker", *REAL, "--drain-timeout", 200) for _ in range(4)]
    for worker in workers:
        await worker.ready()
    # Frozen workers take nothing, so each can be brought in the moment that it is needed.
    for spare in workers[1:]:
        spare.signal(signal.SIGSTOP)

    async def alone():
        workers = await publisher.nc.jetstream().stream_info("segue_fleet", "segue.internal.fleet.worker.*")
        return len(workers.state.subjects) == 1

    await until(alone)
    moved = {name: await publisher.enqueue(**request) for name, request in REQUESTS.items()}
    for move, owner, successor in zip(MOVES.values(), workers, workers[1:], strict=False):
        for heard in moved.values():
            await heard.reach(len(heard.tokens) + 3)
        successor.signal(signal.SIGCONT)
        await successor.ready()
        owner.signal(move)
        await until_metric(successor, "segue_handoffs_total", len(moved))
        if move == signal.SIGTERM:
            assert await metric(successor, "segue_prefix_cache_hits_total") > 0
    calm = {name: await publisher.enqueue(**request) for name, request in REQUESTS.items()}
    for name in REQUESTS:
        await moved[name].end(300), await calm[name].end(300)
        assert (moved[name].tokens, moved[name].text) == (calm[name].tokens, calm[name].text), name
        assert (moved[name].last["usage"], moved[name].last["migrations"]) == (calm[name].last["usage"], 3)
    assert moved["greedy"].tokens == library_tokens
    jsonschema.validate(json.loads(moved["schema"].text), SCHEMA)
    arguments = moved["call"].parts["tool_call", 0]
    jsonschema.validate(json.loads(arguments), SCHEMA)
    assert (moved["call"].last["finish_reason"], arguments) == ("tool_calls", calm["call"].parts["tool_call", 0])
    assert moved["call"].logprobs == pytest.approx(calm["call"].logprobs, abs=1e-3)
    assert "\ufffd" not in moved["characters"].text[:-1]


async def test_disaggregated_text_is_the_same_and_the_decoder_does_no_prefill(fleet, publisher, library_tokens):
    fleet.env["SEGUE_REASONING_PARSER"] = "deepseek_r1"
    prefill, decode = (fleet.launch("worker", *REAL, "--role", role) for role in ("prefill", "decode"))
    await prefill.ready(), await decode.ready()
    heard = await (await publisher.enqueue(messages=CHAT, temperature=0, max_tokens=30)).end()
    assert heard.tokens == library_tokens[:30]
    assert await metric(prefill, "segue_prefill_tokens_total") == heard.last["usage"]["prompt_tokens"]
    assert await metric(decode, "segue_prefill_tokens_total") == 0
    assert await metric(decode, "segue_kv_transfers_total", result="ok") == 1
    for budget in (1, 5):  # The first is spent just as the answer moves.
        asked = {"messages": CHAT, "temperature": 0, "max_tokens": 12, "thinking_token_budget": budget}
        heard = await (await publisher.enqueue(**asked)).end()
        assert heard.tokens[:budget] == library_tokens[:budget]
        assert heard.text.startswith(next(iter(heard.parts.values())) + "</think>")
        assert heard.last["usage"]["reasoning_tokens"] == budget + 3  # The marker takes three.
    await until_metric(prefill, "segue_kv_cache_usage_perc", 0)
