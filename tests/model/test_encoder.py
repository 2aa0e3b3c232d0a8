"""The fast tokenizer gives Hugging Face's ids, or is not used."""

import json
from types import SimpleNamespace

import fastokens
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from segue_worker.model.encoder import Encoder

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
    return Encoder(file, fast=True)


@settings(max_examples=1000, deadline=None, derandomize=True, database=None)
@given(text=st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=40).map("".join), special=st.booleans())
def test_any_text_gets_the_same_ids(encoder, text, special):
    assert encoder.fast
    expected = encoder.tokenizer.encode(text, add_special_tokens=special).ids
    assert encoder.encode(text, add_special_tokens=special) == expected


def test_a_kind_of_tokenizer_that_fastokens_lacks_still_works(tmp_path):
    Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2})).save(str(tmp_path / "tokenizer.json"))
    encoder = Encoder(tmp_path / "tokenizer.json", fast=True)
    assert (encoder.fast, encoder.encode("ab", add_special_tokens=True)) == (False, [1, 2])


def test_it_is_not_used_if_it_misreads_the_file(model_folder, tokenizer, monkeypatch):
    file, load = model_folder / "tokenizer.json", fastokens.Tokenizer.from_json_str
    misread = json.loads(file.read_text())
    misread["added_tokens"][-1]["rstrip"] = True
    monkeypatch.setattr(fastokens, "Tokenizer", SimpleNamespace(from_file=lambda _: load(json.dumps(misread))))
    text = misread["added_tokens"][-1]["content"] + " a"
    assert Encoder(file, fast=True).encode(text, add_special_tokens=False) == tokenizer.encode(text).ids


def test_a_text_that_makes_it_panic_harms_nothing(model_folder, tokenizer, caplog):
    class Panic(BaseException):
        pass

    def panic(text, _):
        raise Panic(text)

    encoder = Encoder(model_folder / "tokenizer.json", fast=True)
    encoder._fast = SimpleNamespace(encode=panic)
    assert encoder.encode("my secret", add_special_tokens=False) == tokenizer.encode("my secret").ids
    assert not encoder.fast
    assert "Panic" in caplog.text
    assert "secret" not in caplog.text


def test_it_can_be_turned_off(model_folder):
    assert not Encoder(model_folder / "tokenizer.json", fast=False).fast
