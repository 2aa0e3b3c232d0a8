"""Starts Segue or the peer on loopback: nats-server, one HTTP front end and workers."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

import psutil

import segue_schemas
import segue_worker
from benchmarks.workload import MODEL_NAME
from segue.local.fleet import LocalFleet
from segue.local.nats_binary import SYNC_EACH_WRITE
from segue.local.process import Process, free_port
from segue_schemas.errors import SetupError

_DISCOVERY_S = 60.0
_PEER_HOSTS = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")
_PEER_EXIT_S = 0.5
"""The end of its notice, in which it moves its streams. Segue keeps as much for exiting."""
_FOLLOW_S = 0.2
LOADING_S = 900
"""A GPU engine compiles its kernels as it starts."""


@dataclass(frozen=True)
class Setup:
    slots: int
    """Segue's --max-concurrency, or 0 for its default. The peer's workers have no limit, unless it is `like_a_gpu`."""
    step_ms: float = 0.0
    prefill_ms_per_1k: float = 0.0
    workers: int = 2
    nats_nodes: int = 1
    like_a_gpu: bool = False
    """A prefill takes its time from the batch, and the cache has `cache_tokens`."""
    cache_tokens: int = 1 << 24
    tenants: str = ""
    """The text of Segue's --tenants."""
    sync_each_write: bool = False
    notice_s: float = 0.0
    """How long after SIGTERM a worker is killed, which both systems are told. 0 leaves each at its default."""


@dataclass(frozen=True)
class Deployment:
    fleet: LocalFleet
    router: Process
    workers: list[Process]

    @property
    def pids(self) -> dict[str, int]:
        servers = {server.name: server.pid for server in self.fleet.servers}
        workers = {f"worker-{number}": worker.pid for number, worker in enumerate(self.workers, 1)}
        return {"router": self.router.pid, **workers, **servers}


@dataclass(frozen=True)
class Segue:
    model: Path
    engine_flags: tuple[str, ...] = ("--engine", "sim")
    name: str = "Segue"
    program: tuple[str, ...] = ()
    """The command line of another build."""

    @asynccontextmanager
    async def deploy(self, setup: Setup) -> AsyncIterator[Deployment]:
        flags = ["--model", self.model, "--served-model-name", MODEL_NAME]
        flags += ["--max-concurrency", setup.slots] if setup.slots else []
        flags += ["--sim-step-ms", setup.step_ms, "--sim-prefill-ms-per-1k", setup.prefill_ms_per_1k]
        flags += ["--sim-prefill-blocks", "--sim-cache-tokens", setup.cache_tokens] if setup.like_a_gpu else []
        flags += ["--drain-timeout", setup.notice_s] if setup.notice_s else []
        with LocalFleet() as fleet:
            await fleet.start_nats(setup.nats_nodes, jetstream=SYNC_EACH_WRITE if setup.sync_each_write else "")
            (file := fleet.folder / "tenants.yaml").write_text(setup.tenants)
            router = fleet.launch("router", *(("--tenants", file) if setup.tenants else ()), program=self.program)
            flags += self.engine_flags
            workers = [fleet.launch("worker", *flags, program=self.program) for _ in range(setup.workers)]
            for process in (router, *workers):
                await process.ready(timeout_s=LOADING_S)
            yield Deployment(fleet, router, workers)
            for worker in workers:
                await _require_unrevoked(worker)


