"""Whatever a model draws under a grammar is read back as what the request demanded."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest

from segue_schemas.decoding import convert
from segue_schemas.errors import RequestError
from segue_schemas.parts import calls_in
from segue_schemas.request import Request
from segue_worker.answers.grammar import grammar_for
from segue_worker.answers.spelling import spelt
from segue_worker.answers.string_formats import STRING_FORMATS
from segue_worker.engines.base import Constraint, Inputs, Job, Sampling
from segue_worker.engines.grammar import Grammars
from segue_worker.model import Model
from segue_worker.tokens.detailed import stream_for
from tests.answers.rig import END, KINDS, run, tokens_of, words_of
from tests.answers.samples import SAMPLES, TOOLS, layout_of
from tests.model.folders import HI

EACH_FORMAT = pytest.mark.parametrize("key", SAMPLES)
EACH_KIND = pytest.mark.parametrize("kind", KINDS)
ORDER = {
    "type": "object",
    "properties": {
        "item": {"type": "string", "minLength": 1, "maxLength": 6},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "size": {"enum": ["S", "M", 7]},
        "count": {"type": "integer", "minimum": 1, "maximum": 99},
        "gift": {"type": ["boolean", "null"]},
        "to": {"$ref": "#/$defs/place"},
    },
    "required": ["item", "code", "size", "count", "to"],
    "additionalProperties": False,
    "$defs": {"place": {"type": "array", "items": {"enum": [1, "<a>"]}, "maxItems": 2}},
}
SCHEMAS = {"order": ORDER, "now": {"const": {}}}
STRICT = [{"type": "function", "function": {"name": "order", "parameters": ORDER, "strict": True}}, TOOLS[1]]
AS_JSON = {"type": "json_schema", "json_schema": {"schema": ORDER}}


class Enforced:
    def __init__(self, folder, key, kind, thinking=False, **fields):
        request = convert({"messages": HI, **fields}, Request)
        functions = {function.name: function for function in request.callable_functions()}
        unused = {} if functions else {"calls": None}
        self.layout, self._kind = layout_of(key, functions=functions, thinking=thinking, **unused), kind
        tokenizer, self._words = words_of(self.layout, kind)
        tokenizer.save(str(folder / "tokenizer.json"))
        self._grammars = Grammars(Model(folder, tokenizer.get_vocab_size(), 8192, frozenset({END}), ""))
        self._constraint = Constraint(grammar_for(request, self.layout, self._words.added_ids), lark=True)

    def walk(self, seed, start="", most=5000):
        """The answer of a model that draws at random, but likes to come to an end."""
        chance, tokens = random.Random(seed), tokens_of(start, self.layout, self._kind)[:-1]
        guide = self._grammars.start(self._constraint, tokens)
        for _ in range(most):
            if guide.complete:
                break
            allowed = [token for token, fits in enumerate(guide.allowed()) if fits]
            marked = [token for token in allowed if token in self._words.added_ids.values()]
            tokens.append(chance.choice(marked if marked and chance.random() < 0.4 else allowed))
            guide.accept(tokens[-1])
        return run(replace(self.layout, enforced=True), [*tokens, END], self._kind)

    def admits(self, text):
        try:
            return self._grammars.start(self._constraint, tokens_of(text, self.layout, self._kind)[:-1]).may_end
        except RequestError as error:
            assert error.code == "not_resumable", error
            return False


def assert_valid_calls(result):
    assert result.reason == "tool_calls" and result.calls and not result.text(), result.parts
    for name, arguments in result.calls:
        jsonschema.validate(arguments, SCHEMAS[name])


@EACH_FORMAT
@EACH_KIND
def test_a_required_call_is_valid(tmp_path, key, kind):
    enforced = Enforced(tmp_path, key, kind, tools=STRICT, tool_choice="required")
    results = [enforced.walk(seed, SAMPLES[key].before) for seed in range(6)]
    for result in results:
        assert_valid_calls(result)
        assert result.text("reasoning") == SAMPLES[key].reasoning
    assert {name for result in results for name, _ in result.calls} == {"order", "now"}
    assert not enforced.admits("Hello")


@EACH_FORMAT
def test_a_named_call_is_made_once(tmp_path, key):
    named = {"type": "function", "function": {"name": "order"}}
    enforced = Enforced(tmp_path, key, "added", tools=STRICT, tool_choice=named)
    for seed in range(4):
        assert_valid_calls(result := enforced.walk(seed))
        assert [name for name, _ in result.calls] == ["order"]


@EACH_FORMAT
@EACH_KIND
def test_the_grammar_admits_calls_as_the_model_writes_them(tmp_path, key, kind):
    sample = SAMPLES[key]
    calls = re.sub(r"</tool_call> \[TOOL_CALLS\] <think>", "", sample.calls)
    assert Enforced(tmp_path, key, kind, tools=TOOLS, tool_choice="required").admits(sample.before + calls)
    free = Enforced(tmp_path, key, kind, tools=[TOOLS[0], STRICT[0], TOOLS[1]])
    assert free.admits(sample.before + sample.content + calls)


@EACH_FORMAT
@EACH_KIND
def test_a_strict_tool_leaves_the_model_free_to_answer_but_not_to_call_wrongly(tmp_path, key, kind):
    enforced, sample = Enforced(tmp_path, key, kind, tools=STRICT), SAMPLES[key]
    assert enforced.admits(
        sample.before + enforced.layout.thoughts.content + "It is {late}." if sample.before else "Hi"
    )
    assert not enforced.admits(sample.before + sample.calls.replace("weather", "order"))
    begun = sample.before + sample.calls[: sample.calls.index("weather")] + "order" + "(" * (key == "pythonic")
    for seed in range(4):
        jsonschema.validate(json.loads(calls_in(enforced.walk(seed, begun, 700).parts)[0].arguments), ORDER)


@pytest.mark.parametrize("key", ["hermes", "mistral", "harmony"])
@EACH_KIND
def test_a_schema_starts_after_the_thought(tmp_path, key, kind):
    sample, enforced = SAMPLES[key], Enforced(tmp_path, key, kind, thinking=True, response_format=AS_JSON)
    result = enforced.walk(0, sample.before.removeprefix(enforced.layout.thoughts.opening))
    jsonschema.validate(json.loads(result.text()), ORDER)
    assert result.text("reasoning") == sample.reasoning
    assert not enforced.admits("Still thinking")


@EACH_FORMAT
def test_a_schema_beside_tools_gives_a_document_or_calls(tmp_path, key):
    enforced = Enforced(tmp_path, key, "added", tools=STRICT[:1], response_format=AS_JSON)
    sample, reasons = SAMPLES[key], set()
    for seed in range(8):
        result = enforced.walk(seed, sample.before)
        reasons.add(result.reason)
        jsonschema.validate(result.calls[0][1] if result.calls else json.loads(result.text()), ORDER)
    assert reasons == {"stop", "tool_calls"}


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [({"choice": ["yes", 'n"o/\n', "天"]}, 'yes|n"o/\n|天'), ({"regex": r"[a-c]{2}/\d\n?"}, r"[a-c]{2}/\d\n?")],
)
def test_a_choice_or_a_pattern_is_kept_to(tmp_path, wanted, pattern):
    enforced = Enforced(tmp_path, "llama3_json", "added", structured_outputs=wanted)
    texts = {enforced.walk(seed).text() for seed in range(12)}
    assert len(texts) > 2 and all(re.fullmatch(pattern, text) for text in texts)


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(tmp_path):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}

    def enforced(strict):
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
        return Enforced(tmp_path, "hermes", "added", tools=[tool], tool_choice="required")

    assert enforced(False).admits('<tool_call>\n{"name": "f", "arguments": {"tags": []}}\n</tool_call>')
    with pytest.raises(RequestError, match=r"invalid_request.*uniqueItems"):
        enforced(True).walk(0)


def test_a_bad_pattern_is_refused_with_its_cause(tmp_path):
    with pytest.raises(RequestError, match=r"invalid_request.*unclosed character class"):
        Enforced(tmp_path, "llama3_json", "added", structured_outputs={"regex": "[a"}).walk(0)


def strictly(tmp_path, key, schema):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    enforced = Enforced(tmp_path, key, "added", tools=[tool], tool_choice="required")
    return lambda **arguments: enforced.admits(spelt(enforced.layout.calls, [{"name": "f", "arguments": arguments}]))


NOT_JSON = pytest.mark.parametrize("key", ["qwen3_xml", "gemma4", "olmo3"])


@NOT_JSON
def test_a_composed_or_recursive_schema_is_enforced(tmp_path, key):
    tree = {"properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}, "additionalProperties": False}
    one = {"properties": {"a": {"allOf": [{"$ref": "#/$defs/tree"}]}}, "required": ["a"]}
    other = {
        "allOf": [{"properties": {"b": {"type": "integer"}}, "required": ["b"]}, {"properties": {"b": {"maximum": 5}}}]
    }
    admits = strictly(tmp_path, key, {"oneOf": [one, other], "$defs": {"tree": {"type": "object", **tree}}})
    assert admits(a={"kids": [{"kids": [{}]}, {}]}) and admits(b=5)
    assert not (admits() or admits(b=6) or admits(a={"kids": [1]}) or admits(c=1))


@pytest.mark.parametrize("key", ["qwen3_xml", "gemma4"])
def test_the_format_of_a_bare_string_is_enforced(tmp_path, key):
    examples = {
        "date": ("2024-02-29", "2100-02-29"),
        "time": ("23:59:01.5+02:00", "24:00:00Z"),
        "date-time": ("2026-12-31T08:00:00Z", "2026-11-31T08:00:00Z"),
        "duration": ("P1DT2H", "P1H"),
        "email": ("a.b+c@example.com", "a..b@example.com"),
        "hostname": ("a-b.example", "a-.example"),
        "ipv4": ("192.0.2.255", "192.0.2.256"),
        "ipv6": ("2001:db8::1", "2001::db8::1"),
        "uri": ("https://example.com/a?b=%20#c", "example.com/a"),
        "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    }
    assert examples.keys() == STRING_FORMATS.keys()
    admits = strictly(tmp_path, key, {"properties": {name: {"type": "string", "format": name} for name in examples}})
    for name, (right, wrong) in examples.items():
        assert admits(**{name: right}) and not admits(**{name: wrong}), name


@pytest.mark.parametrize(
    ("pattern", "right", "wrong"),
    [
        (r"^\d+\$", "5$ each", "5"),
        (r"^\d\\$", "5\\", "5\\x"),
        ("(^a$)|(^b$)", "b", "xbx"),
        ("^a$|b", "a", "ax"),
        ("(?i)^a$", "A", "xa"),
        ("a[^$]b", "xa-bx", "a$b"),
    ],
)
def test_the_pattern_of_a_bare_string_is_enforced_wherever_its_anchors_stand(tmp_path, pattern, right, wrong):
    admits = strictly(tmp_path, "qwen3_xml", {"properties": {"a": {"type": "string", "pattern": pattern}}})
    assert admits(a=right) and not admits(a=wrong)


@pytest.mark.parametrize("key", ["gemma4", "olmo3"])
def test_a_strict_tool_is_refused_for_such_a_keyword_in_every_notation(tmp_path, key):
    with pytest.raises(RequestError, match=r"invalid_request.*uniqueItems"):
        strictly(tmp_path, key, {"properties": {"tags": {"type": "array", "uniqueItems": True}}})


def test_a_forced_call_goes_on_in_its_own_format_on_a_worker_that_would_choose_another(tmp_path):
    first = Enforced(tmp_path, "hermes", "added", tools=TOOLS, tool_choice="required")
    claim = run(first.layout, tokens_of("<tool_call>\n{", first.layout), max_tokens=3).claim
    job = Job(Inputs([1]), Sampling(99, grammar="start: NOT_THIS_ONE"), claim.output.tokens)
    request = convert({"messages": HI, "tools": TOOLS, "tool_choice": "required"}, Request)
    stream_for(claim, job, request, layout_of("gemma4"), words_of(first.layout, "added")[1])
    assert job.sampling.constraint == first._constraint
