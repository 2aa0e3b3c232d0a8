"""A process whose NATS server is cut off, silent or has lost a consumer recovers by itself, on both connections."""

import asyncio
import json
from contextlib import suppress

import pytest
from nats.js.errors import NotFoundError

from segue import Client, RequestError
from segue_fleet.nats import watchdog
from segue_fleet.nats.bus import Bus, NatsOptions
from segue_schemas.subjects import LANES
from tests.fleet.load import Followed
from tests.fleet.partition import Partitions
from tests.fleet.proxy import Proxy
from tests.harness import Publisher, metric, until
from tests.http.callers import ENDLESS

FLAGS = ("--sim-step-ms", 20)
ROUTE_PINGS = "ping_interval: 2s, ping_max: 2"
"""Without them, the majority sends a share of the calls to the lost server's routers for over a minute."""


async def served(client):
    with suppress(RequestError):
        return await client.generate([300], max_tokens=2)


async def lanes(jetstream):
    """Each consumer's `ack_wait`, by its name."""
    with suppress(NotFoundError):
        return {each.name: each.config.ack_wait for each in await jetstream.consumers_info("segue_queue")}


async def until_lanes(jetstream, expected):
    async def all_there():
        return await lanes(jetstream) == expected

    await until(all_there, 30)


async def connections(server):
    """How many clients the server has, including those that have yet to say who they are."""
    return json.loads((await server.get("/connz"))[1])["num_connections"]


async def queue_leader(fleet):
    admin = Publisher()
    await admin.connect(fleet.url)
    leader = (await admin.nc.jetstream().stream_info("segue_queue")).cluster.leader
    await admin.nc.close()
    return [server.name for server in fleet.servers].index(leader)


async def test_a_full_worker_makes_a_deleted_lane_again(fleet, publisher):
    await fleet.worker("--max-concurrency", 1, *FLAGS)
    jetstream = publisher.nc.jetstream()
    running = await (await publisher.enqueue(id="long", prompt=[300], max_tokens=ENDLESS)).reach(1)
    waiting, before = await publisher.enqueue(prompt=[301], max_tokens=3), await lanes(jetstream)
    for name in ("smol_normal", "smol_resume"):
        await jetstream.delete_consumer("segue_queue", name)
        await until_lanes(jetstream, before)

    await publisher.cancel("long")

    (await waiting.end()).check([301], 3)
    assert ((await running.end()).last["finish_reason"], running.gaps) == ("cancelled", 0)
    await publisher.queue_empties()


async def test_a_router_makes_lanes_and_the_queue_again_with_no_worker_up(fleet, publisher, client):
    (file := fleet.folder / "tenants.yaml").write_text("tenants: [{name: a, api_keys: [secret]}]")
    await fleet.router("--tenants", file)
    worker, jetstream = await fleet.worker("--ack-wait", 3), publisher.nc.jetstream()
    names = [f"smol_{lane}{tenant}" for lane in ("resume", "high", "normal", "low") for tenant in ("", "@a")]
    await until_lanes(jetstream, before := dict.fromkeys(names, 3))
    worker.kill()

    for name in ("smol_normal", "smol_low@a"):
        await jetstream.delete_consumer("segue_queue", name)
        await until_lanes(jetstream, before)
    await jetstream.delete_stream("segue_queue")
    await until_lanes(jetstream, before)

    await fleet.worker()
    assert (await client.generate([300], max_tokens=2, tenant="a")).token_ids


