"""Finished results that outgrow a small store go early, and only those of the caller who holds too much."""

import pytest

from segue_schemas.records import Claim, Ending, pack
from tests.fleet.expiry import subjects
from tests.harness import metric, until
from tests.http.callers import greedy

STORE_BYTES = 64 << 20
ROOM_BYTES = STORE_BYTES // 4
LARGE = {"prompt": [300], "max_tokens": 500, "logprobs": 20, "stream": False}
"""Its answer takes about half a megabyte."""
FLAGS = ("--sim-step-ms", 0, "--max-concurrency", 4)
MADE = "segue_generation_tokens_total"


@pytest.fixture
async def fleet(bare_fleet):
    await bare_fleet.start_nats(jetstream=f"max_file_store: {STORE_BYTES}")
    return bare_fleet


async def held(publisher):
    return (await publisher.nc.jetstream().stream_info("segue_claims")).state.bytes


async def has_claim(publisher, request_id):
    return bool(await subjects(publisher, "claims", f"segue.internal.claim.{request_id}"))


async def until_gone(publisher, request_id):
    async def gone():
        return not await has_claim(publisher, request_id)

    await until(gone)


async def send_large(publisher, names):
    for name in names:
        await publisher.enqueue(id=name, **LARGE, reply_to=None)


async def test_one_callers_results_cost_another_no_result_and_no_pause(fleet, publisher, callers):
    router, worker = await fleet.router("--api-key", "a"), await fleet.worker(*FLAGS)
    keyed = {"extra_headers": {"Idempotency-Key": "k"}, **greedy(500), "logprobs": 20}
    sdk = callers.sdk(router).with_options(api_key="a")
    first = await sdk.completions.create(**keyed)

    async def within_room():
        return await held(publisher) <= ROOM_BYTES

    for wave in range(5):
        await send_large(publisher, [f"b{wave}-{index}" for index in range(30)])
        await publisher.queue_empties()
        await until(within_room)
    made = await metric(worker, MADE)
    assert made * 1000 > STORE_BYTES
    assert (await sdk.completions.create(**keyed)).choices == first.choices
    assert await metric(worker, MADE) == made
    assert (await (await publisher.attach("b0-0")).end()).error == "not_found"
    assert len((await (await publisher.attach("b4-29")).end()).tokens) == 500
    assert "no room" not in worker.log.read_text()


async def test_what_has_yet_to_be_stored_does_not_go_early(fleet, publisher, callers):
    router = await fleet.router("--declare-model", "smol")
    asked = {"model": "smol", "input": "Hi", "max_output_tokens": 500, "extra_body": {"ignore_eos": True}}
    scored = {"top_logprobs": 20, "include": ["message.output_text.logprobs"]}
    sdk = callers.sdk(router)
    responses = [await sdk.responses.create(background=True, **asked, **scored) for _ in range(36)]
    router.kill()
    await send_large(publisher, [f"r{index}" for index in range(16)])
    await fleet.worker(*FLAGS)
    await publisher.queue_empties()
    await until_gone(publisher, "r0")  # Its caller holds less, so the other's turn came first.
    assert all([await has_claim(publisher, each.id) for each in responses])


async def test_what_waits_or_has_a_message_in_the_queue_does_not_go_early(fleet, publisher):
    first = await fleet.worker("--served-model-name", "other", "--sim-step-ms", 1, "--drain-timeout", 0)
    other, long = "segue.v1.queue.other.normal", LARGE | {"max_tokens": 2000, "stream": True}
    waiting = await (await publisher.enqueue(other, **long)).reach(600)
    first.kill()
    await fleet.worker(*FLAGS)
    await publisher.enqueue(other, id="unacknowledged", prompt=[300])
    jetstream = publisher.nc.jetstream()
    message = (await jetstream.stream_info("segue_queue")).state.last_seq
    claim = Claim(v=1, id="unacknowledged", state="finished", digest="x", message=message, ending=Ending("cancelled"))
    await jetstream.publish("segue.internal.claim.unacknowledged", pack(claim))
    await send_large(publisher, [f"r{index}" for index in range(44)])
    await until(lambda: has_claim(publisher, "r43"))
    await until_gone(publisher, "r0")
    assert await has_claim(publisher, "unacknowledged")
    await fleet.worker("--served-model-name", "other", "--sim-step-ms", 0)
    (await waiting.end()).check([300], 2000)


async def test_a_store_of_unknown_size_gets_room_at_its_first_refusal(fleet, publisher):
    (await fleet.worker()).kill()
    jetstream = publisher.nc.jetstream()
    await jetstream.update_stream((await jetstream.stream_info("segue_queue")).config.evolve(max_bytes=-1))
    await send_large(publisher, [f"r{index}" for index in range(200)])
    worker = await fleet.worker(*FLAGS)
    await publisher.queue_empties()
    assert "no room" in worker.log.read_text()
    assert len((await (await publisher.attach("r199")).end()).tokens) == 500
