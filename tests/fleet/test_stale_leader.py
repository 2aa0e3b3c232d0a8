"""A NATS leader that is cut off from its peers goes on answering reads. Nothing that it lacks may seem gone."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from segue_fleet.nats.jetstream import Stream
from segue_fleet.stores.blobs import Blobs
from segue_fleet.stores.claims import PAGE_TOKENS
from segue_fleet.stores.files import Files
from segue_fleet.stores.responses import Responses
from segue_fleet.tasks import persist
from segue_schemas.output import Output
from segue_schemas.records import Claim
from tests.fleet.partition import Partitions
from tests.harness import broker_for


async def a_response(broker):
    """Each of these stores something. It gives the stream, the subjects of a part, and a check that all is there."""
    await Blobs(broker).chunks["responses"].put("a.resp_1.input.0", b"")

    async def is_there(through):
        return await Responses(Blobs(through)).stored_at("a.resp_1")

    return "responses", ">", is_there


async def a_listed_file(broker):
    await Blobs(broker).chunks["files"].put("file.a.file-1", b"")

    async def is_there(through):
        return await Files(through, Blobs(through)).ids("a") == ["file-1"]

    return "files", ">", is_there


async def a_large_request(broker):
    body = await broker.bodies.put(b"large")

    async def is_there(through):
        return await through.bodies.get(body) == b"large"

    return "bodies", ">", is_there


async def the_readers_of_a_large_request(broker):
    body = await broker.bodies.put(b"large")
    await broker.bodies.keep_for(body, ["r"])

    async def is_there(through):
        return await through.bodies.readers(body.key) == ("r",)

    return "bodies", broker.subjects.body("*.readers"), is_there


async def a_page_of_a_long_answer(broker):
    output = Output([7] * PAGE_TOKENS, ["a"] * PAGE_TOKENS, [0])
    await broker.claims.write(Claim(v=2, id="r", state="queued", output=output), 0)

    async def is_there(through):
        return (await through.claims.read("r")).claim.output == output

    return "claims", broker.subjects.claim("r.*"), is_there


@pytest.mark.parametrize(
    "store", [a_response, a_listed_file, a_large_request, the_readers_of_a_large_request, a_page_of_a_long_answer]
)
async def test_what_only_the_new_leader_has_is_found(bare_fleet, store):
    async with (
        Partitions(bare_fleet, cluster="ping_interval: 2s, ping_max: 2") as partitions,
        AsyncExitStack() as stack,
    ):
        (await bare_fleet.router()).kill()  # It has made the streams.
        brokers = [broker_for(SimpleNamespace(url=url)) for url in bare_fleet.urls]
        for broker in brokers:
            await broker.bus.connect(patient=False)
            stack.push_async_callback(broker.bus.close)
        name, subjects, is_there = await persist(lambda: store(brokers[0]), within_s=30)
        streams = [Stream(broker.bus, broker.subjects.stream(name)) for broker in brokers]
        part = await persist(lambda: streams[0].next(subjects, 1), within_s=30)
        await persist(lambda: streams[0].purge(part.subject), within_s=30)
        leader = (await persist(streams[0].info, within_s=30)).cluster.leader
        cut = [server.name for server in bare_fleet.servers].index(leader)
        await partitions.isolate(cut)

        await persist(lambda: streams[cut - 1].append(part.subject, part.data), within_s=60)
        look = asyncio.create_task(persist(lambda: is_there(brokers[cut]), within_s=90))
        await asyncio.wait([look], timeout=0.5)  # It first asks the old leader alone, and then both.
        partitions.heal()
        assert await look
