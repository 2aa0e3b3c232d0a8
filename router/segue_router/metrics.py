"""A router's metrics. Those about the queue come from `Backlog`."""

from functools import cache

from prometheus_client import Gauge

from segue_fleet.nats.bus import Bus
from segue_fleet.process.health import ProcessMetrics


class RouterMetrics(ProcessMetrics):
    def __init__(self, bus: Bus) -> None:
        super().__init__(bus, "segue-router")
        self.logs_calls = False
        statuses = ("200", "400", "429", "500", "503")
        self.responses = cache(self.counter("http_responses", "HTTP responses, by status.", status=statuses).labels)
        self.open_requests = Gauge("segue_http_requests_open", "HTTP requests in progress.", registry=self.registry)
