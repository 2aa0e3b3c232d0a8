"""Nothing that was accepted is lost when NATS restarts, is away, changes leader or runs out of room."""

import asyncio
import shutil
import signal

import nats
import pytest
from msgspec.structs import replace

from segue import Client, RequestError
from segue.local.nats_cluster import diverged_streams, rejoin
from segue_fleet.nats.bus import Bus, NatsOptions
from segue_schemas.errors import Unavailable
from segue_schemas.records import Claim, pack, unpack
from tests.fleet.load import Followed, Streams
from tests.fleet.proxy import Proxy
from tests.harness import Publisher, metric, until, until_metric

FLAGS = ("--sim-step-ms", 20)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_streams_outlive_a_broker_restart(fleet, client, tokenizer, how):
    processes = [await fleet.router(), await fleet.worker(*FLAGS), await fleet.worker(*FLAGS)]
    streams = await Followed(client, 16, 250).flow()
    [server] = fleet.servers
    server.signal(how)
    await server.exited()
    for process in processes:
        await until_metric(process, "segue_nats_connected", 0)
        assert (await process.get("/readyz"))[0] == 503
    with pytest.raises(RequestError, match="unavailable"):
        await client.generate([300], max_tokens=1)
    server.start()
    await streams.end_whole(tokenizer)
    assert streams.migrations == {0}
    assert [await metric(process, "segue_nats_reconnects_total") for process in processes] == [1, 1, 1]


async def test_an_outage_may_outlast_the_librarys_patience(fleet, tokenizer):
    """The library gives up after 60 attempts. Each connection to this port is dropped, and counted."""
    async with Proxy(fleet.url) as proxy, Client(fleet.url) as client:
        await fleet.router()
        await fleet.worker(*FLAGS, "--nats", ",".join([proxy.url] * 8))
        streams = await Followed(client, 4, 200).flow()
        await proxy.cut()
        proxy.refusing = True
        await proxy.open()
        await until(lambda: proxy.refused > 130)
        proxy.refusing = False
        await streams.end_whole(tokenizer)


async def test_a_drain_that_begins_in_an_outage_hands_off_after_it(fleet, client, tokenizer):
    async with Proxy(fleet.url) as proxy:
        await fleet.router()
        leaving = await fleet.worker(*FLAGS, "--nats", proxy.url, "--drain-timeout", 200)
        streams = await Followed(client, 4, 500).flow()
        await proxy.cut()
        leaving.signal(signal.SIGTERM)
        await until(lambda: leaving.log.read_text().count("could not hand off") >= 4)
        await proxy.open()
        await streams.flow()
        await fleet.worker("--sim-step-ms", 1)
        await streams.end_whole(tokenizer)
        assert await leaving.exited() == 0
    assert streams.migrations == {1}


async def test_a_worker_that_reconnects_later_than_its_watcher_keeps_its_streams(fleet, client, publisher, tokenizer):
    async with Proxy(fleet.url) as proxy:
        await fleet.router()
        await fleet.worker(*FLAGS, "--nats", proxy.url)
        streams = await Followed(client, 4, 500).flow()
        watcher = await fleet.worker(*FLAGS)
        fleet.servers[0].kill()
        await proxy.cut()
        fleet.servers[0].start()
        await until_metric(watcher, "segue_nats_reconnects_total", 1)
        await until(lambda: publisher.nc.stats["reconnects"] and publisher.nc.is_connected)
        await (await publisher.enqueue(prompt=[300], max_tokens=40)).end()
        await proxy.open()
        await streams.end_whole(tokenizer)
    assert streams.migrations == {0}


async def test_a_frozen_broker_causes_no_takeover(fleet, client, tokenizer):
    await fleet.router()
    workers = [await fleet.worker(*FLAGS) for _ in range(2)]
    streams = await Followed(client, 8, 200).flow()
    fleet.servers[0].signal(signal.SIGSTOP)
    await until_metric(workers[0], "segue_nats_connected", 0)
    fleet.servers[0].signal(signal.SIGCONT)
    await streams.end_whole(tokenizer)
    assert streams.migrations == {0}


async def test_each_node_of_a_cluster_restarts_under_load(bare_fleet, tokenizer):
    fleet = bare_fleet
    await fleet.start_nats(3)
    await fleet.router()
    workers = [await fleet.worker(*FLAGS, "--max-concurrency", 64) for _ in range(2)]
    async with Client(fleet.url) as client:
        batches = []
        for server in fleet.servers:
            batches.append(await Followed(client, 12, 150).flow())
            server.kill()
            await batches[-1].flow()
            server.start()
            await rejoin(server)
        for streams in batches:
            await streams.end_whole(tokenizer)
    assert sum([await metric(worker, "segue_prompt_tokens_total") for worker in workers]) == 36 * 8


