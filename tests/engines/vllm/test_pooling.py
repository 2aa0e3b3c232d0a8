"""vLLM's embeddings and scores equal what transformers computes."""

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from segue_worker.model import download
from tests.engines.vllm.rig import options_file
from tests.pooling.models import EMBEDDER, QUERY, RERANKER, TEXTS, assert_close, pooling


@torch.inference_mode()
def forward(kind, name, most, *columns):
    folder = download(name, weights=True)
    encoded = AutoTokenizer.from_pretrained(folder)(
        *columns, padding=True, truncation=True, max_length=most, return_tensors="pt"
    )
    return kind.from_pretrained(folder)(**encoded), encoded["attention_mask"][..., None]


async def test_embeddings(tmp_path):
    output, mask = forward(AutoModel, EMBEDDER, 256, TEXTS)
    expected = torch.nn.functional.normalize((output.last_hidden_state * mask).sum(1))
    async with pooling(EMBEDDER, "vllm", engine_options=options_file(tmp_path)) as ask:
        assert_close(await ask(input=TEXTS), expected, 1e-4)


async def test_scores_from_a_whole_worker_with_the_flags_of_vllm_serve(fleet, client, tmp_path):
    fleet.env |= {"SEGUE_ENGINE": "vllm", "SEGUE_MODEL": str(download(RERANKER, weights=True))}
    options = options_file(tmp_path, max_num_batched_tokens=512)
    worker = fleet.launch("worker", "--engine-options", options, "--", "--runner", "pooling", "--convert", "none")
    output, _ = forward(AutoModelForSequenceClassification, RERANKER, 512, [QUERY] * len(TEXTS), TEXTS)
    await fleet.router()
    await worker.ready(timeout_s=600)
    assert_close((await client.score(QUERY, TEXTS)).scores, output.logits[:, 0], 1e-3)
