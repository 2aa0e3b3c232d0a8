"""vLLM behind the engine contract. Everything here runs on the worker's event loop, but `load` and `close`.

No task waits for a job's tokens. vLLM says when a step's outputs are ready, and one pass collects them all.
"""

import asyncio
import logging
import secrets
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from prometheus_client import REGISTRY, Metric

from segue_schemas.errors import RequestError
from segue_worker.engines import EngineOptions
from segue_worker.engines.base import EngineStats, Job, KvSource, Report, Sampling, TransferError, not_cached
from segue_worker.engines.grammar import Grammars, on_compiler
from segue_worker.engines.kv_budget import KvBudget
from segue_worker.engines.logprobs import prompt_scores, scores_of
from segue_worker.engines.vllm import transfer
from segue_worker.engines.vllm.adapters import VllmAdapters
from segue_worker.engines.vllm.settings import importing_vllm
from segue_worker.model import Model

if TYPE_CHECKING:
    from segue_worker.engines.vllm.library import Library, Outputs

log = logging.getLogger(__name__)

_LIFE_CHECK_S = 0.1
_MIN_KV_USAGE = 1e-6
_PICTURE_RESENDS = 2
"""vLLM takes a picture for sent once it has processed it, even if that request is aborted before it reaches the engine.
The next one with that picture then fails, which mends vLLM's record, and its caller is meant to send it again."""


@dataclass(slots=True)
class _Attempt:
    """One request in vLLM. A job needs another if this one misses its cache or a picture, or stops too early."""

    output: list[int]
    """The job's prefix, and every token since."""
    kv: KvSource | None = None
    """Until it is closed."""
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    starting: asyncio.Task[None] | None = None
    outputs: "Outputs | None" = None
    counted: bool = False
    resends: int = 0


