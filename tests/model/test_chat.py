"""Tools, calls and thoughts on their way into a prompt."""

from pathlib import Path

import pytest

from segue_schemas.decoding import convert
from segue_schemas.errors import RequestError
from segue_schemas.request import Request
from segue_worker.answers.formats import CALLS, names_in
from segue_worker.model import Model
from segue_worker.model.chat import Chat
from segue_worker.model.files import Parsers
from tests.answers.rig import run, tokens_of
from tests.answers.samples import TOOLS, WEATHER
from tests.model.folders import HI, prepare

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[go]' if add_generation_prompt }}"
KNOWING = """{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"""
SWITCHED = PLAIN + "{{ '<think></think>' if enable_thinking is false }}"


def render(template, parsers=(), **fields):
    model = Model(Path(), 1, 1, frozenset(), "", template, parsers=Parsers(*parsers))
    return Chat(model).show(convert({"messages": HI} | fields, Request), 0)[:2]


def history(*arguments, **fields):
    calls = [{"id": "call_1", "function": {"name": "weather", "arguments": each}} for each in arguments]
    results = [{"role": "tool", "tool_call_id": "call_1", "content": "Rain"}] * len(calls)
    return [*HI, {"role": "assistant", "content": None, "tool_calls": calls, **fields}, *results]


def test_a_template_that_knows_tools_gets_them_with_calls_and_earlier_thoughts():
    text, _ = render(KNOWING, tools=TOOLS[1:], messages=history('{"b": 1, "a": "é"}', reasoning_content="Hm"))
    assert text == (
        '[{"type": "function", "function": {"name": "now", "description": "The time"}}][user]Hi[assistant]Hm'
        '<tool_call>{"name": "weather", "arguments": {"b": 1, "a": "é"}}</tool_call>[tool]Rain'
    )


@pytest.mark.parametrize("parser", [None, *(name for name in names_in(CALLS) if name != "none")])
def test_a_template_that_knows_no_tools_has_them_described_and_past_calls_spelt_as_they_are_read(parser):
    text, layout = render(PLAIN, [parser], tools=TOOLS, messages=history(WEATHER))
    system, _, rest = text.partition("[user]Hi[assistant]")
    call, _, result = rest.partition("[user]")
    assert system.startswith("[system]") and "The forecast" in system
    assert run(layout, tokens_of(call, layout)).calls == [("weather", WEATHER)]
    assert result == "<tool_response>\nRain\n</tool_response>[go]"


@pytest.mark.parametrize("call", ["<run>", "<tool_call>run "])
def test_a_template_of_an_unknown_format_is_given_tools_in_one_that_can_be_read(call):
    template, asked = KNOWING.replace("</tool_call>", "").replace("<tool_call>", call), history(WEATHER)
    text, layout = render(template, tools=TOOLS, messages=asked)
    assert text == render(PLAIN, tools=TOOLS, messages=asked)[0].removesuffix("[go]") and layout.calls.key == "hermes"
    for chosen in ("none", "hermes"):
        assert call in render(template, [chosen], tools=TOOLS, messages=asked)[0]


def test_kimis_template_gets_ids_that_name_the_function():
    template = """{{ tools | tojson }}{% for m in messages %}{{ m.tool_call_id }}{{ m.content }}
{%- for call in m.tool_calls %}<|tool_calls_section_begin|>{{ call.id }}{{ call.function.arguments }}{% endfor %}
{%- endfor %}"""
    text, layout = render(template, tools=TOOLS, messages=history("{}") + history("{}"))
    assert layout.calls.key == "kimi_k2"
    assert all(f"begin|>functions.weather:{n}{{}}functions.weather:{n}Rain" in text for n in (0, 1))


def test_tools_go_into_the_first_message_if_the_template_refuses_a_system_one():
    text, _ = render("{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN, tools=TOOLS)
    assert text.startswith("[user]You can call") and text.endswith("\n\nHi[go]")


def test_calls_take_turns_for_a_template_that_takes_one_at_a_time():
    strict = "{% for m in messages if m.tool_calls %}{{ raise_exception('one') if m.tool_calls[1] }}{% endfor %}"
    text, _ = render(strict + KNOWING, messages=history('{"a": 1}', '{"a": 2}'))
    assert text.count("</tool_call>[tool]Rain") == 2 and text.index('"a": 1') < text.index('"a": 2')


@pytest.mark.parametrize("arguments", ['{"city": "Os', "", "[1]", '{"a": "\\ud83c"}', "[" * 100_000], ids=len)
def test_a_call_that_was_cut_short_can_be_sent_back(arguments):
    assert '"arguments": {}}' in render(KNOWING, messages=history(arguments))[0]


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("none", []),
        ("auto", ["weather", "now"]),
        ({"type": "function", "function": {"name": "now"}}, ["now"]),
        (
            {"type": "allowed_tools", "allowed_tools": {"tools": [{"type": "function", "function": {"name": "now"}}]}},
            ["now"],
        ),
    ],
)
def test_the_choice_decides_which_tools_the_model_sees(choice, names):
    text, layout = render(KNOWING, tools=TOOLS, tool_choice=choice)
    assert [name for name in ("weather", "now") if name in text] == list(layout.functions) == names


