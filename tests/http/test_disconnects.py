"""Clients that hang up, and clients that stop reading."""

import asyncio
import signal

import openai
import pytest

from segue import Client
from segue_worker.engines.sim import FAULT_REQUEST
from tests.harness import Publisher, metric, until, until_metric
from tests.http.callers import ENDLESS, greedy, greedy_text, start, texts
from tests.http.inspected import launch_inspected, look_inside

FINISHED, RUNNING = "segue_requests_finished_total", "segue_num_requests_running"
PER_CALL = ("Subscription", "EventStream", "WholeAnswer", "Cursor", "SocketWriter")


@pytest.mark.parametrize("stream", [False, True])
async def test_hanging_up_cancels_every_choice(shared, callers, stream):
    cancelled = await metric(shared.worker, FINISHED, reason="cancelled")
    connection = await callers.post(shared.router, greedy(ENDLESS, n=3, stream=stream))
    await until_metric(shared.worker, RUNNING, 3)
    connection.writer.close()
    await until_metric(shared.worker, FINISHED, cancelled + 3, reason="cancelled")
    await until_metric(shared.worker, RUNNING, 0)


async def test_calls_that_their_clients_left_are_counted_as_499(shared, callers):
    left = await metric(shared.router, "segue_http_responses_total", status="499") or 0
    connection = await callers.post(shared.router, greedy(5), withhold=3)
    await until_metric(shared.router, "segue_http_requests_open", 1)
    connection.hang_up()
    await until_metric(shared.router, "segue_http_responses_total", left + 1, status="499")
    assert await metric(shared.router, "segue_http_requests_open") == 0


async def test_a_choice_that_fails_takes_the_others_with_it(shared, sdk):
    finished = await metric(shared.worker, FINISHED, reason="length")
    with pytest.raises(openai.InternalServerError):
        await sdk.completions.create(**greedy(ENDLESS, [[300], [FAULT_REQUEST, 300]]))
    await until_metric(shared.worker, RUNNING, 0)
    assert await metric(shared.worker, FINISHED, reason="length") == finished


async def test_a_call_can_be_cancelled_by_its_id(shared, callers):
    connection = await callers.post(shared.router, greedy(ENDLESS, stream=True))
    [first] = await connection.events(1)
    async with Client(shared.fleet.url) as client:
        await client.cancel(first.data["id"])
    *_, last, done = await connection.events()
    assert (last.data["choices"][0]["finish_reason"], done.data) == ("cancelled", "[DONE]")


async def test_nothing_piles_up_in_the_router_after_cancels(shared, callers):
    async def abandon(index):
        connection = await callers.post(shared.router, greedy(ENDLESS, n=2, stream=index % 3 > 0))
        if index % 3 == 2:
            await connection.events(1)
        else:
            await asyncio.sleep(index / 1000)  # Spreads the hang-ups over the steps of admission.
        connection.hang_up()

    async def nothing_is_left():
        objects = (await look_inside(shared.router))["objects"]
        return not objects.keys() & PER_CALL and objects["Task"] < tasks_at_rest + 10  # Six serve a later connection.

    tasks_at_rest = (await look_inside(shared.router))["objects"]["Task"]
    finished = await metric(shared.worker, FINISHED, reason="length")
    await asyncio.gather(*map(abandon, range(60)))
    await until(nothing_is_left)
    publisher = Publisher()
    await publisher.connect(shared.fleet.url)
    async with publisher.nc:
        await publisher.queue_empties()
    assert await metric(shared.worker, FINISHED, reason="length") == finished


async def test_a_client_that_stops_reading_costs_little_and_misses_nothing(shared, sdk, callers, tokenizer):
    finished = await metric(shared.worker, FINISHED, reason="length")
    slow = await callers.connect(shared.router, narrow=True)
    slow.send(greedy(1500, n=16, stream=True))

    async def paused():
        return (await look_inside(shared.router))["paused"]

    await until(paused)
    assert (await sdk.completions.create(**greedy(20))).choices[0].text == greedy_text(tokenizer, 20)
    await until_metric(shared.worker, FINISHED, finished + 17, reason="length")
    assert (await look_inside(shared.router))["unsent_bytes"] < 150_000
    assert texts(await slow.events()) == [greedy_text(tokenizer, 1500)] * 16


async def test_a_client_that_never_reads_on_is_dropped_and_cancelled(shared, callers):
    cancelled = await metric(shared.worker, FINISHED, reason="cancelled")
    router = launch_inspected(shared.fleet, max_unread_s=0.2)
    await router.ready()
    (await callers.connect(router, narrow=True)).send(greedy(ENDLESS, n=16, stream=True))
    await until_metric(shared.worker, FINISHED, cancelled + 16, reason="cancelled")
    assert (await look_inside(router))["unsent_bytes"] == 0
    router.kill()


async def test_hanging_up_cancels_in_the_queue_in_prefill_and_in_a_move(fleet, publisher, callers, tokenizer):
    router, worker = await start(fleet, worker=("--max-concurrency", 2, "--sim-prefill-ms-per-1k", 30_000))
    long_prompts = [await callers.post(router, greedy(5, [300 + index] * 8000, stream=True)) for index in range(10)]
    await until_metric(worker, RUNNING, 2)
    await until_metric(router, "segue_queued_requests", 8)
    for connection in long_prompts:
        connection.hang_up()
    assert (await callers.sdk(router).completions.create(**greedy(5))).choices[0].text == greedy_text(tokenizer, 5)
    await publisher.queue_empties()
    assert await metric(worker, "segue_generation_tokens_total") == 5

    moving = await callers.post(router, greedy(ENDLESS, stream=True))
    await moving.events(1)
    worker.signal(signal.SIGTERM)
    await until_metric(router, "segue_lane_demand_requests", 1, lane="resume")
    moving.hang_up()
    await publisher.queue_empties()
    assert await worker.exited() == 0


async def test_hanging_up_cancels_a_request_whose_worker_is_dead(fleet, publisher, callers):
    router, worker = await start(fleet)
    connection = await callers.post(router, greedy(ENDLESS, stream=True))
    await connection.events(1)
    worker.kill()
    connection.hang_up()
    await until_metric(router, FINISHED, 1, reason="cancelled")
    await publisher.queue_empties()


async def test_attempts_that_the_sdk_gives_up_on_are_cancelled(fleet, publisher, callers):
    router = await fleet.router("--declare-model", "smol")
    with pytest.raises(openai.APITimeoutError):
        await callers.sdk(router, max_retries=1).completions.create(**greedy(5), timeout=openai.Timeout(60, read=1))
    await until(lambda: metric(router, FINISHED, reason="cancelled"))
    await publisher.queue_empties()
