"""The packed forward pass against the library's own, and the models that it refuses."""

import json
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.hf.attention import KvBuffer, Span
from segue_worker.engines.hf.loading import ARCHITECTURES, ROPE_TYPES, load_network

OPTIONS = EngineOptions(threads=1, dtype="float32")
SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
SCALED = {"rope_theta": 100.0, "factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 16}
ROPES = {
    "default": {"rope_theta": 100.0},
    "linear": SCALED,
    "llama3": {**SCALED, **ORIGINAL, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {**SCALED, **ORIGINAL},
}
CHECKED: dict[str, list[dict[str, Any]]] = {
    "gemma3_text": [{**GROUPED, **MIXED, "head_dim": 16, "final_logit_softcapping": 3.0}],
    "gpt2": [{}, {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}],
    "llama": [{**GROUPED, "rope_parameters": {"rope_type": name, **ROPES[name]}} for name in ROPE_TYPES],
    "mistral": [{**GROUPED, "sliding_window": window} for window in (None, 6)],
    "phi3": [{**GROUPED, "sliding_window": window} for window in (None, 6)],
    "qwen2": [GROUPED, {**GROUPED, **MIXED, "use_sliding_window": True}],
    "qwen3": [{**GROUPED, "head_dim": 16}, {**GROUPED, **MIXED, "use_sliding_window": True}],
}


def save_random(folder: Path, architecture: str, fields: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **SIZES, **fields)
    stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    stock.save_pretrained(folder)
    return stock


@pytest.fixture(scope="module")
def saved_llama(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("llama")
    save_random(folder, "llama", GROUPED)
    return folder


def edited(source: Path, folder: Path, **fields: Any) -> Path:
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return folder


@pytest.mark.parametrize(
    ("architecture", "fields"), [(name, fields) for name in ARCHITECTURES for fields in CHECKED[name]]
)
@torch.inference_mode()
def test_packed_logits_equal_the_stock_ones(tmp_path: Path, architecture: str, fields: dict[str, Any]) -> None:
    stock = save_random(tmp_path, architecture, fields)
    network = load_network(tmp_path, OPTIONS)
    sequences = torch.randint(3, 128, (3, 40))
    expected = stock(sequences).logits
    buffers = [KvBuffer(network.layout, 40) for _ in sequences]
    # Chunks shorter and longer than the sliding window, next to single tokens.
    for sizes in [(13, 1, 4), (1, 9, 4), (1, 1, 17), (20, 2, 1), (1, 1, 1)]:
        spans = []
        for kv, tokens, size in zip(buffers, sequences.tolist(), sizes, strict=True):
            kv.reserve(kv.length + size)
            spans.append(Span(kv, tokens[kv.length : kv.length + size], wants_logits=True))
        for index, row in enumerate(network.forward(spans)):
            torch.testing.assert_close(row, expected[index, buffers[index].length - 1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "lfm2"}, "lfm2 models"),
        ({"model_type": "home-made"}, "home-made models"),
        ({"model_type": "mistral", **MIXED}, "ministral models"),
        ({"rope_parameters": {"rope_type": "dynamic", **SCALED}}, "dynamic rope"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic rope"),
        (
            {
                "model_type": "gemma3_text",
                "rope_parameters": {"full_attention": {"rope_type": "dynamic", **SCALED}},
                **MIXED,
            },
            "dynamic rope",
        ),
        ({"use_bidirectional_attention": True}, "bidirectional"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"num_attention_heads": "four"}, "rejects"),
        ({"num_hidden_layers": 3}, "lack 9 tensors"),
        ({"intermediate_size": 50}, "cannot load"),
    ],
)
def test_a_model_that_could_be_wrong_is_refused(
    saved_llama: Path, tmp_path: Path, fields: dict[str, Any], cause: str
) -> None:
    with pytest.raises(SetupError, match=cause):
        load_network(edited(saved_llama, tmp_path, **fields), OPTIONS)


def test_damaged_or_missing_weights_are_a_setup_error(saved_llama: Path, tmp_path: Path) -> None:
    weights = edited(saved_llama, tmp_path) / "model.safetensors"
    for damage in (lambda: weights.write_bytes(b"not weights"), weights.unlink):
        damage()
        with pytest.raises(SetupError, match="safetensors weights"):
            load_network(tmp_path, OPTIONS)


@pytest.mark.parametrize(("name", "value"), [("device", "abacus"), ("device", "cuda:99"), ("dtype", "int3")])
def test_a_bad_option_is_a_setup_error(saved_llama: Path, name: str, value: str) -> None:
    with pytest.raises(SetupError, match=value):
        load_network(saved_llama, EngineOptions(**{name: value}))


def test_the_cpu_computes_in_float32_unless_told_otherwise(saved_llama: Path, tmp_path: Path) -> None:
    folder = edited(saved_llama, tmp_path, dtype="bfloat16")
    assert load_network(folder, EngineOptions(device="cpu")).layout.dtype == torch.float32
    assert load_network(folder, EngineOptions(device="cpu", dtype="bfloat16")).layout.dtype == torch.bfloat16
