"""An engine's answer with an adapter is that of merged weights, whatever else is in the batch."""

import asyncio
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from segue_schemas.errors import RequestError, SetupError
from segue_worker.engines.base import Inputs, Job
from segue_worker.engines.sim import fold, next_token
from segue_worker.model.adapter_files import fetch_adapter
from tests.adapters import lora_tensors, write_adapter
from tests.engines.conftest import STANDIN, VLLM
from tests.engines.harness import greedy, prompt_of
from tests.engines.vllm.rig import options_file

TOKENS = 6
not_on_vllm = pytest.mark.skipif(VLLM, reason="it is for another engine")


@pytest.fixture(autouse=True)
def own_cache(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("segue_worker.model.adapter_files.cache_folder", lambda: tmp_path / "cache")


def submit(driver, prompt, files):
    digest = files.digest if files else ""
    driver.engine.submit(job := Job(Inputs(prompt, digest or None, adapter=digest), greedy(TOKENS)))
    return job


@torch.no_grad()
def answer_of(module, prompt):
    tokens = list(prompt)
    for _ in range(TOKENS):
        tokens.append(int(module(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def adapter_and_merged(model, folder, seed, kinds, rank):
    module = AutoModelForCausalLM.from_pretrained(model.path, dtype=torch.float32)
    layers = {name: tuple(each.weight.shape) for name, each in module.named_modules() if name.endswith(kinds)}
    tensors = lora_tensors(layers, rank, seed)
    for name in layers:
        down, up = (torch.tensor(tensors[f"base_model.model.{name}.lora_{half}.weight"]) for half in "AB")
        module.get_submodule(name).weight.data += 2 * up @ down
    return fetch_adapter(str(write_adapter(folder, seed, layers, rank)), model), module


async def test_adapters_in_one_batch_answer_as_merged_weights_do(launch, tiny_model, tmp_path):
    options = {"engine_options": options_file(tmp_path), "enable_lora": True} if VLLM else {}
    driver = await launch("vllm" if VLLM else "transformers", tiny_model, **options)
    host, prompt = driver.engine.adapters, prompt_of(70)
    first, second = cases = [
        adapter_and_merged(tiny_model, tmp_path / "a", 1, ("_proj",), 4),
        adapter_and_merged(tiny_model, tmp_path / "b", 2, ("q_proj", "v_proj"), 8),
    ]
    for files, _ in cases:
        await host.load(files)
    cases = [first, (None, AutoModelForCausalLM.from_pretrained(tiny_model.path)), second, first]
    wanted = [answer_of(module, prompt) for _, module in cases]
    assert len(set(map(tuple, wanted))) == 3
    assert [await driver.collect(job) for job in [submit(driver, prompt, files) for files, _ in cases]] == wanted

    await host.unload(first[0].digest)
    with pytest.raises(RequestError, match="not loaded"):
        await driver.collect(submit(driver, prompt, first[0]))
    await host.load(first[0])
    assert await driver.collect(submit(driver, prompt, first[0])) == wanted[0]

    # A library that refuses an adapter goes on serving.
    wrong = write_adapter(tmp_path / "wrong", 3, {"model.layers.0.self_attn.other": (32, 32)})
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(tiny_model.path / "config.json", bare)
    with pytest.raises(SetupError, match="other"):
        await host.load(fetch_adapter(str(wrong), replace(tiny_model, path=bare)))
    assert await driver.collect(submit(driver, prompt, second[0])) == wanted[2]


@not_on_vllm
@pytest.mark.filterwarnings("ignore:.*(config file|fan_in_fan_out)")
@pytest.mark.parametrize("gpt2", [False, True])
async def test_what_peft_saves_answers_as_what_peft_merges(launch, tiny_model, tmp_path, gpt2):
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(1)
    if gpt2:
        config = GPT2Config(vocab_size=tiny_model.vocab_size, n_embd=32, n_layer=2, n_head=4, initializer_range=0.4)
        GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
        tiny_model = replace(tiny_model, path=tmp_path / "gpt2")
    patterns = {"rank_pattern": {r"1\.mlp\..*": 2}, "alpha_pattern": {"(o|c)_proj": 3}, "use_rslora": True}
    config = LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False, **patterns)
    base, prompt = AutoModelForCausalLM.from_pretrained(tiny_model.path), prompt_of(20)
    unadapted = answer_of(base, prompt)
    (tuned := get_peft_model(base, config)).save_pretrained(tmp_path / "a")
    driver = await launch("transformers", tiny_model)
    await driver.engine.adapters.load(files := fetch_adapter(str(tmp_path / "a"), tiny_model))
    merged = answer_of(tuned.merge_and_unload().eval(), prompt)
    assert await driver.collect(submit(driver, prompt, files)) == merged != unadapted


@not_on_vllm
async def test_tensorrt_llm_gets_each_adapter_under_a_number_of_its_own(launch, tiny_model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(STANDIN)
    driver, prompt = await launch("tensorrt-llm", tiny_model, enable_lora=True), prompt_of(8)
    host, layers = driver.engine.adapters, {"model.layers.0.self_attn.q_proj": (32, 32)}

    def fetch(seed, **settings):
        return fetch_adapter(str(write_adapter(tmp_path / "a", seed, layers, **settings)), tiny_model)

    adapters = [fetch(1), fetch(2)]
    await asyncio.gather(*map(host.load, adapters))
    firsts = [(await driver.collect(job))[0] for job in [submit(driver, prompt, each) for each in (None, *adapters)]]
    assert firsts == [next_token(fold(prompt) + seed, 0) for seed in range(3)]
    with pytest.raises(SetupError, match="--max-lora-rank is 16"):
        host.check(fetch(3, rank=17))
    with pytest.raises(SetupError, match="alpha_pattern"):
        host.check(fetch(3, alpha_pattern={"q_proj": 1}))
    with pytest.raises(SetupError, match="without --enable-lora"):
        (await launch("tensorrt-llm", tiny_model)).engine.adapters.check_enabled()


@not_on_vllm
async def test_sim_applies_an_adapter_beside_a_logit_bias(launch, tiny_model, tmp_path):
    driver, prompt = await launch("sim", tiny_model), prompt_of(8)
    folder = write_adapter(tmp_path / "a", 5, {"model.layers.0.self_attn.q_proj": (32, 32)})
    await driver.engine.adapters.load(files := fetch_adapter(str(folder), tiny_model))
    driver.engine.submit(job := Job(Inputs(prompt, adapter=files.digest), greedy(1, logit_bias=((3, -1.0),))))
    assert await driver.collect(job) == [next_token(fold(prompt) + 5, 0)]
