"""The clients of a retrieval pipeline, each as its own documentation uses it with a server of one's own."""

import asyncio

import pytest

from tests.pooling.fleets import embedder, embeds, reranker, scores, texts

TEXTS = texts(150)


@pytest.fixture
async def address(fleet):
    del fleet.env["SEGUE_SERVED_MODEL_NAME"]
    router, *_ = await asyncio.gather(fleet.router(), embedder(fleet), reranker(fleet))
    return f"http://127.0.0.1:{router.port}"


async def test_langchain(address):
    from langchain_openai import OpenAIEmbeddings

    model = OpenAIEmbeddings(model="mini", base_url=f"{address}/v1", api_key="unused", check_embedding_ctx_length=False)
    assert embeds(await model.aembed_documents(TEXTS), TEXTS)
    assert embeds([await model.aembed_query("Which?")], ["Which?"])


async def test_llama_index(address):
    from llama_index.embeddings.openai import OpenAIEmbedding

    model = OpenAIEmbedding(model_name="mini", api_base=f"{address}/v1", api_key="unused")
    assert embeds(await model.aget_text_embedding_batch(TEXTS), TEXTS)
    assert embeds([await model.aget_query_embedding("Which?")], ["Which?"])


@pytest.mark.parametrize("kind", ["AsyncClient", "AsyncClientV2"])
async def test_cohere(address, kind):
    import cohere

    client = getattr(cohere, kind)("unused", base_url=address)
    answer = await client.rerank(model="ranker", query="Which?", documents=TEXTS, top_n=5)
    best = sorted(enumerate(scores("Which?", TEXTS)), key=lambda each: -each[1])[:5]
    assert [(each.index, each.relevance_score) for each in answer.results] == best
