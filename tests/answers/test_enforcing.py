"""Whatever a model draws under a grammar is read back as what the request demanded."""

import json
import random
import re

import jsonschema
import pytest

from segue_schemas.decoding import convert
from segue_schemas.errors import RequestError
from segue_schemas.parts import calls_in
from segue_schemas.request import Request
from segue_worker.answers.grammar import grammar_for
from segue_worker.engines.base import Constraint
from segue_worker.engines.grammar import Grammars
from segue_worker.model import Model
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
        return run(self.layout, [*tokens, END], self._kind)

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
    begun = sample.before + sample.calls[: sample.calls.index("weather")] + "order"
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
