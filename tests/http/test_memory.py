"""A router stays within `--max-memory-mib` whatever one caller sends, and another caller does not notice.

The bound is on resident memory, so the tests read the kernel's record of the router's peak.
"""

import asyncio
import gzip
import json
import re
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from segue_router.memory import OVERHEAD_MIB
from segue_schemas.bodies import checksum
from tests.harness import until, until_metric
from tests.http.callers import KEY, OTHER_KEY, greedy, greedy_text

MIB = 1 << 20
CAP_MIB = 288
BUDGET = (CAP_MIB - OVERHEAD_MIB) * MIB
OTHER = {"Authorization": f"Bearer {OTHER_KEY}"}


@pytest.fixture
async def router(fleet):
    """It has a worker for `smol`, and none for `idle`."""
    worker = fleet.launch("worker", "--sim-step-ms", 0, "--sim-prefill-ms-per-1k", 0)
    fleet.forking = False  # A forked one would count its parent's memory.
    flags = "--max-memory-mib", CAP_MIB, "--api-key", KEY, "--api-key", OTHER_KEY, "--declare-model", "idle"
    router, _ = await asyncio.gather(fleet.router(*flags), worker.ready())
    yield router
    assert "Traceback" not in router.log.read_text()


def peak_mib(process):
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10


async def unnoticed(router, callers, tokenizer, flood):
    """Another caller's small calls all succeed, on old and new connections, while the flood comes and after it."""
    kept, flooding = await callers.connect(router), asyncio.ensure_future(flood)
    for last in iter(flooding.done, None):
        for connection in (kept, await callers.connect(router)):
            connection.send(greedy(2), OTHER)
            assert (await connection.json())["choices"][0]["text"] == greedy_text(tokenizer, 2)
        connection.hang_up()
        if last:
            break
        await asyncio.wait([flooding], timeout=0.1)
    assert peak_mib(router) <= CAP_MIB
    return flooding.result()


@pytest.fixture
def send_all(router):
    """Sends the same bytes on many connections, which stay open, for as long as the router reads any."""
    loop, sent = asyncio.get_event_loop(), [0]

    async def send(sock, data):
        with suppress(OSError):
            await loop.sock_connect(sock, ("127.0.0.1", router.port))
            for start in range(0, len(data), 64 << 10):
                await loop.sock_sendall(sock, data[start : start + (64 << 10)])
                sent[0] += 1

    async def send_all(data, times):
        sockets = [stack.enter_context(socket.socket()) for _ in range(times)]
        for sock in sockets:
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 << 10)
        before, sending = None, [asyncio.create_task(send(sock, memoryview(data))) for sock in sockets]
        while before != (before := (sent[0], peak_mib(router))):  # noqa: ASYNC110
            await asyncio.sleep(0.7)
        for task in sending:
            task.cancel()
        await asyncio.wait(sending)
        return sockets

    with ExitStack() as stack:
        yield send_all


def post(body, *headers, path="/v1/completions"):
    data = body if isinstance(body, bytes) else json.dumps({"model": "idle"} | body).encode()
    length = [] if "Transfer-Encoding: chunked" in headers else [f"Content-Length: {len(data)}"]
    lines = f"POST {path} HTTP/1.1", "Host: a", f"Authorization: Bearer {KEY}", *length, *headers, "", ""
    return "\r\n".join(lines).encode() + data


def zipped(size):
    return post(gzip.compress(json.dumps({"prompt": "a" * size}).encode())[:-20], "Content-Encoding: gzip")


