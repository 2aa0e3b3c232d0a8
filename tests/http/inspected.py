"""`segue router`, with a way to look inside: on SIGUSR1 it writes what it holds to a file."""

import asyncio
import gc
import json
import signal
import socket
import sys
from collections import Counter
from pathlib import Path

from aiohttp import web

from segue.cli import main
from segue.local.process import Process, free_port
from segue_router.http import sse


def launch_inspected(fleet, *arguments, max_unread_s=sse._MAX_UNREAD_S):
    port = free_port()
    log = fleet.folder / f"router-{port}.log"
    command = [sys.executable, __file__, log.with_suffix(".json"), max_unread_s]
    command += ["router", "--nats", fleet.url, "--port", port, *arguments]
    fleet.processes.append(Process(log.stem, list(map(str, command)), port, log, fleet.env))
    return fleet.processes[-1]


async def look_inside(router):
    report = router.log.with_suffix(".json")
    report.unlink(missing_ok=True)
    router.signal(signal.SIGUSR1)
    while not report.exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return json.loads(report.read_text())


def _report(file):
    gc.collect()
    objects = [each for each in gc.get_objects() if not str(type(each).__module__).startswith("nats.")]
    handlers = [each for each in objects if type(each) is web.RequestHandler]
    transports = [each.transport for each in handlers if each.transport and not each.transport.is_closing()]
    sockets = [each.get_extra_info("socket") for each in transports]
    report = {
        "objects": Counter(type(each).__name__ for each in objects),
        "paused": sum(each.paused for each in objects if type(each).__name__ == "Subscription"),
        "unsent_bytes": sum(each.get_write_buffer_size() for each in transports),
        "no_delay": [bool(each.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)) for each in sockets],
    }
    file.with_suffix(".tmp").write_text(json.dumps(report))
    file.with_suffix(".tmp").rename(file)


if __name__ == "__main__":
    target, sse._MAX_UNREAD_S = Path(sys.argv[1]), float(sys.argv[2])
    signal.signal(signal.SIGUSR1, lambda *_: asyncio.get_running_loop().call_soon_threadsafe(_report, target))
    main(sys.argv[3:])
