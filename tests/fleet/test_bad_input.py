"""Bad input gets an error that names its cause, by either door, and disturbs nobody."""

import asyncio
import json
import signal

import pytest

from segue import Client
from tests.fleet.load import Streams
from tests.harness import QUEUE, until

GOOD = {"prompt": [300], "max_tokens": 2}
INVALID = "invalid_request"
NUMBERS = {"function": {"name": "f", "arguments": f"[{'1,' * 300_000}1]"}}
CASES = [
    ({"prompt": 5}, INVALID, "prompt"),
    ({"max_tokens": "2"}, INVALID, "max_tokens"),
    ({"max_tokens": 0}, INVALID, "max_tokens"),
    ({"max_tokens": 10**30}, INVALID, "max_tokens"),
    ({"min_tokens": 3}, INVALID, "min_tokens"),
    ({"temprature": 1}, INVALID, "temprature"),
    ({"temperature": -0.1}, INVALID, "temperature"),
    ({"top_p": 0}, INVALID, "top_p"),
    ({"seed": 2**64}, INVALID, "seed"),
    ({"stop": [""]}, INVALID, "stop"),
    ({"stop": ["x"] * 65}, INVALID, "stop"),
    ({"stop_token_ids": [49152]}, INVALID, "49152"),
    ({"prompt": [-1]}, INVALID, "prompt"),
    ({"prompt": [49152]}, INVALID, "49152"),
    ({"prompt": ""}, INVALID, "empty"),
    ({"prompt": []}, INVALID, "empty"),
    ({"prompt": None}, INVALID, "prompt"),
    ({"messages": [{"role": "user", "content": "Hi"}]}, INVALID, "either"),
    ({"prompt": None, "messages": [{"role": "robot", "content": "Hi"}]}, INVALID, "role"),
    (
        {"prompt": [300] * 9000},
        INVALID,
        "9000 tokens and the answer needs 2 (`max_tokens`), but the model's context holds 8192",
    ),
    ({"prompt": " a" * 9000}, INVALID, "9000 tokens"),
    ({"prompt": " a" * 400_000}, INVALID, "in its first 262144 of 800000 characters"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"a": [0] * 150_000}}}}, INVALID, "bytes"),
    ({"messages": [[]] * 250_000}, "too_large", "bracket"),
    ({"response_format": {"type": "json_schema"}}, INVALID, "schema"),
    ({"priority": 1, "routing": {"priority": 2}}, INVALID, "disagree"),
    ({"chat_template_kwargs": {"a": 1}}, INVALID, "needs `messages`"),
    (
        {"prompt": None, "messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"messages": []}},
        INVALID,
        "cannot set",
    ),
    ({"prompt": None, "messages": [{"role": "assistant", "tool_calls": [NUMBERS]}]}, INVALID, "earlier calls"),
    ({"id": "a.b"}, INVALID, "id"),
    ({"id": "a\n"}, INVALID, "id"),
    ({"id": "a" * 129}, INVALID, "id"),
    ({"model": "other"}, "unknown_model", "other"),
]
BROKEN = [b'"prompt": "cut sho', b'"prompt": "\xff"}', b'"prompt": "\\ud800"}', b'"prompt": ' + b"[" * 50_000]


@pytest.mark.parametrize("door", ["generate", "enqueue"])
async def test_each_bad_request_is_refused_by_name(fleet, publisher, tokenizer, door):
    await fleet.router()
    worker = await fleet.worker()
    others = await Streams(2, 300).start(publisher.generate)
    for fields, code, cause in CASES:
        heard = await (await getattr(publisher, door)(**GOOD | fields)).end()
        assert (heard.error, cause in heard.last["error"]["message"]) == (code, True), (str(fields)[:80], heard.last)
    heard = await (await getattr(publisher, door)(prompt="x" * (2**20 - 400))).end()
    assert ("segue.Client" if door == "enqueue" else "context") in heard.last["error"]["message"]
    for rest in BROKEN:
        reply, heard = publisher.listen()
        data = b'{"id": "b", "reply_to": "%b", %b' % (reply.encode(), rest)
        await publisher.nc.publish(*(("segue.v1.generate", data, reply) if door == "generate" else (QUEUE, data)))
        assert ((await heard.end()).error, heard.last["id"]) == (INVALID, "b"), rest[:20]
    await others.end_whole(tokenizer)
    await publisher.queue_empties()
    assert worker.exit_status is None


