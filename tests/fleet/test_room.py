"""Every store shares its room: a caller's excess is refused to that caller, and can be freed through the API."""

import asyncio
import json
import signal
from functools import partial
from unittest.mock import AsyncMock

import openai
import pytest
from msgspec.structs import replace

from segue_fleet.stores.blobs import Blobs, Entry
from segue_fleet.stores.files import Files
from segue_fleet.stores.responses import Responses
from segue_fleet.tasks import persist
from segue_schemas.callers import Owner
from segue_schemas.records import pack, unpack
from segue_schemas.stored import Content, Piece, ResponseInput
from tests.fleet.expiry import outlast_retention, subjects
from tests.harness import broker_for, command, metric, until, until_metric
from tests.http.batches import line, reach, results, submit
from tests.http.callers import ENDLESS, greedy

HELLO = {"model": "smol", "input": "Hello", "max_output_tokens": 4, "temperature": 0}
KEYS = ("--api-key", "a,b", "--declare-model", "smol")
ONCE = {"extra_headers": {"Idempotency-Key": "k"}}


@pytest.fixture
async def fleet(bare_fleet):
    """The responses or the files get 4 MiB or less."""
    await bare_fleet.start_nats(jetstream="max_file_store: 64MB")
    return bare_fleet


def padded(size, **fields):
    """A response's body whose input is stored whole, although the model reads only its end."""
    return HELLO | {"input": "word " * (size // 5), "extra_body": {"truncate_prompt_tokens": 8}} | fields


async def upload(sdk, size, **fields):
    return await sdk.files.create(file=("f", bytes(size)), purpose="batch", **fields)


async def fill(store, *sizes):
    """Stores ever smaller things until even the smallest is refused."""
    made = []
    for size in sizes:
        with pytest.raises(openai.APIStatusError, match="no room for") as refusal:
            while True:
                made.append(await store(size))
        assert refusal.value.status_code == 413
    return made


async def until_empty(publisher, store, pattern=">"):
    async def empty():
        return not await subjects(publisher, store, pattern)

    await until(empty)


async def test_a_key_that_fills_the_responses_evicts_nothing_and_can_free_them(fleet, publisher, callers):
    *routers, _ = await asyncio.gather(fleet.router(*KEYS), fleet.router(*KEYS), fleet.worker("--sim-step-ms", 20))
    a, b = (callers.sdk(routers[0], api_key=key) for key in "ab")
    stored = await a.responses.create(**HELLO)
    running = await a.responses.create(**HELLO | {"max_output_tokens": ENDLESS}, background=True)
    made = await fill(lambda size: b.responses.create(**padded(size)), 3_000_000, 600_000, 50_000)
    b = callers.sdk(routers[1], api_key="b")
    made += await fill(lambda size: b.responses.create(**padded(size)), 50_000)

    assert await a.responses.retrieve(stored.id) == stored
    assert (await a.responses.retrieve(running.id)).status == "in_progress"
    assert (await a.responses.create(**padded(100_000))).usage.output_tokens == 4
    assert (await b.responses.create(**padded(50_000), store=False)).usage.output_tokens == 4
    listed = (await b.get("/responses", cast_to=object))["data"]
    assert {each["id"] for each in listed} == {each.id for each in made} and len(made) > 3
    for each in listed:
        await b.responses.delete(each["id"])
    assert len(await subjects(publisher, "responses", "segue.internal.responses.room.>")) == 5
    await b.responses.create(**padded(600_000))


async def test_an_output_that_finds_no_room_is_stored_once_there_is_some(fleet, publisher, callers):
    fleet.env["SEGUE_RETENTION"] = "2"
    b = callers.sdk(await fleet.router(*KEYS), api_key="b")
    long = HELLO | {"max_output_tokens": 500, "top_logprobs": 20}
    waiting = asyncio.create_task(b.responses.create(**long))
    await until(lambda: publisher.stored("queue"))
    fillers = await fill(lambda size: b.responses.create(**padded(size, background=True)), 500_000, 50_000)
    await fleet.worker("--sim-step-ms", 0)
    answer = await waiting
    with pytest.raises(openai.APIStatusError, match="no room for"):
        await b.responses.create(**HELLO)
    await outlast_retention(publisher), await outlast_retention(publisher)
    for each in fillers:
        await b.responses.delete(each.id)
    await until_empty(publisher, "claims")
    assert await b.responses.retrieve(answer.id) == answer


async def test_a_key_that_uploads_until_it_is_refused_leaves_room_for_anothers_batch(fleet, callers):
    router, _ = await asyncio.gather(fleet.router(*KEYS), fleet.worker())
    a, b = (callers.sdk(router, api_key=key) for key in "ab")
    await asyncio.gather(*(upload(b, 2_000_000) for _ in range(8)), return_exceptions=True)
    await fill(lambda size: upload(b, size), 1_000_000, 30_000, 2000, 0)
    await upload(a, 13_000)
    assert (await reach(a, await submit(a, map(line, range(20))))).request_counts.completed == 20
    await b.files.delete((await b.files.list(order="asc")).data[0].id)
    await upload(b, 500_000)


@pytest.mark.parametrize("then", ["cancel", "delete"])
async def test_a_batch_that_outgrows_its_room_waits_and_can_be_ended(fleet, publisher, callers, then):
    router, _ = await asyncio.gather(fleet.router(*KEYS), fleet.worker("--sim-step-ms", 0))
    a, b = (callers.sdk(router, api_key=key) for key in "ab")
    await upload(b, 0)
    room = (await publisher.nc.jetstream().stream_info("segue_files")).config.max_bytes
    ballast = await upload(b, room * 3 // 4 - 1_000_000)
    batch = await submit(b, [line(at, body=greedy(40, [300 + at], logprobs=20)) for at in range(100)])

    async def waits():
        return (await b.batches.retrieve(batch.id)).errors

    assert (await until(waits)).data[0].code == "storage_full"
    assert (await reach(a, await submit(a, map(line, range(20))))).request_counts.completed == 20
    await (b.batches.cancel(batch.id) if then == "cancel" else b.files.delete(ballast.id))
    output, errors = await results(b, batch := await reach(b, batch))
    assert (batch.status, bool(errors), batch.errors) == (
        {"cancel": "cancelled"}.get(then, "completed"),
        then == "cancel",
        None,
    )
    assert len(output) + len(errors) == 100

    for sdk in (a, b):
        async for each in sdk.batches.list():
            await sdk.delete(f"/batches/{each.id}", cast_to=object)
        async for each in sdk.files.list():
            await sdk.files.delete(each.id)
    await until_empty(publisher, "files")


async def test_a_cancelled_batch_ends_even_with_no_room_to_say_so(fleet, callers):
    b = callers.sdk(await fleet.router(*KEYS), api_key="b")
    batch = await submit(b, map(line, range(500)))
    await fill(lambda size: upload(b, size), 1_000_000, 30_000, 2000)
    await b.batches.cancel(batch.id)
    batch = await reach(b, batch)
    assert (batch.status, batch.request_counts.failed, batch.errors.data[0].code) == ("cancelled", 500, "storage_full")


async def test_large_requests_share_their_store(fleet, callers):
    router = await fleet.router(*KEYS, "--keep-alive", 0.02)

    async def send(key, size):
        body = greedy(1, "word " * (size // 5), truncate_prompt_tokens=8, stream=True)
        return await (await callers.post(router, body, {"Authorization": f"Bearer {key}"})).head()

    statuses = [await send("b", size) for size in (30_000_000, *[3_000_000] * 5, *[300_000] * 12)]
    assert (statuses[:2], statuses[-1]) == ([413, 200], 429)
    assert await send("a", 300_000) == 200


async def test_max_storage_counts_all_that_a_tenant_stores_through_any_router(fleet, callers, client):
    tenants = [{"name": "t", "api_keys": ["a", "a2"], "max_storage": "1Mi"}, {"name": "u", "api_keys": ["b"]}]
    (file := fleet.folder / "tenants.yaml").write_text(json.dumps({"tenants": tenants}))
    first, second, _ = await asyncio.gather(
        fleet.router("--tenants", file), fleet.router("--tenants", file), fleet.worker()
    )
    a, same, b = callers.sdk(first, api_key="a"), callers.sdk(second, api_key="a2"), callers.sdk(first, api_key="b")
    kept = await upload(a, 500_000)
    await same.responses.create(**padded(50_000))
    await upload(a, 450_000)
    large = greedy(1, "word " * 20_000, extra_body={"truncate_prompt_tokens": 8})
    for call in (upload(same, 100_000), same.responses.create(**padded(60_000)), same.completions.create(**large)):
        with pytest.raises(openai.APIStatusError, match="`max_storage` of 1048576"):
            await call
    with pytest.raises(Exception, match="max_storage"):
        await client.generate("word " * 250_000, tenant="t", truncate_prompt_tokens=8)
    await upload(b, 1_500_000)
    await a.files.delete(kept.id)
    await upload(same, 100_000), await same.completions.create(**large)


async def test_the_room_of_a_broken_upload_and_of_an_expired_file_comes_back(fleet, publisher, callers):
    fleet.env["SEGUE_RETENTION"] = "2"
    first, second = await asyncio.gather(fleet.router(), fleet.router())
    lasting = await upload(sdk := callers.sdk(second), 1_500_000)
    before = set(await subjects(publisher, "files"))
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n' + bytes(2_000_000)
    await callers.post(
        first, form, {"Content-Type": "multipart/form-data; boundary=b"}, line="POST /v1/files HTTP/1.1", withhold=9
    )

    async def stored_beyond(count):
        return await publisher.stored("files") >= len(before) + count

    await until(lambda: stored_beyond(5))
    first.kill()
    await upload(sdk, 300_000, expires_after={"anchor": "created_at", "seconds": 1})

    async def as_before():
        return set(await subjects(publisher, "files")) == before

    await until(as_before)
    assert len((await sdk.files.content(lasting.id)).content) == 1_500_000


async def test_a_batch_that_waits_its_turn_is_cancelled_at_once_and_expires_in_time(fleet, callers):
    sdk = callers.sdk(await fleet.router("--declare-model", "smol"))
    *running, waiting = [await submit(sdk, [line(0)]) for _ in range(17)]
    late = await submit(sdk, [line(0)], window="1s")
    assert (await sdk.batches.cancel(waiting.id)).status == "cancelled"
    assert (await reach(sdk, late)).status == "expired"
    await command(fleet, "cancel", running[0].id)
    assert (await reach(sdk, running[0])).status == "cancelled"
    assert "no batch has the id" in await command(fleet, "cancel", "batch_0123", status=1)
    assert "no request has the id mistyped yet" in await command(fleet, "cancel", "mistyped")


async def test_a_keyed_response_that_never_reached_the_queue_runs_when_it_is_sent_again(fleet, publisher, callers):
    router, js = await fleet.router("--declare-model", "smol"), publisher.nc.jetstream()
    sdk = callers.sdk(router)
    first = await sdk.responses.create(**HELLO, background=True, **ONCE)
    # As if NATS had gone away between storing it and queueing it, over a minute ago.
    await js.purge_stream("segue_queue"), await js.purge_stream("segue_claims")
    subject = f"segue.internal.responses.anyone.{first.id}.input.0"
    piece = unpack((await js.get_last_msg("segue_responses", subject)).data, Piece)
    given = unpack(piece.data, ResponseInput)
    await js.publish(subject, pack(replace(piece, data=pack(replace(given, created_at=given.created_at - 61)))))
    assert (await sdk.responses.retrieve(first.id)).status == "failed"

    await fleet.worker()
    again = await sdk.responses.create(**HELLO, background=True, stream=True, **ONCE)
    *_, last = [event async for event in again]
    assert (last.response.id, last.response.usage.output_tokens) == (first.id, 4)
    assert await sdk.responses.retrieve(first.id) == last.response


@pytest.mark.parametrize("how", ["its router dies", "its client leaves"])
async def test_a_stored_response_keeps_its_output_when_its_call_breaks_off(fleet, publisher, callers, how):
    fleet.env["SEGUE_RETENTION"] = "2"
    router, worker = await asyncio.gather(fleet.router(), fleet.worker("--sim-step-ms", 10))
    keyed = how == "its router dies"
    body = HELLO | {"max_output_tokens": 200 if keyed else ENDLESS, "stream": True} | (ONCE if keyed else {})
    stream = await callers.sdk(router).responses.create(**body)
    response_id = (await anext(stream)).response.id
    if keyed:
        router.signal(signal.SIGKILL)
    await stream.close()
    await until_metric(worker, "segue_num_requests_running", 0)
    await outlast_retention(publisher), await outlast_retention(publisher)
    found = await callers.sdk(await fleet.router()).responses.retrieve(response_id)
    assert found.status == ("incomplete" if keyed else "cancelled")
    assert found.usage.output_tokens == await metric(worker, "segue_generation_tokens_total")


@pytest.mark.parametrize("store", ["files", "responses", "bodies"])
async def test_room_that_was_freed_stays_free_when_nats_is_killed(bare_fleet, store):
    await bare_fleet.start_nats()
    await bare_fleet.worker()  # It makes the queue. A router would sweep.
    await (broker := broker_for(bare_fleet)).bus.connect(patient=False)
    await broker.ensure_bodies()
    blobs, owner, size = Blobs(broker), Owner("a"), 30 << 20
    files, responses = Files(broker, blobs), Responses(blobs)

    async def a_file():
        await files.append(blob := files.new_blob(owner), Content(), 0, bytes(size))
        await files.remove("a", blob.key)

    async def a_response():
        await responses._put(owner, "resp_1", "input", bytes(size))
        await responses.remove("a.resp_1")

    async def a_body():
        await broker.bodies.remove((await broker.bodies.put(bytes(size), partial(blobs.write_body, owner))).key)

    await blobs.record(store, Entry(owner, "older", 0))  # NATS keeps nothing before a stream's first message.
    for _ in range(3):
        await {"files": a_file, "responses": a_response, "bodies": a_body}[store]()
    (server,) = bare_fleet.servers
    server.signal(signal.SIGKILL)
    await server.exited()
    server.start()
    await server.ready("/healthz")

    state = (await persist(blobs.chunks[store].info, within_s=30)).state
    await broker.bus.close()
    assert state.bytes < 3 * size / 16


async def test_the_sweep_ends_the_removal_of_a_file_that_was_cut_short(fleet, publisher, callers, monkeypatch):
    file = await upload(callers.sdk(await fleet.router(*KEYS), api_key="b"), 1_000_000)
    await (broker := broker_for(fleet)).bus.connect(patient=False)
    files = Files(broker, Blobs(broker))
    (entry,) = [each async for each in files.blobs.entries("files")]
    monkeypatch.setattr(Blobs, "lease_s", 0)
    monkeypatch.setattr(files.objects, "remove_chunks", AsyncMock(side_effect=asyncio.CancelledError))
    with pytest.raises(asyncio.CancelledError):
        await files.remove(entry.owner.caller, file.id)
    await broker.bus.close()
    await until_empty(publisher, "files")
