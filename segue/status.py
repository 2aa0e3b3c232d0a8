"""What `segue status` and the console show of a fleet. Reading it changes nothing."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Literal

from msgspec import Struct

from segue_fleet.broker import Broker
from segue_fleet.routers import call_the_roll
from segue_fleet.stores.batches import Batches
from segue_fleet.stores.blobs import Blobs
from segue_fleet.stores.files import Files
from segue_fleet.stores.queue import LaneDepth
from segue_router.apis.batches.scheduler import MAX_RUNNING
from segue_schemas.activity import RouterStatus
from segue_schemas.calls import WorkerStatus
from segue_schemas.errors import UnknownFormat
from segue_schemas.routes import Adapter, Routes
from segue_schemas.stored import Batch
from segue_schemas.subjects import LANES, Lane, subject_token
from segue_schemas.tenants import DEFAULT_NAME

_LISTED_BATCHES = 50


class ModelRow(Struct):
    name: str
    workers: int
    slots: int
    running: int
    queued: dict[str, int]
    demand: int
    cache_hit_rate: float | None = None
    """Of the context tokens that its live workers were given."""
    tenants: dict[str, int] = {}
    """Each one's demand."""
    fetched_tokens: int = 0
    recomputed_tokens: int = 0
    """Context tokens that its live workers have fetched from others, and have computed again after a move."""
    revisions: dict[str, int] = {}
    """How many of its live workers have each."""
    oldest_wait_s: float | None = None


class WorkerRow(Struct):
    id: str
    model: str
    engine: str
    role: str
    state: str
    running: int
    max_concurrency: int
    host: str
    pid: int
    port: int
    requests: list[str]
    context_tokens: int = 0
    cached_tokens: int = 0
    revision: str = ""
    fetched_tokens: int = 0
    recomputed_tokens: int = 0
    kv_usage: float | None = None


class RouteRow(Struct):
    name: str
    kind: Literal["route", "alias"]
    pools: dict[str, float]
    """The fraction of the name's requests that each gets."""


class QueueRow(Struct):
    model: str
    tenant: str
    lane: Lane
    waiting: int
    taken: int
    """Running, or about to be delivered again."""
    oldest_wait_s: float | None


class BatchRow(Struct):
    id: str
    tenant: str
    model: str
    status: str
    total: int
    completed: int
    failed: int
    unsent: int
    created_at: int


class Status(Struct):
    models: list[ModelRow]
    workers: list[WorkerRow]
    routes: list[RouteRow]
    queues: list[QueueRow]
    """The lanes that hold a request."""
    batches: list[BatchRow]
    """The oldest of those that have not ended."""
    omitted_batches: int
    routers: list[RouterStatus]
    adapters: list[Adapter] = []


async def read_status(broker: Broker, described: Sequence[WorkerStatus] | None = None) -> Status:
    """A caller that has just asked the workers passes their answers."""
    if described is None:
        described = await asyncio.gather(*map(broker.workers.describe, await broker.registry.workers()))
    workers, models, queues = [*map(_worker_row, described)], [], []
    await broker.registry.read_routes()
    batches, opened = await _read_batches(broker)
    unsent = Counter[str]()
    for batch in batches:
        unsent[batch.model] += batch.unsent
    unsent = broker.routes.by_pool(unsent)
    for pool in await broker.registry.pools():
        queues += (lanes := await read_queues(broker, pool.name))
        live = [worker for worker in workers if worker.model == pool.name and worker.state != "silent"]
        models.append(_model_row(pool.name, live, lanes, unsent[pool.name]))
    listed, routers = batches[:_LISTED_BATCHES], await call_the_roll(broker)
    routes, adapters = route_rows(broker.routes), list(broker.routes.adapters.values())
    return Status(models, workers, routes, queues, listed, opened - len(listed), routers, adapters)


async def read_queues(broker: Broker, pool: str) -> list[QueueRow]:
    """However long a lane is, it takes one count and one message to describe it."""
    token = subject_token(pool)

    async def row(tenant: str, lane: Lane, depth: LaneDepth) -> QueueRow:
        oldest = await broker.queue.peek(token, lane, depth.delivered, tenant) if depth.waiting else None
        wait_s = round(max(0.0, broker.now() - oldest.stored_at), 3) if oldest else None
        return QueueRow(pool, tenant or DEFAULT_NAME, lane, depth.waiting, depth.taken, wait_s)

    depths = await broker.queue.depths(token)
    rows = await asyncio.gather(*(row(*key, depth) for key, depth in depths.items() if depth.waiting or depth.taken))
    return sorted(rows, key=lambda each: (LANES.index(each.lane), each.tenant))


def batch_row(batch: Batch) -> BatchRow:
    counts = batch.total, batch.tally.completed, batch.tally.failed, batch.unsent
    return BatchRow(batch.id, batch.tenant or DEFAULT_NAME, batch.model, batch.status, *counts, batch.times["created"])


def _worker_row(status: WorkerStatus) -> WorkerRow:
    info = status.info
    return WorkerRow(
        id=info.id,
        model=info.pool,
        engine=info.engine,
        role=info.role,
        state=status.state,
        running=status.running,
        max_concurrency=info.max_concurrency,
        host=info.host,
        pid=info.pid,
        port=info.port,
        requests=status.requests,
        context_tokens=status.context_tokens,
        cached_tokens=status.cached_tokens,
        revision=info.revision,
        fetched_tokens=status.fetched_tokens,
        recomputed_tokens=status.recomputed_tokens,
        kv_usage=status.kv_usage,
    )