async def test_streams_end_although_the_store_goes_back_to_older_claims(fleet, publisher, tokenizer):
    """As when a replica that has missed writes becomes the leader."""
    worker, js = await fleet.worker(*FLAGS), publisher.nc.jetstream()
    for _ in range(50):
        await js.publish("segue.internal.claim.filler", b"")
    streams = await Streams(4, 200).start(publisher.enqueue)
    worker.signal(signal.SIGSTOP)
    info = await js.stream_info("segue_claims", subjects_filter="segue.internal.claim.>")
    stored = [await js.get_last_msg("segue_claims", each) for each in info.state.subjects]
    await js.delete_stream("segue_claims")
    await js.add_stream(info.config)
    for each in stored:
        if each.data:
            await js.publish(each.subject, pack(replace(unpack(each.data, Claim), state="queued", owner="", epoch=0)))
    worker.signal(signal.SIGCONT)
    await streams.end_whole(tokenizer)
    assert worker.log.read_text().count("its claim is restored") == 4


async def test_a_leader_election_causes_no_takeover(bare_fleet, tokenizer):
    fleet, admin = bare_fleet, Publisher()
    await fleet.start_nats(3)
    processes = [await fleet.router(), await fleet.worker(*FLAGS), await fleet.worker(*FLAGS)]
    await admin.connect(fleet.url)
    async with Client(fleet.url) as client:
        streams = await Followed(client, 12, 300).flow()
        for store in ("journal", "claims", "queue"):
            await admin.nc.request(f"$JS.API.STREAM.LEADER.STEPDOWN.segue_{store}", b"", 20)
            await streams.flow()
        await streams.end_whole(tokenizer)
    await admin.nc.close()
    assert streams.migrations == {0}
    assert [await metric(process, "segue_nats_reconnects_total") for process in processes] == [0, 0, 0]


async def test_a_full_store_refuses_new_work_and_keeps_the_old(bare_fleet, tokenizer):
    fleet, admin = bare_fleet, Publisher()
    await fleet.start_nats(jetstream="max_file_store: 4MB")
    await fleet.router()
    worker = await fleet.worker(*FLAGS)
    await admin.connect(fleet.url)
    jetstream = admin.nc.jetstream()
    await jetstream.add_stream(name="ballast", subjects=["ballast"])
    async with Client(fleet.url) as client:
        streams = await Followed(client, 8, 200).flow()
        with pytest.raises(Exception, match=r"resources|limits"):
            for _ in range(20):
                await jetstream.publish("ballast", bytes(500_000))
        with pytest.raises(RequestError, match=r"overloaded.*no room"):
            await client.generate([300], max_tokens=1)
        await until_metric(worker, "segue_kv_cache_usage_perc", 0)
        await jetstream.purge_stream("ballast")
        await streams.end_whole(tokenizer)
    await admin.nc.close()


@pytest.mark.parametrize("nodes", [1, 3])
async def test_a_backlog_cannot_fill_the_store_that_it_needs_to_drain(bare_fleet, nodes):
    await bare_fleet.start_nats(nodes, jetstream="max_file_store: 4MB")
    await bare_fleet.router("--declare-model", "smol")
    async with Client(bare_fleet.url) as client:
        calls = [asyncio.create_task(client.generate([20000] * 4000, max_tokens=2)) for _ in range(400)]
        await until(lambda: any(call.done() for call in calls))
        await bare_fleet.worker("--max-concurrency", 2, "--sim-step-ms", 0)
        results = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 100)
    assert {getattr(result, "code", "served") for result in results} == {"served", "overloaded"}


async def test_the_fleet_recovers_from_a_broker_that_lost_its_disk(fleet, client):
    await fleet.router()
    await fleet.worker()
    [server] = fleet.servers
    server.kill()
    shutil.rmtree(fleet.folder / server.name)
    server.start()

    async def served():
        try:
            return await client.generate([300], max_tokens=3)
        except RequestError:
            return None

    assert len((await until(served)).token_ids) == 3


async def test_the_soak_notices_replicas_that_end_differently(fleet, publisher):
    await fleet.start_nats()  # Two separate servers stand for two replicas.
    other = await nats.connect(fleet.urls[1])
    for connection in (publisher.nc, other):
        await connection.jetstream().add_stream(name="s", subjects=["s"])
    await other.jetstream().publish("s", b"")
    assert await diverged_streams(fleet.servers, 0.2) == {"s": [0, 1]}
    await publisher.nc.jetstream().publish("s", b"")
    assert await diverged_streams(fleet.servers) == {}
    await other.close()


async def test_each_unanswered_call_to_nats_ends_at_its_own_deadline(fleet):
    bus = Bus(NatsOptions(fleet.url), "test")
    await bus.subscribe("silent", lambda _: None)
    await bus.connect(patient=False)
    late, soon, next_one = (asyncio.create_task(bus.request("silent", b"", limit_s)) for limit_s in (600, 0.05, 0.3))
    await asyncio.wait([soon, next_one], timeout=30)
    assert [str(each.exception()) for each in (soon, next_one)] == ["no answer in time"] * 2
    assert not late.done()
    await bus.close()
    with pytest.raises(Unavailable, match="lost the connection"):
        await late
