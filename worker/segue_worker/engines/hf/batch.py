"""Continuous batching: which tokens go into each forward pass, and what comes of them.

Every step advances each decoding sequence by one token and adds a bounded amount of prefill, so a long prompt
slows running streams but never stops them. All of it runs on the engine's thread and never touches a `Job`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from segue_schemas.errors import RequestError
from segue_worker.engines.base import MOST_UNCACHED_TOKENS, EngineStats, Job, Scores, not_cached
from segue_worker.engines.grammar import Guide
from segue_worker.engines.hf.adapters import Lora, adapted
from segue_worker.engines.hf.attention import KvBuffer, Network, Span
from segue_worker.engines.hf.prefix_cache import PrefixCache
from segue_worker.engines.hf.sampling import Sampler, score
from segue_worker.engines.hf.vision import Features
from segue_worker.engines.hf.wire import Export, describe
from segue_worker.model import Model

# Prefill tokens in a step, (while streams wait for it, otherwise). On a CPU each costs milliseconds.
_CPU_PREFILL_TOKENS = (64, 256)
_ACCELERATOR_PREFILL_TOKENS = (512, 2048)
_NEARLY_WARM_TOKENS = 64
_SCORED_PROMPT_TOKENS = 256
"""In a step. Each needs a row of logits."""


@dataclass(eq=False, slots=True, repr=False)
class Request:
    """What the batch knows of a job."""

    job: Job
    """A copy, which only the batch's thread reads."""
    prompt_scores: list[Scores] = field(default_factory=list)
    cached_tokens: int = 0
    guide: Guide | None = None
    features: Features | None = None
    lora: Lora | None = None
    transferred: Tensor | None = None
    """Keys and values of all the context but its last token."""


@dataclass(frozen=True, slots=True)
class Outcome:
    request: Request
    token: int | None = None
    done: bool = True
    error: RequestError | None = None
    export: Export | None = None
    scores: Scores | None = None


@dataclass(eq=False, slots=True, repr=False)
class _Sequence:
    request: Request
    tokens: list[int]
    kv: KvBuffer
    sampler: Sampler
    prefilling: bool

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.kv.length

    @property
    def scoring(self) -> bool:
        """It needs the logits of all its prompt, so no cache is of use."""
        return self.prefilling and self.request.job.score_prompt

    def rank(self) -> tuple[bool, bool, int]:
        # A client is in mid-stream on a resumed job, and must not wait for the warm-ups of other jobs.
        nearly_warm = bool(self.request.job.prefix) and self.pending <= _NEARLY_WARM_TOKENS
        return not self.request.job.canary, not nearly_warm, -self.request.job.priority


