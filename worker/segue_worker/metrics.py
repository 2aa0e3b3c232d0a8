"""A worker's metrics. Names and buckets follow vLLM's where it measures the same thing."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from segue_fleet.nats.bus import Bus
from segue_fleet.process.health import ProcessMetrics, Sampled
from segue_schemas.activity import Activity, Durations, Move
from segue_schemas.records import Cause, Claim
from segue_schemas.tenants import DEFAULT_NAME, Tenants
from segue_worker.engines.base import Engine

# fmt: off
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
                160, 640, 2560)
_INTER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_APPEND = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_WAIT = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800)
_TOKENS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))
# fmt: on
_KEPT_MOVES = 512


class BatchHistogram(Collector):
    """A histogram that takes many equal observations at once, which the library's cannot."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, (*bounds, float("inf"))
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        value = max(value, 0.0)  # Some durations span two machines' clocks.
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def durations(self) -> Durations:
        return Durations(dict(zip(map(float, self._bounds), self._counts, strict=True)), self._sum)

    def collect(self) -> Iterator[Metric]:
        buckets = list(zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)


class TenantMetrics:
    """Only a name on the roster becomes a label, and a fleet with no tenants has none of these series."""

    def __init__(self, registry: CollectorRegistry, tenants: Tenants) -> None:
        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"segue_tenant_{name}", meaning, ["tenant"], registry=registry)

        self._tenants = tenants
        self._requests = counter("requests", "Requests that started here.")
        self._prompt_tokens = counter("prompt_tokens", "Their prompt tokens.")
        self._generation_tokens = counter("generation_tokens", "Tokens of the answers that ended here.")
        meaning = "From the queue to the first owner."
        self._wait = Histogram("segue_tenant_queue_time_seconds", meaning, ["tenant"], registry=registry, buckets=_WAIT)

    def started(self, claim: Claim, wait_s: float) -> None:
        if self._tenants:
            self._requests.labels(label := self._label(claim)).inc()
            self._prompt_tokens.labels(label).inc(claim.prompt_tokens)
            self._wait.labels(label).observe(max(0.0, wait_s))

    def ended(self, claim: Claim) -> None:
        if self._tenants:
            self._generation_tokens.labels(self._label(claim)).inc(len(claim.generated))

    def _label(self, claim: Claim) -> str:
        return claim.tenant if claim.tenant and claim.tenant in self._tenants else DEFAULT_NAME


