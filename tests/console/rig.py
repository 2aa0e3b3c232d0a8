"""A console to call, a `segue up` to click in, and a large fleet that needs no processes."""

import asyncio
import json
import re
import sys
import time
from contextlib import asynccontextmanager

import aiohttp
from msgspec.structs import replace

from segue.console.server import Console
from segue.local.process import Process, free_port
from segue_schemas.activity import Activity, Durations, Move
from segue_schemas.calls import WorkerStatus, decode_call
from segue_schemas.records import FORMAT, PoolInfo, WorkerInfo, pack
from segue_schemas.routes import Adapter
from segue_schemas.subjects import subject_token
from tests.harness import broker_for, until

MARKUP = "<img src=x onerror=alert(1)>"


class Page:
    def __init__(self, address):
        self.address = address

    async def call(self, path, method="GET", **options):
        """Gives the status, the headers and the text."""
        async with aiohttp.request(method, self.address + path, **options) as response:
            return response.status, response.headers, await response.text()

    async def picture(self, condition=lambda picture: picture["state"] == "live"):
        async def reached():
            picture = json.loads((await self.call("api/fleet"))[2])
            return condition(picture) and picture

        return await until(reached)

    async def request(self, name):
        return json.loads((await self.call("api/request", params={"id": name}))[2])


@asynccontextmanager
async def serving(fleet, playground=lambda broker: None):
    """Runs a console in this process."""
    console = Console(broker := broker_for(fleet), playground(broker))
    async with console.listening(0) as address:
        watching = asyncio.create_task(console.watch())
        try:
            yield Page(address)
        finally:
            watching.cancel()
            await asyncio.wait([watching])
            assert watching.cancelled(), watching.exception()


@asynccontextmanager
async def segue_up(folder, *flags):
    """Gives the process, with its console as `page` and its NATS as `url`."""
    port, nats_port = free_port(), free_port()
    ports = "--port", port, "--nats-port", nats_port, "--console-port", 0
    command = [sys.executable, "-m", "segue", "up", "--ephemeral", *map(str, (*ports, *flags))]
    up = Process("up", command, port, folder / "up.log")
    try:
        said = await until(lambda: re.search(r"the console is on (\S+)", up.log.read_text()), 200)
        up.page, up.url = Page(said[1]), f"nats://127.0.0.1:{nats_port}"
        yield up
    finally:
        up.kill()
        print(up.log.read_text()[-4000:])


@asynccontextmanager
async def large_fleet(fleet, publisher, workers=200, waiting=100_000):
    """One subscriber answers for all the workers. The pool's name is markup, and a stream has moved to each worker."""
    broker, began = broker_for(fleet), time.time()
    infos = [WorkerInfo(FORMAT, f"gpu-{n:03}", MARKUP, "r1", "vllm", "both", 256) for n in range(workers)]

    def describe(message):
        info = infos[number := int(message.subject[-3:])]
        move = Move(1, f"moved-{number}", "gpu-gone", "crash", began, 0.1)
        moves = [] if decode_call(message.data).moves_after else [move]
        activity = Activity(int(1000 * (time.time() - began)), Durations(), Durations(), moves)
        broker.bus.publish(message.reply, pack(WorkerStatus(info, "ready", 256, kv_usage=0.5, activity=activity)))

    await broker.open()
    try:
        await broker.ensure_pool(PoolInfo(FORMAT, MARKUP))
        adapters = {"sql": Adapter("sql", MARKUP, "0" * 24, "/adapters/sql", rank=8)}
        await broker.registry.change_routes(lambda table, _: replace(table, adapters=adapters))
        await broker.bus.subscribe(broker.subjects.worker("*"), describe)
        await asyncio.gather(*map(broker.registry.add_worker, infos))
        for start in range(0, waiting, 5000):  # NATS drops what comes much faster than it can store.
            for number in range(start, start + 5000):
                broker.bus.publish(
                    broker.subjects.queue(subject_token(MARKUP), "low"), b'{"id":"w%d","prompt":"Hi"}' % number
                )

            async def stored(count=start + 5000):
                return await publisher.stored("queue") == count

            await until(stored)
        yield
    finally:
        await broker.bus.close()
