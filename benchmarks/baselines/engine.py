"""Drives the transformers engine with no worker around it.

Each line of input is `[max_tokens, prompts]`, and each line of output is the answers, all as token ids in JSON.
"""

import asyncio
import json
import sys
from collections.abc import Iterable

import uvloop

from segue_worker.engines import EngineOptions, create_engine
from segue_worker.engines.base import Inputs, Job, Sampling
from segue_worker.model import load_model


async def generate(folder: str, threads: int, batch: int) -> None:
    options = EngineOptions(max_concurrency=batch, threads=threads)
    engine = create_engine("transformers", load_model(folder, weights=True), options)
    await asyncio.to_thread(engine.load)
    ended: asyncio.Queue[Job] = asyncio.Queue()

    def report(jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.done:
                ended.put_nowait(job)

    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(engine.run(report), name="engine")
        print("ready", flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            max_tokens, prompts = json.loads(line)
            jobs = [Job(Inputs(prompt), Sampling(max_tokens, temperature=0)) for prompt in prompts]
            for job in jobs:
                engine.submit(job)
            while not all(job.done for job in jobs):
                await ended.get()
            print(json.dumps([job.tokens for job in jobs]), flush=True)
        running.cancel()
    engine.close()


if __name__ == "__main__":
    uvloop.run(generate(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
