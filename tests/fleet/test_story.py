"""What became of a request: `segue explain`, traces and the access log."""

import asyncio
import json
import signal

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from segue.local.process import free_port
from tests.harness import QUEUE, command, until, until_metric
from tests.http.callers import ENDLESS, greedy
from tests.pooling.fleets import STUCK, embedder

SECRET = " pineapple"
PARENT = "00f067aa0ba902b7"


def traceparent(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{PARENT}-{flags}"}


@pytest.fixture
async def received(fleet):
    """What an OTLP collector is sent."""
    bodies, port = [], free_port()

    async def export(request):
        bodies.append(await request.read())
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", export)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    fleet.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    yield bodies
    await runner.cleanup()


def traces_in(bodies):
    traces = {}
    for body in bodies:
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                traces.setdefault(int.from_bytes(span.trace_id), []).append(span)
    return {trace: sorted(spans, key=lambda span: span.start_time_unix_nano) for trace, spans in traces.items()}


def attribute(span, name):
    return next(each.value.string_value or each.value.int_value for each in span.attributes if each.key == name)


async def test_explain_tells_of_a_wait_a_drain_a_crash_and_the_ending(fleet, publisher):
    async def story():
        return json.loads(await command(fleet, "explain", "r", "--json"))

    await fleet.router("--declare-model", "smol")
    heard = await publisher.enqueue("segue.v1.queue.smol.low", id="r", prompt=[300] * 32, max_tokens=2000)
    assert [(await story())[name] for name in ("state", "lane", "attempts")] == ["queued", "low", []]
    workers = [await fleet.worker("--sim-step-ms", 20)]
    for how, step_ms in ((signal.SIGTERM, 20), (signal.SIGKILL, 0)):
        await heard.reach(len(heard.tokens) + 3)
        running = await story()
        assert (running["state"], running["attempts"][-1]["cause"]) == ("running", None)
        workers.append(await fleet.worker("--sim-step-ms", step_ms))
        workers[-2].signal(how)
        await until_metric(workers[-1], "segue_handoffs_total", 1)
    await heard.end()

    told = await story()
    attempts = told["attempts"]
    assert [each["cause"] for each in attempts] == ["drain", "crash", "length"]
    assert all(
        f"worker {each['worker']} is ready" in w.log.read_text() for each, w in zip(attempts, workers, strict=True)
    )
    assert (sum(each["tokens"] for each in attempts), told["finish_reason"]) == (2000, "length")
    times = [each[name] for each in attempts for name in ("started_s", "first_token_s", "ended_s")]
    assert (times, times[0], times[-1]) == (sorted(times), told["wait_s"], told["total_s"])
    assert [each["pause_s"] and each["pause_s"] > 0 for each in attempts] == [None, True, True]
    text = await command(fleet, "explain", "r")
    assert all(words in text for words in ("lane low", "drained", "died or hung", "pause of", "0 of 32", "with length"))
    assert "no request has the id" in await command(fleet, "explain", "other", status=1)


async def test_one_trace_has_a_span_for_each_attempt_through_every_door_and_a_crash(
    fleet, received, publisher, callers
):
    router, first = await asyncio.gather(fleet.router(), fleet.worker("--sim-step-ms", 30))
    body = {"prompt": SECRET, "max_tokens": 1000, "stream": True}
    call, heard = await callers.post(router, body, traceparent(1)), []
    for subject, headers in (
        ("segue.v1.generate", traceparent(2)),
        (QUEUE, traceparent(3)),
        (QUEUE, None),
        (QUEUE, traceparent(4, "00")),
    ):
        reply, ear = publisher.listen()
        await publisher.nc.publish(subject, json.dumps(body | {"reply_to": reply}).encode(), headers=headers)
        heard.append(await ear.reach(2))
    await call.events(2)
    second = await fleet.worker("--sim-step-ms", 0)

    first.kill()

    await asyncio.gather(call.events(), *(each.end() for each in heard))
    for process in (router, second):
        process.signal(signal.SIGTERM)
        await process.exited()
    traces = traces_in(received)
    [own] = traces.keys() - {1, 2, 3}
    attempts = ["queue", "text_completion smol"] * 2
    for trace, door in ((1, ["POST /v1/completions"]), (2, ["publish"]), (3, []), (own, ["publish"])):
        spans = traces[trace]
        assert sorted(span.name for span in spans) == sorted(door + attempts)
        root = next((span.span_id.hex() for span in spans if span.name in door), PARENT)
        assert {span.parent_span_id.hex() for span in spans if span.name not in door} == {root}
        ran = [span for span in spans if span.name == attempts[1]]
        assert [attribute(span, "segue.attempt.end") for span in ran] == ["crash", "length"]
        assert sum(attribute(span, "gen_ai.usage.output_tokens") for span in ran) == 1000
    assert traces[1][0].parent_span_id.hex() == PARENT
    assert SECRET.strip().encode() not in b"".join(received)


async def test_an_attempt_at_embeddings_is_named_so_even_if_it_gives_none(fleet, received, callers):
    del fleet.env["SEGUE_SERVED_MODEL_NAME"]
    router, first = await asyncio.gather(fleet.router(), embedder(fleet, *STUCK))
    line = "POST /v1/embeddings HTTP/1.1"
    # The second is too large for a queue message.
    calls = [await callers.post(router, {"input": SECRET * n}, traceparent(n), line=line) for n in (1000, 10_000)]
    await until_metric(first, "segue_num_requests_running", 2)
    second = await embedder(fleet)

    first.kill()

    assert [await call.head() for call in calls] == [200, 200]
    second.signal(signal.SIGTERM)
    await second.exited()
    for trace in (1000, 10_000):
        ran = [span for span in traces_in(received)[trace] if span.name.endswith(" mini")]
        assert [span.name for span in ran] == ["embeddings mini"] * 2
        assert attribute(ran[0], "segue.attempt.end") == "crash"


async def test_the_access_log_has_one_line_for_each_request_and_no_prompt(fleet, callers):
    router, worker = await asyncio.gather(
        fleet.router("--access-log", "--log-format", "json"), fleet.worker("--access-log")
    )
    own = {"X-Request-Id": 'mine "x" status=500'}
    events = await (await callers.post(router, greedy(3, SECRET, stream=True), own)).events()
    await (await callers.post(router, greedy(-1, SECRET))).head()
    left = await callers.post(router, greedy(ENDLESS, SECRET, stream=True))
    await left.events(1)
    left.hang_up()
    await until(lambda: "ending=cancelled" in worker.log.read_text())

    lines = [line for line in map(json.loads, router.log.read_text().splitlines()) if line["logger"] == "segue_access"]
    assert [(line["status"], line["ending"]) for line in lines] == [
        (200, "length"),
        (400, "invalid_request"),
        (499, "client_left"),
    ]
    first = lines[0]
    assert (first["id"], first["request_id"], first["tenant"]) == (events[0].data["id"], own["X-Request-Id"], "default")
    assert 0 < first["first_token_s"] <= first["total_s"]
    assert 'request_id="mine \\"x\\" status=500"' in first["message"]
    assert worker.log.read_text().count(f"id={first['id']} tenant=default key=none ending=length queue_s=") == 1
    assert SECRET.strip() not in router.log.read_text() + worker.log.read_text()