class VllmEngine:
    _library: "Library"
    _report: Report

    def __init__(self, model: Model, options: EngineOptions) -> None:
        self.adapters = VllmAdapters(model, options, lambda: self._library.llm)
        self._model = model
        self._options = options
        self._grammars = Grammars(model)
        self._tasks = asyncio.TaskGroup()
        self._running = False
        self._attempts: dict[Job, _Attempt] = {}
        self._tickets: set[bytes] = set()
        self._stats = EngineStats(own_metrics=vllm_metrics)
        self._kv_usage = 0.0

    def load(self) -> None:
        with importing_vllm(self._options):
            from segue_worker.engines.vllm.library import Library
        self._library = Library(self._model, self._options)
        if self._options.role != "both" and not self._library.connector:
            log.warning("--engine-options has no `kv_transfer_config`, so decoders will recompute every prompt")
        if self._library.speculates:
            log.warning("with speculative decoding, a seeded answer that must move goes on with other draws")

    def close(self) -> None:
        self._library.shutdown()

    @property
    def image_options(self) -> Mapping[str, Any] | None:
        return self._library.image_options

    @property
    def context_length(self) -> int:
        return self._library.context_length

    @cached_property
    def _budget(self) -> KvBudget:
        return KvBudget(self._library.max_jobs, self.context_length, self._library.kv_capacity_tokens)

    def resumes_exactly(self, sampling: Sampling) -> bool:
        # Under speculation a draw depends on what was drafted, and a successor's first step has no draft.
        return sampling.seed is None or sampling.greedy or not self._library.speculates

    def stats(self) -> EngineStats:
        # The connector keeps a withdrawn cache until its lease ends, but that is no longer anyone's.
        self._stats.kv_usage = max(self._kv_usage, _MIN_KV_USAGE) if self._attempts or self._tickets else 0.0
        self._stats.kv_transport = self._library.kv_transport
        self._budget.fill_in(self._stats)
        return self._stats

    async def run(self, report: Report) -> None:
        self._report, self._library.on_step, self._running = report, self._on_step, True
        try:
            async with self._tasks:
                while not self._library.dead:  # noqa: ASYNC110
                    await asyncio.sleep(_LIFE_CHECK_S)
                raise RuntimeError("vLLM's engine has died: its log above says why, unless it was killed")
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__
        finally:
            self._running = False
            for attempt in self._attempts.values():
                _close_kv(attempt, used=False)

    def submit(self, job: Job) -> None:
        if job.counts:
            self._stats.context_tokens += job.context_tokens
        self._budget.add(job, job.context_tokens)
        self._begin(job, _Attempt(list(job.prefix), job.kv))

    def abort(self, job: Job) -> None:
        self._budget.remove(job)
        if attempt := self._attempts.pop(job, None):
            _close_kv(attempt, used=False)
            if attempt.starting:
                attempt.starting.cancel()
                self._spawn(self._library.abort(attempt.name))

    async def read_kv(self, ticket: bytes, offset: int, limit: int) -> bytes:
        """The engines move the cache themselves, so this only tells a decoder that it is still there."""
        if ticket not in self._tickets:
            raise TransferError("the cache is gone")
        return b""

    def free_kv(self, ticket: bytes) -> None:
        """Withdraws the offer. A decoder may be reading the blocks, so only the connector can free them."""
        self._tickets.discard(ticket)

    def _begin(self, job: Job, attempt: _Attempt) -> None:
        self._attempts[job] = attempt
        attempt.starting = self._spawn(self._start(job, attempt))
        if attempt.starting is None:
            # The job waits to be handed off with the others. Failing it would lose it.
            _close_kv(attempt, used=False)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None] | None:
        """None if the engine has stopped."""
        try:
            return self._tasks.create_task(work, name="vllm-request")
        except RuntimeError:
            work.close()
            return None

    async def _start(self, job: Job, attempt: _Attempt) -> None:
        try:
            if constraint := job.sampling.constraint:
                # vLLM's process compiles it too, but from there an error would come back without its code.
                await on_compiler(self._grammars.start, constraint, attempt.output)
            kv_params = await self._kv_params(job, attempt)
            lora = self.adapters.handle_for(job)
            attempt.outputs = await self._library.add(attempt.name, job, attempt.output, kv_params, lora)
        except RequestError as error:
            self._end(job, error)
        if job.done or self._collect(job, attempt):
            self._report([job])

    async def _kv_params(self, job: Job, attempt: _Attempt) -> dict[str, Any] | None:
        connector = self._library.connector
        if attempt.kv:
            if params := await transfer.redeem(attempt.kv, connector, len(job.prompt) + len(attempt.output) - 1):
                return params
            if job.cached_only:
                raise not_cached()
            _close_kv(attempt, used=False)
        return transfer.KEEP_FOR_DECODER if job.prefill_only and connector else None

    def _on_step(self, kv_usage: float, running: int) -> None:
        """What this raises ends vLLM's output loop, which `run` takes for the engine's death."""
        if not self._running:
            return
        changed = [job for job, attempt in list(self._attempts.items()) if self._collect(job, attempt)]
        self._kv_usage = kv_usage
        self._budget.sample(kv_usage)
        # A step of a long prefill brings no output, yet it is no stall.
        self._stats.progress += bool(changed or running)
        if changed:
            self._report(changed)

    def _collect(self, job: Job, attempt: _Attempt) -> bool:
        """Whether the job has changed."""
        try:
            result = attempt.outputs.take() if attempt.outputs else None
        except RequestError as error:
            return self._fail(job, attempt, error)
        if result is None:
            return False
        completion = result.outputs[0]
        if completion.finish_reason == "abort":
            raise RuntimeError("vLLM is shutting down")  # Fatal, so that the job moves.
        if completion.finish_reason not in (None, "stop", "length"):
            return self._fail(job, attempt, RequestError("engine_error", "vLLM failed the request: its log says why"))
        if not attempt.counted:
            self._count_prefill(job, attempt, result.num_cached_tokens)
        if (count := job.sampling.logprobs) is not None:
            _add_scores(job, result, count)
        job.tokens += completion.token_ids
        attempt.output += completion.token_ids
        if result.finished:
            self._finish(job, attempt, result.kv_transfer_params)
        return True

    def _count_prefill(self, job: Job, attempt: _Attempt, cached: int) -> None:
        attempt.counted = True
        self._budget.start(job)
        # vLLM counts what it has fetched as cached.
        if not (fetched := bool(attempt.kv and cached)):
            self._stats.count_prefill(job, len(job.prompt) + len(attempt.output), cached)
        _close_kv(attempt, used=fetched)

    def _fail(self, job: Job, attempt: _Attempt, error: RequestError) -> bool:
        resends = bool(job.inputs.images) and attempt.resends < _PICTURE_RESENDS
        if job.cached_only or not (attempt.kv or resends):
            self._end(job, error)
            return True
        if attempt.kv:
            log.warning("recomputing a KV cache that vLLM could not fetch")
        _close_kv(attempt, used=False)
        self._begin(job, _Attempt(attempt.output, counted=attempt.counted, resends=attempt.resends + 1))
        return False

    def _finish(self, job: Job, attempt: _Attempt, kv_params: dict[str, Any] | None) -> None:
        sampling, last, made = job.sampling, attempt.output[-1], len(attempt.output)
        stopped = last in sampling.stop_token_ids and made > sampling.min_tokens
        error = None
        if sampling.constraint and last in self._model.eos_token_ids:
            if not stopped:
                job.tokens.pop()  # It only closes the grammar.
        elif stopped or made >= sampling.max_tokens:
            pass
        elif job.prefill_only:
            self._offer(job, attempt, kv_params)
        elif made <= sampling.min_tokens:
            # The grammar has forced a stop token, or there were more of those than vLLM can hold back.
            self._begin(job, _Attempt(attempt.output, counted=True))
            return
        else:
            error = RequestError(
                "engine_error", f"vLLM ended the request at {len(job.prompt) + made} tokens of context"
            )
        self._end(job, error)

    def _offer(self, job: Job, attempt: _Attempt, kv_params: dict[str, Any] | None) -> None:
        if kv_params and self._library.connector:
            context_tokens = len(job.prompt) + len(attempt.output) - 1
            job.ticket = transfer.make_ticket(self._library.connector, context_tokens, kv_params)
        if job.ticket:
            self._tickets.add(job.ticket)

    def _end(self, job: Job, error: RequestError | None) -> None:
        self._budget.remove(job)
        _close_kv(self._attempts.pop(job), used=False)
        job.done, job.error = True, error


def vllm_metrics() -> list[Metric]:
    """vLLM keeps them in the default registry, beside those of the process, which the worker has too."""
    return [metric for metric in REGISTRY.collect() if metric.name.startswith("vllm:")]


def _add_scores(job: Job, result: Any, count: int) -> None:
    completion = result.outputs[0]
    pairs = zip(completion.token_ids, completion.logprobs or (), strict=True)
    job.scores += [scores_of(token, position, count) for token, position in pairs]
    if job.score_prompt and result.prompt_logprobs:
        job.prompt_scores = job.prompt_scores or prompt_scores(job.prompt, result.prompt_logprobs, count, first=0)


def _close_kv(attempt: _Attempt, *, used: bool) -> None:
    if attempt.kv:
        attempt.kv.close(used=used)
        attempt.kv = None
