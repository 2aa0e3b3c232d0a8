"""The contract between a worker and its engine.

An engine deals in token ids. The worker owns text, stop strings and the decision that a request has ended.
Every method but `load` and `close` is called on the event loop and must not block it, and an engine changes a
`Job` only on the event loop.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from prometheus_client.core import Metric

from segue_schemas.errors import RequestError

if TYPE_CHECKING:  # The benchmark runs the sim engine in an environment that has no Pillow.
    from segue_fleet.images import Picture

MAX_TICKET_BYTES = 64 << 10
MOST_UNCACHED_TOKENS = 128
"""What a `cached_only` job may compute, since engines cache only whole blocks."""
DECODED_JOBS = 2
"""So many jobs may have all their pictures decoded at once, as those of one job can take 800 MB."""
_GREEDY_BELOW = 1e-6
# Engines sample in float32, and one NaN can kill them. Within these bounds a logit that is scaled by both the
# penalty and the temperature stays finite, and a value beyond one picks the same tokens as the bound does.
_TEMPERATURES = (1e-7, 1e12)
_REPETITION_PENALTIES = (1e-12, 1e12)
_MIN_TOP_P = 1e-7
_MIN_MIN_P = 1e-30
_MAX_TOP_K = 1 << 24


class Constraint(NamedTuple):
    source: str
    lark: bool = False
    """It is a grammar in llguidance's Lark, not a JSON schema."""


class Scores(NamedTuple):
    """Log-probabilities at one position, as the model gave them: before any bias, penalty, grammar or temperature."""

    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens, the likeliest first."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """The same on every attempt at a request: budgets count from the first output token, prefix included.

    Values are brought into the range that every engine survives, so no engine needs to.
    """

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    """See `greedy`."""
    top_p: float = 1.0
    top_k: int = 0
    """0 is off. It may exceed the vocabulary."""
    min_p: float = 0.0
    seed: int | None = None
    """Any signed or unsigned 64-bit integer. Give a library `portable_seed`."""
    stop_token_ids: frozenset[int] = frozenset()
    """Holds the model's end-of-text ids too, unless the request ignores them. None ends it before `min_tokens`."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """Presence and frequency count output tokens only; repetition counts the prompt as well."""
    repetition_penalty: float = 1.0
    json_schema: str | None = None
    """The output must be a document of this schema."""
    grammar: str | None = None
    """Or it must follow this, in llguidance's Lark."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    """How many of the likeliest tokens each of `Job.scores` lists. None asks for no scores."""

    def __post_init__(self) -> None:
        in_range = {
            "min_tokens": min(self.min_tokens, self.max_tokens),
            "temperature": self.temperature and _clamp(self.temperature, *_TEMPERATURES),
            "top_p": _clamp(self.top_p, _MIN_TOP_P, 1.0),
            "top_k": self.top_k if 0 < self.top_k <= _MAX_TOP_K else 0,
            "min_p": min(self.min_p, 1.0) if self.min_p >= _MIN_MIN_P else 0.0,
            "repetition_penalty": _clamp(self.repetition_penalty, *_REPETITION_PENALTIES),
        }
        for name, value in in_range.items():
            object.__setattr__(self, name, value)

    @property
    def constraint(self) -> Constraint | None:
        if self.grammar is not None:
            return Constraint(self.grammar, lark=True)
        return None if self.json_schema is None else Constraint(self.json_schema)

    @property
    def greedy(self) -> bool:
        """The temperature is zero or as good as zero, so the likeliest token is taken. Give a library 0."""
        return self.temperature < _GREEDY_BELOW

    @property
    def portable_seed(self) -> int | None:
        """The seed from 0 to 2**63 - 1. Libraries overflow above that, and some take -1 for no seed."""
        if self.seed is None or 0 <= self.seed < 1 << 63:
            return self.seed
        # Masking would make -1, 2**63 - 1 and 2**64 - 1 one seed.
        return int.from_bytes(hashlib.blake2b(str(self.seed).encode(), digest_size=8).digest()) >> 1


def _clamp(value: float, least: float, most: float) -> float:
    return max(least, min(value, most))


class TransferError(Exception):
    """A KV cache cannot be had: it was cancelled, it expired, or its holder is gone."""


def not_cached() -> RequestError:
    """How a `cached_only` job ends if its context is not to be had."""
    return RequestError("unavailable", "the context is not in the cache")


class KvSource(Protocol):
    """The KV cache that another worker holds for a job."""

    @property
    def ticket(self) -> bytes:
        """What the prefill engine put in `Job.ticket`."""

    async def read(self, offset: int) -> bytes:
        """The prefill engine's `read_kv`, within a bounded time. Raises `TransferError`."""

    def close(self, *, used: bool) -> None:
        """Lets the prefill worker free the cache. The engine calls it once the transfer is over, however it ended."""