@dataclass(frozen=True)
class Dynamo:
    model: Path
    python: Path
    tokens_per_message: int = 1
    stream_timeout_s: int | None = None
    """How long a worker may be silent before its streams move. Off by default, as in Dynamo."""
    name: str = "Dynamo"
    kv_router: bool = False

    @asynccontextmanager
    async def deploy(self, setup: Setup) -> AsyncIterator[Deployment]:
        worker = ["-P", Path(__file__).parent / "peer" / "worker.py", "--model", self.model, "--name", MODEL_NAME]
        worker += ["--step-ms", str(setup.step_ms), "--prefill-ms-per-1k", str(setup.prefill_ms_per_1k)]
        worker += ["--slots", str(setup.slots), "--cache-tokens", str(setup.cache_tokens)] if setup.like_a_gpu else []
        worker += ["--tokens-per-message", str(self.tokens_per_message), "--port"]
        frontend = ["-m", "dynamo.frontend", "--migration-limit", "3"]
        frontend += ["--router-mode", "kv", "--no-router-kv-events"] if self.kv_router else []
        frontend += ["--http-host", "127.0.0.1", "--http-port"]
        with LocalFleet() as fleet:
            await fleet.start_nats()
            router = self._launch(fleet, setup, "dynamo-frontend", *frontend)
            workers = [
                self._launch(fleet, setup, f"dynamo-worker-{number}", *worker) for number in range(setup.workers)
            ]
            for process in (router, *workers):
                await process.ready("/health")
            await _discovered(router, setup.workers)
            for process in (router, *workers):
                _require_loopback(process)
            yield Deployment(fleet, router, workers)

    def _launch(self, fleet: LocalFleet, setup: Setup, name: str, *arguments: object) -> Process:
        """The last argument is the flag that takes the port."""
        port = free_port()
        command = [str(each) for each in (self.python, *arguments, port)]
        environment = self._environment(fleet)
        if setup.notice_s:
            environment["DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS"] = str(setup.notice_s - _PEER_EXIT_S)
        fleet.processes.append(Process(name, command, port, fleet.folder / f"{name}.log", environment))
        return fleet.processes[-1]

    def _environment(self, fleet: LocalFleet) -> dict[str, str]:
        sources = {str(Path(package.__path__[0]).parent) for package in (segue_schemas, segue_worker)}
        timeout = {"DYN_HTTP_BACKEND_STREAM_TIMEOUT_SECS": str(self.stream_timeout_s)} if self.stream_timeout_s else {}
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith(("DYN_", "NATS_", "OTEL_"))},
            **dict.fromkeys(_PEER_HOSTS, "127.0.0.1"),  # It picks an outside address otherwise.
            **timeout,
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(fleet.folder / "discovery"),
            "DYN_REQUEST_PLANE": "tcp",
            "DYN_EVENT_PLANE": "nats",  # Its ZMQ plane binds every interface.
            "NATS_SERVER": fleet.url,
            "DYN_LOG": "warn",
            "DYN_SELF_HOST_METADATA": "0",
            "OTEL_EXPORT_ENABLED": "0",
            "HF_HUB_OFFLINE": "1",
            "HOME": str(fleet.folder),
            "PYTHONPATH": os.pathsep.join(sources),
        }


System = Segue | Dynamo


async def metric(worker: Process, name: str) -> float:
    """The name may lack its prefix."""
    _, metrics = await worker.get("/metrics")
    return sum(map(float, re.findall(rf"^(?:segue_)?{name}\S* (\S+)$", metrics, re.M)))


class Prefills:
    """Counts the tokens that a deployment's workers have computed, also those of workers that have gone since."""

    def __init__(self, deployment: Deployment) -> None:
        self._workers = deployment.workers
        self._by_pid: dict[int, float] = {}

    async def total(self) -> float:
        for worker in self._workers:
            await self._read(worker)
        return sum(self._by_pid.values())

    async def follow(self, worker: Process, seconds: float) -> None:
        """Keeps reading a worker that may exit at any moment."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    await self._read(worker)
                    await asyncio.sleep(_FOLLOW_S)

    async def _read(self, worker: Process) -> None:
        pid, tokens = worker.pid, await metric(worker, "prefill_tokens_total")
        self._by_pid[pid] = max(self._by_pid.get(pid, 0), tokens)


async def running_requests(worker: Process) -> int:
    return round(await metric(worker, "num_requests_running"))


async def _discovered(frontend: Process, workers: int) -> None:
    async with asyncio.timeout(_DISCOVERY_S):
        while True:
            (_, health), (_, models) = await frontend.get("/health"), await frontend.get("/v1/models")
            if len(json.loads(health).get("instances", ())) >= workers and f'"{MODEL_NAME}"' in models:
                return
            await asyncio.sleep(0.05)


async def _require_unrevoked(worker: Process) -> None:
    live = worker.exit_status is None and psutil.Process(worker.pid).status() != psutil.STATUS_STOPPED
    if live and await metric(worker, "stale_appends_total"):
        raise RuntimeError(f"{worker.name} was taken for hung, and its requests were revoked")


def _require_loopback(process: Process) -> None:
    for each in psutil.Process(process.pid).net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and not ip_address(each.laddr.ip).is_loopback:
            raise SetupError(f"{process.name} listens on {each.laddr.ip}, not on loopback alone")
