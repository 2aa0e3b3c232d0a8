"""What happens to a call between the door and a worker: lanes, the queue's bound, waiting, several models."""

import asyncio
import signal

import openai
import pytest

from tests.harness import metric, until, until_metric
from tests.http.callers import ENDLESS, greedy, greedy_text, read_text, start, texts

QUEUED = "segue_queued_requests"
SPELLINGS = [
    lambda value: {"priority": value},
    lambda value: {"routing": {"priority": value}},
    lambda value: {"nvext": {"agent_hints": {"priority": value, "osl": 5}}},
]


async def test_with_no_workers_a_model_is_listed_and_a_call_waits_for_one(fleet, callers, tokenizer):
    router, worker = await start(fleet)
    worker.signal(signal.SIGTERM)
    await worker.exited()
    sdk = callers.sdk(router)
    assert [model.id for model in (await sdk.models.list()).data] == ["smol"]
    with pytest.raises(openai.NotFoundError):
        await sdk.completions.create(**greedy(5, model="other"))
    waiting = await callers.post(router, greedy(5))
    await until_metric(router, "segue_demand_requests", 1, model="smol")
    await fleet.worker()
    assert (await waiting.json())["choices"][0]["text"] == greedy_text(tokenizer, 5)


async def test_each_spelling_of_priority_chooses_the_lane(fleet, publisher, callers):
    async def lanes():
        info = await publisher.nc.jetstream().stream_info("segue_queue", subjects_filter=">")
        return {subject.rpartition(".")[2]: count for subject, count in (info.state.subjects or {}).items()}

    router = await fleet.router("--declare-model", "smol")
    for count, spelling in enumerate(SPELLINGS, 1):
        for value in (10**30, 0, -1):
            await callers.post(router, greedy(5, **spelling(value)))
        await until_metric(router, QUEUED, 3 * count)
        assert await lanes() == {"high": count, "normal": count, "low": count}


async def test_waiting_calls_are_served_most_urgent_first(fleet, callers):
    async def serve(priority):
        await sdk.completions.create(**greedy(30), extra_body={"priority": priority})
        served.append(priority)

    router = await fleet.router("--declare-model", "smol")
    sdk, served = callers.sdk(router), []
    async with asyncio.TaskGroup() as calls:
        for priority in (-1, 0, None, 10):
            calls.create_task(serve(priority))
        await until_metric(router, QUEUED, 4)
        await fleet.worker("--max-concurrency", 1)
    assert (served[0], served[-1]) == (10, -1)


async def test_an_urgent_call_displaces_a_stream_that_still_finishes_whole(fleet, callers, tokenizer):
    router, worker = await start(fleet, worker=("--max-concurrency", 1))
    sdk = callers.sdk(router)
    low = await sdk.completions.create(**greedy(ENDLESS), stream=True, extra_body={"priority": -1})
    text = await read_text(low, 1)
    await sdk.completions.create(**greedy(5), extra_body={"priority": 1})
    assert await metric(worker, "segue_num_preemptions_total") == 1
    worker.signal(signal.SIGTERM)
    await fleet.worker("--sim-step-ms", 0)
    assert text + await read_text(low) == greedy_text(tokenizer, ENDLESS)


async def test_a_full_queue_refuses_new_work_and_never_a_hand_off(fleet, callers, tokenizer):
    router, worker = await start(fleet, ("--max-queue", 2), ("--max-concurrency", 1, "--drain-timeout", 0))
    sdk, keyed = callers.sdk(router), {"Idempotency-Key": "running"}
    running = await sdk.completions.create(**greedy(ENDLESS), stream=True, extra_headers=keyed)
    text = await read_text(running, 1)
    waiting = [await callers.post(router, greedy(5)) for _ in range(2)]
    await until_metric(router, QUEUED, 2)

    with pytest.raises(openai.RateLimitError) as caught:
        await sdk.completions.create(**greedy(5), n=50, stream=True)
    assert (caught.value.code, caught.value.response.headers["Retry-After"]) == ("overloaded", "1")
    rejoined = await callers.post(router, greedy(ENDLESS, stream=True), keyed)
    assert await rejoined.head() == 200
    rejoined.hang_up()

    worker.signal(signal.SIGTERM)
    await until_metric(router, "segue_lane_demand_requests", 1, lane="resume")
    await fleet.worker("--sim-step-ms", 0)
    assert text + await read_text(running) == greedy_text(tokenizer, ENDLESS)
    assert [await each.head() for each in waiting] == [200, 200]
    await sdk.completions.create(**greedy(5))
    assert await metric(router, "segue_cancels_total") == 0, "a refused call must cost the broker nothing"


async def test_a_burst_fills_the_queue_to_its_limit_and_no_further(fleet, publisher, callers):
    router = await fleet.router("--declare-model", "smol", "--max-queue", 5)
    connections = [await callers.connect(router) for _ in range(40)]
    for connection in connections:
        connection.send(greedy(5))
    await until_metric(router, "segue_http_responses_total", 35, status="429")
    await until_metric(router, QUEUED, 5)
    assert await publisher.stored("queue") == 5


async def test_a_deadline_ends_a_call_that_waits(fleet, publisher, callers):
    router = await fleet.router("--declare-model", "smol", "--keep-alive", 50)
    calls = [await callers.post(router, greedy(5, stream=stream, timeout_s=0.1)) for stream in (False, True)]
    assert [await each.error() for each in calls] == [(504, "deadline_exceeded")] * 2
    await publisher.queue_empties()


async def test_keep_alives_fill_a_wait_and_do_not_upset_the_sdk(fleet, callers, tokenizer):
    router = await fleet.router("--declare-model", "smol", "--keep-alive", 0.05)
    raw = await callers.post(router, greedy(10, stream=True))
    await raw.keep_alives(3)
    # After an event id the SDK takes a blank line for an event, so these keep-alives fall between tokens.
    await fleet.worker("--sim-step-ms", 60)
    stream = await callers.sdk(router).completions.create(
        **greedy(10), stream=True, extra_headers={"Idempotency-Key": "k"}
    )
    assert await read_text(stream) == greedy_text(tokenizer, 10)
    assert texts(await raw.events()) == [greedy_text(tokenizer, 10)]


async def test_several_models_share_a_fleet(fleet, callers):
    router, smol = await start(fleet)
    assert (await (await callers.post(router, greedy(5, model=None))).json())["model"] == "smol"

    other, sdk = await fleet.worker("--served-model-name", "org/other-1.5B"), callers.sdk(router)

    async def both_listed():
        return {model.id for model in (await sdk.models.list()).data} == {"smol", "org/other-1.5B"}

    await until(both_listed)
    assert (await sdk.models.retrieve("org/other-1.5B")).id == "org/other-1.5B"
    assert (await sdk.completions.create(**greedy(7, model="org/other-1.5B"))).model == "org/other-1.5B"
    assert [await metric(each, "segue_generation_tokens_total") for each in (smol, other)] == [5, 7]
    assert await (await callers.post(router, greedy(5, model=None))).error() == (400, "invalid_request")
