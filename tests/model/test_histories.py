"""Each rewrite of a history, on small templates that have one lack each."""

import pytest

from tests.answers.samples import TOOLS
from tests.model.histories import Conversation, call, result, said
from tests.model.test_chat import PLAIN, render

TURN = "[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}({{ c.function.name }}{{ c.function.arguments or '' }})"
TURN += "{% endfor %}"


def template(turn=TURN, where="true", refusing="false"):
    check = "{{ raise_exception('no') if " + refusing + " }}"
    return "{% for m in messages %}" + check + "{% if " + where + " %}" + turn + "{% endif %}{% endfor %}"


WHOLE = template()
FIRST_SYSTEM_ONLY = template(where="m.role != 'system' or loop.first")
NO_SYSTEM = template(refusing="m.role == 'system'")
ALTERNATING = template(refusing="(m.role == 'user') != (loop.index0 % 2 == 0)")
FIRST_CALL_ONLY = template(TURN.replace("m.tool_calls", "(m.tool_calls or [])[:1]"))
NO_TEXT_BESIDE_CALLS = template(TURN.replace("m.content", "m.content if not m.tool_calls"))
NO_USER_AFTER_RESULT = template(refusing="m.role == 'user' and not loop.first and loop.previtem.role == 'tool'")
ANSWERED_CALLS = template(refusing="not loop.first and loop.previtem.tool_calls and m.role != 'tool'")
CALLED_RESULTS = template(refusing="m.role == 'tool' and (loop.first or loop.previtem.role in ['user', 'system'])")
NO_EMPTY_TEXT = template(refusing="not m.content and not m.tool_calls")
PARTS_ONLY = template("[{{ m.role }}]{% for part in m.content %}{{ part.text }}{% endfor %}")
WITH_IDS = template(TURN.replace("({{", "({{ c.id }}:{{") + "{{ m.tool_call_id }}")
LACKING = [FIRST_SYSTEM_ONLY, NO_SYSTEM, ALTERNATING, FIRST_CALL_ONLY, NO_TEXT_BESIDE_CALLS, NO_USER_AFTER_RESULT]
LACKING += [ANSWERED_CALLS, CALLED_RESULTS, NO_EMPTY_TEXT, PARTS_ONLY, WITH_IDS, WHOLE, PLAIN]
HI, F, G = said("user"), result("f"), result("g")


def prompt(source, *messages, **fields):
    return render(source, messages=list(messages), **fields)[0]


@pytest.mark.parametrize("source", LACKING, ids=range(len(LACKING)))
def test_a_random_history_is_shown_whole_in_order_and_paired(source):
    for seed in range(25):
        history = Conversation(seed)
        assert not history.faults(prompt(source, *history.messages, tools=TOOLS if seed % 2 else None)), seed


def test_the_check_of_a_random_history_finds_what_is_dropped_reordered_or_mispaired():
    history = next(each for each in map(Conversation, range(99)) if each.rounds and len(each.rounds[0][1]) > 1)
    text, ((_, one), (_, other), *_) = prompt(WHOLE, *history.messages), history.rounds[0][1]
    assert not history.faults(text)
    assert history.faults(text.replace(one, ""))
    assert history.faults(history.expected[-1] + text)
    assert history.faults(text.replace(one, "?").replace(other, one).replace("?", other))


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (WHOLE, [said("system", "a"), HI, said("developer", "b")], "[system]a[user]Hi[system]b"),
        (FIRST_SYSTEM_ONLY, [said("system", "a"), HI, said("developer", "b")], "[system]a[user]Hi[user]b"),
        (FIRST_SYSTEM_ONLY, [said("system", "a"), said("developer", "b"), HI], "[system]a\n\nb[user]Hi"),
        (NO_SYSTEM, [said("system", "a"), HI], "[user]a\n\nHi"),
        (ALTERNATING, [HI, HI, *[said("assistant", "a")] * 2, HI], "[user]Hi\n\nHi[assistant]a\n\na[user]Hi"),
        (ALTERNATING, [said("assistant", "a"), HI], "[user][assistant]a[user]Hi"),
        (NO_EMPTY_TEXT, [HI, said("assistant", None), HI], "[user]Hi[assistant](empty)[user]Hi"),
        (PARTS_ONLY, [HI], "[user]Hi"),
    ],
)
def test_texts_are_rewritten_only_where_the_template_lacks_something(source, messages, expected):
    assert prompt(source, *messages) == expected


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (WHOLE, [call("f", "g"), G, F], "[assistant](f)(g)[tool]F[tool]G"),
        (WITH_IDS, [call("f", "g"), G, F], "[assistant](f:f)(g:g)[tool]Gg[tool]Ff"),
        (FIRST_CALL_ONLY, [call("f", "g"), G, F], "[assistant](f)[tool]F[assistant](g)[tool]G"),
        (FIRST_CALL_ONLY, [call("f", "g"), F], "[assistant](f)[tool]F[assistant](g)"),
        (WHOLE, [call("f", "g"), G], "[assistant](f)(g)[tool]No result came for this call.[tool]G"),
        (WHOLE, [call("f"), call("g"), F, G], "[assistant](f)(g)[tool]F[tool]G"),
        (WHOLE, [call("f", "g"), F, HI, G], "[assistant](f)(g)[tool]F[tool]G[user]Hi"),
        (WHOLE, [call("f"), F, G], "[assistant](f)[tool]F[user]The result of an earlier call:\nG"),
        (WHOLE, [call("f"), said("tool", "F")], "[assistant](f)[tool]F"),
        (WHOLE, [call("f", "f"), F, F | {"content": "F2"}], "[assistant](f)(f)[tool]F[tool]F2"),
        (
            WHOLE,
            [call("f"), HI, call("g"), F, G],
            "[assistant](f)[user]Hi[assistant](g)[tool]G[user]The result of the earlier call f({}):\nF",
        ),
        (CALLED_RESULTS, [F], "[user]The result of an earlier call:\nF"),
        (ANSWERED_CALLS, [call("f"), HI], "[assistant](f)[tool]No result came for this call.[user]Hi"),
        (NO_USER_AFTER_RESULT, [call("f"), F, HI], "[assistant](f)[tool]F[assistant][user]Hi"),
        (NO_TEXT_BESIDE_CALLS, [call("f", content="a"), F], "[assistant]a[assistant](f)[tool]F"),
    ],
)
def test_each_result_stands_with_its_call(source, messages, expected):
    shown = prompt(source, HI, *messages).replace("result of f", "F").replace("result of g", "G")
    assert shown == "[user]Hi" + expected


def test_only_a_schema_that_the_template_fails_on_moves_into_the_description():
    listing = """{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}
        {%- for p in t.function.parameters.properties.values() %}{{ '=' + p.default if p.default }}{% endfor %};
        {%- endfor %}"""
    schemas = {"f": {"properties": {"a": {"default": "x"}}}, "g": {"properties": {"a": {"default": 1}}}}
    tools = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()]
    stated = 'Its arguments follow this JSON schema: {"properties": {"a": {"default": 1}}}'
    assert prompt(listing + WHOLE, HI, parsers=["hermes"], tools=tools).startswith(f"f: =x;g: {stated};")


def test_only_a_turn_that_quotes_a_forbidden_tag_has_it_broken_up():
    source = template(refusing="'<|end|>' in m.content and m.role == 'assistant'")
    text = prompt(source, said("user", "<|end|>"), said("assistant", "<|end|>"), HI)
    assert text == "[user]<|end|>[assistant]< |end|>[user]Hi"
