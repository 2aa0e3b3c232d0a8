"""What `segue status` shows."""

import asyncio
from collections.abc import Sequence

from msgspec import Struct

from segue_fleet.broker import Broker
from segue_schemas.subjects import LANES, subject_token


class ModelRow(Struct):
    name: str
    workers: int
    slots: int
    running: int
    queued: dict[str, int]
    demand: int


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


class Status(Struct):
    models: list[ModelRow]
    workers: list[WorkerRow]


async def read_status(broker: Broker) -> Status:
    workers = []
    for each in await asyncio.gather(*map(broker.workers.describe, await broker.registry.workers())):
        info = each.info
        identity = info.id, info.model, info.engine, info.role
        load = each.state, each.running, info.max_concurrency
        workers.append(WorkerRow(*identity, *load, info.host, info.pid, info.port, each.requests))
    models = []
    for model in await broker.registry.models():
        depths = {lane: await broker.queue.depth(subject_token(model.name), lane) for lane in LANES}
        live = [worker for worker in workers if worker.model == model.name and worker.state != "silent"]
        slots, running = sum(each.max_concurrency for each in live), sum(each.running for each in live)
        queued: dict[str, int] = {lane: depth.waiting for lane, depth in depths.items()}
        demand = sum(depth.waiting + depth.taken for depth in depths.values())
        models.append(ModelRow(model.name, len(live), slots, running, queued, demand))
    return Status(models, workers)


def render(status: Status) -> str:
    models = table(
        ["MODEL", "WORKERS", "RUNNING", *(f"QUEUED {lane}" for lane in LANES), "DEMAND"],
        [[m.name, m.workers, f"{m.running}/{m.slots}", *m.queued.values(), m.demand] for m in status.models],
    )
    workers = table(
        ["WORKER", "MODEL", "ENGINE", "ROLE", "STATE", "RUNNING", "PID", "PORT"],
        [
            [w.id, w.model, w.engine, w.role, w.state, f"{w.running}/{w.max_concurrency}", w.pid, w.port]
            for w in status.workers
        ],
    )
    return f"{models if status.models else 'No models.'}\n\n{workers if status.workers else 'No workers.'}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
