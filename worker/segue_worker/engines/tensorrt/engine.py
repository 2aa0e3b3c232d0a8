"""TensorRT-LLM behind the engine contract. This half lives on the worker's event loop and owns the jobs."""

import asyncio
import logging
import os
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from segue_schemas.errors import RequestError, SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.base import EngineStats, Job, KvSource, Report, Sampling, TransferError, not_cached
from segue_worker.engines.grammar import Grammars, on_compiler
from segue_worker.engines.kv_budget import KvBudget
from segue_worker.engines.tensorrt import request, slices
from segue_worker.engines.tensorrt.adapters import TensorRtAdapters
from segue_worker.engines.tensorrt.attempt import Attempt, add_scores
from segue_worker.engines.tensorrt.backlog import Backlog
from segue_worker.engines.tensorrt.resident import Resident
from segue_worker.engines.tensorrt.runner import Runner, Sample, Stream, Update
from segue_worker.engines.tensorrt.ticket import Handle, decode_ticket, encode_ticket
from segue_worker.model import Model

if TYPE_CHECKING:
    from segue_worker.engines.tensorrt.library import Library

log = logging.getLogger(__name__)

_MIN_KV_USAGE = 1e-6
_THREAD_EXIT_S = 1.0
_MID_ANSWER_PRIORITY = 0.05
"""Half a step, so that an answer's next slice goes before new requests of its priority."""


