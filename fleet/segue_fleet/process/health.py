"""The routes that workers and routers both serve, and the metrics that they have in common."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, get_args

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from segue_fleet.effects import Observer
from segue_fleet.nats.bus import Bus
from segue_fleet.process.access_log import log_ending
from segue_schemas.errors import ErrorCode, SetupError
from segue_schemas.records import Claim, Ending

if TYPE_CHECKING:
    from segue_fleet.process.tracing import Tracer

log = logging.getLogger(__name__)

_LAST_SPANS_S = 1.0
_FIRST_REPORT_S, _LATER_REPORTS_S = 5.0, 30.0


class Sampled(Collector):
    """Metrics that are read when Prometheus asks, and cost nothing in between."""

    def __init__(self, sample: Callable[[], Iterator[Metric]]) -> None:
        self._sample = sample

    def collect(self) -> Iterator[Metric]:
        return self._sample()


class ProcessMetrics(Observer, Collector):
    def __init__(self, bus: Bus, service: str, **labels: str) -> None:
        """`labels` go on every sample."""
        self.tracer = _tracer_for(service)
        self.logs_endings = False
        self.on_ending: Callable[[Claim], None] = lambda claim: None
        self._labels = labels
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.bus = bus
        ProcessCollector(registry=self.registry)
        self.registry.register(Sampled(self._connection))
        endings = self.counter(
            "requests_finished",
            "Requests that this process ended, by finish reason or error code.",
            reason=("stop", "length", "tool_calls", "cancelled", *get_args(ErrorCode)),
        )
        self._endings = cache(endings.labels)
        self._cancels = self.counter(
            "cancels",
            "Cancels that this process recorded, by the state of the request.",
            state=("unknown", "queued", "running", "released"),
        )

    def counter(self, name: str, meaning: str, **label: tuple[str, ...]) -> Counter:
        """A counter with at most one label. Its values start at 0, so that `rate` sees the first event."""
        counter = Counter(f"segue_{name}", meaning, list(label), registry=self.registry)
        for values in label.values():
            for value in values:
                counter.labels(value)
        return counter

    def collect(self) -> Iterator[Metric]:
        for metric in self.registry.collect():
            metric.samples = [each._replace(labels=self._labels | each.labels) for each in metric.samples]
            yield metric

    def ended(self, ending: Ending) -> None:
        self._endings(ending.name).inc()

    def cancelled(self, state: str) -> None:
        self._cancels.labels(state).inc()

    def attempted(self, claim: Claim, ran: bool) -> None:
        if self.tracer and claim.trace:
            self.tracer.attempted(claim, ran)
        if claim.ending:
            self.on_ending(claim)
            if self.logs_endings:
                log_ending(claim, claim.ending)

    async def close(self) -> None:
        """Sends the last spans, but does not wait long for a collector that is away."""
        if self.tracer:
            closing = threading.Thread(target=self.tracer.close, daemon=True)
            closing.start()
            await asyncio.to_thread(closing.join, _LAST_SPANS_S)

    def _connection(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("segue_nats_connected", "1 while connected to NATS.", self.bus.connected)
        yield CounterMetricFamily("segue_nats_reconnects", "Connections to NATS made anew.", self.bus.reconnects)


def _tracer_for(service: str) -> "Tracer | None":
    endpoint = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not endpoint or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    try:
        from segue_fleet.process.tracing import Tracer
    except ImportError:  # The variables may be meant for another program in the pod.
        log.warning("an OTLP endpoint is set, but nothing is traced: install Segue with its `tracing` extra")
        return None
    return Tracer(service)


async def report_obstacles(obstacle: Callable[[], str | None]) -> None:
    """Logs why the process is not ready, once that has lasted."""
    while True:
        await asyncio.sleep(_FIRST_REPORT_S)
        if reason := obstacle():
            log.info("not ready: %s", reason)
            await asyncio.sleep(_LATER_REPORTS_S - _FIRST_REPORT_S)


def add_probes(
    app: web.Application,
    collector: ProcessMetrics,
    obstacle: Callable[[], str | None],
    metrics_app: web.Application | None = None,
) -> None:
    """`obstacle` says why the process takes no work, if it does not. `/metrics` may go to an app of its own."""

    async def healthz(_: web.Request) -> web.Response:
        if collector.bus.locked_out:  # Kubernetes then restarts the process, with the Secret as it is now.
            return web.Response(text=f"{collector.bus.failure}\n", status=503)
        return web.Response(text="alive\n")

    async def readyz(_: web.Request) -> web.Response:
        reason = obstacle()
        return web.Response(text=f"{reason or 'ready'}\n", status=503 if reason else 200)

    async def metrics(_: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=generate_latest(collector), headers={"Content-Type": kind})

    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    (app if metrics_app is None else metrics_app).router.add_get("/metrics", metrics)
    app.router.add_get("/health", readyz)  # As vLLM names it.


async def listen(runner: web.AppRunner, host: str, port: int, flag: str = "--port") -> int:
    """Starts serving, and gives the port: 0 asks for any free one."""
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=8192).start()
    except OSError as error:
        await runner.cleanup()
        raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another {flag}") from None
    return int(runner.addresses[0][1])
