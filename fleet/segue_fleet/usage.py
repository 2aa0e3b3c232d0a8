"""What each API key has used. A request is counted once, by the process that ends it."""

from prometheus_client import CollectorRegistry, Counter

from segue_fleet.broker import Broker
from segue_schemas.callers import key_name
from segue_schemas.calls import Charge
from segue_schemas.records import Claim, pack
from segue_schemas.tenants import DEFAULT_NAME

_MOST_SERIES = 4096
"""A publisher can make up callers. Those past this number share the label `other`."""


class Usage:
    def __init__(self, broker: Broker, registry: CollectorRegistry) -> None:
        self._broker = broker
        self._series: dict[tuple[str, str], list[Counter]] = {}
        self._counters = [
            Counter(
                f"segue_key_{name}_tokens",
                f"{meaning} of requests that ended here.",
                ["tenant", "key"],
                registry=registry,
            )
            for name, meaning in (
                ("prompt", "Prompt tokens"),
                ("cached", "Cached prompt tokens"),
                ("generation", "Output tokens"),
            )
        ]

    def record(self, claim: Claim) -> None:
        used = prompt, _, output = claim.charges
        for counter, tokens in zip(self._series_of(claim), used, strict=True):
            counter.inc(tokens)
        broker = self._broker
        if (tenant := broker.tenants.get(claim.tenant)) and tenant.tokens_per_minute:
            broker.bus.publish(broker.subjects.charges, pack(Charge(claim.tenant, [claim.id], prompt + output)))

    def _series_of(self, claim: Claim) -> list[Counter]:
        if (series := self._series.get(owner := (claim.tenant, claim.caller))) is None:
            crowded = len(self._series) >= _MOST_SERIES
            labels = claim.tenant or DEFAULT_NAME, "other" if crowded else key_name(claim.caller)
            series = [counter.labels(*labels) for counter in self._counters]
            if not crowded:
                self._series[owner] = series
        return series
