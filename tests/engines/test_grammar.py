import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import pytest
import torch
from tokenizers import Tokenizer

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Constraint
from segue_worker.engines.grammar import MAX_WHITESPACE_CHARS, Grammars, Guide
from segue_worker.model import Model

PERSON = Constraint(
    json.dumps(
        {
            "type": "object",
            "properties": {
                "name": {"type": "string", "minLength": 3, "maxLength": 12},
                "age": {"type": "integer", "minimum": 0, "maximum": 120},
            },
            "required": ["name", "age"],
            "additionalProperties": False,
        }
    )
)


@pytest.fixture(scope="module")
def grammars(real_model: Model) -> Grammars:
    return Grammars(real_model)


@pytest.fixture(scope="module")
def tokenizer(real_model: Model) -> Tokenizer:
    return Tokenizer.from_file(str(real_model.path / "tokenizer.json"))


def allowed(guide: Guide, size: int = 49152) -> list[int]:
    logits = torch.zeros(size)
    guide.mask(logits)
    return logits.isfinite().nonzero()[:, 0].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_any_path_gives_a_document_and_can_be_rejoined(grammars: Grammars, tokenizer: Tokenizer, seed: int) -> None:
    guide, tokens, choose = grammars.start(PERSON, []), [], random.Random(seed).choice
    while not guide.complete:
        choices = allowed(guide)
        assert allowed(grammars.start(PERSON, tokens)) == choices
        tokens.append(choose(choices))
        guide.accept(tokens[-1])
    jsonschema.validate(json.loads(tokenizer.decode(tokens)), json.loads(PERSON.source))
    assert grammars.start(PERSON, tokens).complete


@pytest.mark.parametrize("options", [{}, {"x-guidance": {"whitespace_pattern": " *", "item_separator": ", *"}}])
def test_whitespace_is_bounded(grammars: Grammars, tokenizer: Tokenizer, options: dict[str, object]) -> None:
    schema = json.dumps({"type": "array", **options})
    [space] = tokenizer.encode(" ").ids
    padded = tokenizer.encode("[1,").ids + [space] * (MAX_WHITESPACE_CHARS - 1)
    assert space in allowed(grammars.start(Constraint(schema), padded))
    assert space not in allowed(grammars.start(Constraint(schema), [*padded, space]))


def test_a_string_may_hold_any_number_of_spaces(grammars: Grammars, tokenizer: Tokenizer) -> None:
    [space] = tokenizer.encode(" ").ids
    padded = tokenizer.encode('["').ids + [space] * 2 * MAX_WHITESPACE_CHARS
    assert space in allowed(grammars.start(Constraint('{"type": "array"}'), padded))


def test_each_end_of_text_id_ends_a_document_that_could_go_on(real_model: Model, tokenizer: Tokenizer) -> None:
    grammars = Grammars(replace(real_model, eos_token_ids=frozenset({0, 2})))
    assert not {0, 2} & set(allowed(grammars.start(Constraint('{"type": "integer"}'), [])))
    for end in (0, 2):
        guide = grammars.start(Constraint('{"type": "integer"}'), tokenizer.encode("12").ids)
        assert end in allowed(guide) and not guide.complete
        guide.accept(end)
        assert guide.complete


@pytest.mark.parametrize("vocab_size", [49000, 49280])
def test_logits_may_be_shorter_or_longer_than_the_tokenizer(real_model: Model, vocab_size: int) -> None:
    guide = Grammars(replace(real_model, vocab_size=vocab_size)).start(Constraint('{"type": "string"}'), [])
    assert allowed(guide, vocab_size)
    assert max(allowed(guide, 50000)) < real_model.vocab_size


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{", "EOF"),
        ("[]", "object"),
        ('{"type": "colour"}', "colour"),
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ('{"type": "string", "minLength": 3, "maxLength": 1}', "minLength"),
        ('{"$ref": "#/missing"}', "missing"),
        ('{"$ref": "#"}', "no document"),
        pytest.param('{"items":' * 500 + "{}" + "}" * 500, "recursion", id="deep"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(grammars: Grammars, schema: str, cause: str) -> None:
    with pytest.raises(RequestError, match=cause) as refusal:
        grammars.start(Constraint(schema), [])
    assert refusal.value.code == "invalid_request"


def test_a_prefix_that_does_not_fit_is_not_resumable(grammars: Grammars, tokenizer: Tokenizer) -> None:
    with pytest.raises(RequestError) as refusal:
        grammars.start(PERSON, tokenizer.encode('{"nome"').ids)
    assert refusal.value.code == "not_resumable"


def test_a_forbidden_token_is_an_error_and_no_ending(grammars: Grammars, tokenizer: Tokenizer) -> None:
    guide = grammars.start(PERSON, [])
    with pytest.raises(RequestError, match="engine_error") as failure:
        guide.accept(tokenizer.encode("hello").ids[0])
    assert not guide.complete and "hello" not in failure.value.message


def test_importing_the_module_loads_no_torch() -> None:
    code = "import sys, segue_worker.engines.grammar; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_choices_of_a_call_compile_their_schema_once_and_go_their_own_ways(real_model, tokenizer, monkeypatch):
    grammars, compiled, real = Grammars(real_model), [], Grammars._compile
    monkeypatch.setattr(Grammars, "_compile", lambda *arguments: compiled.append(1) or real(*arguments))
    with ThreadPoolExecutor(8) as threads:
        first, *others = threads.map(lambda _: grammars.start(PERSON, []), range(128))
    at_the_start = allowed(first)
    first.accept(tokenizer.token_to_id("{"))
    assert len(compiled) == 1
    assert allowed(first) != allowed(others[-1]) == at_the_start