async def test_a_bad_reply_to_is_never_published_to_and_attach_tells_why(fleet, publisher):
    await fleet.worker()
    subjects = ["a.*", ">", "$JS.API.STREAM.PURGE.segue_claims", QUEUE, "segue.internal.claim.x", "other.v1.cancel"]
    for index, subject in enumerate([*subjects, "a b", "a\r\nPUB x 0\r\n", "a..b", "", "x" * 5000]):
        await publisher.enqueue(id=f"r{index}", reply_to=subject, **GOOD)
        await publisher.queue_empties()
        heard = await (await publisher.attach(f"r{index}")).end()
        assert (heard.error, "reply_to" in heard.last["error"]["message"]) == (INVALID, True), subject


async def test_messages_that_cannot_be_answered_leave_the_queue(fleet, publisher):
    await fleet.worker()
    for data in (b"", b"[]", b"null", b"\x00\xff", b"{"):
        await publisher.nc.jetstream().publish(QUEUE, data)
    await publisher.queue_empties()
    (await (await publisher.enqueue(**GOOD)).end()).check([300], 2)


async def test_a_router_refuses_a_bad_message_that_waits_for_a_worker(fleet, publisher):
    await fleet.router("--declare-model", "smol")
    assert (await (await publisher.enqueue(prompt=5)).end()).error == INVALID
    await publisher.queue_empties()


async def test_a_reply_subject_that_is_not_utf8_does_not_deafen_a_router(fleet, publisher):
    router = await fleet.router()
    await fleet.worker()
    _, writer = await asyncio.open_connection("127.0.0.1", int(fleet.url.rpartition(":")[2]))
    writer.write(b"CONNECT {}\r\nPUB segue.v1.generate \xff 2\r\n{}\r\n")
    await until(lambda: "ignored a call" in router.log.read_text())
    writer.close()
    (await (await publisher.generate(**GOOD)).end()).check([300], 2)


async def test_posing_as_a_hand_off_plants_no_output(fleet, publisher):
    await fleet.worker("--sim-step-ms", 10)
    await fleet.worker("--sim-step-ms", 10)
    request = {"id": "r", "prompt": [300], "max_tokens": 200}

    async def pose(request, prefix):
        reply, heard = publisher.listen()
        hand_off = {"request": request, "listeners": [{"subject": reply}], "hand_off": {"epoch": 1, "prefix": prefix}}
        data = json.dumps(hand_off).encode()
        await publisher.nc.jetstream().publish("segue.v1.queue.smol.resume", data, headers={"Segue-Format": "1"})
        return heard

    assert (await (await pose(request, [7] * 50)).end()).error == "not_resumable"
    assert (await (await publisher.enqueue("segue.v1.queue.smol.resume", **request)).end()).error == INVALID
    heard = await (await publisher.enqueue(**request)).reach(2)
    for forged, prefix in [(request, [7] * 50), (request, [-1, 10**9] * 500), (request | {"prompt": [9]}, [7])]:
        await pose(forged, prefix)
    (await heard.end()).check([300], 200)
    await publisher.queue_empties()


async def test_a_request_just_under_the_limit_can_still_be_handed_off(bare_fleet):
    await bare_fleet.start_nats(config="max_payload: 48KB")
    await bare_fleet.router()
    first = await bare_fleet.worker()
    prompt, tokens = [20000] * 5300, []
    async with Client(bare_fleet.url) as client:
        async for frame in client.stream(prompt, max_tokens=2800):
            tokens += frame.token_ids
            if len(tokens) >= 200 and len(bare_fleet.processes) == 3:
                await bare_fleet.worker("--sim-step-ms", 0)
                first.signal(signal.SIGTERM)
    assert (len(tokens), frame.migrations) == (2800, 1)
    assert "could not hand off" not in first.log.read_text()


async def test_prompts_are_not_logged(fleet, publisher):
    processes = [await fleet.router("--log-level", "debug"), await fleet.worker("--log-level", "debug")]
    for send in (publisher.generate, publisher.enqueue):
        await (await send(prompt="a secret", max_tokens=2)).end()
        await (await send(prompt="a secret", max_tokens=0)).end()
    assert not any("secret" in process.log.read_text() for process in processes)


async def test_two_model_names_that_share_a_queue_are_refused(fleet):
    await fleet.worker("--served-model-name", "a/b")
    second = fleet.launch("worker", "--served-model-name", "a.b")
    assert await second.exited() == 1
    assert "would share one queue" in second.log.read_text()
