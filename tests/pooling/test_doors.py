"""Embeddings, rankings and scores through every door of one fleet."""

import asyncio
import json

import aiohttp
import numpy
import openai
import pytest

from segue import Client, RequestError
from tests.forking import ForkingFleet
from tests.harness import command, metric, total, until
from tests.http import batches
from tests.pooling.fleets import embedder, embeds, folder, ids, reranker, scores, texts, tokens_in
from tests.pooling.models import EMBEDDER

TENANTS = """
tenants:
  - {name: search, api_keys: [{name: indexer, key: key-search}]}
  - {name: few, api_keys: [key-few], max_requests: 3}
  - {name: metered, api_keys: [key-metered], tokens_per_minute: 500}
"""
QUERY, DOCUMENTS = "Which one?", texts(70)


@pytest.fixture(scope="module")
def fleet(model_folder):
    async def start():
        await fleet.start_nats()
        (file := fleet.folder / "tenants.yaml").write_text(TENANTS)
        fleet.front = await fleet.router("--tenants", file, "--api-key", "key-plain", "--max-memory-mib", 256)
        chat = fleet.worker("--model", model_folder, "--served-model-name", "smol")
        aliased = (embedder(fleet, "--served-model-name", "text-embedding-3-small") for _ in range(2))
        *fleet.embedders, _, _ = await asyncio.gather(*aliased, reranker(fleet), chat)

    with ForkingFleet({"SEGUE_ENGINE": "sim", "SEGUE_SIM_STEP_MS": "5", "SEGUE_HANG_TIMEOUT": "30"}) as fleet:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(start())
        yield fleet
        for each in fleet.processes:
            assert "Traceback" not in (log := each.log.read_text()), log


@pytest.fixture
async def sdk(fleet):
    async with openai.AsyncOpenAI(
        base_url=f"http://127.0.0.1:{fleet.front.port}/v1", api_key="key-plain", max_retries=0
    ) as sdk:
        yield sdk


@pytest.fixture
async def post(fleet):
    async def post(path, key="key-plain", **body):
        url, headers = f"http://127.0.0.1:{fleet.front.port}{path}", {"Authorization": f"Bearer {key}"}
        async with session.post(url, json=body, headers=headers) as response:
            return response.status, await response.json()

    async with aiohttp.ClientSession() as session:
        yield post


def vectors(answer):
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return [each.embedding for each in answer.data]


async def test_a_large_call_is_spread_over_the_workers_and_charged_once(fleet, sdk):
    before = [await metric(each, "segue_prompt_tokens_total") for each in fleet.embedders]
    answer = await sdk.with_options(api_key="key-search").embeddings.create(model="mini", input=(inputs := texts(2048)))
    assert embeds(vectors(answer), inputs)
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == tokens_in(inputs)
    shares = numpy.subtract([await metric(each, "segue_prompt_tokens_total") for each in fleet.embedders], before)
    assert min(shares) > tokens_in(inputs) / 8

    async def charged():
        return await total(fleet.embedders, "segue_key_prompt_tokens_total", tenant="search") == tokens_in(inputs)

    await until(charged)


async def test_every_form_of_input_and_output(sdk):
    inputs = texts(40)
    for given, meant in [(inputs[0], inputs[:1]), (ids(inputs[1]), inputs[1:2]), (list(map(ids, inputs)), inputs)]:
        answer = await sdk.embeddings.create(model="text-embedding-3-small", input=given, encoding_format="float")
        assert embeds(vectors(answer), meant)
        assert answer.model == "text-embedding-3-small"
    short = vectors(await sdk.embeddings.create(model="mini", input=inputs, dimensions=8))
    start = numpy.array(vectors(answer))[:, :8]
    numpy.testing.assert_allclose(short, start / numpy.linalg.norm(start, axis=1, keepdims=True), rtol=1e-5)


