"""What `segue status` shows."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from segue_fleet.broker import Broker
from segue_fleet.stores.batches import Batches
from segue_fleet.stores.blobs import Blobs
from segue_fleet.stores.files import Files
from segue_router.apis.batches.scheduler import MAX_RUNNING
from segue_schemas.routes import Routes
from segue_schemas.subjects import LANES, subject_token
from segue_schemas.tenants import DEFAULT_NAME

_CACHE_COLUMNS = "CACHE HITS", "FETCHED", "RECOMPUTED"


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


class RouteRow(Struct):
    name: str
    kind: Literal["route", "alias"]
    pools: dict[str, float]
    """The fraction of the name's requests that each gets."""


class Status(Struct):
    models: list[ModelRow]
    workers: list[WorkerRow]
    routes: list[RouteRow]


async def read_status(broker: Broker) -> Status:
    workers = []
    for each in await asyncio.gather(*map(broker.workers.describe, await broker.registry.workers())):
        info = each.info
        identity = info.id, info.pool, info.engine, info.role
        load = each.state, each.running, info.max_concurrency
        more = each.requests, each.context_tokens, each.cached_tokens, info.revision
        moved = each.fetched_tokens, each.recomputed_tokens
        workers.append(WorkerRow(*identity, *load, info.host, info.pid, info.port, *more, *moved))
    await broker.registry.read_routes()
    models, unsent = [], broker.routes.by_pool(await _unsent_lines(broker))
    for model in await broker.registry.pools():
        depths = await broker.queue.depths(subject_token(model.name))
        live = [worker for worker in workers if worker.model == model.name and worker.state != "silent"]
        slots, running = sum(each.max_concurrency for each in live), sum(each.running for each in live)
        queued, demand = dict.fromkeys(map(str, LANES), 0), Counter[str]()
        for (tenant, lane), depth in depths.items():
            queued[lane] += depth.waiting
            demand[tenant or DEFAULT_NAME] += depth.waiting + depth.taken
        tenants = dict(+demand) if demand.keys() - {DEFAULT_NAME} else {}
        wanted = demand.total() + unsent[model.name]
        moved = sum(each.fetched_tokens for each in live), sum(each.recomputed_tokens for each in live)
        models.append(ModelRow(model.name, len(live), slots, running, queued, wanted, _hits(live), tenants, *moved))
    return Status(models, workers, route_rows(broker.routes))


def route_rows(routes: Routes) -> list[RouteRow]:
    return [
        RouteRow(name, "route" if name in routes.routes else "alias", route.fractions)
        for name, route in sorted(routes.by_name.items())
        if name in routes.routes or name not in route.shares  # A pool's own name is no alias.
    ]


def render_routes(routes: list[RouteRow]) -> str:
    rows = [[each.name, each.kind, pool, f"{100 * part:.4g}%"] for each in routes for pool, part in each.pools.items()]
    return table(["NAME", "KIND", "POOL", "SHARE"], rows)


async def _unsent_lines(broker: Broker) -> Counter[str]:
    """Counts, by model, the lines that running batches have yet to queue. They are part of the demand."""
    batches, unsent, seen = Batches(broker, Files(broker, Blobs(broker))), Counter[str](), Counter[str]()
    for each in await batches.opened():
        seen[each.caller] += 1
        if seen[each.caller] <= MAX_RUNNING and (found := await batches.read(each.caller, each.id)):
            unsent[found.batch.model] += found.batch.unsent
    return unsent


def render(status: Status) -> str:
    models = table(
        ["MODEL", "WORKERS", "RUNNING", *(f"QUEUED {lane}" for lane in LANES), "DEMAND", *_CACHE_COLUMNS],
        [
            [m.name, m.workers, f"{m.running}/{m.slots}", *m.queued.values(), m.demand, *_cache_cells(m)]
            for m in status.models
        ],
    )
    workers = table(
        ["WORKER", "MODEL", "ENGINE", "ROLE", "STATE", "RUNNING", "PID", "PORT", "REVISION"],
        [
            [w.id, w.model, w.engine, w.role, w.state, f"{w.running}/{w.max_concurrency}", w.pid, w.port, w.revision]
            for w in status.workers
        ],
    )
    if rows := [[m.name, *each] for m in status.models for each in m.tenants.items()]:
        models += "\n\n" + table(["MODEL", "TENANT", "DEMAND"], rows)
    if status.routes:
        models += "\n\n" + render_routes(status.routes)
    return f"{models if status.models else 'No models.'}\n\n{workers if status.workers else 'No workers.'}"


def _hits(workers: list[WorkerRow]) -> float | None:
    tokens = sum(each.context_tokens for each in workers)
    return sum(each.cached_tokens for each in workers) / tokens if tokens else None


def _cache_cells(model: ModelRow) -> tuple[str, int, int]:
    return _percent(model.cache_hit_rate), model.fetched_tokens, model.recomputed_tokens


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
