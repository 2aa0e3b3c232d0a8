"""An engine without weights, for drills, benchmarks and capacity tests.

Each token is a function of the whole context, so anyone can check a stream, even one sampled at random. With
`--sim-say` every answer is that text instead, and `--sim-script` has a text for each turn of a conversation.
"""

import asyncio
import math
import random
import secrets
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from segue_schemas.errors import RequestError
from segue_worker.engines import EngineOptions
from segue_worker.engines.adapters import SimAdapters
from segue_worker.engines.base import (
    MOST_UNCACHED_TOKENS,
    EngineStats,
    Job,
    KvSource,
    Report,
    Sampling,
    Scores,
    TransferError,
    not_cached,
)
from segue_worker.engines.script import Script, Turn, read_turns, resumed
from segue_worker.engines.sim_cache import BLOCK_TOKENS, Chain, SimCache
from segue_worker.model import Model

FAULT_REQUEST, FAULT_FATAL, FAULT_STALL = 11, 12, 13
_TOKENS_BEFORE_FAULT = 3
_MAX_CACHE_BLOCKS = 1 << 17
_KV_BYTES_PER_TOKEN = 64
_CHOICES = 4
_CHUNK_TOKENS = 2048
_TRANSFER_SHARE = 1 / 4


def fold(tokens: Iterable[int], state: int = 0) -> int:
    for token in tokens:
        state = (state * 1000003 + token + 1) % 2147483647
    return state


def next_token(state: int, choice: int) -> int:
    return 256 + (state + 7919 * choice) % 30000


def follows_formula(prompt: Iterable[int], output: Iterable[int], *, greedy: bool = False) -> bool:
    """Whether this engine could have made `output` from `prompt`."""
    state = fold(prompt)
    for token in output:
        if all(token != next_token(state, choice) for choice in range(1 if greedy else _CHOICES)):
            return False
        state = fold((token,), state)
    return True


def scores_after(previous: int, token: int, count: int) -> Scores:
    """Made up from two tokens. The chosen one is the likeliest, and each other half as likely as the last."""
    others = [each for choice in range(count) if (each := next_token(previous, choice)) != token]
    top = [(each, -math.log(2) * rank - previous % 7 / 10) for rank, each in enumerate([token, *others], 1)]
    return Scores(top[0][1], top[:count])


def _score_prompt(prompt: list[int], count: int, at: int) -> Scores:
    return scores_after(prompt[at - 1], prompt[at], count)


@dataclass(slots=True)
class _Sequence:
    job: Job
    state: int
    made: int
    limit: int
    plain: bool
    """Greedy, and only its budget can end it."""
    ready_at: float = 0.0
    owed_s: float = 0.0
    """What is left of a prefill that takes its time from the batch."""
    cached: int = 0
    previous: int = 0
    shift: int = 0
    """What its adapter adds to the state when a token is drawn."""
    script: list[int] | None = None
    chain: Chain | None = None
    """Its context and its output, if the engine has a cache."""


