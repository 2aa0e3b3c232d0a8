"""OpenTelemetry spans, through the official SDK. Nothing else imports it, and only if there is an endpoint.

An attempt's span is made afterwards, from its claim, by the process that ends the attempt. So a worker that crashes
still has its span, and no token costs anything. No span has a prompt, an answer or an error's message.
"""

import os
from collections.abc import Mapping

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from segue_fleet.traces import trace_of
from segue_schemas.records import Claim
from segue_schemas.tenants import DEFAULT_NAME

Attributes = Mapping[str, str | int | float | tuple[str, ...] | None]

_FAULTS = ("crash", "fatal", "revoked")
_W3C = TraceContextTextMapPropagator()


class Tracer:
    def __init__(self, service: str) -> None:
        named = "OTEL_SERVICE_NAME" in os.environ or "service.name" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        resource = Resource.create({} if named else {"service.name": service})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("segue")

    def close(self) -> None:
        """Blocks while it sends what is left."""
        self._provider.shutdown()

    def begin(self, name: str, parent: str, *, serving: bool = True) -> tuple[Span, str]:
        """A span, and the trace context for its children."""
        span = self._tracer.start_span(name, _context(parent), SpanKind.SERVER if serving else SpanKind.PRODUCER)
        headers: dict[str, str] = {}
        _W3C.inject(headers, set_span_in_context(span))
        return span, trace_of(headers.get("traceparent", ""), headers.get("tracestate", ""))

    def end(self, span: Span, attributes: Attributes, error: str | None = None, at: float | None = None) -> None:
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if error:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR)
        span.end(None if at is None else int(at * 1e9))

    def published(self, parent: str = "") -> str:
        """Marks a request's arrival over NATS. With no parent, that begins its trace."""
        span, trace = self.begin("publish", parent, serving=False)
        self.end(span, {"messaging.system": "nats"})
        return trace

    def attempted(self, claim: Claim, ran: bool) -> None:
        """The wait in the queue, and the attempt after it if one `ran`."""
        history, ending = claim.history, claim.ending
        attempt, earlier = (history[-1], history[:-1]) if ran else (None, history)
        request = {"gen_ai.response.id": claim.id, "segue.tenant": claim.tenant or DEFAULT_NAME}
        error = ending.error.code if ending and ending.error else None
        since = earlier[-1].ended_at if earlier else claim.queued_at
        until = (attempt.started_at if attempt else claim.ended_at) or since
        wait = self._span("queue", claim, min(since or until, until), SpanKind.CONSUMER)
        lane = {"messaging.system": "nats", "segue.lane": claim.lane}
        self.end(wait, request | lane, None if attempt else error, until)
        if attempt is None:
            return
        operation = "embeddings" if claim.pooling else "chat" if claim.chat else "text_completion"
        attributes: Attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "segue",
            "gen_ai.request.model": claim.model,
            "gen_ai.usage.input_tokens": claim.prompt_tokens,
            "gen_ai.usage.output_tokens": attempt.tokens - (earlier[-1].tokens if earlier else 0),
            "gen_ai.usage.cache_read.input_tokens": None if earlier else claim.cached_tokens,
            "gen_ai.response.finish_reasons": (ending.reason,) if ending else None,
            "segue.worker": attempt.worker,
            "segue.attempt": claim.epoch,
            "segue.attempt.end": attempt.cause,
        }
        span = self._span(f"{operation} {claim.model}", claim, until, SpanKind.INTERNAL)
        if attempt.first_token_at:
            span.add_event("first token", timestamp=int(attempt.first_token_at * 1e9))
        fault = attempt.cause if attempt.cause in _FAULTS else None
        self.end(span, {**request, **attributes}, error or fault, max(until, attempt.ended_at))

    def _span(self, name: str, claim: Claim, start: float, kind: SpanKind) -> Span:
        return self._tracer.start_span(name, _context(claim.trace), kind, start_time=int(start * 1e9))


def _context(trace: str) -> Context:
    parent, _, state = trace.partition(" ")
    return _W3C.extract({"traceparent": parent, "tracestate": state}, Context())
