"""Prompts, stop tokens and decoded text are those of transformers, for each kind of vocabulary."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from segue_worker.engines.base import Sampling
from segue_worker.model.prompts import Prompts
from tests.model import folders
from tests.model.folders import edit, load, prepare, save
from tests.model.test_text import answer

KINDS = [folders.byte_level, folders.byte_fallback, folders.metaspace]
CHAT = [{"role": "system", "content": " größer 🔥"}, {"role": "user", "content": "The capital of France?"}]
TOOLS = "{% if tools is not none %}[tools]{% endif %}{% if documents is not none %}{{ raise_exception('') }}{% endif %}"
AS_ADDED = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False}
UNNAMED = {"bos_token": ..., "eos_token": ...}
LAYOUTS = {
    "plain": {},
    "tokens only in the map": {
        "tokenizer_config.json": UNNAMED,
        "special_tokens_map.json": {"bos_token": "<s>", "eos_token": {"content": "</s>", **AS_ADDED}},
    },
    "tokens as objects": {
        "tokenizer_config.json": {"eos_token": {"__type": "AddedToken", "content": "<|turn|>", **AS_ADDED}}
    },
    "tokens of the model's own": {
        "tokenizer_config.json": {
            "extra_special_tokens": {"turn_token": "<|turn|>"},
            "chat_template": folders.TEMPLATE + "{{ turn_token }}",
        }
    },
    "a test for tools": {"tokenizer_config.json": {"chat_template": TOOLS + folders.TEMPLATE}},
    "named templates": {
        "tokenizer_config.json": {
            "chat_template": [{"name": "tool_use", "template": "Hi"}, {"name": "default", "template": folders.TEMPLATE}]
        }
    },
    "JSON and training marks": {
        "tokenizer_config.json": {"chat_template": "{%generation%}{{ messages | tojson(indent=1) }}{%endgeneration%}"}
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
async def test_prompts_and_stop_tokens(tmp_path, kind, layout):
    folder = save(tmp_path, kind())
    for name, fields in LAYOUTS[layout].items():
        edit(folder, name, **fields)
    library = AutoTokenizer.from_pretrained(folder)
    chat = await prepare(folder, messages=CHAT)
    expected = library.apply_chat_template(CHAT, add_generation_prompt=True)
    assert chat.prompt == expected["input_ids"]
    assert chat.sampling.stop_token_ids == {library.eos_token_id}
    assert (await prepare(folder, prompt=" Paris  is")).prompt == library.encode(" Paris  is")


async def test_tokens_that_only_the_tokenizers_class_names_reach_the_template(tmp_path):
    folder = save(tmp_path, folders.byte_fallback())
    edit(folder, "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **UNNAMED)
    prompt = (await prepare(folder, messages=folders.HI)).prompt
    assert (prompt[0], prompt.count(2)) == (1, 1)


async def test_ids_come_from_tokenizer_json_where_the_library_differs(folder, tokenizer):
    text = "2024,  12345"
    assert (await prepare(folder, prompt=text)).prompt == tokenizer.encode(text).ids


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("model"), request.param())
    edit(folder, "tokenizer_config.json", pad_token="4")  # Special here, though not in tokenizer.json.
    return Prompts(load(folder)).vocabulary, AutoTokenizer.from_pretrained(folder)


PARTS = [" ", "  ", "\n", "The", " capital", " Paris", ".", "größer", "你好", "🔥", "\ufffd", "4", *folders.SPECIAL]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(parts=st.lists(st.sampled_from(PARTS), min_size=1, max_size=8), move=st.integers(0, 12), frame=st.integers(1, 5))
def test_decoded_chat_and_completion_text(pair, parts, move, frame):
    vocabulary, library = pair
    prompt, tokens = library.encode("Hi"), library.encode("".join(parts), add_special_tokens=False)

    def ours(chat):
        return answer(vocabulary, tokens, Sampling(len(tokens)), moves=[move], frame=frame, chat=chat)[0]

    assert ours(chat=True) == library.decode(tokens, skip_special_tokens=True)
    assert "Hi" + ours(chat=False) == library.decode(prompt + tokens, skip_special_tokens=True)


def test_every_token_of_a_real_vocabulary_decodes_as_the_library_does(folder):
    library = AutoTokenizer.from_pretrained(folder)
    tokens = list(range(len(library)))
    text = answer(Prompts(load(folder)).vocabulary, tokens, Sampling(len(tokens)), frame=200)[0]
    assert text == library.decode(tokens, skip_special_tokens=True)
