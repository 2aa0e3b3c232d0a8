"""`segue up`: keeps a local fleet running until Ctrl-C."""

import asyncio
import logging
import os
import signal
import time
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from segue.console.playground import Playground
from segue.console.server import DEFAULT_PORT, HOST, Console
from segue.local.fleet import LocalFleet
from segue.local.nats_binary import SYNC_EACH_WRITE, find_nats_server
from segue.local.process import Process, is_free
from segue.local.store import Store, open_store
from segue_fleet.broker import Broker, StoreOptions
from segue_fleet.nats.bus import Bus, NatsOptions
from segue_fleet.tasks import Tasks
from segue_schemas.errors import SetupError
from segue_schemas.subjects import DEFAULT_NAMESPACE, Subjects

log = logging.getLogger(__name__)

_LOAD_S = 3600.0
_RESTART_EVERY_S = 1.0
_STOP_S = 6.0


@dataclass(frozen=True)
class UpConfig:
    workers: int
    host: str
    port: int
    nats_port: int
    data_dir: Path | None
    """None keeps nothing."""
    console_port: int | None = None


def check_ports(config: UpConfig) -> None:
    for host, port, name in (
        (config.host, config.port, "--port"),
        ("127.0.0.1", config.nats_port, "--nats-port"),
        (HOST, config.console_port or 0, "--console-port"),
    ):
        if not is_free(host, port):
            raise SetupError(f"cannot listen on {host}:{port}: is a fleet running already? Choose another {name}")


async def run_fleet(config: UpConfig, env: dict[str, str]) -> None:
    # More threads than cores make every worker several times slower.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = {"SEGUE_THREADS": str(max(1, cores // config.workers))}
    opening = open_store(config.data_dir) if config.data_dir else nullcontext()
    with opening as store, LocalFleet(threads | env, quiet=False) as fleet:
        serving = asyncio.create_task(_serve(fleet, config, store), name="the fleet")
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,))):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        await asyncio.wait([serving])
        log.info("stopping the fleet")
        # No worker is left to take over, so a second signal ends the drain. It must differ, or the two could merge.
        await _stop([each for each in fleet.processes if each not in fleet.servers], signal.SIGTERM, signal.SIGINT)
        await _stop(fleet.servers, signal.SIGINT)
        if not serving.cancelled():
            serving.result()


async def _serve(fleet: LocalFleet, config: UpConfig, store: Store | None) -> None:
    await _start_nats(fleet, config.nats_port, store)
    router = fleet.launch("router", "--host", config.host, port=config.port)
    router.host = config.host
    workers = [fleet.launch("worker") for _ in range(config.workers)]
    starting = [asyncio.create_task(each.ready(timeout_s=_LOAD_S)) for each in (router, *workers)]
    try:
        await asyncio.gather(*starting)
    finally:
        for task in starting:
            task.cancel()
    async with AsyncExitStack() as stack:
        address = await _open_console(stack, fleet, workers, config.console_port)
        log.info("the fleet is ready: OpenAI API on http://%s:%d/v1, NATS on %s", config.host, router.port, fleet.url)
        log.info("the console is on %s where you can ask a question, and kill the worker that answers", address)
        log.info("or try `segue generate Hello` (in a checkout, `./run generate Hello`). Ctrl-C stops the fleet")
        await _keep_running(fleet)


async def _open_console(stack: AsyncExitStack, fleet: LocalFleet, workers: list[Process], port: int | None) -> str:
    """It runs in this process, which alone knows which workers are its own. The fleet outlives its failure."""
    subjects = Subjects(fleet.env.get("SEGUE_NAMESPACE", DEFAULT_NAMESPACE))
    broker = Broker(Bus(NatsOptions(fleet.url), "segue console", subjects.inbox), subjects, StoreOptions())
    console = Console(broker, Playground(broker, fleet.url, workers))
    try:
        address = await stack.enter_async_context(
            console.listening(DEFAULT_PORT if port is None else port, "--console-port")
        )
    except SetupError:
        if port is not None:
            raise
        address = await stack.enter_async_context(console.listening(0))
    tasks = Tasks(lambda name, error: log.error("%s failed", name, exc_info=error))
    tasks.spawn(console.watch(), "the console")
    stack.push_async_callback(tasks.close)
    return address


async def _keep_running(fleet: LocalFleet) -> None:
    started = dict.fromkeys(fleet.processes, 0.0)
    while True:
        for process, at in started.items():
            if process.exit_status is not None and time.monotonic() - at >= _RESTART_EVERY_S:
                log.info("%s exited with status %d; starting it again", process.name, process.exit_status)
                process.start()
                started[process] = time.monotonic()
        await asyncio.sleep(0.1)


async def _start_nats(fleet: LocalFleet, port: int, store: Store | None) -> None:
    try:
        program, sync = find_nats_server(syncing=True), SYNC_EACH_WRITE
    except SetupError:
        program, sync = find_nats_server(), ""
        log.warning("%s cannot sync each write, so a power cut can lose work: install 2.10 or later", program)
    if store:
        log.info("requests, responses, files and batches are kept in %s", store.folder.parent)
    await fleet.start_nats(port=port, config="max_payload: 8MB", jetstream=sync, program=program, store=store)


async def _stop(processes: list[Process], *signals: signal.Signals) -> None:
    for number in signals:
        for process in processes:
            process.signal(number)
    with suppress(TimeoutError):
        async with asyncio.timeout(_STOP_S):
            for process in processes:
                await process.exited()