def _model_row(name: str, live: list[WorkerRow], lanes: list[QueueRow], unsent: int) -> ModelRow:
    queued, demand = dict.fromkeys(map(str, LANES), 0), Counter[str]()
    for each in lanes:
        queued[each.lane] += each.waiting
        demand[each.tenant] += each.waiting + each.taken
    return ModelRow(
        name=name,
        workers=len(live),
        slots=sum(each.max_concurrency for each in live),
        running=sum(each.running for each in live),
        queued=queued,
        demand=demand.total() + unsent,
        cache_hit_rate=_hits(live),
        tenants=dict(demand) if demand.keys() - {DEFAULT_NAME} else {},
        fetched_tokens=sum(each.fetched_tokens for each in live),
        recomputed_tokens=sum(each.recomputed_tokens for each in live),
        revisions=dict(Counter(each.revision for each in live).most_common()),
        oldest_wait_s=max((each.oldest_wait_s for each in lanes if each.oldest_wait_s is not None), default=None),
    )


def route_rows(routes: Routes) -> list[RouteRow]:
    return [
        RouteRow(name, "route" if name in routes.routes else "alias", route.fractions)
        for name, route in sorted(routes.by_name.items())
        if name in routes.routes or name not in route.shares  # A pool's own name is no alias.
        if name not in routes.adapters
    ]


def render_routes(routes: list[RouteRow]) -> str:
    rows = [[each.name, each.kind, pool, f"{100 * part:.4g}%"] for each in routes for pool, part in each.pools.items()]
    return table(["NAME", "KIND", "POOL", "SHARE"], rows)


def render_adapters(adapters: list[Adapter]) -> str:
    rows = [[each.name, each.pool, each.rank, each.digest[:12], each.source] for each in adapters]
    return table(["ADAPTER", "MODEL", "RANK", "DIGEST", "SOURCE"], rows)


async def _read_batches(broker: Broker) -> tuple[list[BatchRow], int]:
    """Gives the open batches that run, as their unsent lines are demand, and the oldest others. It also counts all."""
    batches, rows, seen = Batches(broker, Files(broker, Blobs(broker))), list[BatchRow](), Counter[str]()
    for each in (opened := await batches.opened()):
        seen[each.caller] += 1
        if seen[each.caller] <= MAX_RUNNING or len(rows) < _LISTED_BATCHES:
            with suppress(UnknownFormat):
                rows += [batch_row(found.batch)] if (found := await batches.read(each.caller, each.id)) else []
    return rows, len(opened)


def render(status: Status) -> str:
    rows: list[list[object]]
    parts = [_render_models(status.models) if status.models else "No models."]
    if any(each.tenant != DEFAULT_NAME for each in status.queues):
        rows = [[q.model, q.tenant, q.lane, q.waiting, q.taken, _span(q.oldest_wait_s)] for q in status.queues]
        parts.append(table(["MODEL", "TENANT", "LANE", "QUEUED", "TAKEN", "OLDEST WAIT"], rows))
    if status.routes:
        parts.append(render_routes(status.routes))
    if status.adapters:
        parts.append(render_adapters(status.adapters))
    if status.batches:
        rows = [[b.id, b.tenant, b.model or "-", b.status, progress(b), b.failed] for b in status.batches]
        more = f"\n{status.omitted_batches} more batches are open." if status.omitted_batches else ""
        parts.append(table(["BATCH", "TENANT", "MODEL", "STATUS", "DONE", "FAILED"], rows) + more)
    rows = [[f"{r.host}:{r.port}", r.state, r.calls, r.pid] for r in status.routers]
    parts.append(table(["ROUTER", "STATE", "CALLS", "PID"], rows) if rows else "No routers.")
    return "\n\n".join([*parts, _render_workers(status.workers) if status.workers else "No workers."])


def progress(batch: BatchRow) -> str:
    done = batch.completed + batch.failed
    return f"{done}/{batch.total} ({100 * done // batch.total}%)" if batch.total else "-"


def _render_models(models: list[ModelRow]) -> str:
    def cells(m: ModelRow) -> list[object]:
        waiting = [*m.queued.values(), _span(m.oldest_wait_s), m.demand]
        revisions = ", ".join(f"{revision} ({count})" for revision, count in m.revisions.items()) or "-"
        cache = [_percent(m.cache_hit_rate), m.fetched_tokens, m.recomputed_tokens]
        return [m.name, m.workers, f"{m.running}/{m.slots}", *waiting, *cache, revisions]

    waiting = [*(f"QUEUED {lane}" for lane in LANES), "OLDEST WAIT", "DEMAND"]
    header = ["MODEL", "WORKERS", "RUNNING", *waiting, "CACHE HITS", "FETCHED", "RECOMPUTED", "REVISIONS"]
    return table(header, [*map(cells, models)])


def _render_workers(workers: list[WorkerRow]) -> str:
    def cells(w: WorkerRow) -> list[object]:
        load = [f"{w.running}/{w.max_concurrency}", _percent(w.kv_usage)]
        return [w.id, w.model, w.engine, w.role, w.state, *load, w.pid, w.port, w.revision]

    header = ["WORKER", "MODEL", "ENGINE", "ROLE", "STATE", "RUNNING", "KV", "PID", "PORT", "REVISION"]
    return table(header, [*map(cells, workers)])


def _span(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=int(seconds)))


def _hits(workers: list[WorkerRow]) -> float | None:
    tokens = sum(each.context_tokens for each in workers)
    return sum(each.cached_tokens for each in workers) / tokens if tokens else None


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def printable(text: str) -> str:
    """A caller's or a publisher's name for something must not steer the terminal."""
    return text if text.isprintable() else repr(text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
