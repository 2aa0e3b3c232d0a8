"""What a worker learns from a model's folder: its limits, its stop tokens and its revision."""

import subprocess
import sys

import huggingface_hub
import numpy
import pytest
from safetensors.numpy import save_file
from transformers import AutoConfig

from segue_schemas.errors import RequestError, SetupError
from segue_worker.model import ModelOptions, load_model
from tests.model.folders import HI, TEMPLATE, byte_level, edit, load, prepare, save

YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", **YARN, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def small(tmp_path):
    return save(tmp_path, byte_level())


def test_every_end_of_text_that_a_file_names_stops_an_answer(small):
    assert load(small).eos_token_ids == {2}
    edit(small, "tokenizer_config.json", eos_token="<|turn|>")
    assert load(small).eos_token_ids == {3}, "the default of the config's class is no end of text"
    edit(small, "config.json", eos_token_id=0)
    edit(small, "generation_config.json", eos_token_id=[0, 7, 50256])
    assert load(small).eos_token_ids == {0, 3, 7}


@pytest.mark.parametrize("model_type", ["llama", "home_made"])
@pytest.mark.parametrize(
    ("positions", "fields", "expected"),
    [
        (128, {"rope_scaling": None}, 128),
        (128, {"rope_scaling": {"type": "yarn", **YARN}}, 512),
        (128, {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, 512),
        (160, {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **YARN}}, 512),
        (512, {"rope_scaling": {"rope_type": "yarn", **YARN}}, 512),
        (128, {"rope_scaling": {"type": "linear", "factor": 2.0}}, 256),
        (512, {"rope_scaling": LLAMA3}, 512),
    ],
)
def test_the_context_counts_rope_scaling_once(small, model_type, positions, fields, expected):
    edit(small, "config.json", model_type=model_type, max_position_embeddings=positions, **fields)
    assert load(small).context_length == expected


