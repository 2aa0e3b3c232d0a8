"""Embeddings and scores behind the engine contract. A step has the inputs of several jobs, the most urgent first."""

import asyncio
import importlib
import math
from dataclasses import dataclass, field
from typing import Any

import numpy

from segue_schemas.errors import RequestError, SetupError
from segue_schemas.pooling import PART_INPUTS, check_dimensions
from segue_worker.engines import EngineOptions
from segue_worker.engines.base import EngineStats, Job, Passage, Pooling, Report, Sampling, TransferError
from segue_worker.engines.pooling.backend import Backend, Row
from segue_worker.model import Model
from segue_worker.model.pooler import Pooler

_BACKENDS = {"transformers": "hf", "vllm": "vllm", "tensorrt-llm": "tensorrt", "sim": "sim"}
_SPARE_STEPS = 2
"""A worker holds the work of so many steps beyond those that run. The rest stays in the queue, for any worker."""
_FEWEST_JOBS = 4
_RECENT = 0.25
_LEAST_NORM = 1e-12


@dataclass(slots=True)
class _Progress:
    pooling: Pooling
    taken: int = 0
    vectors: dict[int, bytes] = field(default_factory=dict)


class PoolingEngine:
    _backend: Backend

    def __init__(self, name: str, model: Model, pooler: Pooler, options: EngineOptions) -> None:
        if options.role != "both":
            raise SetupError("a model that embeds or scores has no decoding to split off: leave out --role")
        self._name, self._model, self._pooler, self._options = name, model, pooler, options
        self.image_options = None
        self._jobs: dict[Job, _Progress] = {}
        self._work = asyncio.Event()
        self._stats = EngineStats()
        self._steps_a_job = 1.0

    @property
    def context_length(self) -> int:
        return self._backend.context_length

    def load(self) -> None:
        module = importlib.import_module(f"{__package__}.{_BACKENDS[self._name]}")
        backend = self._backend = module.load(self._model, self._pooler, self._options)
        filling = max(self._options.max_concurrency, backend.step_inputs * backend.steps_at_once)
        self._stats.max_jobs = filling if self._options.auto_concurrency else self._options.max_concurrency
        self._stats.own_metrics = backend.metrics
        self._steps_a_job = PART_INPUTS / backend.step_inputs

    def close(self) -> None:
        self._backend.close()

    def resumes_exactly(self, sampling: Sampling) -> bool:
        """Another worker would have to begin again, so a job is best finished where it is."""
        return False

    def stats(self) -> EngineStats:
        fitting = math.ceil((self._backend.steps_at_once + _SPARE_STEPS) / self._steps_a_job)
        self._stats.fitting_jobs = self._stats.job_limit = min(max(_FEWEST_JOBS, fitting), self._stats.max_jobs or 1)
        return self._stats

    def submit(self, job: Job) -> None:
        pooling, backend = job.pooling or Pooling([Passage(job.prompt)]), self._backend
        check_dimensions(pooling.dimensions, self._stats.dimensions)
        self._jobs[job] = _Progress(pooling)
        self._work.set()
        if not job.canary:
            self._stats.context_tokens += job.context_tokens
            steps = max(len(pooling.passages) / backend.step_inputs, job.context_tokens / backend.step_tokens)
            self._steps_a_job += _RECENT * (min(steps, 1.0) - self._steps_a_job)

    def abort(self, job: Job) -> None:
        self._jobs.pop(job, None)

    async def read_kv(self, ticket: bytes, offset: int, limit: int) -> bytes:
        raise TransferError("a model that embeds or scores keeps no cache")

    def free_kv(self, ticket: bytes) -> None:
        pass

    async def run(self, report: Report) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(self._backend.steps_at_once):
                    tasks.create_task(self._run_steps(report), name="pooling")
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    async def _run_steps(self, report: Report) -> None:
        while True:
            if step := self._take():
                results = await self._backend.encode([row for _, row in step])
                self._stats.progress += 1
                report([row.job for (at, row), each in zip(step, results, strict=True) if self._keep(row, at, each)])
            else:
                self._work.clear()
                await self._work.wait()

    def _take(self) -> list[tuple[int, Row]]:
        """The next step's rows, each with its place in its job."""
        backend, step, tokens = self._backend, list[tuple[int, Row]](), 0
        for job in sorted(self._jobs, key=lambda each: (not each.canary, -each.priority)):
            progress = self._jobs[job]
            pooling = progress.pooling
            while progress.taken < len(pooling.passages) and (not step or step[0][1].pooling.prompt == pooling.prompt):
                passage = pooling.passages[progress.taken]
                tokens += len(passage.tokens)
                if step and (len(step) == backend.step_inputs or tokens > backend.step_tokens):
                    return step
                step.append((progress.taken, Row(passage, job, pooling)))
                progress.taken += 1
        return step

    def _keep(self, row: Row, at: int, result: Any) -> bool:
        """Whether the job has ended with this vector or error."""
        job, count = row.job, len(row.pooling.passages)
        if (progress := self._jobs.get(job)) is None:
            return False
        if isinstance(result, RequestError):
            job.error = result
        elif numpy.isfinite(vector := numpy.asarray(result, "<f4")).all():
            self._stats.dimensions = len(vector[: self._pooler.dimensions])
            progress.vectors[at] = self._shortened(vector, row.pooling.dimensions).tobytes()
            if len(progress.vectors) < count:
                return False
            job.vectors = [progress.vectors[index] for index in range(count)]
            self._stats.count_prefill(job, job.context_tokens, 0)
        else:
            job.error = RequestError("engine_error", "the model gave a number that is not finite: try a wider --dtype")
        job.done = True
        del self._jobs[job]
        return True

    def _shortened(self, vector: Any, dimensions: int | None) -> Any:
        """As at OpenAI, an embedding of length 1 still has that length when a caller asks for fewer dimensions."""
        cut = vector[: dimensions or self._pooler.dimensions]
        if dimensions and self._pooler.normalizes:
            return cut / numpy.float32(max(float(numpy.linalg.norm(cut)), _LEAST_NORM))
        return cut
