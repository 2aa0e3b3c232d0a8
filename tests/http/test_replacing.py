"""Routers and NATS servers are replaced, as in a rollout, under clients that keep their connections."""

import asyncio
import signal
import sys

from segue.local.process import Process, free_port
from tests.harness import until, until_metric
from tests.http.callers import greedy, greedy_text, texts, until_unready

IMPATIENT = "import segue.cli, segue_fleet.nats.bus as bus; bus._LOCKED_OUT_S = 0.5; segue.cli.main()"


async def test_a_stopping_router_answers_one_more_call_on_each_connection(shared, callers, tokenizer):
    router, answer = await shared.fleet.router("--drain-linger", 60), greedy_text(tokenizer, 5)
    idle, streaming = await callers.post(router, greedy(5)), await callers.post(router, greedy(500, stream=True))
    await idle.json()
    await streaming.head()
    router.signal(signal.SIGTERM)
    await until_unready(router)
    await streaming.events()
    assert "connection" not in idle.headers | streaming.headers  # So both clients expect to use them again.

    idle.send(greedy(5, stream=True))
    assert texts(await idle.events()) == [answer]
    streaming.send(greedy(5))
    assert (await streaming.json())["choices"][0]["text"] == answer
    for connection in (idle, streaming):
        assert connection.headers["connection"] == "close"
        await connection.closed()
    assert await router.exited() == 0


async def test_during_its_drain_delay_a_router_fails_its_probes_and_serves_new_connections(shared, callers):
    router = await shared.fleet.router("--drain-delay", 60)
    assert (await router.get("/servingz"))[0] == 200
    router.signal(signal.SIGTERM)
    await until_unready(router)
    assert await router.get("/servingz") == (503, "draining\n")
    call = await callers.post(router, greedy(5))
    assert (await call.head(), call.headers["connection"]) == (200, "close")
    router.signal(signal.SIGTERM)
    assert await router.exited() == 0


async def test_a_call_waits_for_a_router_that_is_changing_its_nats_server(fleet, callers):
    router = await fleet.router("--declare-model", "smol")
    fleet.servers[0].kill()
    await until_unready(router)
    call = await callers.post(router, b"", line="GET /v1/models HTTP/1.1")
    await until_metric(router, "segue_http_requests_open", 1)
    fleet.servers[0].start()
    assert await call.head() == 200


async def test_a_router_whose_password_was_withdrawn_ends_its_calls_and_asks_for_a_restart(bare_fleet, callers):
    await bare_fleet.start_nats(config="authorization { user: segue, password: first }")
    flags = f"--nats {bare_fleet.url} --nats-user segue --nats-password first --declare-model smol --keep-alive 0.05"
    command = [sys.executable, "-c", IMPATIENT, "router", *flags.split(), "--port", str(port := free_port())]
    bare_fleet.processes.append(router := Process("router", command, port, bare_fleet.folder / "router.log"))
    await router.ready()
    stream = await callers.post(router, greedy(5, stream=True))
    await stream.head()

    bare_fleet.servers[0].kill()
    await until(lambda: "still trying" in router.log.read_text())
    assert (await router.get("/healthz"))[0] == 200  # An outage is no reason to restart.
    settings = bare_fleet.folder / "nats-1.conf"
    settings.write_text(settings.read_text().replace("first", "second"))
    bare_fleet.servers[0].start()
    (*_, last), (status, reason) = await stream.events(), await router.get("/healthz")
    assert (last.data["error"]["code"], "login" in last.data["error"]["message"]) == ("unavailable", True)
    assert (status, "Authorization Violation" in reason) == (503, True)
    assert (await router.get("/servingz"))[0] == 503

    settings.write_text(settings.read_text().replace("second", "first"))
    bare_fleet.servers[0].signal(signal.SIGHUP)
    await asyncio.gather(router.ready(), router.ready("/healthz"))