def test_a_text_config_gets_its_defaults(small):
    text = {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit(small, "config.json", model_type="gemma3", text_config=text, vocab_size=..., max_position_embeddings=...)
    model, library = load(small), AutoConfig.from_pretrained(small).text_config
    assert (model.vocab_size, model.context_length) == (library.vocab_size, library.max_position_embeddings)


def test_other_names_for_the_context_are_understood(small):
    edit(small, "config.json", model_type="gpt2", n_positions=96, max_position_embeddings=...)
    assert load(small).context_length == 96


async def test_a_model_that_only_an_engine_knows_loads_and_none_of_its_code_runs(small):
    expected = (await prepare(small, messages=HI)).prompt
    (small / "own.py").write_text(f"open({str(small / 'ran')!r}, 'w')")
    text = {"vocab_size": 1000, "max_position_embeddings": 64, "eos_token_id": 3}
    edit(small, "config.json", model_type="home_made", auto_map={"AutoConfig": "own.Config"}, text_config=text)
    edit(small, "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    model = load(small)
    assert (model.vocab_size, model.context_length, model.eos_token_ids) == (1000, 64, {2, 3})
    assert (await prepare(small, messages=HI)).prompt == expected
    assert not (small / "ran").exists()


async def test_max_model_len_shortens_the_context_or_supplies_it(small):
    assert (await prepare(small, {"max_model_len": 100}, prompt=[5] * 40)).sampling.max_tokens == 60
    with pytest.raises(RequestError, match="100"):
        await prepare(small, {"max_model_len": 100}, prompt=[5] * 100)
    with pytest.raises(SetupError, match="holds 512"):
        load(small, max_model_len=513)
    edit(small, "config.json", model_type="home_made", max_position_embeddings=...)
    with pytest.raises(SetupError, match="set --max-model-len"):
        load(small)
    assert load(small, max_model_len=513).context_length == 513


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"])
@pytest.mark.parametrize(("start", "cause"), [("{", "line 1"), ("\ufeff", "BOM|line 1 column 1")])
async def test_a_file_that_is_not_json_is_named_with_the_cause(small, name, start, cause):
    edit(small, name)
    (small / name).write_text(start + (small / name).read_text())
    with pytest.raises(SetupError, match=f"{name}.*({cause})"):
        await prepare(small, prompt="Hi")


def test_the_revision_is_that_of_the_first_release(tmp_path):
    """Its workers hand streams only to workers that compute the same."""
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        (tmp_path / f"{name}.json").write_text("{}")
    (tmp_path / "config.json").write_text('{"vocab_size": 1, "max_position_embeddings": 8}')
    (tmp_path / "tokenizer.json").write_text(
        '{"added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}}'
    )
    (tmp_path / "chat_template.jinja").write_text("Hi")
    (tmp_path / "model.safetensors").write_bytes(bytes(range(256)) * 100)
    assert load_model(str(tmp_path), weights=True).revision == "5d4118a0acb23854"


def test_other_weights_are_another_revision(small):
    revisions = set()
    for weights in (b"a" * 1000, b"b" * 1000, b"b" * 1000):
        (small / "model.safetensors").write_bytes(weights)
        revisions.add(load_model(str(small), weights=True).revision)
    assert len(revisions) == 2


@pytest.mark.parametrize(
    ("name", "change", "same"),
    [
        ("config.json", {"transformers_version": "9.9", "_name_or_path": "/a", "use_cache": False}, True),
        ("config.json", {"attention_dropout": 0.1, "note": None}, True),
        ("generation_config.json", {"transformers_version": "9.9", "temperature": 0.3}, True),
        ("tokenizer_config.json", {"model_max_length": 7}, True),
        ("config.json", {"rope_theta": 7}, False),
        ("config.json", {"hidden_act": "gelu"}, False),
        ("generation_config.json", {"eos_token_id": 7}, False),
    ],
)
def test_a_revision_is_what_changes_the_output(small, name, change, same):
    before = load(small)
    edit(small, name, **change)
    assert (load(small).output_revision == before.output_revision) is same
    assert load(small).revision != before.revision


def test_weights_are_the_same_revision_however_they_are_divided_among_files(small):
    def revision(*files):
        for file in small.glob("*.safetensors"):
            file.unlink()
        for number, tensors in enumerate(files):
            save_file({name: numpy.full(64, value) for name, value in tensors.items()}, small / f"{number}.safetensors")
        return load_model(str(small), weights=True).output_revision

    assert revision({"a": 1, "b": 2}) == revision({"b": 2}, {"a": 1}) != revision({"a": 1, "b": 3})


def test_a_flag_changes_the_revision_only_if_it_changes_prompts(small):
    file = small / "mine.txt"
    file.write_text(TEMPLATE)
    assert load(small, chat_template=file, generation_config="auto", max_model_len=64).revision == load(small).revision
    file.write_text("Hi")
    edit(small, "generation_config.json", do_sample=True, temperature=0.5)
    models = [load(small), load(small, chat_template=file), load(small, generation_config="none")]
    tuned, other_template, neutral = ((model.revision, model.output_revision) for model in models)
    assert tuned == neutral and not set(tuned) & set(other_template)


def test_the_revision_flag_chooses_among_those_of_the_hub(tmp_path, monkeypatch):
    repository = tmp_path / "models--maker--model"
    (repository / "refs").mkdir(parents=True)
    for name, commit, positions in (("main", "a" * 40, 64), ("long", "b" * 40, 256)):
        (repository / "refs" / name).write_text(commit)
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        edit(save(snapshot, byte_level()), "config.json", max_position_embeddings=positions)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert [load("maker/model", revision=each).context_length for each in (None, "long")] == [64, 256]
    with pytest.raises(SetupError, match="its revision gone"):
        load_model("maker/model", weights=False, options=ModelOptions(revision="gone"))


def test_the_command_line_and_the_router_do_not_import_transformers():
    script = (
        "import sys, segue.cli, segue_router.service, segue_worker.service; sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
