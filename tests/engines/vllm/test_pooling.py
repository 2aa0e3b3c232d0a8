"""vLLM's embeddings and scores equal what transformers computes."""

import asyncio
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from vllm.outputs import RequestError as Reported
from vllm.v1.engine.exceptions import EngineGenerateError

from segue_schemas.errors import RequestError
from segue_worker.engines.vllm.library import Library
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


async def test_embeddings_also_beside_an_input_that_vllm_refuses(tmp_path, monkeypatch):
    output, mask = forward(AutoModel, EMBEDDER, 256, TEXTS)
    expected = torch.nn.functional.normalize((output.last_hidden_state * mask).sum(1))
    async with pooling(EMBEDDER, "vllm", engine_options=options_file(tmp_path)) as ask:
        assert_close(await ask(input=TEXTS), expected, 1e-4)
        monkeypatch.setattr("segue_worker.model.passages.check_inputs_fit", Mock())
        refused, other = await asyncio.gather(ask(input=[[101, 10**6]]), ask(input=TEXTS[:2]), return_exceptions=True)
        assert refused.code == "invalid_request"
        assert_close(other, expected[:2], 1e-4)


@pytest.mark.parametrize(
    ("outcome", "dead", "raised"),
    [
        (EngineGenerateError(), False, RequestError),
        (Reported("paused", "It is paused.", retryable=True).to_exception(), False, RequestError),
        (Mock(outputs=Mock(data=torch.empty(0)), error=Reported("miss", "It is gone.")), False, RequestError),
        (EngineGenerateError(), True, EngineGenerateError),
    ],
)
async def test_an_error_is_fatal_only_if_the_engine_is_dead(outcome, dead, raised):
    async def encode(*_):
        if isinstance(outcome, Exception):
            raise outcome
        yield outcome

    with pytest.raises(raised):
        await Library.encode(Mock(llm=Mock(encode=encode), dead=dead), "name", {}, None)


async def test_scores_from_a_whole_worker_with_the_flags_of_vllm_serve(fleet, client, tmp_path):
    fleet.env |= {"SEGUE_ENGINE": "vllm", "SEGUE_MODEL": str(download(RERANKER, weights=True))}
    options = options_file(tmp_path, max_num_batched_tokens=512)
    worker = fleet.launch("worker", "--engine-options", options, "--", "--runner", "pooling", "--convert", "none")
    output, _ = forward(AutoModelForSequenceClassification, RERANKER, 512, [QUERY] * len(TEXTS), TEXTS)
    await fleet.router()
    await worker.ready(timeout_s=600)
    assert_close((await client.score(QUERY, TEXTS)).scores, output.logits[:, 0], 1e-3)
