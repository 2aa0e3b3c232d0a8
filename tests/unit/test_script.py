"""Which turn of its script the sim engine says."""

from types import SimpleNamespace

import pytest

from segue_schemas.errors import SetupError
from segue_worker.engines.script import Script, Turn, read_turns


def test_the_turn_whose_cues_end_latest_is_said(model_folder, tokenizer):
    turns = [Turn("default"), Turn("first", ["one"]), Turn("second", ["one", "two"])]
    script = Script(SimpleNamespace(path=model_folder, eos_token_ids={2}), turns)
    wanted = {"two": "default", "two one": "first", "one two": "second", "one two one": "first"}
    assert {text: tokenizer.decode(script.answer(tokenizer.encode(text).ids)) for text in wanted} == wanted


def test_a_script_with_a_mistake_is_refused_by_its_place(tmp_path):
    (file := tmp_path / "script.json").write_text('[{"say": "a"}, {"say": "b", "when": []}]')
    with pytest.raises(SetupError, match=r"when.*\[1\]"):
        read_turns(file)
