"""What became of one HTTP request, for the access log and its span. With neither, none is made."""

import time

from aiohttp import web

from segue_fleet.process.access_log import log_access
from segue_fleet.traces import trace_of
from segue_router.http.callers import Caller
from segue_router.http.encoder import Call
from segue_router.http.sse import EventStream
from segue_router.http.whole import WholeAnswer
from segue_router.metrics import RouterMetrics
from segue_schemas.callers import key_name
from segue_schemas.delta import ErrorInfo
from segue_schemas.tenants import DEFAULT_NAME


def trace_in(http: web.Request) -> str:
    parent = http.headers.get("traceparent")
    return trace_of(parent, http.headers.get("tracestate", "")) if parent else ""


class Visit:
    def __init__(self, http: web.Request, metrics: RouterMetrics) -> None:
        self._began_at = time.monotonic()
        self._method, self._metrics = http.method, metrics
        self._route = http.match_info.route.resource.canonical if http.match_info.route.resource else ""
        self.span, self.trace = None, trace_in(http)
        if metrics.tracer:
            self.span, self.trace = metrics.tracer.begin(f"{http.method} {self._route}", self.trace)
        self.caller: Caller | None = None
        self.call: Call | None = None
        self.answer: EventStream | WholeAnswer | None = None
        self.pool: str | None = None
        self.error: ErrorInfo | None = None

    def end(self, status: int, own_id: str | None) -> None:
        call, answer = self.call, self.answer
        endings, error = answer.endings if answer else [], self.error or (answer.error if answer else None)
        reasons = tuple(each.finish_reason or "" for each in endings)
        whole = call is None or answer is None or len(endings) == len(call.requests)
        ending = error.code if error else ",".join(sorted(set(reasons))) if whole else "client_left"
        usages = [each.usage for each in endings if each.usage]
        prompt, cached = call.prompts_in(endings) if call and usages else (None, None)
        completion = sum(each.completion_tokens for each in usages) if usages else None
        tenant = (self.caller.tenant or DEFAULT_NAME) if self.caller else None
        call_id, model = (call.id, call.requests[0].model) if call else (None, None)
        pool, revision = (endings[0].pool or self.pool, endings[0].revision) if endings else (self.pool, None)
        if self._metrics.tracer and self.span:
            attributes: dict[str, str | int | tuple[str, ...] | None] = {
                "http.request.method": self._method,
                "http.route": self._route,
                "http.response.status_code": status,
                "gen_ai.request.model": model,
                "gen_ai.response.id": call_id,
                "gen_ai.response.finish_reasons": reasons or None,
                "segue.tenant": tenant,
                "segue.pool": pool,
                "segue.request_id": own_id,
            }
            self._metrics.tracer.end(self.span, attributes, error.code if error else None)
        if self._metrics.logs_calls:
            log_access(
                id=call_id,
                request_id=own_id,
                tenant=tenant,
                key=key_name(self.caller.name) if self.caller else None,
                method=self._method,
                route=self._route,
                status=status,
                model=model,
                ending=ending or None,
                first_token_s=answer.first_at - self._began_at if answer and answer.first_at else None,
                total_s=time.monotonic() - self._began_at,
                prompt_tokens=prompt,
                cached_tokens=cached,
                completion_tokens=completion,
                migrations=sum(each.migrations or 0 for each in endings) if usages else None,
                pool=pool,
                revision=revision,
            )
