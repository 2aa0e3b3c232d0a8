"""Real models' chat templates. `.ci/extras` takes them from the `trl` package, and names their folder."""

import json
import os
import time
from functools import lru_cache
from pathlib import Path

import jinja2
import pytest

from segue_schemas.decoding import convert
from segue_schemas.request import Request
from segue_worker.model import Model
from segue_worker.model.chat import Chat
from tests.answers.rig import run, tokens_of
from tests.answers.samples import TOOLS

FOLDER = os.environ.get("SEGUE_TEST_TEMPLATES")
FILES = [file for file in sorted(Path(FOLDER).glob("*.jinja")) if "training" not in file.stem] if FOLDER else []
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
FORMATS = {
    "deepseekv3_v4": ("deepseek_v3", None),
    "deepseekv3_v5": ("deepseek_v31", None),
    "deepseekv4_1_flash": ("deepseek_v41", "think"),
    "gemma4": ("gemma4", "gemma4"),
    "gemma4_v10": ("gemma4", None),
    "glm4_7": ("glm47", "think"),
    "glm4moe": ("glm45", "think"),
    "gptoss": ("harmony", "harmony"),
    "lfm2": ("lfm2", None),
    "lfm2_2_5": ("lfm2", "think"),
    "lfm2_2_5_v3": ("lfm2", "think"),
    "lfm2_v2": ("lfm2", None),
    "llama3_1": ("llama3_json", None),
    "llama3_2": ("llama3_json", None),
    "mistral_large_4": ("mistral", "mistral"),
    "nemotron_3_nano": ("qwen3_xml", "think"),
    "olmo3_instruct": ("olmo3", None),
    "olmo3_think": ("olmo3", "think"),
    "qwen2_5": ("hermes", None),
    "qwen3": ("hermes", "think"),
    "qwen3_5_think": ("qwen3_xml", "think"),
    "qwen3_coder": ("qwen3_xml", None),
}
UNKNOWN_FORMATS = ("<atem:", "<|content_invoke_tool_json|>")
OTHERWISE = ("gemma4", "olmo3_think")
"""The first thinks only when it is asked to, and the second shows no earlier thought."""
ARGUMENTS = {"city": "São Paulo", "days": 3, "exact": True, "hours": [1, 2], "zip": "01310"}
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather in São Paulo?"}]
TALKED = [*ASKED, {"role": "assistant", "content": "When?"}, {"role": "user", "content": "Today."}]

pytestmark = pytest.mark.skipif(not FOLDER, reason="SEGUE_TEST_TEMPLATES names no folder")


def called(arguments):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    result = {"role": "tool", "content": "Rain", "tool_call_id": "abcdefghi"}
    return [*ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


def ours(template, **fields):
    return chat(template).show(convert(fields, Request), time.time())[:2]


@lru_cache(maxsize=1)
def chat(template):
    return Chat(Model(Path(), 1, 1, frozenset(), "", template, TOKENS))


def theirs(template, messages, tools=None, **variables):
    """None if the template cannot render that."""
    from transformers.utils.chat_template_utils import render_jinja_template

    options = {"chat_template": template, "add_generation_prompt": True, **TOKENS, **variables}
    try:
        return render_jinja_template([messages], tools, **options)[0][0]
    except (jinja2.TemplateError, TypeError):
        return None


@pytest.fixture(params=FILES, ids=lambda file: file.stem)
def template(request):
    return request.param.read_text()


@pytest.mark.parametrize("messages", [ASKED[1:], ASKED, TALKED], ids=["one", "system", "turns"])
def test_a_chat_equals_transformers(template, messages):
    expected, (text, _) = theirs(template, messages) or "", ours(template, messages=messages)
    assert all(message["content"] in text for message in messages)
    if all(message["content"] in expected for message in messages):
        assert text == expected


@pytest.mark.parametrize("history", [False, True])
def test_tools_and_calls_equal_transformers_or_are_spelt_out(template, history):
    sent = called(json.dumps(ARGUMENTS, ensure_ascii=False)) if history else ASKED
    start = 0 if "brief" in (theirs(template, ASKED) or "") else 1
    expected = theirs(template, (called(ARGUMENTS) if history else ASKED)[start:], TOOLS)
    text, _ = ours(template, messages=sent[start:], tools=TOOLS)
    needed = ["The forecast", *(["01310", "Rain"] if history else [])]
    if any(each in template for each in UNKNOWN_FORMATS):
        assert all(each in text for each in [*needed, '<tool_call>\n{"name": "function_name"'])
    elif expected and all(each in expected for each in needed):
        assert text == expected
    else:
        assert all(each in text for each in needed)


@pytest.mark.parametrize("name", FORMATS)
def test_a_template_selects_the_format_that_it_writes_calls_in(name):
    template = Path(FOLDER, f"{name}.jinja").read_text()
    prompt, layout = ours(template, messages=ASKED, tools=TOOLS)
    assert (layout.calls.key, layout.thoughts and layout.thoughts.key) == FORMATS[name]
    whole, _ = ours(template, messages=called(ARGUMENTS)[:-1], tools=TOOLS, add_generation_prompt=False)
    answer = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
    if name in ("gemma4_v10", "lfm2_2_5_v3", "olmo3_think"):  # The prompt's thought begins as a call does.
        answer = whole[whole.rindex(layout.calls.opening) :]
    assert run(layout, tokens_of(answer, layout)).calls == [("weather", ARGUMENTS)]


@pytest.mark.parametrize(
    "name", [name for name, (_, thoughts) in FORMATS.items() if thoughts and name not in OTHERWISE]
)
def test_reasoning_can_be_turned_off_and_is_passed_back(name):
    template = Path(FOLDER, f"{name}.jinja").read_text()
    prompt, layout = ours(template, messages=ASKED, reasoning_effort="none")
    assert not layout.thinking and layout.thoughts in (None, ours(template, messages=ASKED)[1].thoughts)
    assert prompt.rstrip().removesuffix("<|start|>assistant").endswith(("</think>", "[/THINK]", "<|end|>"))
    messages = called(ARGUMENTS)
    messages[2]["reasoning_content"] = "I wonder"
    assert "I wonder" in ours(template, messages=messages, tools=TOOLS)[0]


def test_gemma_thinks_when_it_is_asked_to_and_goes_on_thinking_after_a_result():
    template = Path(FOLDER, "gemma4_v10.jinja").read_text()
    layouts = [ours(template, messages=each, reasoning_effort="low")[1] for each in (ASKED, called(ARGUMENTS))]
    assert [(each.thoughts.key, each.thinking) for each in layouts] == [("gemma4", False), ("gemma4", True)]
