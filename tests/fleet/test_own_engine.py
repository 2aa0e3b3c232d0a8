"""An engine from outside the project, which uses only what the contract has had since it was first published."""

import signal

from tests.fleet.test_engine_failures import worker_with
from tests.harness import metric, until

ENGINE = """
import asyncio
from segue_worker.engines import sim
from segue_worker.engines.base import EngineStats

class Counting:
    def __init__(self, model, options):
        self.context_length, self._made, self._stats = model.context_length, {}, EngineStats()
        assert options.max_concurrency > 0
    def load(self): pass
    def close(self): pass
    def stats(self): return self._stats
    def resumes_exactly(self, sampling): return True
    def abort(self, job): self._made.pop(job, None)
    def submit(self, job):
        assert (job.cache_salt is None) == (job.hashed_salt is None)
        self._made[job] = len(job.prefix)
    async def run(self, report):
        while True:
            await asyncio.sleep(0.01)
            self._stats.progress += 1
            jobs = list(self._made)
            for job in jobs:
                self._made[job] += 1
                job.tokens.append(job.prompt[0] + self._made[job])
                job.done = self._made[job] >= job.sampling.max_tokens
                if job.done:
                    self.abort(job)
            report(jobs)

sim.SimEngine = Counting
"""


async def test_an_answer_moves_between_two_such_engines(fleet, publisher):
    first = worker_with(fleet, ENGINE)
    await first.ready()
    second = worker_with(fleet, ENGINE, "--role", "decode")
    await second.ready()
    heard = await publisher.enqueue(prompt=[300], max_tokens=100, cache_salt="mine")
    await until(lambda: heard.tokens)
    first.signal(signal.SIGTERM)
    assert (await heard.end()).tokens == list(range(301, 401))
    assert await metric(second, "segue_generation_tokens_total") > 0
