"""Pictures on the transformers engine, against the library's own answer, and on TensorRT-LLM's stand-in."""

import sys
from dataclasses import replace
from threading import get_ident

import pytest

from segue_fleet.images import read_file
from segue_schemas.errors import RequestError
from segue_worker.caches.context import Context
from segue_worker.engines.base import Job
from segue_worker.engines.hf.loading import VISION_ARCHITECTURES
from segue_worker.model import load_model
from tests.engines.conftest import REAL_TENSORRT, STANDIN
from tests.engines.harness import LocalKv, greedy
from tests.engines.pictures import CHAT, OTHER_CHAT, TOKENS, Viewer, check_caching
from tests.engines.test_moving_caches import export, run
from tests.pictures import file_of, noise, reference_answer, save_model, showing


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {kind: save_model(tmp_path_factory.mktemp(kind), kind) for kind in VISION_ARCHITECTURES}
    return {kind: load_model(str(folder), weights=True) for kind, folder in folders.items()}


@pytest.mark.parametrize("kind", VISION_ARCHITECTURES)
async def test_answers_equal_the_librarys_alone_in_a_batch_and_resumed(launch, models, kind):
    viewer, plain = Viewer(await launch("transformers", models[kind]), models[kind]), [showing("Hi there")]
    wanted = [reference_answer(models[kind].path, each, TOKENS) for each in (CHAT, OTHER_CHAT, plain)]
    assert list(await check_caching(viewer)) == wanted[:2]
    jobs = [await viewer.submit(each, "batch") for each in (CHAT, OTHER_CHAT, plain)]
    assert [await viewer.driver.collect(job) for job in jobs] == wanted
    assert (await viewer.answer(CHAT, "resumed", prefix=wanted[0][:5]))[0] == wanted[0][5:]


async def test_a_cache_is_fetched_only_for_the_same_pictures(launch, models):
    model = models["idefics3"]
    prefill, decode = [Viewer(await launch("transformers", model, role=role), model) for role in ("prefill", "decode")]
    for messages, used in ((CHAT, True), (OTHER_CHAT, False)):
        first, job = await prefill.answer(CHAT, prefill_only=True)
        kv = LocalKv(prefill.driver.engine, job.ticket)
        rest, _ = await decode.answer(messages, prefix=first, kv=kv)
        assert kv.closes == [used] and rest == (await prefill.answer(messages, prefix=first))[0]


async def test_a_cache_with_pictures_is_lent_to_a_successor(launch, models):
    model = models["idefics3"]
    holder, asker = [Viewer(await launch("transformers", model), model) for _ in range(2)]
    wanted, job = await holder.answer(CHAT)
    made, kv = await export(holder.driver, context := Context(job.inputs, wanted[:5]))
    await run(asker.driver, context.import_job(made, kv))
    rest, resumed = await asker.answer(CHAT, prefix=wanted[:5])
    assert rest == wanted[5:] and resumed.cached_tokens >= job.inputs.images[-1].end


async def test_a_picture_that_fails_in_the_engine_ends_only_its_own_job(launch, models):
    viewer = Viewer(await launch("transformers", models["llava"]), models["llava"])
    wanted, job = await viewer.answer(CHAT)
    broken = job.inputs.images[0]._replace(picture=read_file(file_of(noise(9))[:-400], "here"))
    viewer.driver.engine.submit(failing := Job(replace(job.inputs, images=(broken,)), greedy(2)))
    with pytest.raises(RequestError, match="broken"):
        await viewer.driver.collect(failing)
    assert (await viewer.answer(CHAT))[0] == wanted


@pytest.mark.skipif(REAL_TENSORRT, reason="it looks inside the stand-in")
async def test_tensorrt_llm_gets_the_pictures_and_resumes_from_the_very_tokens_of_the_answer(
    launch, tmp_path, tokenizer, monkeypatch
):
    monkeypatch.syspath_prepend(STANDIN)
    monkeypatch.setenv("STANDIN_SHUTDOWN_MS", "0")
    model = load_model(str(save_model(tmp_path, weights=False, vocabulary=tokenizer)), weights=False)
    viewer = Viewer(await launch("tensorrt-llm", model), model)
    received = sys.modules["tensorrt_llm"].LLM.running[-1]._executor.received
    await check_caching(viewer)
    _, job = await viewer.answer(CHAT, prefill_only=True)
    assert received[-1].prompt == job.prompt and len(received[-1].images) == 2 and job.ticket is None
    with pytest.raises(RequestError):
        await export(viewer.driver, Context(job.inputs, []))

    letters = [tokenizer.token_to_id(each) for each in "Ġthe"]
    sampling = greedy(TOKENS, min_tokens=8, stop_token_ids=frozenset({2, 7}))
    rest, _ = await viewer.answer(CHAT, sampling=sampling, prefix=letters)
    assert received[-1].prompt == job.prompt + letters and len(rest) == TOKENS - 4

    # A processor may add to the end, which has the answer tokenized again, or make the prompt longer.
    real, word = sys.modules["tensorrt_llm"].LLM.preprocess, tokenizer.token_to_id("Ġthe")
    for before, after, answer in (([], [9], [word, 9]), ([9, 9], [], letters)):

        def preprocess(*arguments, before=before, after=after, **keywords):
            result = real(*arguments, **keywords)
            return replace(result, prompt_token_ids=before + result.prompt_token_ids + after)

        monkeypatch.setattr("tensorrt_llm.LLM.preprocess", preprocess)
        await viewer.answer(CHAT, sampling=sampling, prefix=letters)
        sent = received[-1]
        assert sent.prompt == before + job.prompt + answer
        assert sent.params.logits_processor[0].until_length == len(sent.prompt) + 4
    assert sent.params.prompt_ignore_length == len(job.prompt) + 2

    # Decoded pictures are large, so few jobs have them at once.
    threads = set()
    monkeypatch.setattr("tensorrt_llm.LLM.preprocess", lambda *a, **k: threads.add(get_ident()) or real(*a, **k))
    for each in (jobs := [Job(job.inputs, greedy(1)) for _ in range(5)]):
        viewer.driver.engine.submit(each)
    assert all([await viewer.driver.collect(each) for each in jobs]) and len(threads) <= 2