class Image(NamedTuple):
    """A picture, and the tokens of a prompt that stand for it. Those are the same for any picture of its size."""

    picture: "Picture"
    start: int
    end: int


def image_keys(images: Iterable[Image], block_tokens: int) -> dict[int, bytes]:
    """By a block's index, what its hash must cover beside its tokens. The blocks before a picture stay shared."""
    keys: dict[int, bytes] = {}
    for image in images:
        block = image.start // block_tokens
        keys[block] = keys.get(block, b"") + f"<{image.start}:{image.picture.digest}>".encode()
    return keys


@dataclass(frozen=True, slots=True)
class Inputs:
    """All that decides a prompt's KV cache. Every job for one request has the same, so each finds the others' cache."""

    tokens: list[int]
    cache_salt: str | None = None
    """A job shares a prefix cache only with jobs that have the same."""
    images: tuple[Image, ...] = ()
    unexpanded: list[int] = field(default_factory=list)
    """With `images`, the tokens with one placeholder for each, for a library that expands those itself."""
    adapter: str = ""
    """The digest of a loaded LoRA adapter. `cache_salt` covers it too, so no hash of a prefix needs to."""


class Passage(NamedTuple):
    """One input to embed, or one pair of a query and a document to score."""

    tokens: list[int]
    types: list[int] | None = None
    """For models that mark which side of a pair each token is on."""


class Pooling(NamedTuple):
    """What a job asks for in place of sampling. Its `inputs` then have all the passages' tokens, to be counted."""

    passages: list[Passage]
    dimensions: int | None = None
    prompt: str = ""
    """The model's own prompt that each text begins with."""


@dataclass(eq=False, slots=True)
class Job:
    """One attempt at a request on one engine: what the model reads, what it is asked to do, and what has come of it."""

    inputs: Inputs
    sampling: Sampling
    prefix: list[int] = field(default_factory=list)
    """Output of earlier attempts, shorter than `max_tokens`. Generation goes on after it."""
    priority: int = 0
    _: KW_ONLY
    canary: bool = False
    """A health check: it goes ahead of everything, shares no cache with users and stays out of `EngineStats` counts."""
    prefill_only: bool = False
    """Make one token, keep the KV cache for another engine to fetch, and set `ticket`."""
    cached_only: bool = False
    """It only moves a cache, out with `prefill_only` or in with `kv`. End it with an error rather than compute that."""
    score_prompt: bool = False
    """Set `prompt_scores` too. Only for a job with `logprobs` and no prefix."""
    kv: KvSource | None = None
    """The cache for all of the context but the last token of `prefix`. If it cannot be had, recompute."""
    pooling: Pooling | None = None

    # The engine sets the rest.
    tokens: list[int] = field(default_factory=list)
    """New tokens, a stop token included. The engine appends; the worker may put another list here at any time."""
    done: bool = False
    """Set with the last token (budget, stop token, complete grammar, `prefill_only`) or with `error`."""
    error: RequestError | None = None
    ticket: bytes | None = None
    """Names the cache of a finished `prefill_only` job, in up to `MAX_TICKET_BYTES`. None if there is none to offer."""
    cached_tokens: int = 0
    """How many of the context's tokens the engine found in its prefix cache. Set by the first token."""
    scores: list[Scores] = field(default_factory=list)
    """With `logprobs`, the engine appends one with each token, and the worker removes it with that token."""
    prompt_scores: Callable[[int], Scores] | None = None
    """Those of the prompt's token at a position from 1 on. Set with the first token."""
    vectors: list[bytes] = field(default_factory=list)
    """With `pooling`, each passage's embedding or score as little-endian float32. Set with `done`."""

    @property
    def prompt(self) -> list[int]:
        return self.inputs.tokens

    @property
    def counts(self) -> bool:
        """Whether its context belongs in the hit rate."""
        return not (self.canary or self.cached_only)

    @property
    def context_tokens(self) -> int:
        return len(self.prompt) + len(self.prefix)

    @property
    def cache_salt(self) -> str | None:
        """The key of its part of the prefix cache. Within that, a block's hash also covers its `image_keys`."""
        return self.inputs.cache_salt

    @property
    def hashed_salt(self) -> str | None:
        """For a library, which may limit a salt's characters, and may log it."""
        return self.cache_salt and hashlib.sha256(self.cache_salt.encode()).hexdigest()