class Batch:
    def __init__(self, network: Network, model: Model, cache: PrefixCache, stats: EngineStats) -> None:
        self._network = network
        self._model = model
        self._cache = cache
        self._sequences: dict[Request, _Sequence] = {}
        self._outcomes: list[Outcome] = []
        on_cpu = network.layout.device.type == "cpu"
        self._prefill_tokens = _CPU_PREFILL_TOKENS if on_cpu else _ACCELERATOR_PREFILL_TOKENS
        self._stats = stats
        self.held_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._outcomes)

    def add(self, request: Request) -> None:
        job = request.job
        sampler = Sampler(job.sampling, job.prompt, job.prefix, self._model.vocab_size, request.guide)
        if sampler.finished:
            self._outcomes.append(Outcome(request))
            return
        tokens = job.prompt + job.prefix
        # With no spare room, the buffer of a prefill-only job is exported without a copy.
        room = 0 if job.prefill_only else max(0, job.sampling.max_tokens - len(job.prefix))
        kv = KvBuffer(self._network.layout, len(tokens) + room)
        transferred, request.transferred = request.transferred, None
        sequence = self._sequences[request] = _Sequence(request, tokens, kv, sampler, transferred is None)
        if transferred is not None:
            self._allocating(sequence, lambda: kv.append(transferred))
        elif self._allocating(sequence, lambda: self._restore(sequence)) and job.cached_only:
            self._restore_from_running(sequence)

    def remove(self, request: Request) -> None:
        if sequence := self._sequences.pop(request, None):
            self._store(sequence)
            self._count_held()

    def step(self) -> list[Outcome]:
        if plan := self._plan():
            spans = list(plan.values())
            with adapted((sequence.request.lora, len(span.tokens)) for sequence, span in plan.items()):
                logits = self._network.forward(spans).split_with_sizes([span.wants_logits for span in spans])
            for (sequence, span), rows in zip(plan.items(), logits, strict=True):
                if sequence.prefilling and not sequence.request.job.canary:
                    self._stats.prefilled_tokens += len(span.tokens)
                if sequence.scoring:
                    _score_prompt(sequence, rows)
                if not sequence.pending:
                    self._outcomes.append(self._advance(sequence, rows[-1]))
        self._stats.progress += 1
        self._count_held()
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _count_held(self) -> None:
        self.held_tokens = sum(sequence.kv.length for sequence in self._sequences.values())

    def _plan(self) -> dict[_Sequence, Span]:
        decoding = [sequence for sequence in self._sequences.values() if not sequence.prefilling]
        waiting = [sequence for sequence in self._sequences.values() if sequence.prefilling]
        plan = {sequence: span for sequence in decoding if (span := self._span(sequence, 1))}
        budget = self._prefill_tokens[0 if decoding else 1]
        for sequence in sorted(waiting, key=_Sequence.rank):
            if budget and (span := self._span(sequence, budget)):
                plan[sequence] = span
                budget = 0 if sequence.scoring else budget - len(span.tokens)
        return plan

    def _span(self, sequence: _Sequence, limit: int) -> Span | None:
        if not self._allocating(sequence, lambda: self._make_room(sequence)):
            return None
        kv = sequence.kv
        limit = min(limit, _SCORED_PROMPT_TOKENS) if sequence.scoring else limit
        tokens = sequence.tokens[kv.length : kv.length + limit]
        wants_logits = len(tokens) if sequence.scoring else int(sequence.pending <= limit)
        return Span(kv, tokens, wants_logits, sequence.request.features if sequence.prefilling else None)

    def _make_room(self, sequence: _Sequence) -> None:
        sequence.kv.reserve(len(sequence.tokens))
        if sequence.prefilling:
            # Jobs that went ahead of this one may have computed more of its context.
            self._restore(sequence)

    def _advance(self, sequence: _Sequence, logits: Tensor) -> Outcome:
        request, count = sequence.request, sequence.request.job.sampling.logprobs
        unchanged = logits if count is None else logits.clone()
        try:
            token = sequence.sampler.sample(logits)
        except RequestError as error:
            # Its keys and values may be what went wrong, so they are not cached.
            del self._sequences[request]
            return Outcome(request, error=error)
        finished = sequence.sampler.finished or len(sequence.tokens) + 1 >= self._model.context_length
        export = self._export(sequence) if request.job.prefill_only and not finished else None
        sequence.tokens.append(token)
        done = finished or request.job.prefill_only
        if done or sequence.prefilling:
            self._store(sequence)
        if done:
            del self._sequences[request]
        sequence.prefilling, request.features = False, None
        scores = None if count is None else score(unchanged[None], [token], count)[0]
        return Outcome(request, token, done, export=export, scores=scores)

    def _export(self, sequence: _Sequence) -> Export:
        header = describe(
            self._network.layout, self._model.revision, sequence.tokens, sequence.request.job.inputs.images
        )
        return Export(header, sequence.kv.view(0, sequence.kv.length))

    def _restore(self, sequence: _Sequence) -> None:
        if not ((job := sequence.request.job).canary or sequence.scoring):
            gained = self._cache.restore(sequence.tokens, sequence.kv, job.cache_salt, job.inputs.images)
            sequence.request.cached_tokens += gained
            self._stats.cached_tokens += gained * sequence.request.job.counts

    def _restore_from_running(self, sequence: _Sequence) -> None:
        """Or ends the job. A running sequence's output reaches the prefix cache only when it ends."""
        job, kv, tokens = sequence.request.job, sequence.kv, sequence.tokens
        for other in self._sequences.values():
            end, same = min(other.kv.length, len(tokens) - 1), replace(other.request.job.inputs, tokens=job.prompt)
            if end <= kv.length or same != job.inputs or other.tokens[:end] != tokens[:end]:
                continue
            if not self._allocating(sequence, partial(kv.append, other.kv.view(kv.length, end))):
                return
        if sequence.pending > MOST_UNCACHED_TOKENS:
            del self._sequences[sequence.request]
            self._outcomes.append(Outcome(sequence.request, error=not_cached()))

    def _store(self, sequence: _Sequence) -> None:
        try:
            if not (job := sequence.request.job).canary:
                self._cache.store(sequence.tokens, sequence.kv, job.cache_salt, job.inputs.images)
        except torch.OutOfMemoryError:
            self._cache.clear()

    def _allocating(self, sequence: _Sequence, action: Callable[[], None]) -> bool:
        """Runs `action`. If the device is full, the cache gives way first, and then this one sequence."""
        for _ in range(2):
            try:
                action()
            except torch.OutOfMemoryError:
                self._cache.clear()
            else:
                return True
        del self._sequences[sequence.request]
        error = RequestError("engine_error", f"no memory is left for a context of {len(sequence.tokens)} tokens")
        self._outcomes.append(Outcome(sequence.request, error=error))
        return False


def _score_prompt(sequence: _Sequence, rows: Tensor) -> None:
    """Each row is for the token after its own."""
    request = sequence.request
    following = request.job.prompt[len(request.prompt_scores) + 1 : sequence.kv.length + 1]
    request.prompt_scores += score(rows[: len(following)], following, request.job.sampling.logprobs or 0)
