"""Real models that embed and score, and a way to drive an engine with requests for them."""

import asyncio
from contextlib import asynccontextmanager

import numpy

from segue_schemas.request import Request
from segue_worker.engines import EngineOptions, create_engine
from segue_worker.engines.base import Inputs, Job
from segue_worker.model import ModelOptions, load_model
from segue_worker.model.prompts import Prompts

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has 3.5 million inhabitants.",
    "  A cat SITS outside.\n",
    "Größe 你好 👩‍🚀",
    "Ok",
    "far too long " * 300,
]


@asynccontextmanager
async def pooling(source, engine_name="transformers", model_options=None, **options):
    """Gives a function from a request's fields to its vectors, as a worker would make them."""
    model = load_model(str(source), weights=True, options=model_options or ModelOptions())
    prompts, engine, news = Prompts(model), create_engine(engine_name, model, EngineOptions(**options)), asyncio.Event()
    await asyncio.to_thread(engine.load)

    async def ask(**fields):
        prompt = await prompts.prepare(Request(**fields), 0)
        engine.submit(job := Job(Inputs(prompt.prompt), prompt.sampling, pooling=prompt.pooling))
        while not job.done:
            news.clear()
            await news.wait()
        if job.error:
            raise job.error
        return numpy.stack([numpy.frombuffer(each, "<f4") for each in job.vectors])

    try:
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(engine.run(lambda _: news.set()))
            yield ask
            running.cancel()
    finally:
        engine.close()


def assert_close(found, expected, tolerance=2e-5):
    numpy.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)
