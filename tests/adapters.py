"""Writes random LoRA adapters as PEFT lays them out."""

import json

import numpy
from safetensors.numpy import save_file

SMOL_LAYERS = {"model.layers.0.self_attn.q_proj": (576, 576), "model.layers.29.mlp.down_proj": (576, 1536)}


def lora_tensors(layers, rank, seed):
    random, tensors = numpy.random.default_rng(seed), {}
    for name, (outputs, inputs) in layers.items():
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            tensors[f"base_model.model.{name}.lora_{half}.weight"] = random.normal(0, 0.2, shape).astype("float32")
    return tensors


def write_adapter(folder, seed, layers=SMOL_LAYERS, rank=4, tensors=None, **settings):
    """`layers` has the shape of each that it changes. The sim engine's tokens with it are shifted by the `seed`."""
    folder.mkdir(exist_ok=True)
    targets = sorted({name.rpartition(".")[2] for name in layers})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets, "sim_seed": seed}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(lora_tensors(layers, rank, seed) | (tensors or {}), folder / "adapter_model.safetensors")
    return folder
