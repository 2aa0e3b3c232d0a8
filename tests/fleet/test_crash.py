"""Killed, frozen and cut-off workers, on one server and on a cluster of three."""

import signal

import pytest

from segue_worker.tokens.journal import MAX_ENTRIES
from tests.fleet.load import MOVES, Streams
from tests.fleet.proxy import Proxy
from tests.harness import metric, total, until, until_metric

FLAGS = ("--max-concurrency", 32, "--sim-step-ms", 20)


@pytest.fixture(params=[1, 3], ids=["one server", "cluster"])
async def fleet(bare_fleet, request):
    await bare_fleet.start_nats(request.param)
    return bare_fleet


one_server = pytest.mark.parametrize("fleet", [1], indirect=True)


@pytest.mark.parametrize("move", MOVES)
async def test_sampled_streams_outlive_their_worker(fleet, publisher, tokenizer, move):
    """`ack_wait` is out of reach, so it is the watcher that finds the fault."""
    first = await fleet.worker(*FLAGS, "--ack-wait", 600)
    streams = await Streams(32, 800).start(publisher.enqueue)
    await fleet.worker("--sim-step-ms", 1)
    first.signal(MOVES[move])
    await streams.end_whole(tokenizer)
    await publisher.queue_empties()
    assert streams.migrations == {1}
    replicas = (await publisher.nc.jetstream().stream_info("segue_journal")).config.num_replicas
    assert replicas == len(fleet.servers)


async def test_a_thawed_worker_publishes_nothing_stale_and_goes_back_to_work(fleet, publisher, tokenizer):
    first = await fleet.worker(*FLAGS)
    streams = await Streams(8, 600).start(publisher.enqueue)
    second = await fleet.worker("--sim-step-ms", 5)
    first.signal(signal.SIGSTOP)
    await until_metric(second, "segue_handoffs_total", 8, cause="crash")
    first.signal(signal.SIGCONT)
    await streams.end_whole(tokenizer)
    assert await metric(first, "segue_stale_appends_total") >= 1
    for gauge in ("segue_num_requests_running", "segue_num_requests_waiting", "segue_kv_cache_usage_perc"):
        await until_metric(first, gauge, 0)
    second.signal(signal.SIGTERM)
    await second.exited()
    await (await Streams(2, 10).start(publisher.enqueue)).end_whole(tokenizer)


@one_server
async def test_a_later_worker_rescues_the_streams_of_the_only_one(fleet, publisher, tokenizer):
    first = await fleet.worker("--sim-step-ms", 1, "--ack-wait", 600)
    streams = await Streams(4, 8000).start(publisher.enqueue, 3000)
    first.kill()
    await fleet.worker("--sim-step-ms", 0)
    await streams.end_whole(tokenizer)


@one_server
async def test_more_streams_than_fit_one_journal_record_outlive_their_worker(fleet, publisher, tokenizer):
    count = MAX_ENTRIES + 64
    first = await fleet.worker("--max-concurrency", count, "--sim-step-ms", 400, "--ack-wait", 600)
    streams = await Streams(count, 200).start(publisher.enqueue)
    first.kill()
    await fleet.worker("--max-concurrency", count, "--sim-step-ms", 0)
    await streams.end_whole(tokenizer)
    assert streams.migrations == {1}


@pytest.mark.parametrize("move", ["kill", "freeze"])
async def test_a_message_that_never_reached_its_worker_does_not_wait_for_ack_wait(fleet, publisher, move):
    async with Proxy(fleet.urls[0]) as proxy:
        first = await fleet.worker("--nats", proxy.url, "--ack-wait", 600)
        proxy.withhold = b"stray"
        heard = await publisher.enqueue(id="stray", prompt=[300], max_tokens=4)
        await proxy.withheld.wait()
        first.signal(MOVES[move])
        await fleet.worker()
        (await heard.end()).check([300], 4)