@pytest.mark.parametrize(("leads", "silently"), [(True, True), (False, False)], ids=["silent leader", "reset follower"])
async def test_processes_leave_a_server_that_is_cut_off_from_its_peers(bare_fleet, tokenizer, leads, silently):
    fleet = bare_fleet
    async with Partitions(fleet, cluster=ROUTE_PINGS) as partitions:
        (await fleet.router()).kill()  # It has made the streams.
        cut = (await queue_leader(fleet) + (not leads)) % 3
        url, server = fleet.urls[cut], fleet.servers[cut]
        await asyncio.gather(fleet.router("--nats", url), fleet.worker("--nats", url, *FLAGS))
        bystander = await fleet.router("--nats", fleet.urls[cut - 1])
        async with Client(url) as client:
            streams = await Followed(client, 4, 100).flow()
            assert await connections(server) >= 4

            await partitions.isolate(cut, silently=silently)

            async def deserted():
                return not await connections(server)

            await until(deserted)
            await streams.end_whole(tokenizer)
            await until(lambda: served(client))
        assert await metric(bystander, "segue_nats_reconnects_total") == 0


async def test_both_connections_leave_a_silent_link_together(fleet, publisher):
    async with Proxy(fleet.url) as one, Proxy(fleet.url) as other:
        bus = Bus(NatsOptions(f"{one.url},{other.url}"), "test")
        await bus.connect(patient=False)
        bulk = await bus.for_bulk()
        await until(lambda: bulk.connected)
        link, spare = (one, other) if one.sent[0] else (other, one)
        assert spare.sent == [0, 0]
        await bulk.flush()
        link.passing.clear()
        for _ in range(4):  # An upload under way would earn the second connection its longest wait.
            bulk.publish("nowhere", bytes(500_000))

        await until(lambda: bus.reconnects)

        assert bulk.reconnects or not bulk.connected
        await until(lambda: bulk.connected)
        await bus.close()


async def test_new_work_starts_after_a_workers_second_connection_alone_goes_silent(fleet, client):
    async with Proxy(fleet.url) as link:
        _, worker = await asyncio.gather(fleet.router(), fleet.worker("--nats", link.url, "--ack-wait", 1))
        link.silence(b"(bulk)")
        assert (await asyncio.wait_for(client.generate([300], max_tokens=2), 50)).token_ids
        assert "(bulk) lost the connection to NATS" in worker.log.read_text()
        assert await metric(worker, "segue_nats_reconnects_total") == 0


@pytest.mark.parametrize("upload", [True, False], ids=["up", "down"])
async def test_a_slow_link_is_not_taken_for_a_silent_one(fleet, publisher, monkeypatch, upload):
    monkeypatch.setattr(watchdog, "SILENCE_S", 2)
    async with Proxy(fleet.url) as link:
        bus, arrived = Bus(NatsOptions(link.url), "test"), []
        await bus.connect(patient=False)
        bulk = await bus.for_bulk()
        await until(lambda: bulk.connected)
        await bulk.subscribe("down", arrived.append)
        await bulk.flush()
        up = await publisher.nc.subscribe("up")
        await publisher.nc.flush()
        link.bytes_a_s = 200_000

        if upload:
            bulk.publish("up", bytes(1_000_000))
        else:
            await publisher.nc.publish("down", bytes(1_000_000))

        await until(lambda: arrived or up.pending_msgs or bulk.reconnects)
        assert (bulk.connected, bulk.reconnects) == (True, 0)
        await bus.close()


async def test_an_acknowledged_message_that_nats_has_kept_is_removed_once_its_request_has_ended(fleet, publisher):
    """A kill of NATS leaves such a message only now and then. This queue is no work queue, so it keeps them all."""
    jetstream = publisher.nc.jetstream()
    await jetstream.add_stream(name="segue_queue", subjects=[f"segue.v1.queue.*.{lane}" for lane in LANES])
    await fleet.router("--declare-model", "smol", "--retention", 4)
    await publisher.enqueue(id="never-run", prompt=[300], max_tokens=1)
    (message,) = await (await jetstream.pull_subscribe_bind("smol_normal", "segue_queue")).fetch(1, 30)
    await message.ack_sync()
    await fleet.worker()
    await (await publisher.enqueue(prompt=[300], max_tokens=1)).end()

    async def one_is_left():
        return (await jetstream.stream_info("segue_queue")).state.messages == 1

    await until(one_is_left)
    assert b"never-run" in (await jetstream.get_msg("segue_queue", 1)).data
