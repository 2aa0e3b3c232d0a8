"""Chat templates and the settings that reach an engine."""

import json
import shutil

import pytest

from segue_schemas.errors import RequestError, SetupError
from segue_schemas.request import Request, decode
from segue_worker.model import load_model
from segue_worker.model.prompts import Prompts

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(model_folder, tmp_path):
    for file in model_folder.glob("*.json"):
        shutil.copy(file, tmp_path)
    return tmp_path


async def prepare(folder, **fields):
    request = decode(json.dumps(fields).encode(), Request)
    return await Prompts(load_model(str(folder), weights=False)).prepare(request, 86400.0)


async def test_a_chat_is_rendered_with_the_models_template(folder, tokenizer):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts, "name": "n"}]
    assert tokenizer.decode((await prepare(folder, messages=messages)).prompt, skip_special_tokens=False) == (
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\none\ntwo<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("attack", ["{{ messages.__class__.__base__.__subclasses__() }}", "{{ messages.clear() }}"])
async def test_a_template_runs_in_a_sandbox(folder, attack):
    (folder / "chat_template.jinja").write_text(attack)
    with pytest.raises(RequestError, match="unsafe"):
        await prepare(folder, messages=HI)


async def test_a_template_sees_the_requests_date_and_special_tokens(folder, tokenizer):
    template = "{{ bos_token }}{% generation %}{{ strftime_now('%Y-%m-%d') }}{% endgeneration %}"
    (folder / "chat_template.jinja").write_text(template)
    prompt = (await prepare(folder, messages=HI)).prompt
    assert tokenizer.decode(prompt, skip_special_tokens=False) == "<|im_start|>1970-01-02"


async def test_a_model_without_a_template_says_so(folder):
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(RequestError, match="no chat template"):
        await prepare(folder, messages=HI)


async def test_defaults_fill_the_context_and_stop_at_the_end_of_text(folder):
    sampling = (await prepare(folder, prompt=[5] * 92, top_k=-1, stop_token_ids=[9])).sampling
    assert (sampling.max_tokens, sampling.temperature, sampling.top_k) == (8100, 1.0, 0)
    assert sampling.stop_token_ids == {2, 9}
    assert (await prepare(folder, prompt=[5], stop_token_ids=[9], ignore_eos=True)).sampling.stop_token_ids == {9}


def test_other_weights_are_another_revision(folder):
    revisions = set()
    for weights in (b"a" * 1000, b"b" * 1000, b"b" * 1000):
        (folder / "model.safetensors").write_bytes(weights)
        revisions.add(load_model(str(folder), weights=True).revision)
    assert len(revisions) == 2


def test_a_broken_model_folder_is_named(folder):
    (folder / "config.json").write_text("{")
    with pytest.raises(SetupError, match=r"config\.json is not a JSON object"):
        load_model(str(folder), weights=False)
