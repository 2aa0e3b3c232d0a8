"""Segue reads calls and thoughts as vLLM's own parsers do."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from segue_worker.answers.formats import CALLS, THOUGHTS, names_in
from segue_worker.engines import EngineOptions
from segue_worker.engines.vllm.settings import set_environment
from tests.answers.rig import run, tokens_of, words_of
from tests.answers.samples import SAMPLES, THOUGHT, TOOLS, layout_of
from tests.model.folders import HI

MARKERS_IN_A_STRING = "</tool_call> [TOOL_CALLS] <think>"
"""Some of vLLM's parsers end a call there."""


@pytest.fixture(scope="module")
def request_():
    set_environment(EngineOptions())
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    return ChatCompletionRequest(model="m", messages=HI, tools=TOOLS)


def tokenizer_for(layout):
    return PreTrainedTokenizerFast(tokenizer_object=words_of(layout, "added")[0])


# vLLM reads GPT-OSS's format from the token ids of that model, whose vocabulary would have to be downloaded.
@pytest.mark.parametrize("key", [key for key in SAMPLES if key != "harmony"])
def test_calls_are_those_of_vllm(key, request_):
    from vllm.tool_parsers import ToolParserManager

    layout, sample = layout_of(key), SAMPLES[key]
    text = sample.content + sample.calls.replace(MARKERS_IN_A_STRING, "")
    if key == "gemma4":  # vLLM takes a bare number for a string unless a schema types it.
        text = text.replace("[1,", "[")
    elif key == "olmo3":  # vLLM drops the content before calls.
        text = text.removeprefix(sample.content)
    parser = ToolParserManager.get_tool_parser(layout.calls.names[0])(tokenizer_for(layout), request_.tools)
    theirs, ours = parser.extract_tool_calls(text, request_), run(layout, tokens_of(text, layout))
    assert ours.calls == [(call.function.name, json.loads(call.function.arguments)) for call in theirs.tool_calls]
    assert ours.calls and ours.text() == (theirs.content or "")


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1", "glm45"])
def test_thoughts_are_those_of_vllm(name, request_):
    from vllm.reasoning import ReasoningParserManager

    layout, text = layout_of("hermes"), f"<think>{THOUGHT}</think>It is late."
    parser = ReasoningParserManager.get_reasoning_parser(name)(tokenizer_for(layout))
    ours = run(layout, tokens_of(text, layout))
    assert (ours.text("reasoning"), ours.text()) == parser.extract_reasoning(text, request_)


@pytest.mark.usefixtures("request_")
def test_the_flags_take_vllms_names():
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    assert {*names_in(CALLS)} - {*ToolParserManager.list_registered()} == {"none"}
    assert {*names_in(THOUGHTS)} - {*ReasoningParserManager.list_registered()} == {"none"}
