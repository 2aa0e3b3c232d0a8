"""What `segue status` shows."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from segue_fleet.broker import Broker
from segue_fleet.stores.batches import Batches
from segue_fleet.stores.blobs import Blobs
from segue_fleet.stores.files import Files
from segue_router.apis.batches.scheduler import MAX_RUNNING
from segue_schemas.subjects import LANES, subject_token
from segue_schemas.tenants import DEFAULT_NAME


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


class Status(Struct):
    models: list[ModelRow]
    workers: list[WorkerRow]


async def read_status(broker: Broker) -> Status:
    workers = []
    for each in await asyncio.gather(*map(broker.workers.describe, await broker.registry.workers())):
        info = each.info
        identity = info.id, info.pool, info.engine, info.role
        load = each.state, each.running, info.max_concurrency
        cache = each.context_tokens, each.cached_tokens
        workers.append(WorkerRow(*identity, *load, info.host, info.pid, info.port, each.requests, *cache))
    models, unsent = [], await _unsent_lines(broker)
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
        models.append(ModelRow(model.name, len(live), slots, running, queued, wanted, _hits(live), tenants))
    return Status(models, workers)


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
        ["MODEL", "WORKERS", "RUNNING", *(f"QUEUED {lane}" for lane in LANES), "DEMAND", "CACHE HITS"],
        [
            [m.name, m.workers, f"{m.running}/{m.slots}", *m.queued.values(), m.demand, _percent(m.cache_hit_rate)]
            for m in status.models
        ],
    )
    workers = table(
        ["WORKER", "MODEL", "ENGINE", "ROLE", "STATE", "RUNNING", "PID", "PORT"],
        [
            [w.id, w.model, w.engine, w.role, w.state, f"{w.running}/{w.max_concurrency}", w.pid, w.port]
            for w in status.workers
        ],
    )
    if rows := [[m.name, *each] for m in status.models for each in m.tenants.items()]:
        models += "\n\n" + table(["MODEL", "TENANT", "DEMAND"], rows)
    return f"{models if status.models else 'No models.'}\n\n{workers if status.workers else 'No workers.'}"


def _hits(workers: list[WorkerRow]) -> float | None:
    tokens = sum(each.context_tokens for each in workers)
    return sum(each.cached_tokens for each in workers) / tokens if tokens else None


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
