"""The fast tokenizer gives Hugging Face's ids, or says that it cannot."""

import json
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from segue_schemas.errors import RequestError, SetupError
from segue_worker.model.encoder import Encoder, FastokensEncoder

fastokens = pytest.importorskip("fastokens")

WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
PARTS = [*"ab Z1 23\n\t\r'.,/é\u0301ß中😀\u00a0\u2028\x85\x00²½", "'s", "'LL", " the", "<|im_start|>", "<|im_end|"]


@pytest.fixture(scope="module", params=["as it is", "as newer models split text"])
def encoder(request, model_folder, tmp_path_factory):
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    if request.param != "as it is":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
        tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
        tokenizer.enable_truncation(4)
        tokenizer.enable_padding(length=64)
    file = tmp_path_factory.mktemp("model") / "tokenizer.json"
    tokenizer.save(str(file))
    return FastokensEncoder(file)


@settings(max_examples=1000, deadline=None, derandomize=True, database=None)
@given(text=st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=40).map("".join), special=st.booleans())
def test_any_text_gets_the_same_ids(encoder, text, special):
    expected = Encoder.encode(encoder, text, add_special_tokens=special)
    try:
        assert encoder.encode(text, add_special_tokens=special) == expected
    except RequestError:
        [spelt] = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(text)
        assert None in map(encoder.tokenizer.token_to_id, spelt[0]), "only a byte with no token may be refused"


def test_it_does_not_start_on_a_kind_of_tokenizer_that_it_lacks(tmp_path):
    Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2})).save(str(tmp_path / "tokenizer.json"))
    assert Encoder(tmp_path / "tokenizer.json").encode("ab", add_special_tokens=True) == [1, 2]
    with pytest.raises(SetupError, match="leave out --fastokens"):
        FastokensEncoder(tmp_path / "tokenizer.json")


def test_it_does_not_start_if_it_misreads_the_file(model_folder, monkeypatch):
    file, load = model_folder / "tokenizer.json", fastokens.Tokenizer.from_json_str
    misread = json.loads(file.read_text())
    misread["added_tokens"][-1]["rstrip"] = True
    monkeypatch.setattr(fastokens, "Tokenizer", SimpleNamespace(from_file=lambda _: load(json.dumps(misread))))
    with pytest.raises(SetupError, match="other ids"):
        FastokensEncoder(file)


def test_it_does_not_start_if_it_is_not_installed(model_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    with pytest.raises(SetupError, match="`fastokens` extra"):
        FastokensEncoder(model_folder / "tokenizer.json")


def test_a_text_that_makes_it_panic_is_refused_and_not_quoted(encoder, monkeypatch):
    class Panic(BaseException):
        pass

    def panic(text, _):
        raise Panic(text)

    monkeypatch.setattr(encoder, "_fast", SimpleNamespace(encode=panic))
    with pytest.raises(RequestError, match="fastokens cannot tokenize") as refusal:
        encoder.encode("my secret", add_special_tokens=False)
    assert "secret" not in str(refusal.value)
