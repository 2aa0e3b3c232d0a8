"""A request can be reached for as long as it waits, however deep in the queue, and nothing else takes its place."""

import asyncio
import json
import shutil

import pytest

from segue import RequestError
from tests.fleet.expiry import outlast_retention
from tests.harness import QUEUE, metric, until, until_metric
from tests.http.callers import greedy, greedy_text, texts

SHORT = {"prompt": [300], "max_tokens": 3}
BACKLOG = 20_000


async def test_cancel_attach_and_retry_outlast_the_retention(fleet, publisher, callers, tokenizer):
    router = await fleet.router("--declare-model", "smol", "--retention", 2, "--keep-alive", 0.5)
    doors = {"routed": publisher.generate, "direct": publisher.enqueue}
    doomed = {name: await send(id=f"doomed-{name}", **SHORT) for name, send in doors.items()}
    waiting = [await send(id=name, **SHORT) for name, send in doors.items()]
    keyed = (greedy(5, stream=True), {"Idempotency-Key": "k"})
    first_try = await callers.post(router, *keyed)
    await first_try.keep_alives(1)
    first_try.hang_up()
    await outlast_retention(publisher)

    for name, heard in doomed.items():
        await publisher.cancel(f"doomed-{name}")
        assert (await heard.end()).last["finish_reason"] == "cancelled"
    waiting += [await publisher.attach(name) for name in doors]
    retry = await callers.post(router, *keyed)
    await outlast_retention(publisher)

    assert ([heard.last for heard in waiting], await publisher.stored("queue")) == ([None] * 4, 3)
    worker = await fleet.worker()
    for heard in waiting:
        (await heard.end()).check([300], 3)
    assert texts(await retry.events()) == [greedy_text(tokenizer, 5)]
    await publisher.queue_empties()
    assert await metric(worker, "segue_generation_tokens_total") == 3 + 3 + 5


@pytest.mark.parametrize("answered_by", ["router", "worker"])
async def test_a_request_deep_in_a_backlog_is_reached(fleet, publisher, answered_by):
    if answered_by == "router":
        await fleet.router("--declare-model", "smol")
    else:
        await fleet.worker("--max-concurrency", 1, "--sim-step-ms", 50)
        await (await publisher.enqueue(prompt=[300], max_tokens=8000)).reach(1)
    heard = {}
    for index in range(BACKLOG):
        if index in (BACKLOG // 2, BACKLOG - 1):
            heard[f"r{index}"] = await publisher.enqueue(id=f"r{index}", **SHORT)
        else:
            await publisher.nc.publish(QUEUE, json.dumps({"id": f"r{index}", **SHORT}).encode())
    for name, first in reversed(heard.items()):
        second = await publisher.attach(name)

        async def listening(name=name):
            subjects = (await publisher.nc.jetstream().stream_info("segue_claims", f"*.*.*.{name}")).state.subjects
            return subjects or second.last  # noqa: B023

        await until(listening)
        await publisher.cancel(name)
        for each in (first, second):
            assert (await each.end(10)).last["finish_reason"] == "cancelled"
    if answered_by == "router":
        assert (await (await publisher.enqueue(timeout_s=1, **SHORT)).end(20)).error == "deadline_exceeded"
        assert (await (await publisher.enqueue(prompt=[])).end(20)).error == "invalid_request"

    async def only_those_left():
        return await publisher.stored("queue") == BACKLOG - 2 + (answered_by == "worker")

    await until(only_those_left)


async def test_cancels_from_before_a_wipe_spare_the_requests_that_reuse_their_sequences(fleet, publisher, callers):
    router = await fleet.router("--declare-model", "smol", "--keep-alive", 0.5)
    old_calls = [await callers.post(router, greedy(5, stream=True)) for _ in range(8)]
    await asyncio.gather(*(call.keep_alives(3) for call in old_calls))
    [server] = fleet.servers
    server.kill()
    shutil.rmtree(fleet.folder / server.name)
    server.start()
    await until_metric(router, "segue_nats_reconnects_total", 1)

    async def set_up_again():
        names = [each.config.name for each in await publisher.nc.jetstream().streams_info()]
        return "segue_queue" in names

    await until(lambda: publisher.nc.is_connected)
    await until(set_up_again)
    new = [await publisher.enqueue(**SHORT) for _ in range(8)]
    for call in old_calls:
        call.hang_up()
    await until_metric(router, "segue_http_requests_open", 0)
    await fleet.worker()
    for heard in new:
        (await heard.end()).check([300], 3)


async def test_the_client_cancels_any_id_and_reports_a_refusal(fleet, publisher, client):
    await fleet.router("--declare-model", "smol")
    for request_id in ("finish_reason", "error"):
        heard = await publisher.generate(id=request_id, **SHORT)
        await client.cancel(request_id)
        assert (await heard.end()).last["finish_reason"] == "cancelled"
    with pytest.raises(RequestError, match="invalid_request"):
        await client.cancel("not an id")
