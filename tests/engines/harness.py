"""Drives an engine as a worker does, with no broker."""

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

from segue_worker.engines.base import Engine, Inputs, Job, Sampling, TransferError

_POLL_S = 0.002
_PATIENCE_S = 120


def prompt_of(length: int, seed: int = 0) -> list[int]:
    """Ordinary tokens: none is special to the tokenizer or to the sim engine."""
    return random.Random(seed).choices(range(300, 30000), k=length)


def greedy(max_tokens: int, **fields: Any) -> Sampling:
    return Sampling(max_tokens, temperature=0, **fields)


class Driver:
    """Sees only what the engine reports, and empties `Job.tokens` as it does."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.output: defaultdict[Job, list[int]] = defaultdict(list)
        self.ended: list[Job] = []
        self.task = asyncio.create_task(engine.run(self._report), name="engine")

    def _report(self, jobs: Iterable[Job]) -> None:
        asyncio.get_running_loop()  # Raises on any other thread.
        for job in jobs:
            self.output[job] += job.tokens
            assert len(job.scores) == (0 if job.sampling.logprobs is None else len(self.output[job]))
            job.tokens.clear()
            if job.done and job not in self.ended:
                self.ended.append(job)

    def submit(self, prompt: list[int], sampling: Sampling, cache_salt: str | None = None, **fields: Any) -> Job:
        job = Job(Inputs(prompt, cache_salt), sampling, **fields)
        self.engine.submit(job)
        return job

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits for a condition. A fatal engine error is raised here."""
        async with asyncio.timeout(_PATIENCE_S):
            while not condition():
                await asyncio.wait([self.task], timeout=_POLL_S)
                if self.task.done():
                    self.task.result()
                    raise AssertionError("the engine stopped running")

    async def collect(self, job: Job) -> list[int]:
        """All of a job's new tokens, or its error."""
        await self.until(lambda: job in self.ended)
        if job.error:
            raise job.error
        return self.output[job]

    async def generate(self, prompt: list[int], sampling: Sampling, **fields: Any) -> list[int]:
        return await self.collect(self.submit(prompt, sampling, **fields))

    async def idle(self) -> None:
        await self.until(lambda: self.engine.stats().kv_usage == 0)


@asynccontextmanager
async def running(engine: Engine) -> AsyncIterator[Driver]:
    await asyncio.to_thread(engine.load)
    driver = Driver(engine)
    try:
        await asyncio.sleep(0)  # `run` starts before the first `submit`.
        yield driver
    finally:
        try:
            if driver.task.cancel():
                with suppress(asyncio.CancelledError):
                    await driver.task
        finally:
            await asyncio.to_thread(engine.close)


class LocalKv:
    """A `KvSource` that reads from another engine in this process."""

    def __init__(self, holder: Engine, ticket: bytes | None, chunk_bytes: int = 4096) -> None:
        assert ticket, "the prefill job offered no cache"
        self.ticket = ticket
        self.closes: list[bool] = []
        """The `used` argument of every call to `close`."""
        self.reads = 0
        self.flowing = asyncio.Event()
        """Clear it to make reads wait."""
        self.flowing.set()
        self.fail_from_byte: int | None = None
        self._holder = holder
        self._chunk_bytes = chunk_bytes

    async def read(self, offset: int) -> bytes:
        self.reads += 1
        await self.flowing.wait()
        if self.fail_from_byte is not None and offset >= self.fail_from_byte:
            raise TransferError("the holder is gone")
        chunk = await self._holder.read_kv(self.ticket, offset, self._chunk_bytes)
        assert len(chunk) <= self._chunk_bytes
        return chunk

    def close(self, *, used: bool) -> None:
        self.closes.append(used)
        self._holder.free_kv(self.ticket)
