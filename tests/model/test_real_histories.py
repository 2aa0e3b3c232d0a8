"""Whatever history an API allows reaches the model whole, on real models' chat templates."""

import json
import os
import time
from pathlib import Path

import pytest

from segue_schemas.decoding import convert
from segue_schemas.request import Request
from segue_worker.model.chat import Chat
from segue_worker.model.files import Model, Sight
from tests.answers.samples import TOOLS
from tests.model.histories import Conversation, as_transformers_takes, call, result, said
from tests.model.test_real_templates import FILES, FOLDER, TOKENS, ours, theirs
from tests.pictures import showing

SEEDS = int(os.environ.get("SEGUE_TEST_HISTORIES", "100"))
ODD_SCHEMAS = [
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"oneOf": [{"type": "string"}, {"type": "number"}], "default": None},
    {"type": ["string", "null"], "description": None},
    {"type": "array", "items": [{"type": "string"}, True]},
    {"type": "array", "items": True},
    {"type": "object", "properties": {"items": {"$ref": "#/$defs/a"}, "type": {"const": 1}}, "required": None},
    {"type": "object", "properties": [], "additionalProperties": False},
    {"description": 5, "enum": None},
    {},
    True,
    None,
]

pytestmark = pytest.mark.skipif(not FOLDER, reason="SEGUE_TEST_TEMPLATES names no folder")
each_template = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)


def named(name):
    return Path(FOLDER, f"{name}.jinja").read_text()


@each_template
def test_every_text_call_and_result_of_a_random_history_is_in_the_prompt_in_order_and_paired(file):
    template = file.read_text()
    for seed in range(SEEDS):
        history = Conversation(seed)
        prompt, _ = ours(template, messages=history.messages, tools=TOOLS if seed % 2 else None)
        assert not history.faults(prompt), (seed, history.messages, prompt)