def test_a_deferred_tool_can_be_called_but_is_not_listed():
    text, layout = render(KNOWING, tools=[TOOLS[0], TOOLS[1] | {"defer_loading": True}])
    assert text == render(KNOWING, tools=TOOLS[:1])[0] and list(layout.functions) == ["weather", "now"]


def test_a_billing_header_that_changes_with_every_call_is_dropped():
    def prompt(*texts):
        system = {"role": "system", "content": [{"type": "text", "text": text} for text in texts]}
        return render(PLAIN, messages=[system, *HI])[0]

    assert prompt("x-anthropic-billing-header: cch=1;", "Be brief") == prompt("Be brief")
    assert prompt("x-anthropic-billing-header: cch=2;") == "[user]Hi[go]"


@pytest.mark.parametrize(
    ("template", "effort", "end", "thinking"),
    [
        (SWITCHED, None, "[go]", False),
        (SWITCHED, "none", "[go]<think></think>", None),
        (PLAIN + "<think>\n\n", None, "<think>\n", True),
        (PLAIN + "<think>", "none", "[go]<think></think>\n\n", None),
        (PLAIN + "{# </think> #}", "none", "[go]<think></think>\n\n", None),
        (PLAIN + "{{ reasoning_effort }}", "high", "[go]high", None),
    ],
)
def test_the_prompt_decides_whether_an_answer_may_think(template, effort, end, thinking):
    text, layout = render(template, reasoning_effort=effort)
    assert text.endswith(end) and (layout.thoughts and layout.thinking) == thinking


def test_flags_outrank_the_template():
    _, layout = render(KNOWING + "<think>", ["glm47", "none"], tools=TOOLS)
    assert (layout.calls.key, layout.thoughts) == ("glm47", None)
    assert render(PLAIN, [None, "deepseek_r1"])[1].thinking
    assert render(KNOWING, ["none"], tools=TOOLS)[1].calls is None
    with pytest.raises(RequestError, match="--tool-call-parser is none"):
        render(KNOWING, ["none"], tools=TOOLS, tool_choice="required")


def test_a_schema_holds_for_the_whole_text_unless_the_request_lets_the_model_think_first():
    wanted = {"response_format": {"type": "json_object"}}
    assert render(SWITCHED, **wanted)[1].thoughts is None
    assert render(SWITCHED, **wanted, think_first=True)[1].thoughts


def test_the_last_message_can_be_continued_or_left_closed():
    messages = [*HI, {"role": "assistant", "content": "It is "}]
    closing = PLAIN.replace("m.content }}", "m.content | trim }}[end]")
    assert render(closing, messages=messages, continue_final_message=True)[0] == "[user]Hi[end][assistant]It is "
    assert render(closing, messages=messages, add_generation_prompt=False)[0].endswith("It is[end]")


async def test_a_prompt_is_truncated_to_its_end(folder):
    tokens = list(range(10, 9010))
    assert (await prepare(folder, prompt=tokens, truncate_prompt_tokens=5)).prompt == tokens[-5:]
    assert (await prepare(folder, prompt=tokens, truncate_prompt_tokens=-1, max_tokens=92)).prompt == tokens[-8100:]


async def test_a_limit_that_is_to_be_lowered_does_not_truncate_the_prompt_away(folder):
    tokens, fields = list(range(10, 110)), {"truncate_prompt_tokens": -1, "max_tokens": 32_000}
    prepared = await prepare(folder, prompt=tokens, clamp_max_tokens=True, **fields)
    assert (prepared.prompt, prepared.sampling.max_tokens) == (tokens, 8092)
    with pytest.raises(RequestError, match="the prompt has 100 tokens"):
        await prepare(folder, prompt=tokens, **fields)