async def test_journals_spread_over_shards_and_streams_move_between_them(fleet, publisher, tokenizer):
    workers = [await fleet.worker(*FLAGS, "--journal-shards", 3, "--ack-wait", 600)]
    streams = await Streams(8, 3000).start(publisher.enqueue)
    workers += [await fleet.worker("--journal-shards", 3, *FLAGS) for _ in range(2)]
    for shard in ("journal", "journal1", "journal2"):
        info = await publisher.nc.jetstream().stream_info(f"segue_{shard}", ">")
        assert (len(info.state.subjects), info.config.num_replicas) == (1, len(fleet.servers))
    first, *others = workers

    async def all_moved():
        return await total(others, "segue_handoffs_total", cause="crash") == 8

    first.kill()
    await until(all_moved)
    await streams.advance(20)
    held = {each: await metric(each, "segue_num_requests_running") for each in others}
    last, second = sorted(others, key=held.get)
    assert held[second] >= 4
    second.kill()
    await until_metric(last, "segue_handoffs_total", 8, cause="crash")
    await fleet.worker("--sim-step-ms", 0)
    last.signal(signal.SIGTERM)
    await streams.end_whole(tokenizer)
    assert sum(heard.last["migrations"] >= 3 for heard in streams.heard) >= 4


@one_server
async def test_redelivery_rescues_what_no_watcher_knows_of(fleet, publisher, tokenizer):
    first = await fleet.worker(*FLAGS, "--ack-wait", 2)
    streams = await Streams(4, 800).start(publisher.enqueue)
    first.kill()
    await publisher.nc.jetstream().purge_stream("segue_fleet", subject="segue.internal.fleet.worker.*")
    await fleet.worker("--sim-step-ms", 0)
    await streams.end_whole(tokenizer)


@one_server
@pytest.mark.parametrize("silent", [False, True], ids=["closed", "black hole"])
async def test_a_worker_that_is_cut_off_loses_its_streams_to_another(fleet, publisher, tokenizer, silent):
    async with Proxy(fleet.url) as proxy:
        first = await fleet.worker(*FLAGS, "--nats", proxy.url)
        streams = await Streams(8, 600).start(publisher.enqueue)
        second = await fleet.worker("--sim-step-ms", 5)
        if silent:
            proxy.passing.clear()
        else:
            await proxy.cut()
        await until_metric(second, "segue_handoffs_total", 8)
        if silent:
            proxy.passing.set()
        else:
            await proxy.open()
        await streams.end_whole(tokenizer)
        await until_metric(first, "segue_num_requests_running", 0)
        await first.ready()


@one_server
async def test_a_lost_journal_ends_its_streams_by_name(fleet, publisher):
    first = await fleet.worker(*FLAGS, "--ack-wait", 2)
    heard = await (await publisher.enqueue(prompt=[300], max_tokens=8000)).reach(5)
    first.kill()
    await publisher.nc.jetstream().purge_stream("segue_journal")
    await fleet.worker()
    assert (await heard.end()).error == "not_resumable"


@one_server
async def test_a_lost_claim_ends_its_stream_by_name(fleet, publisher):
    first = await fleet.worker(*FLAGS, "--drain-timeout", 0)
    heard = await (await publisher.enqueue(prompt=[300], max_tokens=8000)).reach(5)
    first.signal(signal.SIGTERM)
    await first.exited()
    await publisher.nc.jetstream().purge_stream("segue_claims")
    await fleet.worker()
    assert (await heard.end()).error == "not_resumable"


@one_server
async def test_a_very_long_prefill_causes_no_takeover_and_no_stall(fleet, publisher):
    flags = ("--sim-prefill-ms-per-1k", 5000, "--stall-timeout", 2.5, "--ack-wait", 2)
    workers = [await fleet.worker(*flags) for _ in range(2)]
    heard = await (await publisher.enqueue(prompt=[300] * 1000, max_tokens=2)).end()
    heard.check([300] * 1000, 2)
    assert heard.last["migrations"] == 0
    assert [worker.exit_status for worker in workers] == [None, None]


@one_server
async def test_crashed_work_that_finds_no_room_goes_ahead_of_new_work(fleet, publisher):
    worker = await fleet.worker("--max-concurrency", 1)
    await (await publisher.enqueue("segue.v1.queue.smol.high", id="blocker", prompt=[301], max_tokens=8000)).reach(1)
    first = await fleet.worker("--max-concurrency", 1)
    moved = await (await publisher.enqueue(prompt=[300], max_tokens=8000)).reach(1)
    first.kill()
    urgent = await publisher.enqueue("segue.v1.queue.smol.high", prompt=[302], max_tokens=1)

    async def promoted():
        return (await publisher.nc.jetstream().consumer_info("segue_queue", "smol_resume")).num_pending

    await until(promoted)
    before = len(moved.tokens)
    await publisher.cancel("blocker")
    await moved.reach(before + 5)
    await urgent.end()
    assert await metric(worker, "segue_num_preemptions_total") == 1, "the urgent one found the slot taken"
