"""Nothing that waits, runs or is to be stored expires, whichever processes are up. Finished results still do."""

import asyncio
import signal
import time

import pytest
from nats.js.errors import APIError

from segue import NatsOptions
from segue_fleet.nats.bus import Bus
from segue_fleet.stores.claims import Claims
from segue_schemas.errors import Unavailable
from segue_schemas.subjects import Subjects
from tests.fleet.expiry import holds_only, outlast_retention
from tests.harness import Publisher, metric, until
from tests.http.batches import line, reach, results, submit

RETENTION_S = 2
SHORT = {"prompt": [300], "max_tokens": 3}


@pytest.fixture(autouse=True)
def short_retention(bare_fleet):
    bare_fleet.env["SEGUE_RETENTION"] = str(RETENTION_S)


async def outlast_with_no_process(retentions=1):
    """Only the time itself can show that nothing happens."""
    await asyncio.sleep(retentions * RETENTION_S + 0.5)


@pytest.mark.parametrize("fault", [signal.SIGTERM, signal.SIGKILL])
async def test_a_started_request_outlasts_the_retention_with_no_process(fleet, publisher, fault):
    first = await fleet.worker("--drain-timeout", 0, "--sim-step-ms", 1)
    heard = await (await publisher.enqueue(prompt=[300], max_tokens=8000)).reach(2100)
    first.signal(fault)
    await first.exited()
    await outlast_with_no_process(2)
    router = await fleet.router()  # It expires what it can, and no worker is there to rescue the request.
    await outlast_retention(publisher)
    router.kill()
    await fleet.worker("--sim-step-ms", 0)
    (await heard.end()).check([300], 8000)
    await holds_only(publisher, "claims", 0)
    await holds_only(publisher, "journal", 1)


async def test_a_full_worker_keeps_the_listeners_and_cancels_of_those_that_wait(fleet, publisher):
    await fleet.worker("--max-concurrency", 1, "--sim-step-ms", 50)
    await (await publisher.enqueue(id="blocker", prompt=[301], max_tokens=8000)).reach(1)
    await publisher.cancel("doomed")
    doomed = await publisher.enqueue(id="doomed", **SHORT)
    late = await publisher.enqueue(timeout_s=1, **SHORT)
    waiting = [await publisher.enqueue(id="r", **SHORT), await publisher.attach("r")]
    for _ in range(2):
        await outlast_retention(publisher)
    await publisher.cancel("blocker")
    for heard in waiting:
        (await heard.end()).check([300], 3)
    assert ((await doomed.end()).last["finish_reason"], doomed.tokens) == ("cancelled", [])
    assert ((await late.end()).error, late.tokens) == ("deadline_exceeded", [])
    await holds_only(publisher, "claims", 0)


async def test_a_message_that_was_delivered_but_never_claimed_outlasts_the_retention(fleet, publisher):
    (await fleet.router("--declare-model", "smol")).kill()
    heard = await publisher.enqueue(**SHORT)
    lane = await publisher.nc.jetstream().pull_subscribe_bind("smol_normal", "segue_queue")
    [taken] = await lane.fetch(1, 10)
    await taken.nak()
    await outlast_with_no_process()
    await fleet.worker()
    (await heard.end()).check([300], 3)


async def test_a_background_response_that_ends_with_no_router_is_stored(fleet, publisher, callers):
    router = await fleet.router("--declare-model", "smol")
    asked = {"model": "smol", "input": "Hi", "max_output_tokens": 2500, "extra_body": {"ignore_eos": True}}
    response = await callers.sdk(router).responses.create(background=True, **asked)
    router.kill()
    await fleet.worker("--sim-step-ms", 0)
    await publisher.queue_empties()
    for _ in range(2):
        await outlast_retention(publisher)
    found = await callers.sdk(await fleet.router()).responses.retrieve(response.id)
    assert (found.status, found.usage.output_tokens) == ("incomplete", 2500)
    await holds_only(publisher, "claims", 0)