class TensorRtEngine:
    _library: "Library"
    _budget: KvBudget
    _report: Report
    _fatal: asyncio.Future[None]

    def __init__(self, model: Model, options: EngineOptions) -> None:
        self.adapters = TensorRtAdapters(model, options, lambda files: self._library.add_adapter(files))
        self._model = model
        self._options = options
        self._grammars = Grammars(model)
        self._runner: Runner | None = None
        self._tasks = asyncio.TaskGroup()
        self._attempts: dict[Job, Attempt] = {}
        self._jobs: dict[Stream, Job] = {}
        self._open_kv: dict[Job, KvSource] = {}
        self._transfers: dict[Stream, Job] = {}
        """Unlike `_jobs`, it keeps an aborted job until its transfer is over."""
        self._ticket_deadlines: dict[bytes, float] = {}
        self._backlog, self._resident = Backlog(), Resident()
        self._stats = EngineStats()
        self._sampled_kv_usage = 0.0

    def load(self) -> None:
        # Set before the import, which may start the MPI runtime whose children inherit the environment.
        if not self._options.engine_telemetry:
            os.environ["TRTLLM_NO_USAGE_STATS"] = "1"
        try:
            from segue_worker.engines.tensorrt.library import Library
        except ImportError as error:
            raise SetupError(f"TensorRT-LLM cannot be imported: {error}") from error
        self._library = Library(self._model, self._options)
        self._stats.kv_transport = self._library.capabilities.kv_transport
        capacity_tokens = self._library.kv_capacity_tokens
        self._budget = KvBudget(self._library.capabilities.max_jobs, self.context_length, capacity_tokens)

    def close(self) -> None:
        if self._runner:
            self._runner.stop()
            self._runner.join(_THREAD_EXIT_S)
        self._library.shutdown()

    @property
    def image_options(self) -> dict[str, object] | None:
        return {} if self._library.takes_images else None

    @property
    def context_length(self) -> int:
        """Once loaded, the model's or less."""
        return self._library.capabilities.context_length

    def resumes_exactly(self, sampling: Sampling) -> bool:
        return request.resumes_exactly(sampling)

    def stats(self) -> EngineStats:
        # Samples lag, and an idle engine sends none, so they are trusted only for how much is held.
        held = self._jobs or self._ticket_deadlines
        self._stats.kv_usage = max(self._sampled_kv_usage, _MIN_KV_USAGE) if held else 0.0
        self._budget.fill_in(self._stats)
        return self._stats

    async def run(self, report: Report) -> None:
        self._report = report
        self._fatal = asyncio.get_running_loop().create_future()
        self._runner = Runner(self._library, self._on_updates, self._on_sample, self._on_fatal)
        try:
            async with self._tasks:
                await self._fatal
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__
        finally:
            self._runner.stop()
            for job in list(self._open_kv):
                self._close_kv(job, used=False)

    def submit(self, job: Job) -> None:
        if job.kv:
            self._open_kv[job] = job.kv
        try:
            request.check(job, self._model, self._library.capabilities)
            self.adapters.handle_for(job)
        except RequestError:
            self._close_kv(job, used=False)
            raise
        if job.cached_only and job.inputs.images:  # A ticket lacks the positions that pictures have shifted.
            self._close_kv(job, used=False)
            raise not_cached()
        running = ((other, each.output) for other, each in self._attempts.items() if each.counted)
        if job.cached_only and job.kv is None and not self._resident.holds(job, running):
            raise not_cached()
        if self._fatal.done():
            # The job waits to be handed off with the others. Failing it would lose it.
            self._close_kv(job, used=False)
            return
        attempt = self._attempts[job] = Attempt(job.prefix[:])
        self._budget.add(job, len(job.prompt) + self._slice_end(job, len(job.prefix)))
        if job.counts:
            self._stats.context_tokens += job.context_tokens
        if job.inputs.images or request.can_replay(job, self._library.capabilities, 0):
            self._close_kv(job, used=False)
        if job in self._open_kv or job.sampling.constraint:
            attempt.preparing = self._tasks.create_task(self._prepare(job), name="tensorrt-prepare")
        else:
            self._start(job, None)

    def abort(self, job: Job) -> None:
        if (attempt := self._forget(job)) is None:
            return
        if attempt.stream and self._runner:
            self._runner.abort(attempt.stream)
        elif attempt.preparing:
            attempt.preparing.cancel()
            self._close_kv(job, used=False)

    async def read_kv(self, ticket: bytes, offset: int, limit: int) -> bytes:
        """The engines move the cache themselves, so this only tells a decoder that it is still there."""
        if self._ticket_deadlines.get(ticket, 0) <= time.monotonic():
            raise TransferError("the cache is gone")
        return b""

    def free_kv(self, ticket: bytes) -> None:
        """Withdraws the offer. The engine frees the blocks once fetched, or at its own transfer timeout."""
        self._ticket_deadlines.pop(ticket, None)

    async def _prepare(self, job: Job) -> None:
        try:
            if constraint := job.sampling.constraint:
                # The engine compiles a schema inside its step, where a bad one can fail the whole batch.
                await on_compiler(self._grammars.start, constraint, [])
        except RequestError as error:
            self._close_kv(job, used=False)
            self._end(job, error)
            self._report([job])
            return
        kv = self._open_kv.get(job)
        self._start(job, await self._offered(job, kv) if kv else None)

    async def _offered(self, job: Job, kv: KvSource) -> Handle | None:
        capabilities = self._library.capabilities
        handle = decode_ticket(kv.ticket, capabilities.release, job.prompt, job.prefix)
        if handle is None or not capabilities.transfers_kv:
            log.warning("recomputing a KV cache that this engine cannot take")
            return None
        try:
            # Asked for a cache that is gone, the engine would wait out its whole timeout.
            await kv.read(0)
        except TransferError as error:
            log.info("recomputing a KV cache: %s", error)
            return None
        return handle

    def _start(self, job: Job, handle: Handle | None) -> None:
        """Withdraws the job's earlier stream, if it has one."""
        attempt = self._attempts[job]
        if job.cached_only and job.kv and handle is None:
            self._close_kv(job, used=False)
            self._end(job, not_cached())
            self._report([job])
            return
        if attempt.stream and self._runner:
            del self._jobs[attempt.stream]
            self._runner.abort(attempt.stream)
        rest = replace(job, prefix=attempt.output, score_prompt=job.score_prompt and not attempt.output)
        end = self._slice_end(job, len(attempt.output))
        built = request.build(rest, end, self._model, self._library.capabilities, handle, attempt.failed_replays)
        if len(attempt.output) > len(job.prefix):
            built = replace(built, priority=min(1.0, built.priority + _MID_ANSWER_PRIORITY))
        stream = attempt.stream = Stream(built)
        attempt.echoed, attempt.answered = 0, False
        self._jobs[stream] = job
        if handle is None:
            self._close_kv(job, used=False)
        else:
            self._transfers[stream] = job
        if self._runner:
            self._runner.start(stream)

    def _slice_end(self, job: Job, made: int) -> int:
        if job.prefill_only:
            return made + 1
        return slices.end_of(job.sampling, made, self._library.capabilities, self._budget.free_tokens)

    def _on_fatal(self, error: BaseException) -> None:
        if not self._fatal.done():
            self._fatal.set_exception(error)

    def _on_sample(self, sample: Sample) -> None:
        # A long prefill sends no response until it ends, yet it is no stall.
        self._stats.progress += sample.prefill_steps
        if not sample.kv_capacity_tokens:
            return
        self._sampled_kv_usage, self._budget.capacity_tokens = sample.kv_usage, sample.kv_capacity_tokens
        # The engine's usage leaves out the blocks that it has reserved.
        reserved = sum(attempt.reserved_tokens for attempt in self._attempts.values())
        self._budget.sample(sample.kv_usage + reserved / sample.kv_capacity_tokens)
        self._resident.shrink(self._budget.free_tokens)
        # A transfer is never withdrawn, as an abort can wedge it.
        waiting = [s for s, job in self._jobs.items() if not (self._attempts[job].answered or s.request.handle)]
        for stream in self._backlog.to_resubmit(waiting, prefilling=sample.prefill_steps > 0):
            self._start(self._jobs[stream], None)

    def _on_updates(self, updates: list[Update]) -> None:
        if self._fatal.done():
            return
        self._stats.progress += len(updates)
        try:
            if changed := dict.fromkeys(job for update in updates if (job := self._apply(update))):
                self._report(changed)
        except Exception as error:
            self._on_fatal(error)

    def _apply(self, update: Update) -> Job | None:
        """Returns the job if it has changed."""
        job = self._jobs.get(update.stream)
        if fetcher := self._transfers.pop(update.stream, None):
            self._close_kv(fetcher, used=job is not None and update.failure is None)
            if job and update.failure is not None:
                log.warning("recomputing a KV cache: %s", update.failure)
                self._start(job, None)
                return None
        if job is None:
            return None
        if update.failure is not None:
            self._end(job, RequestError("engine_error", f"TensorRT-LLM failed: {update.failure}"))
            return job
        attempt = self._attempts[job]
        attempt.answered = True
        if not attempt.counted:
            attempt.counted = True
            self._budget.start(job)
            if update.stream.request.handle is None:  # The engine counts a transferred cache as cached.
                self._stats.count_prefill(job, job.context_tokens, min(update.cached_tokens, job.context_tokens))
        if (tokens := attempt.after_echo(update)) is None:
            self._retry_replay(job, attempt)
            return job if job.done else None
        if tokens and job.sampling.logprobs is not None and not add_scores(job, tokens, update):
            self.abort(job)
            self._end(job, RequestError("engine_error", "TensorRT-LLM gave too few logprobs"))
            return job
        attempt.output += tokens
        job.tokens += tokens
        if update.finish_reason:
            self._finish(job, attempt, update)
        return job if tokens or job.done else None

    def _retry_replay(self, job: Job, attempt: Attempt) -> None:
        attempt.failed_replays += 1
        if attempt.failed_replays >= request.REPLAY_TRIES:
            if job.sampling.constraint:
                self.abort(job)
                self._end(job, RequestError("not_resumable", "TensorRT-LLM could not replay the output so far"))
                return
            log.warning("a seeded request could not be replayed, so it goes on with fresh draws")
        self._start(job, None)

    def _finish(self, job: Job, attempt: Attempt, update: Update) -> None:
        sampling, reason, made = job.sampling, update.finish_reason, len(attempt.output)
        last = update.tokens[-1] if update.tokens and made > len(job.prefix) else None
        stopped = last in sampling.stop_token_ids
        if reason == "stop" and not stopped and last in self._model.eos_token_ids:
            # An end of text closes a grammar even where the request ignores them. It is no output.
            job.tokens.pop()
        goes_on = reason != "stop" and not stopped
        if goes_on and made < update.stream.request.end:
            # Most likely the engine lowered `max_seq_len` to fit its cache. This must not pass for an ending.
            message = f"TensorRT-LLM ended the request early, at {len(job.prompt) + made} tokens of context ({reason})"
            self._end(job, RequestError("engine_error", message))
        elif goes_on and made < sampling.max_tokens and not job.prefill_only:
            attempt.failed_replays = 0
            self._start(job, None)
        else:
            if update.handle and not stopped:
                self._offer(job, update.handle, len(update.stream.request.context))
            self._end(job, None)

    def _offer(self, job: Job, handle: Handle, context_length: int) -> None:
        capabilities = self._library.capabilities
        job.ticket = encode_ticket(handle, capabilities.release, context_length)
        if job.ticket:
            self._ticket_deadlines[job.ticket] = time.monotonic() + capabilities.transfer_timeout_s

    def _end(self, job: Job, error: RequestError | None) -> None:
        self._forget(job)
        job.done, job.error = True, error

    def _forget(self, job: Job) -> Attempt | None:
        attempt = self._attempts.pop(job, None)
        self._budget.remove(job)
        if attempt and attempt.stream:
            del self._jobs[attempt.stream]
        if attempt and attempt.counted and self._stats.kv_transport and not (job.canary or job.score_prompt):
            self._resident.note(job, attempt.output, self._budget.free_tokens)
        return attempt

    def _close_kv(self, job: Job, *, used: bool) -> None:
        if kv := self._open_kv.pop(job, None):
            kv.close(used=used)