class WorkerMetrics(ProcessMetrics):
    def __init__(self, bus: Bus, model: str, role: str, tenants: Tenants | None = None) -> None:
        super().__init__(bus, "segue-worker", model=model, role=role)
        self.tenants = TenantMetrics(self.registry, {} if tenants is None else tenants)
        counter, histogram = self.counter, self._histogram
        self.prompt_tokens = self.generation_tokens = self.fetched_tokens = self.recomputed_tokens = 0
        """Plain numbers, as they change at every step or request."""
        self.registry.register(Sampled(self._tokens))
        self.handoffs = counter("handoffs", "Requests resumed here, by why they moved.", cause=get_args(Cause))
        self.preemptions = counter("num_preemptions", "Requests displaced from here by more urgent ones.")
        self.stale_appends = counter("stale_appends", "Journal appends refused because of a revoke.")
        self.rescues = counter("rescues", "Dead or hung workers whose requests this one took away.")
        self.kv_transfers = counter(
            "kv_transfers",
            "KV caches fetched, refused by their holder, lost on the way, or never collected.",
            result=("ok", "refused", "failed", "expired"),
        )
        self.passes = counter(
            "passes",
            "Requests offered to a worker that suits them better, and passed ones that found no slot here in time.",
            result=("taken", "declined", "unanswered", "expired"),
        )
        self.canaries = counter("canaries", "Health checks of the engine.", result=("ok", "failed"))
        self.first_token = histogram("time_to_first_token", "From the queue to the first token.", _FIRST_TOKEN)
        self.inter_token = histogram("inter_token_latency", "Between two frames of a request.", _INTER_TOKEN)
        self.queue_time = histogram("request_queue_time", "From the queue to the first owner.", _REQUEST)
        self.total_time = histogram("e2e_request_latency", "From the queue to the ending.", _REQUEST)
        self._prefill_time = histogram("request_prefill_time", "From a request's start to its first token.", _REQUEST)
        self._decode_time = histogram("request_decode_time", "From the first token to the ending.", _REQUEST)
        self._token_time = histogram("request_time_per_output_token", "A request's mean.", _INTER_TOKEN)
        self._prompt_size = histogram("request_prompt", "The size of a request's prompt.", _TOKENS, "tokens")
        self._output_size = histogram("request_generation", "The size of its answer.", _TOKENS, "tokens")
        self.pause = histogram("handoff_pause", "Between the last token before a move and the next.", _INTER_TOKEN)
        self.append_time = histogram("journal_append", "Until a journal append is acknowledged.", _APPEND)
        self.draining = Gauge("segue_draining", "1 while the worker drains.", registry=self.registry)
        self._moves: deque[Move] = deque(maxlen=_KEPT_MOVES)
        self.on_move: Callable[[Move], None] = lambda move: None

    def started(self, claim: Claim, now: float) -> None:
        if claim.cause is None:
            self.prompt_tokens += claim.prompt_tokens
            self.queue_time.observe(now - claim.queued_at)
            self.tenants.started(claim, now - claim.queued_at)
        else:
            self.handoffs.labels(claim.cause).inc()

    def spoke(self, claim: Claim, now: float) -> None:
        """For an owner's first token, with the claim that it began from."""
        if claim.output.tokens:
            self.pause.observe(now - claim.spoke_at)
        else:
            self.first_token.observe(now - claim.queued_at)
        if claim.cause and claim.attempts:
            number = self._moves[-1].number + 1 if self._moves else 1
            pause_s = max(0.0, now - claim.spoke_at) if claim.output.tokens and claim.spoke_at else None
            self._moves.append(Move(number, claim.id, claim.attempts[-1].worker, claim.cause, now, pause_s))
            self.on_move(self._moves[-1])

    def activity(self, moves_after: int) -> Activity:
        moves = [each for each in self._moves if each.number > moves_after]
        return Activity(self.generation_tokens, self.first_token.durations(), self.inter_token.durations(), moves)

    def finished(self, claim: Claim, now: float) -> None:
        self.total_time.observe(now - claim.queued_at)
        self.tenants.ended(claim)

    def attempted(self, claim: Claim, ran: bool) -> None:
        """A request counts once, where it ends, with all of its attempts. So a move is part of its decode time."""
        super().attempted(claim, ran)
        if claim.ending and (first := next((each for each in claim.history if each.first_token_at), None)):
            tokens, decode_s = len(claim.generated), claim.ended_at - first.first_token_at
            self._prompt_size.observe(claim.prompt_tokens)
            self._output_size.observe(tokens)
            self._prefill_time.observe(first.first_token_at - first.started_at)
            self._decode_time.observe(decode_s)
            if tokens > 1:
                self._token_time.observe(decode_s / (tokens - 1))

    def label_with(self, revision: str) -> None:
        """The revision is known only once the model has loaded. From then on it is on every sample."""
        self._labels["revision"] = revision

    def _tokens(self) -> Iterator[Metric]:
        total = CounterMetricFamily
        yield total("segue_prompt_tokens", "Prompt tokens of requests that started here.", self.prompt_tokens)
        yield total("segue_generation_tokens", "Tokens generated here and kept.", self.generation_tokens)
        yield total("segue_kv_transferred_tokens", "Context tokens fetched from other workers.", self.fetched_tokens)
        yield total("segue_recomputed_tokens", "Context tokens computed again after a move.", self.recomputed_tokens)

    def watch(self, engine: Engine, capacity: int, count: Callable[[], tuple[int, int]]) -> None:
        """`count` gives the requests that run, and those that have a slot."""

        def sample() -> Iterator[Metric]:
            stats, (running, held) = engine.stats(), count()
            gauge, total = GaugeMetricFamily, CounterMetricFamily
            yield gauge("segue_num_requests_running", "Requests that this worker owns.", running)
            yield gauge("segue_num_requests_waiting", "Requests taken but not yet owned.", held - running)
            yield gauge("segue_slots", "How many requests this worker can run at once.", stats.fitting_jobs or capacity)
            yield gauge("segue_kv_cache_usage_perc", "The share of KV memory in use, 0 to 1.", stats.kv_usage)
            yield total("segue_prefix_cache_queries", "Context tokens given to the engine.", stats.context_tokens)
            yield total("segue_prefix_cache_hits", "Context tokens found in its prefix cache.", stats.cached_tokens)
            yield total("segue_prefill_tokens", "Context tokens that it computed.", stats.prefilled_tokens)
            yield from stats.own_metrics()

        self.registry.register(Sampled(sample))

    def watch_directory(self, count: Callable[[], tuple[int, int]]) -> None:
        """`count` gives the reports that were heard, and the prefixes that are known."""

        def sample() -> Iterator[Metric]:
            reports, prefixes = count()
            yield CounterMetricFamily("segue_directory_reports", "Reports heard from other workers.", reports)
            yield GaugeMetricFamily("segue_directory_prefixes", "Prefixes known to be in their caches.", prefixes)

        self.registry.register(Sampled(sample))

    def _histogram(self, name: str, meaning: str, bounds: Sequence[float], unit: str = "seconds") -> BatchHistogram:
        histogram = BatchHistogram(f"segue_{name}_{unit}", meaning, bounds)
        self.registry.register(histogram)
        return histogram