async def test_a_line_whose_answer_is_larger_than_a_message_does_not_start_again(fleet, publisher, callers):
    router = await fleet.router("--declare-model", "smol")
    large = line(0, 1200)
    large["body"]["logprobs"] = 20
    batch = await submit(callers.sdk(router), [large])
    await until(lambda: publisher.stored("queue"))
    router.kill()
    worker = await fleet.worker("--sim-step-ms", 0)
    await publisher.queue_empties()
    for _ in range(2):
        await outlast_retention(publisher)
    sdk = callers.sdk(await fleet.router())
    output, _ = await results(sdk, await reach(sdk, batch))
    assert (len(output), await metric(worker, "segue_generation_tokens_total")) == (1, 1200)
    await holds_only(publisher, "claims", 0)


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
async def test_results_expire_after_the_retention_when_the_router_that_saw_to_it_fails(fleet, publisher, fault):
    router, _ = await fleet.router(), await fleet.worker()
    await outlast_retention(publisher)
    router.signal(fault)
    began = time.time()
    await (await publisher.enqueue(id="r", **SHORT)).end()
    await holds_only(publisher, "claims", 0)
    assert time.time() - began >= RETENTION_S


async def test_one_process_leads_and_it_is_a_router(fleet, publisher):
    await asyncio.gather(*(fleet.worker() for _ in range(3)), fleet.router())
    ranks = []

    async def hear(message):
        ranks.append(message.data)

    await publisher.nc.subscribe("segue.internal.expiry.leader", cb=hear)
    await until(lambda: len(ranks) >= 8 and len(set(ranks[-8:])) == 1 and ranks[-1].startswith(b"1"))


async def test_the_journal_of_a_dead_worker_goes_from_any_shard(fleet, publisher):
    worker = await fleet.worker("--journal-shards", 16)
    await (await publisher.enqueue(**SHORT)).end()
    worker.signal(signal.SIGTERM)
    await worker.exited()
    await fleet.router()

    async def all_empty():
        streams = await publisher.nc.jetstream().streams_info()
        return not any(each.state.messages for each in streams if "journal" in each.config.name)

    await until(all_empty)


async def test_a_max_age_that_is_set_on_the_claims_becomes_the_retention(fleet, publisher):
    await fleet.worker()
    jetstream = publisher.nc.jetstream()
    await jetstream.update_stream((await jetstream.stream_info("segue_claims")).config.evolve(max_age=600))

    async def taken_over():
        config = (await jetstream.stream_info("segue_claims")).config
        return not config.max_age and '"retention_s":600' in config.description

    await until(taken_over)


async def test_a_full_store_expires_nothing_that_it_cannot_write_again(bare_fleet):
    fleet, publisher = bare_fleet, Publisher()
    await fleet.start_nats(jetstream="max_file_store: 4MB")
    await publisher.connect(fleet.url)
    jetstream = publisher.nc.jetstream()
    first = await fleet.worker("--drain-timeout", 0)
    await jetstream.publish("segue.internal.claim.older", b"")
    heard = await (await publisher.enqueue(prompt=[300], max_tokens=2000)).reach(5)
    first.signal(signal.SIGSTOP)
    router = await fleet.router()
    router.signal(signal.SIGSTOP)
    first.kill()
    await jetstream.add_stream(name="ballast", subjects=["ballast"])
    with pytest.raises(APIError):
        for _ in range(20):
            await jetstream.publish("ballast", bytes(500_000))
    await outlast_with_no_process()
    router.signal(signal.SIGCONT)
    await until(lambda: "segue_claims has no room" in router.log.read_text())
    await holds_only(publisher, "claims", 1)
    await jetstream.purge_stream("ballast")
    await fleet.worker("--sim-step-ms", 0)
    (await heard.end()).check([300], 2000)
    await publisher.nc.close()


async def test_a_round_from_before_a_wipe_purges_nothing(fleet, publisher):
    bus = Bus(NatsOptions(fleet.url), "test")
    await bus.connect(patient=True)
    claims, jetstream = Claims(bus, Subjects(), time.time), publisher.nc.jetstream()

    async def set_up(retention_s):
        await claims.ensure(1, retention_s)
        for index in range(3):
            await jetstream.publish(f"segue.internal.claim.r{index}", b"")

    await set_up(0.0)
    cutoff = await claims.cutoff()
    await jetstream.delete_stream("segue_claims")
    await set_up(60.0)
    with pytest.raises(Unavailable, match="made anew"):
        await claims.expire(cutoff, cutoff.sequence)
    assert await publisher.stored("claims") == 3
    await bus.close()
