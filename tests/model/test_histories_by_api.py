"""The routers' translation of each API drops and reorders nothing on a history's way to the prompt."""

import json
from itertools import pairwise

import pytest
from msgspec import to_builtins

from tests.answers.samples import TOOLS
from tests.model.histories import Conversation
from tests.model.test_real_histories import SEEDS, named, pytestmark
from tests.model.test_real_templates import ours
from tests.unit.test_doors import by_chat, by_messages, by_responses

__all__ = ["pytestmark"]


def through_chat(messages):
    return by_chat(messages=messages)


def through_responses(messages):
    items = []
    for message in messages:
        if thought := message.get("reasoning_content"):
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]})
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
        elif message["content"] is not None:
            items.append({"role": message["role"], "content": message["content"]})
        items += [
            {"type": "function_call", "call_id": each["id"], **each["function"]}
            for each in message.get("tool_calls", ())
        ]
    return by_responses(input=items)


def through_messages(messages):
    def blocks(message):
        if thought := message.get("reasoning_content"):
            yield {"type": "thinking", "thinking": thought}
        if message["role"] == "tool":
            yield {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
        elif isinstance(content := message["content"], str):
            yield {"type": "text", "text": content}
        else:
            yield from content or ()
        for each in message.get("tool_calls", ()):
            name, arguments = each["function"].values()
            yield {"type": "tool_use", "id": each["id"], "name": name, "input": json.loads(arguments)}

    roles = {"tool": "user", "developer": "system"}
    return by_messages(messages=[{"role": roles.get(m["role"], m["role"]), "content": [*blocks(m)]} for m in messages])


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_6", "gptoss", "qwen3_vl", "gemma3"])
@pytest.mark.parametrize("through", [through_chat, through_responses, through_messages])
def test_a_random_history_is_in_the_prompt_in_order_and_paired(name, through):
    template = named(name)
    for seed in range(SEEDS):
        history = Conversation(seed)
        # To the other two APIs, calls and the assistant's next message are one turn, whose text comes first.
        if any("tool_calls" in one and other["role"] == "assistant" for one, other in pairwise(history.messages)):
            continue
        request, _ = through(history.messages)
        prompt, _ = ours(template, messages=to_builtins(request.messages), tools=TOOLS if seed % 2 else None)
        assert not history.faults(prompt), (seed, history.messages, prompt)
