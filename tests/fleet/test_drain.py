"""A drained worker's requests go on elsewhere, with no token lost or repeated."""

import json
import signal

from tests.fleet.load import Streams
from tests.harness import metric, until, until_metric

WIDE = ("--max-concurrency", 64, "--sim-step-ms", 20)
ENDLESS = 8000


async def test_64_sampled_streams_cross_a_drain(fleet, publisher, tokenizer):
    first = await fleet.worker(*WIDE)
    streams = await Streams(64, 500).start(publisher.enqueue)
    second = await fleet.worker(*WIDE)
    first.signal(signal.SIGTERM)
    assert await first.exited() == 0
    await streams.end_whole(tokenizer)
    await publisher.queue_empties()
    assert (streams.migrations, streams.repeats) == ({1}, 0)
    assert await metric(second, "segue_handoffs_total", cause="drain") == 64
    assert await metric(second, "segue_handoff_pause_seconds_count") == 64


async def test_the_owner_generates_until_its_successor_is_warm(fleet, publisher):
    first = await fleet.worker("--drain-timeout", 100)
    heard = await (await publisher.enqueue(prompt=[300] * 2000, max_tokens=6000)).reach(1)
    second = await fleet.worker("--sim-prefill-ms-per-1k", 600)
    first.signal(signal.SIGTERM)
    await until_metric(second, "segue_num_requests_waiting", 1)
    await heard.reach(len(heard.tokens) + 20)
    await until_metric(second, "segue_num_requests_running", 1)
    assert await metric(second, "segue_prefix_cache_hits_total") >= 2000
    assert await first.exited() == 0


async def test_the_only_worker_stops_and_a_later_one_finishes_its_streams(fleet, publisher, tokenizer):
    first = await fleet.worker("--drain-timeout", 0.5, "--sim-step-ms", 50)
    streams = await Streams(8, 400).start(publisher.enqueue)
    first.signal(signal.SIGTERM)
    assert await first.exited() == 0
    message = await publisher.nc.jetstream().get_last_msg("segue_queue", "segue.v1.queue.smol.resume")
    prefix = json.loads(message.data)["hand_off"]["prefix"]
    assert prefix and any(heard.tokens[: len(prefix)] == prefix for heard in streams.heard)
    await fleet.worker("--sim-step-ms", 1)
    await streams.end_whole(tokenizer)
    assert (streams.migrations, streams.repeats) == ({1}, 0)


async def test_what_finishes_during_a_drain_never_moves(fleet, publisher, tokenizer):
    worker = await fleet.worker("--drain-timeout", 100)
    streams = await Streams(4, 800).start(publisher.enqueue)
    worker.signal(signal.SIGINT)
    await until_metric(worker, "segue_draining", 1)
    assert [(await worker.get(path))[0] for path in ("/healthz", "/readyz")] == [200, 503]
    await streams.end_whole(tokenizer)
    assert await worker.exited() == 0
    assert (streams.migrations, streams.repeats, await publisher.stored("queue")) == ({0}, 0, 0)


async def test_a_second_signal_releases_at_once(fleet, publisher, tokenizer):
    worker = await fleet.worker("--drain-timeout", 1000, "--sim-step-ms", 100)
    streams = await Streams(2, 2000).start(publisher.enqueue)
    worker.signal(signal.SIGTERM)
    await until_metric(worker, "segue_draining", 1)
    worker.signal(signal.SIGTERM)
    assert await worker.exited() == 0
    await fleet.worker("--sim-step-ms", 0)
    await streams.end_whole(tokenizer)


async def test_a_request_waits_for_the_first_worker(fleet, publisher):
    await fleet.router()
    heard = await publisher.enqueue(prompt=[300], max_tokens=5)
    await fleet.worker()
    (await heard.end()).check([300], 5)


async def test_ten_drains_in_a_row_use_up_no_limit(fleet, publisher, tokenizer):
    flags = ("--sim-step-ms", 100)
    worker = await fleet.worker(*flags)
    streams = await Streams(1, ENDLESS).start(publisher.enqueue, 1)
    for drain in range(1, 11):
        successor = await fleet.worker(*(flags if drain < 10 else ("--sim-step-ms", 0)))
        worker.signal(signal.SIGTERM)
        await until_metric(successor, "segue_handoffs_total", 1)
        worker = successor
    await streams.end_whole(tokenizer)
    assert (streams.migrations, streams.repeats) == ({10}, 0)


async def test_three_workers_become_one(fleet, publisher, tokenizer):
    workers = [await fleet.worker(*WIDE) for _ in range(3)]
    streams = await Streams(50, 300).start(publisher.enqueue)
    for worker in workers[1:]:
        worker.signal(signal.SIGTERM)
    assert [await worker.exited() for worker in workers[1:]] == [0, 0]
    await streams.end_whole(tokenizer)
    assert streams.repeats == 0


async def test_another_revision_does_not_continue_a_prefix(fleet, publisher, model_folder, tmp_path):
    for file in model_folder.glob("*.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes().replace(b'"rope_theta": 1', b'"rope_theta": 2'))
    old = await fleet.worker("--drain-timeout", 6, "--sim-step-ms", 20)
    short, long = [await (await publisher.enqueue(prompt=[300], max_tokens=n)).reach(1) for n in (100, ENDLESS)]
    new = fleet.launch("worker", "--model", tmp_path, "--no-resume-across-revisions")
    old.signal(signal.SIGTERM)
    (await short.end()).check([300], 100)
    assert (await long.end()).error == "not_resumable"
    await until(lambda: old.exit_status == 0)
    assert await metric(new, "segue_generation_tokens_total") == 0


async def test_a_long_generation_is_delivered_once_and_its_journal_is_trimmed(fleet, publisher, tokenizer):
    await fleet.worker("--ack-wait", 1, "--sim-step-ms", 2)
    streams = await Streams(1, 5000).start(publisher.enqueue, 4900)
    await streams.end_whole(tokenizer)

    async def trimmed():
        return await publisher.stored("journal") < 10

    await until(trimmed)
    assert (await publisher.nc.jetstream().consumer_info("segue_queue", "smol_normal")).delivered.consumer_seq == 1


async def test_1200_slots_run_1200_requests_at_once(fleet, publisher):
    worker = await fleet.worker("--max-concurrency", 1200, "--sim-step-ms", 1000)
    for _ in range(1200):
        await publisher.enqueue(prompt=[300], max_tokens=ENDLESS, stream=False)
    await until_metric(worker, "segue_num_requests_running", 1200)
