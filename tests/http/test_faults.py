"""Workers, the broker and the router itself go away under open calls."""

import asyncio
import signal

import openai
import pytest

from tests.harness import PATIENCE_S, metric, until_metric
from tests.http.callers import ENDLESS, greedy, greedy_text, read_text, start, texts, until_unready

RUNNING, OPEN = "segue_num_requests_running", "segue_http_requests_open"
SLOW = ("--sim-step-ms", 100)
"""With these flags a worker is still busy when the fault comes, however slow the machine."""
QUICK = ("--sim-step-ms", 1)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "crash"), (signal.SIGTERM, "drain")])
async def test_a_worker_that_goes_does_not_show_in_a_call(fleet, callers, tokenizer, number, cause):
    router, first = await start(fleet, worker=SLOW)
    stream = await callers.sdk(router).completions.create(**greedy(600), stream=True)
    whole = await callers.post(router, greedy(600))
    await until_metric(first, RUNNING, 2)
    second = await fleet.worker(*QUICK)
    text = await read_text(stream, 3)
    first.signal(number)
    assert text + await read_text(stream) == greedy_text(tokenizer, 600)
    assert (await whole.json())["choices"][0]["text"] == greedy_text(tokenizer, 600)
    assert await metric(second, "segue_handoffs_total", cause=cause) == 2


async def test_a_router_raises_an_alert_when_a_step_does_not_come(fleet, callers, publisher):
    router, worker = await start(fleet)
    alerts = await publisher.nc.subscribe("segue.internal.worker.*.late")
    await publisher.nc.flush()
    await (await callers.post(router, greedy(ENDLESS, stream=True))).events(20)  # Some have brought a heartbeat.
    worker.signal(signal.SIGSTOP)
    alert = await alerts.next_msg(PATIENCE_S)
    assert alert.subject == f"segue.internal.worker.{alert.data.decode()}.late"
    assert alert.data in worker.log.read_bytes()  # Its id.


async def test_a_broker_restart_is_503_for_new_calls_and_invisible_to_open_ones(fleet, callers, tokenizer):
    router, worker = await start(fleet)
    sdk = callers.sdk(router)
    leaving = await callers.post(router, greedy(ENDLESS))
    await until_metric(worker, RUNNING, 1)
    stream = await sdk.completions.create(**greedy(400), stream=True)
    text = await read_text(stream, 3)

    fleet.servers[0].kill()
    await until_unready(router)
    for call in (sdk.completions.create(**greedy(5), stream=True), sdk.models.list()):
        with pytest.raises(openai.InternalServerError, match="not connected to NATS") as caught:
            await call
        assert (caught.value.status_code, caught.value.response.headers["Retry-After"]) == (503, "1")
    assert (await router.get("/healthz"))[0] == 200
    leaving.hang_up()

    fleet.servers[0].start()
    assert text + await read_text(stream) == greedy_text(tokenizer, 400)
    assert (await sdk.completions.create(**greedy(5))).choices[0].text == greedy_text(tokenizer, 5)
    await until_metric(router, "segue_cancels_total", 1)
    await until_metric(worker, RUNNING, 0)


async def test_answers_that_finish_while_the_router_is_cut_off_still_arrive(fleet, callers, tokenizer):
    """The whole-answer call shares its request, and so its first frames, with a stream."""
    router = await fleet.router("--declare-model", "smol")
    keyed = {"Idempotency-Key": "shared"}
    whole = await callers.post(router, greedy(400), keyed)
    await until_metric(router, "segue_demand_requests", 1)
    stream = await callers.post(router, greedy(400, stream=True), keyed)
    await until_metric(router, OPEN, 2)
    worker = await fleet.worker()
    events = await stream.events(3)

    router.signal(signal.SIGSTOP)
    fleet.servers[0].kill()
    fleet.servers[0].start()
    await until_metric(worker, RUNNING, 0)
    stream.hang_up()
    router.signal(signal.SIGCONT)
    text = (await whole.json())["choices"][0]["text"]
    assert text == greedy_text(tokenizer, 400)
    assert text.startswith(*texts(events))


async def test_sigterm_closes_idle_connections_and_lets_calls_finish(fleet, callers, tokenizer):
    router = await fleet.router("--declare-model", "smol", "--keep-alive", 0.05)
    idle = await callers.post(router, b"", line="GET /v1/models HTTP/1.1")
    await idle.json()
    stream = await callers.post(router, greedy(20, stream=True))
    await stream.head()
    uploading = await callers.connect(router)
    rest = uploading.send(greedy(20), withhold=5)
    await until_metric(router, OPEN, 2)

    router.signal(signal.SIGTERM)
    await until_unready(router)
    await idle.closed()
    assert await (await callers.post(router, greedy(5))).error() == (503, "unavailable")

    await fleet.worker()
    assert texts(await stream.events()) == [greedy_text(tokenizer, 20)]
    await stream.closed()
    uploading.writer.write(rest)
    assert (await uploading.json())["choices"][0]["text"] == greedy_text(tokenizer, 20)
    assert await router.exited() == 0


async def test_sigterm_waits_until_a_slow_reader_has_its_whole_answer(shared, callers, tokenizer):
    router = await shared.fleet.router()
    slow = await callers.connect(router, narrow=True)
    slow.send(greedy(500, n=128))
    await slow.head()
    router.signal(signal.SIGTERM)
    await until_unready(router)
    assert [choice["text"] for choice in (await slow.json())["choices"]] == [greedy_text(tokenizer, 500)] * 128
    assert await router.exited() == 0


@pytest.mark.parametrize("second_signal", [False, True])
async def test_a_drain_that_is_cut_short_ends_calls_with_an_error(shared, callers, second_signal):
    cancelled = await metric(shared.worker, "segue_requests_finished_total", reason="cancelled")
    router = await shared.fleet.router("--drain-timeout", 300 if second_signal else 0)
    stream, whole = [await callers.post(router, greedy(ENDLESS, stream=each)) for each in (True, False)]
    await stream.events(1)
    await until_metric(shared.worker, RUNNING, 2)
    router.signal(signal.SIGTERM)
    if second_signal:
        await until_unready(router)
        router.signal(signal.SIGTERM)
    events, error = await asyncio.gather(stream.events(), whole.error())
    assert (events[-1].name, events[-1].data["error"]["code"], error) == ("error", "unavailable", (503, "unavailable"))
    assert await router.exited() == 0
    await until_metric(shared.worker, "segue_requests_finished_total", cancelled + 2, reason="cancelled")
