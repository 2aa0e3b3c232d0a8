"""Drives the pooling engine with no worker around it. Its tokenizing is included, as it is in the fleet.

Each line of input is a list of texts in JSON. Each line of output has the first number of each embedding.
"""

import asyncio
import json
import sys

import uvloop

from segue_schemas.pooling import FLOAT_BYTES, floats_of
from segue_schemas.request import Request
from segue_worker.engines import EngineOptions, create_engine
from segue_worker.engines.base import Inputs, Job
from segue_worker.model import load_model
from segue_worker.model.prompts import Prompts


async def embed(folder: str, threads: int) -> None:
    model = load_model(folder, weights=True)
    prompts, engine = Prompts(model), create_engine("transformers", model, EngineOptions(threads=threads))
    await asyncio.to_thread(engine.load)
    news = asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(engine.run(lambda _: news.set()), name="engine")
        print("ready", flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            prompt = await prompts.prepare(Request(input=json.loads(line)), 0)
            engine.submit(job := Job(Inputs(prompt.prompt), prompt.sampling, pooling=prompt.pooling))
            while not job.done:
                news.clear()
                await news.wait()
            print(json.dumps([floats_of(each[:FLOAT_BYTES])[0] for each in job.vectors]), flush=True)
        running.cancel()


if __name__ == "__main__":
    uvloop.run(embed(sys.argv[1], int(sys.argv[2])))
