"""Attaching, joining by id, and what the client heals."""

import asyncio
import json
import signal
from contextlib import aclosing

import pytest

from segue import Client, RequestError
from tests.fleet.load import Followed
from tests.fleet.proxy import Proxy
from tests.harness import greedy_tokens, metric, until, until_metric

REQUEST = {"id": "r", "prompt": [300, 301], "max_tokens": 300, "temperature": 1}


@pytest.mark.parametrize("router", [True, False], ids=["router", "no router"])
async def test_attach_to_a_running_and_a_finished_request(fleet, publisher, router):
    await fleet.worker()
    if router:
        await fleet.router()
    assert (await (await publisher.attach("r")).end()).error == "not_found"
    first = await (await publisher.enqueue(**REQUEST)).reach(20)
    during = [await publisher.attach("r", offset) for offset in (0, 7, 250)]
    whole = await publisher.attach("r", stream=False)
    await first.end()
    for heard in [*during, await publisher.attach("r", 0), await publisher.attach("r", 299)]:
        assert (await heard.end()).tokens == first.tokens[heard.start :]
        assert (heard.repeats, heard.gaps, heard.last["usage"]) == (0, 0, first.last["usage"])
    assert during[0].frames == first.frames
    assert [frame["text"] for frame in (await whole.end()).frames] == [first.text]


async def test_attach_to_a_waiting_request(fleet, publisher):
    await fleet.router("--declare-model", "smol")
    first = await publisher.generate(**REQUEST)
    await until(lambda: publisher.stored("claims"))
    late = await publisher.attach("r", 5)
    await fleet.worker("--sim-step-ms", 0)
    assert (await late.end()).tokens == (await first.end()).tokens[5:]


async def test_a_router_replays_a_dead_workers_stream_with_no_worker_up(fleet, publisher):
    await fleet.router()
    worker = await fleet.worker("--sim-step-ms", 20)
    first = await (await publisher.generate(**REQUEST)).reach(10)
    worker.kill()
    late = await (await publisher.attach("r")).reach(10)
    assert late.tokens[:10] == first.tokens[:10]
    await fleet.worker("--sim-step-ms", 0)
    assert (await late.end()).tokens == (await first.end()).tokens


@pytest.mark.parametrize("door", ["generate", "enqueue"])
async def test_the_same_request_joins_and_a_different_one_conflicts(fleet, publisher, door):
    await fleet.router()
    worker = await fleet.worker()
    send = getattr(publisher, door)
    first = await (await publisher.generate(**REQUEST)).reach(5)
    during, different = await send(**REQUEST), await send(**REQUEST | {"max_tokens": 5})
    await first.end()
    after = await send(**REQUEST, model="smol", stream=False)
    assert (await during.end()).tokens == (await after.end()).tokens == first.tokens
    assert (await different.end()).error == "id_conflict"
    assert await metric(worker, "segue_generation_tokens_total") == 300
    await publisher.queue_empties()


async def test_a_result_is_kept_for_the_retention_and_no_longer(fleet, publisher):
    await fleet.worker("--retention", 3)
    await (await publisher.enqueue(id="r", prompt=[300], max_tokens=2)).end()
    assert len((await (await publisher.attach("r")).end()).tokens) == 2

    async def expired():
        return (await (await publisher.attach("r")).end()).error == "not_found"

    await until(expired)


async def test_an_answer_larger_than_the_payload_limit_is_stored_and_sent(bare_fleet, tokenizer):
    await bare_fleet.start_nats(config="max_payload: 64KB")
    await bare_fleet.router()
    await bare_fleet.worker("--sim-step-ms", 0)
    async with Client(bare_fleet.url) as client:
        answer = await client.generate([300], max_tokens=8000, temperature=0, id="long")
        again = [token async for frame in client.attach("long", 10) for token in frame.token_ids]
    assert answer.token_ids == greedy_tokens([300], 8000)
    assert (answer.text, again) == (tokenizer.decode(answer.token_ids), answer.token_ids[10:])


@pytest.mark.parametrize("lost", ["middle", "ending"])
async def test_the_client_heals_what_it_missed(fleet, tokenizer, lost):
    await fleet.router()
    worker = await fleet.worker("--sim-step-ms", 20)
    async with Proxy(fleet.url) as proxy, Client(proxy.url) as client:
        streams = await Followed(client, 4, 200).flow()
        await proxy.cut()
        made = await metric(worker, "segue_generation_tokens_total")

        async def missed():
            return await metric(worker, "segue_generation_tokens_total") >= (made + 40 if lost == "middle" else 800)

        await until(missed)
        await proxy.open()
        await streams.end_whole(tokenizer)


async def test_the_client_sends_again_if_its_router_died_with_the_request(fleet, client):
    first = await fleet.router()
    await fleet.worker()
    first.signal(signal.SIGSTOP)
    asking = asyncio.create_task(client.generate([300], max_tokens=5, temperature=0))
    await fleet.router()
    first.kill()
    assert (await asking).token_ids == greedy_tokens([300], 5)


async def test_the_client_names_its_errors(fleet, client):
    with pytest.raises(RequestError, match="no router answers"):
        await client.generate("Hi")
    with pytest.raises(RequestError, match="offset"):
        client.attach("r", -1)
    await fleet.router()
    await fleet.worker()
    for code, call in [
        ("invalid_request", client.generate("Hi", temperature=-1)),
        ("invalid_request", client.generate("Hi", id="no spaces")),
        ("invalid_request", client.cancel("no spaces")),
        ("unknown_model", client.generate("Hi", model="other")),
        ("too_large", client.generate("x" * (34 << 20))),
        ("not_found", anext(client.attach("nothing"))),
    ]:
        with pytest.raises(RequestError) as caught:
            await call
        assert caught.value.code == code


async def test_walking_away_cancels_a_request_unless_it_has_an_id(fleet, client):
    await fleet.router()
    worker = await fleet.worker()
    for request_id in ("kept", None):
        async with aclosing(client.stream(messages=[{"role": "user", "content": "Hi"}], id=request_id)) as frames:
            await anext(frames)
    await until_metric(worker, "segue_requests_finished_total", 1, reason="cancelled")
    await until_metric(worker, "segue_num_requests_running", 1)


async def test_late_refusals_of_attaches_do_not_end_a_request(publisher, client):
    """The test plays a router that loses the first submission, and answers old attaches after the second."""
    submissions, attaches = [await publisher.nc.subscribe(f"segue.v1.{name}") for name in ("generate", "attach")]
    await publisher.nc.flush()
    call = asyncio.create_task(client.generate([300], max_tokens=2, id="r"))

    async def answer(subscription, *frames):
        message = await subscription.next_msg(30)
        for frame in frames:
            await publisher.nc.publish(message.reply, json.dumps({"id": "r", "offset": 0} | frame).encode())

    def refusal(code):
        return {"finish_reason": "error", "error": {"code": code, "message": ""}}

    await answer(submissions)
    await answer(attaches, refusal("not_found"))
    late = [refusal("not_found"), refusal("unavailable"), {"token_ids": [1]}, *[refusal("not_found")] * 3]
    await answer(submissions, *late, {"offset": 1, "token_ids": [2], "finish_reason": "length"})
    assert (await call).token_ids == [1, 2]
