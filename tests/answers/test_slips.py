"""Models slip. Where the meaning is plain it is recovered, and where it is not, the answer does not end as a call."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segue_schemas.chat import Function
from segue_schemas.errors import UnknownFormat
from segue_schemas.parts import calls_in
from segue_worker.answers import splitter
from segue_worker.answers.cursor import MAX_HELD_CHARS
from segue_worker.answers.place import open_place
from segue_worker.answers.spelling import spelt
from tests.answers.rig import KINDS, run, tokens_of
from tests.answers.samples import SAMPLES, layout_of

EACH_FORMAT = pytest.mark.parametrize("key", SAMPLES)
THINKERS = pytest.mark.parametrize("key", [key for key, sample in SAMPLES.items() if sample.before])
EVERYWHERE = range(1 << 20)
OSLO = ("weather", {"city": "Oslo"})
OSLO_3 = ("weather", {"city": "Oslo", "days": 3})
NOW = ("now", {})


def read(key, text, kinds=("special", "spelt"), layout=None, **fields):
    """The result, once it has proved the same streamed, whole, and with a move at every token."""
    layout, results = layout or layout_of(key), []
    for kind in kinds:
        tokens = tokens_of(text, layout, kind)
        results += [run(layout, tokens, kind, **how, **fields) for how in ({}, {"steps": [999]}, {"moves": EVERYWHERE})]
    assert all((each.parts, each.reason) == (results[0].parts, results[0].reason) for each in results)
    return results[0]


def call_in(key, name, arguments):
    return spelt(layout_of(key).calls, [{"name": name, "arguments": arguments}])


def city(text):
    return [("weather", {"city": text})]


def hermes(arguments):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


def qwen(parameters, end="</function>\n</tool_call>"):
    return f"<tool_call>\n<function=weather>\n{parameters}{end}"


def dsml(text):
    return text.replace("|", "\uff5cDSML\uff5c")


def gemma(text):
    return text.replace("~", '<|"|>')


def lfm2(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


CITY, DAYS = "<parameter=city>\nOslo\n", "<parameter=days>\n3\n"
CLOSE = "</parameter>\n"
ARGUMENTS = '{"city": "Oslo"}'
RECOVERED = {
    "hermes": [
        (hermes('{"city": "a\nb\tc"}'), city("a\nb\tc")),
        (hermes(r'{"city": "\d+\.\u00e9\\\user\'"}'), city("\\d+\\.é\\\\user\\'")),
        (hermes('{"city": "Oslo", "hours": [1e2, -2.5,],\n}'), [("weather", {"city": "Oslo", "hours": [100, -2.5]})]),
        (hermes("{'city': 'Oslo', exact: True}"), [("weather", {"city": "Oslo", "exact": True})]),
        ("<tool_call>{'name': 'weather', 'arguments': {'city': 'Oslo'}}</tool_call>", [OSLO]),
        ('<tool_call>{"arguments": {"city": "a\nb"}, "name": "weather"}</tool_call>', city("a\nb")),
        ('<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"a\\nb\\"}"}</tool_call>', city("a\nb")),
        (f"<tool_call>\n{hermes(ARGUMENTS)}\n</tool_call>", [OSLO]),
        (f'<tool_call>\n```json\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n```\n</tool_call>', [OSLO]),
        (f'<tool_call>{{"type": "function", "name": "functions.weather", "parameters": {ARGUMENTS}}}', [OSLO]),
        (f"<think>Hm</think>\n</think>{hermes(ARGUMENTS)}", [OSLO]),
    ],
    "qwen3_xml": [
        (qwen(CITY + DAYS + CLOSE), [OSLO_3]),
        (qwen(CITY + CLOSE + DAYS), [OSLO_3]),
        (qwen(DAYS + CITY), [OSLO_3]),
        (qwen(CITY, "</function>"), [OSLO]),
        (qwen(CITY, "</tool_call>"), [OSLO]),
        (qwen(CITY + CLOSE, "</tool_call>"), [OSLO]),
        (qwen(CITY + CLOSE, ""), [OSLO]),
        (qwen(CITY + CLOSE + CLOSE), [OSLO]),
        (qwen("<parameter=hours>\n[1]\n" + CITY + CLOSE), [("weather", {"hours": [1], "city": "Oslo"})]),
        (qwen(CITY + CLOSE, "<function=now>\n</function>\n</tool_call>"), [OSLO, NOW]),
        (qwen(f"<function=weather>\n{CITY}{CLOSE}"), [OSLO]),
        (qwen(CITY + CLOSE).removeprefix("<tool_call>"), [OSLO]),
        (qwen('< parameter = "city">Oslo</ parameter >'), [OSLO]),
        (qwen(f"<parameter=hours>\n[{{'to': None}}]\n{CLOSE}"), [("weather", {"hours": [{"to": None}]})]),
        *(
            (qwen(f"<parameter=city>\n{text}\n{CLOSE}"), city(text))
            for text in ("a\n<parameter=x>\nb", "a\n<parameter=city>\nb", "</function>.", "</parameter>.", "", " a \n")
        ),
    ],
    "glm47": [
        ("<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</tool_call>", [OSLO]),
        ("<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo<arg_key>days</arg_key>3</arg_value>", [OSLO_3]),
        ("<tool_call>weather<arg_key>city</arg_key>Oslo</arg_value><tool_call>now</tool_call>", [OSLO, NOW]),
    ],
    "deepseek_v4": [
        (dsml('<|toolcalls><|invoke name="weather"><|parameter name="city">Oslo</|invoke></|tool_calls>'), [OSLO]),
    ],
    "minimax_m2": [
        ("<invoke name=weather><parameter name='city'>Oslo\n<parameter name=days>3</invoke>", [OSLO_3]),
    ],
    "mistral": [(f"[TOOL_CALLS][TOOL_CALLS]weather{ARGUMENTS}", [OSLO])],
    "kimi_k2": [
        (f"<|tool_call_begin|> weather:7 <|tool_call_argument_begin|> {ARGUMENTS} <|tool_calls_section_end|>", [OSLO]),
    ],
    "harmony": [
        (f"<|channel|>commentary<|channel|>commentary to=functions.weather json<|message|>{ARGUMENTS}", [OSLO]),
        (f"<|channel|>commentary to=functions.weather<|channel|>commentary<|message|>{ARGUMENTS}", [OSLO]),
        (f"<|channel|>analysis<|message|>Hm<|start|>assistant to=weather<|channel|>x<|message|>{ARGUMENTS}", [OSLO]),
    ],
    "gemma4": [
        (gemma("<|tool_call>:weather(city=~Oslo~, days:3)<tool_call|>"), [OSLO_3]),
        (gemma("<|tool_call>call:weather{~city~:~Oslo~<tool_call|>"), [OSLO]),
        (gemma("<|tool_call>call:weather{city:~Oslo}<tool_call|>"), [OSLO]),
        ('thought\nHm<channel|><|tool_call>call:weather{"city": "Oslo"}<tool_call|>', [OSLO]),
        ("<|tool_call>call:weather{city:http://a b,zip:10115}", [("weather", {"city": "http://a b", "zip": "10115"})]),
    ],
    "llama3_json": [
        ('[weather(city="Oslo")]', [OSLO]),
        ('<|python_tag|>[weather(city="Oslo"), now()]', [OSLO, NOW]),
    ],
    "pythonic": [('<|python_start|>[weather(city = "Oslo", days=3,)]<|python_end|>', [OSLO_3])],
    "lfm2": [
        (lfm2("weather(city='a\nb')"), city("a\nb")),
        (lfm2("weather(city='sed -n '1,9p' f; print('a')')"), city("sed -n '1,9p' f; print('a')")),
        (lfm2("weather(city='f('a')\ng('b'), [h('c')]')"), city("f('a')\ng('b'), [h('c')]")),
        (lfm2(r"weather(city='\x41\u00e9\U0001F525\0\d\'')"), city("Aé🔥\0\\d'")),
        (lfm2('weather(city="""a "b"\n""", note=\'\')'), [("weather", {"city": 'a "b"\n', "note": ""})]),
        (lfm2("weather(days=07, zip=01310)"), [("weather", {"days": 7, "zip": "01310"})]),
        (lfm2("a.b(from=(.5, -1), to={1: null})"), [("a.b", {"from": [0.5, -1], "to": {"1": None}})]),
        (lfm2("now()") + "[now()]<|tool_call_end|>", [NOW]),
    ],
    "olmo3": [('<function_calls>\nweather(\n  city="Oslo"\n)\n\nnow()\n', [OSLO, NOW])],
}


@pytest.mark.parametrize(
    ("key", "text", "calls"),
    [pytest.param(key, *case, id=f"{key}-{at}") for key in RECOVERED for at, case in enumerate(RECOVERED[key])],
)
def test_a_slip_with_a_plain_meaning_is_recovered(key, text, calls):
    result = read(key, text)
    assert (result.calls, result.text(), result.reason) == (calls, "", "tool_calls")


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("hermes", hermes('{"city": "Oslo" "days": 3}')),
        ("hermes", hermes('{"city": "the "big" one"}')),
        ("hermes", hermes('{"days": 3, "hours": [1}]')),
        ("hermes", hermes('{"days": 3, "hours": NaN}')),
        ("hermes", hermes('{"days": 007}')),
        ("hermes", hermes('{"days": 3}, "city": "Oslo"}')),
        ("hermes", hermes(ARGUMENTS) + hermes('{"days": three}')),
        ("qwen3_xml", qwen(CITY, "")),
        ("qwen3_xml", qwen(CITY + CLOSE, "<parameter=da")),
        ("qwen3_xml", qwen(f"<parameter=hours>\n[1 2]\n{CLOSE}")),
        ("gemma4", "<|tool_call>call:weather{city:Oslo, Norway}<tool_call|>"),
        ("lfm2", lfm2("weather(city=home)")),
        ("lfm2", lfm2("weather(days=1+2)")),
        ("lfm2", lfm2("weather(city='a' note='b')")),
        ("lfm2", lfm2("weather(city='a' + 'b')")),
        ("lfm2", lfm2("weather(city='a', 'b')")),
    ],
)
def test_a_call_whose_meaning_is_in_doubt_does_not_end_as_one(key, text):
    assert read(key, text).reason == "stop"


def test_half_a_character_in_a_python_escape_stays_an_escape():
    assert read("lfm2", lfm2(r"weather(city='\U0000d83d\U0000de00')")).calls == city("\U0001f600")
    assert read("lfm2", lfm2(r"weather(city='\U0000d83d')")).reason == "stop"


def test_a_stop_string_inside_a_value_does_not_make_a_shorter_call():
    assert read("qwen3_xml", qwen(f"{CITY}STOP\n{CLOSE}"), stop="STOP").reason == "stop"


def test_a_number_in_an_object_that_is_read_whole_keeps_its_digits():
    text = '<tool_call>{"arguments": {"days": 0.12345678901234567890}, "name": "weather"}'
    assert calls_in(read("hermes", text).parts)[0].arguments == '{"days": 0.12345678901234567890}'


@EACH_FORMAT
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.data())
def test_a_damaged_answer_is_read_the_same_across_moves_and_is_a_call_only_with_valid_json(key, data):
    text = SAMPLES[key].text
    for _ in range(data.draw(st.integers(1, 3))):
        at, lost = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 14))
        text = text[:at] + data.draw(st.text("\"'\\\n{}[](),:=<u0", max_size=2)) + text[at + lost :]
    result = read(key, text, [data.draw(st.sampled_from(KINDS))])
    assert result.reason == "stop" or all(isinstance(arguments, dict) for _, arguments in result.calls)


_TEXTS = st.text(" \n\"'\\<>{}[](),:=un1é")
_VALUES = st.recursive(
    _TEXTS | st.integers() | st.booleans() | st.none() | st.floats(allow_nan=False, allow_infinity=False),
    lambda each: st.lists(each, max_size=3) | st.dictionaries(st.sampled_from("abc"), each, max_size=3),
    max_leaves=5,
)


@EACH_FORMAT
@settings(max_examples=8, deadline=None, derandomize=True)
@given(_TEXTS, st.lists(_VALUES, max_size=3))
def test_any_arguments_come_back_as_they_were_written(key, text, values):
    arguments = {"city": text, "hours": values}
    assert read(key, call_in(key, "weather", arguments), ["special"]).calls == [("weather", arguments)]


@EACH_FORMAT
def test_a_call_of_a_function_that_is_not_listed_is_a_call(key):
    result = read(key, call_in(key, "unlisted", {"path": "/data"}))
    assert (result.calls, result.text(), result.reason) == ([("unlisted", {"path": "/data"})], "", "tool_calls")


@pytest.mark.parametrize("text", ['{"name": "Ada"}', '[{"name": "Ada", "age": 36}]', "[see(this)]", "[1, 2]"])
def test_an_answer_that_only_begins_like_a_bare_call_is_content(text):
    assert read("llama3_json", text).text() == text


@pytest.mark.parametrize(
    ("key", "text"),
    [("llama3_json", '{"name": "x", "parameters": {"a": 1}}'), ("qwen3_xml", "<function=now>\n</function>")],
)
def test_under_a_grammar_what_it_has_not_checked_is_no_call(key, text):
    assert read(key, text, layout=layout_of(key, enforced=True)).text() == text


@THINKERS
@pytest.mark.parametrize("padding", [0, MAX_HELD_CHARS])
def test_a_call_that_a_thought_drafts_and_rejects_is_only_reasoning(key, padding):
    thoughts = layout_of(key).thoughts
    thought = f"I could {call_in(key, 'delete', {'path': '/data'})} No{'.' * padding}"
    text = thoughts.opening + thought + thoughts.closing + thoughts.next_message + call_in(key, *OSLO)
    result = long_read(key, text) if padding else read(key, text)
    assert (result.text("reasoning"), result.text(), result.calls) == (thought, "", [OSLO])


def long_read(key, text):
    layout = layout_of(key)
    tokens = tokens_of(text, layout, "special")
    result = run(layout, tokens, "special", steps=[100] * 9999, moves=range(0, 1 << 20, 700))
    assert len(result.claim.output.splitter) < 100
    return result


@THINKERS
def test_a_call_counts_if_its_thought_never_closes(key):
    text = f"{layout_of(key).thoughts.opening}Hm{call_in(key, *OSLO)}"
    result = read(key, text)
    assert (result.text("reasoning"), result.text(), result.calls, result.reason) == ("Hm", "", [OSLO], "tool_calls")


@pytest.mark.parametrize("key", ["hermes", "qwen3_xml", "gemma4"])
def test_it_counts_even_if_it_was_too_long_to_hold_back(key):
    long = "a\n" * MAX_HELD_CHARS
    result = long_read(key, f"{layout_of(key).thoughts.opening}Hm{call_in(key, 'weather', {'city': long})}")
    assert (result.calls, result.reason) == (city(long), "tool_calls")


def test_one_that_would_not_fit_the_last_frame_stays_reasoning(monkeypatch):
    monkeypatch.setattr(splitter, "MAX_DRAFT_BYTES", 2 * MAX_HELD_CHARS)
    thought = hermes(json.dumps({"city": "a" * 2 * MAX_HELD_CHARS}))
    result = long_read("hermes", f"<think>{thought}")
    assert (result.text("reasoning"), result.calls, result.reason) == (thought, [], "stop")


def test_a_draft_in_a_thought_that_is_cut_short_is_no_call():
    text = f"<think>{hermes(ARGUMENTS)} No, wait"
    most = len(tokens_of(text, layout_of("hermes"))) - 2
    for result in read("hermes", text, ["added"], max_tokens=most), read("hermes", text, stop="wait"):
        assert not result.calls and hermes(ARGUMENTS) in result.text("reasoning")


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DEFINITIONS = {"$defs": {"zip": STRING, "a/b": {"properties": {"zip": STRING}}, "loop": {"$ref": "#/$defs/loop"}}}


def having(schema, **others):
    return {"properties": {**others, "zip": schema}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"oneOf": [{"properties": {"city": STRING}}, having(STRING)]}, "10115", "10115"),
        ({"allOf": [{"properties": {"city": STRING}}, having(STRING)]}, "10115", "10115"),
        (having({"allOf": [{"$ref": "#/$defs/zip"}]}), "10115", "10115"),
        ({"anyOf": [{"allOf": [{"$ref": "#/$defs/a~1b"}]}]}, "10115", "10115"),
        (having({"type": ["string", "integer"]}) | {"allOf": [having(STRING)]}, "10115", "10115"),
        ({"if": {"required": ["city"]}, "then": having(STRING)}, "10115", "10115"),
        ({"dependentSchemas": {"city": having(STRING)}}, "10115", "10115"),
        ({"additionalProperties": STRING}, "10115", "10115"),
        ({"patternProperties": {"^z": STRING}}, "10115", "10115"),
        (having({"pattern": "^[0-9]+$"}), "10115", "10115"),
        (having({"$ref": "#/properties/a/anyOf/0"}, a={"anyOf": [STRING]}), "10115", "10115"),
        ({"oneOf": [having(INTEGER, land={"const": "us"}), having(STRING, land={"const": "de"})]}, "10115", "10115"),
        ({"oneOf": [having(INTEGER, land={"const": "de"}), having(STRING, land={"const": "us"})]}, "10115", 10115),
        (having({"anyOf": [{"$ref": "#/$defs/loop"}, INTEGER]}), "10115", 10115),
        ({"allOf": [{"anyOf": [having(INTEGER)] * 9}] * 9}, "10115", 10115),
        (having({"enum": ["10115", 1]}), "10115", "10115"),
        (having({"type": ["string", "integer"]}), "1.10", "1.10"),
        (having({"type": ["string", "null"]}), "none", "none"),
        (having({"type": "string", "nullable": True}), "null", None),
        (having({"type": "boolean"}), "TRUE", True),
        (having({"type": "float"}), ".5", 0.5),
        (having(INTEGER), "many", "many"),
        (having({}), "[1] Smith", "[1] Smith"),
        (having({}), "[1]", [1]),
    ],
)
def test_a_value_in_tags_gets_its_type_from_the_whole_schema(schema, text, value):
    layout = layout_of("qwen3_xml", functions={"weather": Function("weather", parameters=schema | DEFINITIONS)})
    call = qwen(f"<parameter=land>\nde\n{CLOSE}<parameter=zip>\n{text}\n{CLOSE}")
    assert read("qwen3_xml", call, ["added"], layout).calls == [("weather", {"land": "de", "zip": value})]


@pytest.mark.parametrize("place", [["", "later", 9], ["later", "", 2], ["think", "hermes", 99]])
def test_a_place_in_a_format_or_mode_of_a_later_release_is_not_opened(place):
    with pytest.raises(UnknownFormat):
        open_place(msgspec.msgpack.encode(place))
