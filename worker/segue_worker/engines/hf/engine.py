"""The event loop's side of the engine, and the thread that steps the batch.

The two share no job. Commands go to the thread through a queue that it empties before every step, and
outcomes come back once a step. An outcome for a job that was aborted meanwhile is dropped on arrival.
"""

import asyncio
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from segue_schemas.errors import RequestError
from segue_worker.engines import EngineOptions
from segue_worker.engines.base import EngineStats, Job, KvSource, Report, Sampling, TransferError, not_cached
from segue_worker.engines.grammar import Grammars, on_compiler
from segue_worker.engines.hf.adapters import PeftAdapters
from segue_worker.engines.hf.attention import KvLayout
from segue_worker.engines.hf.batch import Batch, Outcome, Request
from segue_worker.engines.hf.loading import load_network, memory_bytes
from segue_worker.engines.hf.prefix_cache import PrefixCache
from segue_worker.engines.hf.vision import Encoder
from segue_worker.engines.hf.wire import Export, describe, receive
from segue_worker.model import Model

log = logging.getLogger(__name__)

_MEMORY_SHARE = 1 / 8
"""The most that the prefix cache may take of the device's memory, and uncollected caches of the host's."""
_BURST_GAP_S = 0.005
_BURST_S = 0.025


class TransformersEngine:
    _layout: KvLayout
    _max_export_tokens: int

    def __init__(self, model: Model, options: EngineOptions) -> None:
        self.context_length = model.context_length
        self.image_options: dict[str, object] = {}
        self._encoder: Encoder | None = None
        self.adapters = PeftAdapters(model, options)
        self._model = model
        self._options = options
        self._grammars = Grammars(model)
        self._commands: queue.SimpleQueue[Callable[[Batch], None] | None] = queue.SimpleQueue()
        self._batch: Batch | None = None
        self._stats = EngineStats()
        """The batch's thread counts steps and prefills, and the event loop all else."""
        self._thread: threading.Thread | None = None
        self._tasks = asyncio.TaskGroup()
        self._requests: dict[Job, Request] = {}
        self._jobs: dict[Request, Job] = {}
        self._preparing: dict[Job, asyncio.Task[None]] = {}
        self._sources: dict[Job, KvSource] = {}
        self._exports: dict[bytes, Export] = {}
        self._results: asyncio.Queue[list[Outcome] | BaseException] = asyncio.Queue()
        self._chunks_read = 0

    def load(self) -> None:
        network = load_network(self._model.path, self._options)
        layout = self._layout = network.layout
        self._encoder = self._model.sight and Encoder(network.module, self._model.sight)
        self.adapters.module = network.module
        cache_tokens = min(self._options.prefix_cache_tokens, self._tokens_in_share(layout.device))
        self._max_export_tokens = self._tokens_in_share(torch.device("cpu"))
        self._batch = Batch(network, self._model, PrefixCache(cache_tokens), self._stats)
        self._stats.kv_transport = f"transformers/{layout.dtype}" if cache_tokens else ""
        log.info("running on %s in %s, with a prefix cache of %d tokens", layout.device, layout.dtype, cache_tokens)

    def close(self) -> None:
        self._commands.put(None)
        if self._encoder:
            self._encoder.close()
        if self._thread is not None:
            self._thread.join()
        self._exports.clear()
        self._batch = None

    def resumes_exactly(self, sampling: Sampling) -> bool:
        return True

    def stats(self) -> EngineStats:
        # KV memory is allocated on demand, so its limit is a full context in every slot.
        limit = self._options.max_concurrency * self._model.context_length
        held = self._export_tokens() + (self._batch.held_tokens if self._batch else 0)
        progress = self._stats.progress + self._chunks_read + (self._encoder.progress if self._encoder else 0)
        return replace(self._stats, progress=progress, kv_usage=min(1.0, held / limit))

    def submit(self, job: Job) -> None:
        if problem := _problem_with(job, self._model):
            if job.kv is not None:
                job.kv.close(used=False)
            raise RequestError("invalid_request", problem)
        request = Request(replace(job, prefix=job.prefix[:]), lora=self.adapters.handle_for(job))
        self._requests[job], self._jobs[request] = request, job
        if job.counts:
            self._stats.context_tokens += job.context_tokens
        if job.kv is not None:
            self._sources[job] = job.kv
        if job.kv is None and job.sampling.constraint is None and not job.inputs.images:
            self._commands.put(partial(Batch.add, request=request))
        else:
            self._preparing[job] = self._tasks.create_task(self._prepare(job, request), name="engine-prepare")

    def abort(self, job: Job) -> None:
        if request := self._requests.pop(job, None):
            del self._jobs[request]
            self._commands.put(partial(Batch.remove, request=request))
        if task := self._preparing.pop(job, None):
            task.cancel()
        self._close_source(job, used=False)

    async def read_kv(self, ticket: bytes, offset: int, limit: int) -> bytes:
        if ticket not in self._exports:
            raise TransferError("the cache is gone")
        return self._exports[ticket].read(offset, limit)

    def free_kv(self, ticket: bytes) -> None:
        self._exports.pop(ticket, None)

    async def run(self, report: Report) -> None:
        loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run_thread, args=(self._batch, loop), name="engine", daemon=True)
        self._thread.start()
        try:
            async with self._tasks:
                while isinstance(result := await self._results.get(), list):
                    if jobs := [job for outcome in result if (job := self._apply(outcome))]:
                        report(jobs)
                for task in self._preparing.values():
                    task.cancel()
            raise result
        finally:
            self._commands.put(None)
            for job in list(self._sources):
                self._close_source(job, used=False)

    def _run_thread(self, batch: Batch, loop: asyncio.AbstractEventLoop) -> None:
        def post(result: list[Outcome] | BaseException) -> None:
            with suppress(RuntimeError):  # The loop may close during the last step.
                loop.call_soon_threadsafe(self._results.put_nowait, result)

        try:
            with torch.inference_mode():
                while self._take_commands(batch):
                    if outcomes := batch.step():
                        post(outcomes)
        except BaseException as error:  # A panic in llguidance is no Exception.
            post(error if isinstance(error, Exception) else RuntimeError(f"the engine failed: {error!r}"))

    def _take_commands(self, batch: Batch) -> bool:
        """Waits until there is a step to take. False means stop."""
        burst_ends_at = 0.0
        while True:
            # Jobs that miss the first step of an idle CPU are prefilled a few tokens a step, so it waits for a burst.
            wait_s = max(0.0, min(_BURST_GAP_S, burst_ends_at - time.monotonic())) if batch.busy else None
            try:
                command = self._commands.get(timeout=wait_s)
            except queue.Empty:
                return True
            if command is None:
                return False
            if wait_s is None and self._layout.device.type == "cpu":
                burst_ends_at = time.monotonic() + _BURST_S
            command(batch)

    def _apply(self, outcome: Outcome) -> Job | None:
        if (job := self._jobs.get(outcome.request)) is None:
            return None
        if outcome.token is not None:
            job.tokens.append(outcome.token)
            job.cached_tokens = outcome.request.cached_tokens
        if outcome.scores is not None:
            job.scores.append(outcome.scores)
            job.prompt_scores = (lambda at: outcome.request.prompt_scores[at - 1]) if job.score_prompt else None
        if outcome.export is not None:
            job.ticket = self._hold(outcome.export)
        if outcome.done:
            job.done, job.error = True, outcome.error
            del self._jobs[outcome.request], self._requests[job]
        return job

    def _hold(self, export: Export) -> bytes | None:
        """A ticket, unless decoders are so far behind that the next must recompute."""
        if self._exports and self._export_tokens() + export.tokens > self._max_export_tokens:
            return None
        ticket = secrets.token_bytes(16)
        self._exports[ticket] = export
        return ticket

    async def _prepare(self, job: Job, request: Request) -> None:
        """The slow work that comes before a job joins the batch."""
        try:
            if constraint := job.sampling.constraint:
                request.guide = await on_compiler(self._grammars.start, constraint, job.prefix)
            if job.kv is not None:
                request.transferred = await self._fetch(request, job.kv)
                if job.cached_only and request.transferred is None:
                    raise not_cached()
            if job.inputs.images and self._encoder and request.transferred is None:
                self._close_source(job, used=False)
                request.features = await self._encoder.encode(job.inputs)
        except RequestError as error:
            self._results.put_nowait([Outcome(request, error=error)])
            self._close_source(job, used=False)
        else:
            self._close_source(job, used=request.transferred is not None)
            self._commands.put(partial(Batch.add, request=request))
        self._preparing.pop(job, None)

    async def _fetch(self, request: Request, source: KvSource) -> torch.Tensor | None:
        async def read(offset: int) -> bytes:
            chunk = await source.read(offset)
            self._chunks_read += 1
            return chunk

        job = request.job
        header = describe(self._layout, self._model.revision, (job.prompt + job.prefix)[:-1], job.inputs.images)
        try:
            async with asyncio.timeout(self._options.transfer_timeout_s):
                return await receive(read, header, self._layout)
        except Exception as error:
            log.warning("a KV transfer failed: %r", error)
            return None

    def _close_source(self, job: Job, *, used: bool) -> None:
        if (source := self._sources.pop(job, None)) is not None:
            source.close(used=used)

    def _export_tokens(self) -> int:
        return sum(export.tokens for export in self._exports.values())

    def _tokens_in_share(self, device: torch.device) -> int:
        return int(memory_bytes(device) * _MEMORY_SHARE) // self._layout.token_bytes


def _problem_with(job: Job, model: Model) -> str | None:
    """What would make the forward pass fail, and every other job with it."""
    context = job.prompt + job.prefix
    if not context:
        return "the prompt is empty"
    if len(context) >= model.context_length:
        return f"{len(context)} tokens leave no room in the model's context of {model.context_length}"
    if min(context) < 0 or max(context) >= model.vocab_size:
        return f"token ids must be from 0 to {model.vocab_size - 1}"
    return None