@each_template
def test_a_random_history_that_the_template_takes_as_it_is_equals_transformers(file):
    template = file.read_text()
    # One that insists on alternating roles lets a late system message pass only by chance, in the assistant's place.
    alternates = theirs(template, [said("user"), said("system"), said("system"), said("user"), said("user")]) is None
    for seed in range(SEEDS // 2):
        history, tools = Conversation(seed, ordinary=seed % 4 < 2), TOOLS if seed % 2 else None
        if alternates and any(each["role"] in ("system", "developer") for each in history.messages[1:]):
            continue
        expected = theirs(template, as_transformers_takes(history.messages), tools)
        prompt, _ = ours(template, messages=history.messages, tools=tools)
        # Tools that the template lacks, or writes in a way that nothing reads, are spelt out.
        spelt_out = "You can call these" in prompt or (history.rounds and not shows_calls(template))
        if expected and history.is_complete() and not history.faults(expected) and not spelt_out:
            assert prompt == expected, (seed, history.messages)


def shows_calls(template):
    messages = [said("user"), call("f"), result("f")]
    return ours(template, messages=messages)[0] == theirs(template, as_transformers_takes(messages))


@each_template
def test_no_schema_null_argument_or_quoted_tag_is_refused(file):
    template = file.read_text()
    functions = [{"name": f"odd{n}x", "parameters": {"properties": {"a": each}}} for n, each in enumerate(ODD_SCHEMAS)]
    functions += [{"name": "bare", "description": None, "parameters": None}, {"name": "none", "parameters": {}}]
    tools = [*TOOLS, *({"type": "function", "function": function} for function in functions)]
    tags = "<|channel|>final<|message|> <\uff5cdeepseek_image\uff5c> quoted"
    messages = [said("user", "<tool_response>asked</tool_response>")]
    for arguments in (None, "null", "", {"a": None, "b": [None, {}]}):
        messages += call("f", arguments=arguments, content=tags), result("f")
    prompt, _ = ours(template, messages=messages, tools=tools)
    assert all(each in prompt for each in ("asked", "The forecast", *(function["name"] for function in functions)))
    assert prompt.count("quoted") == prompt.count("result of f") == 4


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_6", "gptoss", "qwen3_vl", "gemma3"])
@pytest.mark.parametrize("role", ["system", "developer"])
def test_late_and_repeated_system_messages_reach_the_model(name, role):
    messages = [said(role, "one"), said(role, "two"), said("user", "three"), said(role, "four")]
    prompt, _ = ours(named(name), messages=[each | {"content": f"<{each['content']}>"} for each in messages])
    assert prompt.index("<one>") < prompt.index("<two>") < prompt.index("<three>") < prompt.index("<four>")


def test_each_of_a_turns_calls_stands_before_its_result_on_gpt_oss():
    prompt, _ = ours(named("gptoss"), messages=[said("user"), call("f", "g"), result("g"), result("f")])
    messages = prompt.split("<|start|>")[3:-1]
    assert [each.partition("<|")[0] for each in messages] == [
        "assistant to=functions.f",
        "functions.f to=assistant",
        "assistant to=functions.g",
        "functions.g to=assistant",
    ]
    assert "result of f" in messages[1] and "result of g" in messages[3]


def test_a_thought_and_a_text_beside_a_call_both_reach_gpt_oss():
    turn = call("f", content="I will look.", reasoning_content="It needs f.")
    assert "It needs f.\n\nI will look." in ours(named("gptoss"), messages=[said("user"), turn, result("f")])[0]


@pytest.mark.parametrize("name", ["qwen3_6", "gptoss"])
def test_a_growing_agents_conversation_keeps_its_prefix(name):
    """Each step holds something that needs a rewrite, and the prompt before it must stay as it was."""
    thinking = {"reasoning_content": "Hm."}
    steps = [
        [said("system"), said("developer"), said("user"), said("system", "The date.")],
        [call("a", "b", **thinking), result("b"), result("a")],
        [call("c", content="Looking.", **thinking), result("c"), said("system", "Tokens left: 9.")],
        [call("d", "e", "f", **thinking), result("f"), said("developer", "Hurry."), result("d")],
        [call("g", arguments=None), result("g"), said("system", "Tokens left: 8.")],
    ]
    odd = {"type": "function", "function": {"name": "odd", "parameters": {"properties": {"a": ODD_SCHEMAS[0]}}}}
    messages, before = [], ""
    for step in steps:
        messages += step
        prompt, _ = ours(named(name), messages=messages, tools=[*TOOLS, odd])
        assert prompt.startswith(before) and len(prompt) > len(before), json.dumps(step)
        before = prompt


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("qwen3_6", ("<|image_pad|>", "<|video_pad|>")),
        ("qwen3_vl", ("<|image_pad|>", "<|video_pad|>")),
        ("qwen2_5_vl", ("<|image_pad|>", "<|video_pad|>")),
        ("gemma3", ("<image_soft_token>", "<start_of_image>")),
        ("gemma4_v5", ("<|image|>", "<|image>")),
        ("mistral_medium_3_5", ("[IMG]",)),
        ("llava_next", ("<image>",)),
        ("smolvlm", ("<image>",)),
    ],
)
def test_a_picture_in_any_turn_has_one_placeholder(name, tokens):
    chat = Chat(Model(Path(), 1, 1, frozenset(), "", named(name), TOKENS, sight=Sight(None, tokens, 0)))

    def shown(*messages):
        return chat.show(convert({"messages": messages}, Request), time.time())

    parts = [{"type": "image"}, {"type": "text", "text": "Hi"}]
    assert shown(showing("data:,", "Hi")).text == theirs(named(name), [said("user", parts)])
    turns = [
        showing(f"marker of {role}", "data:,", role=role) for role in ("system", "user", "assistant", "user", "system")
    ]
    results = [showing(f"marker of {each}", "data:,", role="tool", tool_call_id=each) for each in "gf"]
    text, _, placeholder, order = shown(*turns, call("f", "g"), *results)
    assert text.count(placeholder) == text.count("marker of") == 7
    assert order == [0, 1, 2, 3, 4, 6, 5]