FLOODS = {
    "bodies that stall": lambda: (post({"prompt": "a" * 8 * MIB})[:-1], 10 * BUDGET // (8 * MIB)),
    "small bodies that stall": lambda: (post({"prompt": "a" * (MIB // 2)})[:-1], 20 * BUDGET // MIB),
    "chunks that stall": lambda: (post(b"800000\r\n" + b" " * 8 * MIB, "Transfer-Encoding: chunked"), 120),
    "bodies that inflate": lambda: (zipped(8 * MIB), 120),
    "pipelined bodies that inflate": lambda: (post({"prompt": "a"}) + zipped(30_000) * 28, 400),
    "pipelines too long to be read": lambda: (post({"prompt": "a"}) + zipped(30_000) * 40, 400),
    "numbers": lambda: (post({"prompt": [1000] * 500_000, "n": 0}), 50),
    "wide text": lambda: (post({"prompt": "a" * 3 * MIB + "🎉", "temperature": 9}), 80),
    "headers without end": lambda: (b"GET / HTTP/1.1\r\n" + b"a: %b\r\n" % (b"a" * 8000) * 120, 1000),
    "calls that wait": lambda: (post({"prompt": "a" * MIB, "n": 2}), 300),
}


@pytest.mark.parametrize("kind", FLOODS)
async def test_ten_times_what_fills_the_budget_harms_nobody_else(router, callers, tokenizer, send_all, kind):
    sockets = await unnoticed(router, callers, tokenizer, send_all(*FLOODS[kind]()))
    for sock in sockets:
        sock.close()

    async def has_its_room_back():
        return await (await callers.post(router, greedy(1, user="a" * 8 * MIB))).head() == 200

    await until(has_its_room_back)


@pytest.mark.parametrize("way", ["uploads", "downloads"])
async def test_files_that_stall_on_their_way_are_counted(router, callers, tokenizer, send_all, way):
    if way == "uploads":
        form = b'--a\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + b"b" * (MIB - 1000)
        call = post(form, "Content-Type: multipart/form-data; boundary=a", path="/v1/files")[:-1]
    else:
        file = await callers.sdk(router).files.create(file=("in.jsonl", bytes(8 * MIB)), purpose="batch")
        call = post(b"", path=f"/v1/files/{file.id}/content").replace(b"POST", b"GET", 1)
    await unnoticed(router, callers, tokenizer, send_all(call, 300))


async def test_large_bodies_take_turns_and_waiting_calls_keep_none(router, callers):
    body = json.dumps(greedy(1, "a" * 8 * MIB, model="idle")).encode()
    for _ in range(12):
        await callers.post(router, body)
    await until_metric(router, "segue_demand_requests", 12)
    assert peak_mib(router) <= CAP_MIB - 96


async def test_stalled_bodies_leave_room_for_their_own_callers_small_calls(router, callers, send_all):
    await send_all(post({"prompt": "a" * 4 * MIB})[:-1], 30)
    assert await (await callers.post(router, greedy(1))).head() == 200


async def test_a_flood_over_nats_is_refused_and_holds_up_no_cancel(router, callers, tokenizer, publisher):
    async def flood():
        for _ in range(10 * BUDGET // len(body) // 16):
            calls = [await publisher.call("segue.v1.generate", body) for _ in range(16)]
            heard.extend(calls)
            assert (await publisher.cancel("other"))["cancelled"]  # Its answer also shows that NATS has kept up.
        return {(await each.end()).error for each in heard}

    body, heard = json.dumps({"model": "unknown", "prompt": [1000] * 160_000}).encode(), []
    assert await unnoticed(router, callers, tokenizer, flood()) == {"overloaded", "unknown_model"}


async def test_one_stored_body_can_be_submitted_any_number_of_times(router, callers, tokenizer, publisher):
    async def flood():
        heard = [await publisher.call("segue.v1.submit", {"id": f"r{n}", "body": body}) for n in range(120)]
        return {(await each.end()).error for each in heard}

    data, step = json.dumps({"model": "unknown", "prompt": "a" * 8 * MIB}).encode(), 256 << 10
    body = {"key": "0" * 32, "size": len(data), "piece_bytes": step, "sha256": checksum(data)}
    for start in range(0, len(data), step):
        await publisher.nc.jetstream().publish(f"segue.v1.body.{body['key']}.{start}", data[start : start + step])
    assert await unnoticed(router, callers, tokenizer, flood()) <= {"overloaded", "unknown_model"}


async def test_a_call_that_can_never_fit_names_the_flag(router, callers):
    whole = greedy(2000, n=8, logprobs=20)
    for body in (greedy(1, "a" * 20 * MIB), whole):
        connection = await callers.post(router, body)
        assert (await connection.head(), "--max-memory-mib" in (await connection.json())["error"]["message"]) == (
            413,
            True,
        )
    assert peak_mib(router) <= CAP_MIB


async def test_what_a_response_reads_from_the_store_is_counted_before_it_is_read(fleet, router, callers, tokenizer):
    async def send(fields, to=router):
        body = {"model": "smol", "max_output_tokens": 1, **fields}
        call = await callers.post(to, body, line="POST /v1/responses HTTP/1.1")
        return await call.head(), await call.json()

    _, stored = await send({"input": "Hello", "max_output_tokens": 8000})
    [item] = stored["output"]
    assert len(item["content"][0]["text"]) > 40_000
    status, refused = await unnoticed(router, callers, tokenizer, send({"input": [{"id": item["id"]}] * 8000}))
    assert (status, "the items that it names" in refused["error"]["message"]) == (413, True)
    status, refused = await send({"input": [{"id": item["id"]}] * 400})
    assert (status, "--max-memory-mib" in refused["error"]["message"]) == (413, True)

    # Only a router with more memory can store this one.
    roomy = await fleet.router("--api-key", KEY)
    _, large = await send({"model": "idle", "input": "a" * 30 * MIB, "background": True}, roomy)
    for route in ("", "/input_items"):
        call = await callers.post(router, b"", line=f"GET /v1/responses/{large['id']}{route} HTTP/1.1")
        assert await call.error() == (413, "too_large")
    assert (await send({"previous_response_id": large["id"]}))[0] == 413
    assert await (await callers.post(router, b"", line=f"DELETE /v1/responses/{large['id']} HTTP/1.1")).head() == 200
    assert peak_mib(router) <= OVERHEAD_MIB


async def test_a_worker_gives_back_the_memory_of_prompts_that_it_has_refused(fleet, callers):
    worker, router = await asyncio.gather(fleet.worker(), fleet.router())
    resident = psutil.Process(worker.pid).memory_info
    at_rest, body = resident().rss, json.dumps(greedy(1, " word" * (4 * MIB))).encode()
    for _ in range(4):
        assert await (await callers.post(router, body)).head() == 400
    assert peak_mib(worker) * MIB > at_rest + 40 * MIB
    await until(lambda: resident().rss < at_rest + 30 * MIB)