@dataclass(slots=True)
class EngineStats:
    progress: int = 0
    """Rises whenever the engine does any work for any job. If it stands still while jobs wait, that is a stall."""
    kv_usage: float = 0.0
    """The share of KV memory that jobs and uncollected tickets hold, 0 to 1. Reusable cache does not count."""
    context_tokens: int = 0
    """Prompt and prefix tokens of all jobs so far."""
    cached_tokens: int = 0
    """Those of them that came from the prefix cache."""
    prefilled_tokens: int = 0
    """Those of them that were computed here: neither cached nor transferred."""
    max_jobs: int | None = None
    """The most jobs that the loaded engine runs at once. None leaves that to `EngineOptions.max_concurrency`."""
    fitting_jobs: int | None = None
    """How many jobs like its present ones it could run at once in its KV memory. None if that sets no limit."""
    job_limit: int | None = None
    """How many jobs it should have just now, which may be fewer than it has. None if `max_jobs` is the limit."""
    kv_transport: str = ""
    """How the loaded engine moves a cache to others that have the same. Empty if it takes no `cached_only` job."""
    dimensions: int = 0
    """How many numbers a model that pools gives for each input. The first canary shows it."""
    own_metrics: Callable[[], Iterable[Metric]] = tuple
    """The library's metrics, which the worker serves beside its own."""

    def count_prefill(self, job: Job, context_tokens: int, cached_tokens: int) -> None:
        if not job.canary:
            job.cached_tokens = cached_tokens
            self.cached_tokens += cached_tokens * job.counts
            self.prefilled_tokens += context_tokens - cached_tokens


Report = Callable[[Iterable[Job]], None]
"""Tells the worker which jobs have changed. Call it once a step where the engine has steps."""


class Engine(Protocol):
    """Three kinds of failure: `Job.error` ends one request, `abort` is no failure, and what `run` raises is fatal.

    A job's context stays in the prefix cache after it ends or is aborted. A worker warms up for a request by
    running a one-token job over its context, and expects the real job that follows to start at once.
    """

    @property
    def context_length(self) -> int:
        """The longest context that the loaded engine takes, which its options may set below the model's."""

    @property
    def image_options(self) -> Mapping[str, Any] | None:
        """What the loaded engine gives the processor of a model that sees.

        An engine that takes no pictures gives None, or leaves this out.
        """

    def load(self) -> None:
        """Loads the model. Blocks, on a thread of its own. Raises `SetupError` for what the user can fix."""

    async def run(self, report: Report) -> None:
        """Runs jobs until cancelled. It is started before the first `submit`."""

    def submit(self, job: Job) -> None:
        """Starts a job. The worker bounds their number. Raises `RequestError` to refuse it; all else is fatal."""

    def abort(self, job: Job) -> None:
        """Forgets a job in any state, without waiting. Never raises. The job does not change again."""

    def resumes_exactly(self, sampling: Sampling) -> bool:
        """Whether another attempt continues as this one would. If not, the worker avoids moving the request."""

    async def read_kv(self, ticket: bytes, offset: int, limit: int) -> bytes:
        """Up to `limit` bytes of a held cache from `offset`; empty at the end. Raises `TransferError`."""

    def free_kv(self, ticket: bytes) -> None:
        """Drops a held cache. An unknown ticket is no error."""

    def stats(self) -> EngineStats: ...

    def close(self) -> None:
        """Frees all that `load` took. May block: it runs on a thread that the worker abandons after a while."""