async def test_rerank_and_score(post):
    expected = scores(QUERY, DOCUMENTS)
    best = sorted(range(70), key=lambda at: -expected[at])[:3]
    for path, documents in [("/v1/rerank", DOCUMENTS), ("/v2/rerank", [{"text": each} for each in DOCUMENTS])]:
        _, body = await post(path, model="ranker", query=QUERY, documents=documents, top_n=3.0)
        assert body["results"] == [
            {"index": at, "relevance_score": expected[at], "document": {"text": DOCUMENTS[at]}} for at in best
        ]
    _, body = await post("/v1/score", model="ranker", text_1=[QUERY], text_2=DOCUMENTS)
    assert [each["score"] for each in body["data"]] == expected
    _, body = await post("/v1/score", model="ranker", queries=DOCUMENTS, documents=[QUERY] * 70)
    assert [each["score"] for each in body["data"]] == [scores(each, [QUERY])[0] for each in DOCUMENTS]


async def test_a_bad_call_gets_a_400_with_its_cause(post):
    hello = [{"role": "user", "content": "Hello"}]
    for path, model, body, cause in [
        ("embeddings", "smol", {"input": "a"}, "cannot make embeddings. It can generate text: use /v1/chat"),
        ("chat/completions", "mini", {"messages": hello}, "cannot generate text. It can make embeddings"),
        ("responses", "ranker", {"input": "a"}, "It can score documents: use /v1/rerank"),
        ("rerank", "mini", {"query": "a", "documents": ["b"]}, "cannot score documents"),
        ("embeddings", "mini", {}, "input"),
        ("embeddings", "mini", {"input": []}, "must have 1 to 2048 items"),
        ("embeddings", "mini", {"input": texts(2049)}, "has 2049"),
        ("embeddings", "mini", {"input": ["a", [1]]}, "must be all texts"),
        ("embeddings", "mini", {"input": [[1], []]}, "`input[1]` is empty"),
        ("embeddings", "mini", {"input": [[1]] * 40 + [[99999]]}, "`input[40]` has token id 99999"),
        ("embeddings", "mini", {"input": [1] * 257}, "maximum context length is 256"),
        ("embeddings", "mini", {"input": "a", "dimensions": 385}, "embeddings have 384"),
        ("embeddings", "mini", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("embeddings", "mini", {"input": "a", "prompt_name": "title"}, "the model has no prompts"),
        ("score", "ranker", {"text_1": ["a", "b"], "text_2": ["c"]}, "one for each of the 1 documents"),
    ]:
        status, answer = await post(f"/v1/{path}", model=model, **body)
        assert (status, cause in answer["error"]["message"]) == (400, True), answer
    assert (await post("/v1/completions", model="smol", prompt="a", max_tokens=1, input="b", query="c"))[0] == 200


async def test_tenants_keep_to_their_limits_and_a_large_call_still_fits(fleet, post):
    status, body = await post("/v1/embeddings", "key-few", model="mini", input=(inputs := texts(700)))
    assert status == 200
    assert embeds([each["embedding"] for each in body["data"]], inputs)
    async with Client(fleet.url) as client:
        assert embeds((await client.embed(inputs[:300], model="mini", tenant="few")).embeddings, inputs[:300])
    assert (await post("/v1/embeddings", "key-metered", model="mini", input=inputs))[0] == 200
    assert (await post("/v1/embeddings", "key-metered", model="mini", input=inputs))[0] == 429


async def test_the_client(fleet):
    async with Client(fleet.url) as client:
        answer = await client.embed(inputs := texts(100), model="mini")
        assert embeds(answer.embeddings, inputs)
        assert answer.usage.prompt_tokens == tokens_in(inputs)
        scored = await client.score(QUERY, DOCUMENTS, model="ranker")
        assert scored.scores == scores(QUERY, DOCUMENTS)
        assert scored.ranking[0].score == max(scored.scores)
        large = await client.embed(["word " * 300_000, "word " * 300], model="mini")
        assert large.embeddings[0] == large.embeddings[1]
        with pytest.raises(RequestError, match="It can make embeddings"):
            await client.generate("a", model="mini")


async def test_a_plain_publisher(publisher):
    async def call(subject, **fields):
        return (await (await publisher.call(f"segue.v1.{subject}", fields)).end()).last

    assert embeds((await call("embed", model="mini", input=["a", "b"]))["embeddings"], ["a", "b"])
    assert (await call("score", model="ranker", query=QUERY, documents=DOCUMENTS))["scores"] == scores(QUERY, DOCUMENTS)
    assert "needs `input`" in (await call("embed", model="mini", prompt="a"))["error"]["message"]
    assert "`seed` cannot be combined" in (await call("embed", model="mini", input="a", seed=1))["error"]["message"]
    for model, fields, cause in [
        ("smol", {"input": "a"}, "It can generate text"),
        ("mini", {"prompt": "a"}, "It can make embeddings"),
        ("mini", {"input": "a", "dimensions": 999}, "embeddings have 384"),
    ]:
        heard = await (await publisher.enqueue(f"segue.v1.queue.{model}.normal", **fields)).end()
        assert cause in heard.last["error"]["message"]


async def test_an_answer_larger_than_a_message_comes_in_frames_and_can_be_attached_to(publisher):
    async def embeddings_from(offset):
        found = []
        while True:
            frame = json.loads((await inbox.next_msg(60)).data)
            assert frame["offset"] == offset + len(found)
            found += frame["embeddings"]
            if "finish_reason" in frame:
                return found

    inbox, inputs = await publisher.nc.subscribe("frames"), texts(1000)
    request = {"id": "large", "input": inputs, "reply_to": "frames"}
    await publisher.nc.jetstream().publish("segue.v1.queue.mini.low", json.dumps(request).encode())
    assert embeds(await embeddings_from(0), inputs)
    await publisher.nc.publish("segue.v1.attach", b'{"id": "large", "offset": 333}', "frames")
    assert embeds(await embeddings_from(333), inputs[333:])


async def test_a_batch(sdk):
    bodies = [{"model": "mini", "input": texts(50)}, {"model": "smol", "input": "a"}]
    lines = [batches.line(at, url="/v1/embeddings", body=body) for at, body in enumerate(bodies)]
    batch = await batches.reach(sdk, await batches.submit(sdk, lines, "/v1/embeddings"))
    output, errors = await batches.results(sdk, batch)
    assert embeds([each["embedding"] for each in output["line 0"]["response"]["body"]["data"]], texts(50))
    assert errors["line 1"]["response"]["status_code"] == 400
    assert batch.usage.input_tokens == tokens_in(texts(50))


async def test_a_batchs_lines_take_turns_with_the_routers_memory_and_only_one_that_can_never_fit_fails(sdk):
    inputs = [[f"{at} {each}" for each in texts(500)] for at in range(4)]  # Each answer is more than a batch's share.
    bodies = [{"model": "mini", "input": each} for each in inputs]
    bodies[2]["user"] = "a" * 600_000  # It is read again from several chunks.
    bodies.insert(3, {"model": "mini", "input": "a", "user": "a" * (9 << 20)})
    lines = [batches.line(at, url="/v1/embeddings", body=body) for at, body in enumerate(bodies)]
    batch = await batches.reach(sdk, await batches.submit(sdk, lines, "/v1/embeddings"))
    output, errors = await batches.results(sdk, batch)
    assert list(errors) == ["line 3"]
    refusal = errors["line 3"]["response"]
    assert refusal["status_code"] == 413 and "--max-memory-mib" in refusal["body"]["error"]["message"]
    for name, asked in zip(sorted(output), inputs, strict=True):
        data = output[name]["response"]["body"]["data"]
        assert len(data) == 500 and embeds([each["embedding"] for each in data[::50]], asked[::50])


async def test_a_route_cannot_mix_tasks(fleet):
    refusal = await command(fleet, "route", "mixed", "mini=60", "smol=40", status=1)
    assert "'mini' has the task `embed`, 'smol' has the task `generate`" in refusal


async def test_all_parts_of_a_call_follow_a_route_to_one_pool(fleet):
    await fleet.worker("--model", folder(EMBEDDER), "--served-model-name", "narrow", "--max-model-len", 4)
    await command(fleet, "route", "either", "mini=50", "narrow=50")
    async with Client(fleet.url) as client:

        async def listed():
            try:
                return await client.embed("a", model="either")
            except RequestError:
                return None

        await until(listed)
        answers = [await client.embed(texts(200), model="either", id=f"routed-{at}") for at in range(8)]
    assert {each.usage.prompt_tokens for each in answers} == {4 * 200, tokens_in(texts(200))}