class SimEngine:
    _report: Report

    def __init__(self, model: Model, options: EngineOptions) -> None:
        self.context_length = model.context_length
        self.image_options: dict[str, object] = {}
        self.adapters = SimAdapters(model, options)
        self._model = model
        self._options = options
        self._script: Script | None = None
        self._waiting: dict[Job, _Sequence] = {}
        self._running: dict[Job, _Sequence] = {}
        self._fetches: dict[Job, asyncio.Task[None]] = {}
        self._held: dict[bytes, int] = {}
        blocks = min(_MAX_CACHE_BLOCKS, options.max_concurrency * model.context_length // BLOCK_TOKENS)
        if options.sim_cache_tokens is not None:
            blocks = options.sim_cache_tokens // BLOCK_TOKENS
        self._cache = SimCache(blocks)
        self._caches = bool(options.sim_prefill_ms_per_1k or options.sim_cache_tokens)
        self._link = asyncio.Lock() if options.sim_prefill_blocks else nullcontext()
        """Where prefills take turns, so do transfers."""
        self._stats = EngineStats(kv_transport="sim" if self._caches and blocks else "")
        self._work = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self._fault = 0

    def load(self) -> None:
        turns = read_turns(self._options.sim_script) if self._options.sim_script else []
        if self._options.sim_say is not None:
            turns.append(Turn(self._options.sim_say))
        if self._options.sim_scripted:
            self._script = Script(self._model, turns)

    def close(self) -> None:
        self._cache.states.clear()

    def resumes_exactly(self, sampling: Sampling) -> bool:
        return True

    def stats(self) -> EngineStats:
        held = len(self._waiting) + len(self._running) + len(self._held)
        self._stats.kv_usage = min(1.0, held / self._options.max_concurrency)
        return self._stats

    def submit(self, job: Job) -> None:
        sampling = job.sampling
        scripted = self._script is not None and not job.cached_only
        shift = self.adapters.handle_for(job) or 0
        if sampling.constraint and not scripted:
            unable = "does not support `response_format`, `structured_outputs` or enforced calls without --sim-say"
            raise RequestError("invalid_request", f"the sim engine {unable}", "response_format")
        if job.score_prompt:
            job.prompt_scores = partial(_score_prompt, job.prompt, sampling.logprobs or 0)
        made = len(job.prefix)
        plain = sampling.temperature == 0 and not sampling.stop_token_ids and not self._fault_of(job)
        plain = plain and not (scripted or shift or sampling.logit_bias) and sampling.logprobs is None
        limit = made + 1 if job.prefill_only else sampling.max_tokens
        sequence = _Sequence(job, 0, made, limit, plain, previous=(job.prefix or job.prompt)[-1])
        sequence.shift = shift
        if self._script and job.counts:
            sequence.script = resumed(self._script.answer(job.prompt), job.prefix)
        self._read_context(sequence)
        if job.cached_only and job.kv is None:
            self._require_cached(sequence)
        self._waiting[job] = sequence
        if job.counts:
            self._stats.context_tokens += job.context_tokens
        if job.kv is None:
            self._prefill(sequence)
        else:
            sequence.ready_at = math.inf
            self._fetches[job] = self._tasks.create_task(self._fetch(sequence, job.kv), name="sim-fetch")
        self._work.set()

    def abort(self, job: Job) -> None:
        self._waiting.pop(job, None)
        if sequence := self._running.pop(job, None):
            self._store(sequence)
        if (fetch := self._fetches.pop(job, None)) and job.kv:
            fetch.cancel()
            job.kv.close(used=False)

    async def read_kv(self, ticket: bytes, offset: int, limit: int) -> bytes:
        if ticket not in self._held:
            raise TransferError("the cache is gone")
        return bytes(max(0, min(limit, self._held[ticket] - offset)))

    def free_kv(self, ticket: bytes) -> None:
        self._held.pop(ticket, None)

    async def run(self, report: Report) -> None:
        self._report = report
        async with self._tasks:
            await self._run_steps(report)
            if self._fault == FAULT_STALL:
                await asyncio.Event().wait()
        raise RuntimeError("simulated fatal engine error")

    async def _run_steps(self, report: Report) -> None:
        clock = asyncio.get_running_loop().time
        step_s = self._options.sim_step_ms / 1000
        due = clock()
        while not self._fault:
            if not self._running and not self._waiting:
                self._work.clear()
                await self._work.wait()
            now = clock()
            due = due + step_s if now < due + step_s else now + step_s
            if self._waiting and self._options.sim_prefill_blocks:
                due += self._prefill_chunk()
            await asyncio.sleep(due - now if step_s or due > now else 0 if self._running else self._until_ready(now))
            self._stats.progress += 1
            if self._waiting:
                self._admit(clock())
            if self._running:
                self._step(report)

    def _prefill_chunk(self) -> float:
        """How much longer the next step takes. Prefills go one after another, a chunk a step, as on a GPU."""
        chunk_s = left_s = _CHUNK_TOKENS * self._options.sim_prefill_ms_per_1k / 1e6
        for sequence in self._waiting.values():
            spent_s = min(left_s, sequence.owed_s)
            sequence.owed_s, left_s = sequence.owed_s - spent_s, left_s - spent_s
        return chunk_s - left_s

    def _until_ready(self, now: float) -> float:
        return min(0.002, min((sequence.ready_at for sequence in self._waiting.values()), default=now) - now)

    def _admit(self, now: float) -> None:
        for sequence in [each for each in self._waiting.values() if each.ready_at <= now and not each.owed_s]:
            self._running[sequence.job] = self._waiting.pop(sequence.job)
            self._store(sequence)

    def _store(self, sequence: _Sequence) -> None:
        if sequence.chain:
            sequence.chain.grow({}, fold)
            self._cache.store(sequence.chain)

    def _step(self, report: Report) -> None:
        jobs = list(self._running)
        ended = []
        for job, sequence in self._running.items():
            state = sequence.state
            token = 256 + state % 30000 if sequence.plain else self._sample(sequence)
            if token is not None:
                job.tokens.append(token)
                sequence.state = (state * 1000003 + token + 1) % 2147483647
                sequence.made += 1
                if sequence.chain:
                    sequence.chain.tail.append(token)
            if sequence.made >= sequence.limit:
                ended.append(job)
        for job in ended:
            self._store(self._running.pop(job))
            job.done = True
            if job.prefill_only and job.error is None:
                job.ticket = secrets.token_bytes(8)
                self._held[job.ticket] = job.context_tokens * _KV_BYTES_PER_TOKEN
        report(jobs)

    def _sample(self, sequence: _Sequence) -> int | None:
        """The next token, or None when a fault or the end of the script takes its place."""
        job, sampling = sequence.job, sequence.job.sampling
        if sequence.made >= _TOKENS_BEFORE_FAULT and (fault := self._fault_of(job)):
            if fault == FAULT_REQUEST:
                job.error = RequestError("engine_error", "simulated request error")
                sequence.limit = 0
            else:
                self._fault = fault
            return None
        token = self._draw(sequence) if sequence.script is None else self._recite(sequence, sequence.script)
        if token is None or (token in sampling.stop_token_ids and sequence.made >= sampling.min_tokens):
            sequence.limit = 0
        if token is not None and sampling.logprobs is not None:
            job.scores.append(scores_after(sequence.previous, token, sampling.logprobs))
            sequence.previous = token
        return token

    def _recite(self, sequence: _Sequence, script: list[int]) -> int | None:
        """A request that ignores the end of text hears the script again."""
        again = bool(script) and script[-1] in self._model.eos_token_ids
        return script[sequence.made % len(script)] if again or sequence.made < len(script) else None

    def _draw(self, sequence: _Sequence) -> int:
        sampling = sequence.job.sampling
        if sampling.temperature == 0:
            choice = 0
        elif sampling.seed is None:
            choice = random.getrandbits(2)
        else:
            choice = hash((sampling.seed, sequence.made)) >> 20 & 3
        state = sequence.state + sequence.shift
        if not sampling.logit_bias:
            return next_token(state, choice)
        # Its four tokens are a little likelier than all the others.
        logits = {next_token(state, (choice + rank) % _CHOICES): 10.0 - rank for rank in range(_CHOICES)}
        logits |= {token: logits.get(token, 0) + bias for token, bias in sampling.logit_bias}
        return max(logits, key=logits.__getitem__)

    def _fault_of(self, job: Job) -> int:
        first = job.prompt[0]
        return first if self._options.sim_faults and FAULT_REQUEST <= first <= FAULT_STALL else 0

    def _prefill(self, sequence: _Sequence) -> None:
        job, cached = sequence.job, sequence.cached
        missing = job.context_tokens - cached
        delay_s = missing * self._options.sim_prefill_ms_per_1k / 1e6
        if self._options.sim_prefill_blocks and not job.cached_only:  # Its few tokens go ahead of the prefills.
            sequence.owed_s, delay_s = delay_s, 0.0
        sequence.ready_at = asyncio.get_running_loop().time() + delay_s if delay_s else 0.0
        self._stats.count_prefill(job, job.context_tokens, cached)

    def _read_context(self, sequence: _Sequence) -> None:
        """Finds the state, and how much of the context is cached. A free prefill needs no cache."""
        job = sequence.job
        chain = Chain(hash(job.cache_salt), tail=(context := job.prompt + job.prefix))
        for image in job.inputs.images:  # So its cache and its answer both depend on the picture, as a model's do.
            context[image.start] = int(image.picture.digest[:15], 16)
        if self._caches and not job.canary:
            sequence.chain, sequence.cached = chain, chain.grow(self._cache.states, fold)
        sequence.state = fold(context, chain.state)

    def _require_cached(self, sequence: _Sequence) -> None:
        """The blocks of a running job count too, whether or not the prefix cache has them."""
        wanted = list(sequence.chain.blocks) if sequence.chain else []
        for other in self._running.values():
            if other.chain and wanted[(found := sequence.cached // BLOCK_TOKENS) :]:
                other.chain.grow({}, fold)
                if wanted[found] in other.chain.blocks:
                    sequence.cached = BLOCK_TOKENS * sum(block in other.chain.blocks for block in wanted)
        if sequence.job.context_tokens - sequence.cached > MOST_UNCACHED_TOKENS:
            raise not_cached()

    async def _fetch(self, sequence: _Sequence, source: KvSource) -> None:
        job, options, offset, used = sequence.job, self._options, 0, True
        if (ms_per_1k := options.sim_transfer_ms_per_1k) is None:
            ms_per_1k = options.sim_prefill_ms_per_1k * _TRANSFER_SHARE
        try:
            async with asyncio.timeout(options.transfer_timeout_s), self._link:
                await asyncio.sleep((job.context_tokens - sequence.cached) * ms_per_1k / 1e6)
            while chunk := await source.read(offset):
                offset += len(chunk)
            sequence.ready_at = 0.0
        except (TransferError, TimeoutError):
            used = False
        del self._fetches[job]
        source.close(used=used)
        if not used and job.cached_only:
            del self._waiting[job]
            job.error, job.done = not_cached(), True
            self._report([job])
        elif not used:
            self._prefill(sequence)
