"""An `LLM` with `encode_only`. It keeps the library's limits and its packed inputs, and computes with transformers."""

import json
from pathlib import Path
from types import SimpleNamespace


class Encoder:
    def __init__(self, args):
        import transformers

        self.args = args
        config = json.loads((Path(args.model) / "config.json").read_text()) | (args.model_kwargs or {})
        classes = {
            "Qwen3ForTextEmbedding": transformers.Qwen3Model,
            "BertForSequenceClassification": transformers.BertForSequenceClassification,
        }
        if (name := config["architectures"][0]) not in classes:
            raise ValueError(f"Unknown architecture for AutoModelForCausalLM: {name}")
        self._network = classes[name].from_pretrained(args.model).requires_grad_(False)

    def encode(self, inputs, **model_kwargs):
        import torch

        prompts = [each["prompt_token_ids"] for each in inputs]
        lengths, args = list(map(len, prompts)), self.args
        if len(prompts) > args.max_batch_size or sum(lengths) > args.max_num_tokens or max(lengths) > args.max_seq_len:
            raise ValueError("the batch exceeds max_batch_size, max_num_tokens or max_seq_len")
        if model_kwargs and args.cuda_graph_config:
            raise NotImplementedError("model_kwargs are not supported with encoder CUDA graphs")
        packed = {name: value.long().split(lengths) for name, value in model_kwargs.items()}
        outputs = []
        for index, prompt in enumerate(prompts):
            result = self._network(torch.tensor([prompt]), **{name: each[index][None] for name, each in packed.items()})
            logits = result.logits[0] if "logits" in result else result.last_hidden_state[0, -1]
            outputs.append(SimpleNamespace(logits=logits, prompt_token_ids=prompt, prompt=None))
        return outputs

    def shutdown(self):
        self._network = None
