"""The console's data and its guards, over HTTP. test_browser.py has the page."""

import asyncio
import json
import re
import signal

import aiohttp

from segue.console.playground import Playground
from segue.local.process import free_port
from tests.console.rig import MARKUP, Page, large_fleet, serving
from tests.harness import command, until
from tests.http.batches import jsonl, line
from tests.http.callers import ENDLESS, greedy

SECRET = " pineapple"


async def test_the_command_serves_only_its_own_page_and_outlasts_nats(fleet, publisher):
    console = fleet.launch("console")
    await until(lambda: "the console is on" in console.log.read_text())
    page, here = Page(f"http://127.0.0.1:{console.port}/"), f"127.0.0.1:{console.port}"
    assert not (await page.picture(lambda each: each["state"] == "empty"))["playground"]
    assert await publisher.nc.jetstream().streams_info() == []

    _, headers, text = await page.call("")
    assert "default-src 'none'" in (policy := headers["Content-Security-Policy"]) and "unsafe" not in policy
    assert {(await page.call(each))[0] for each in re.findall(r'(?:src|href)="(.*?)"', text)} == {200}
    for headers, status in (
        ({"Host": "localhost:9"}, 200),
        ({"Origin": f"http://{here}", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": f"other.example:{console.port}"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": f"http://127.0.0.1:{free_port()}"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ):
        assert [(await page.call(path, headers=headers))[0] for path in ("", "api/fleet")] == [status] * 2, headers
    assert [(await page.call(path, "POST", json={}))[0] for path in ("api/ask", "api/stop")] == [404, 404]

    await fleet.router("--declare-model", "smol")
    await page.picture(lambda each: each["state"] == "live" and each["status"]["models"])
    fleet.servers[0].kill()
    stale = await page.picture(lambda each: each["state"] == "disconnected")
    assert "NATS" in stale["problem"] and stale["status"]["models"][0]["name"] == "smol"
    fleet.servers[0].start()
    await page.picture()
    console.signal(signal.SIGTERM)
    assert await console.exited() == 0


async def test_it_shows_a_wait_a_batch_and_a_crash_but_no_prompt_or_answer(fleet, publisher, callers, tmp_path):
    router = await fleet.router("--declare-model", "smol,idle")
    (source := tmp_path / "in.jsonl").write_bytes(jsonl([line(0, 20), line(1, 20)]))
    batch = asyncio.create_task(command(fleet, "batch", source, "-o", tmp_path / "out.jsonl"))
    call = await callers.post(router, greedy(ENDLESS, SECRET, stream=True, model="smol"), {"X-Request-Id": MARKUP})
    async with serving(fleet) as page:
        status = (await page.picture(lambda each: each["status"] and len(each["status"]["queues"]) == 2))["status"]
        assert [(each["lane"], each["oldest_wait_s"] > 0) for each in status["queues"]] == [
            ("normal", True),
            ("low", True),
        ]
        assert [(each["status"], each["total"]) for each in status["batches"]] == [("in_progress", 2)]
        assert "its pool has no worker" in (await page.request(MARKUP))["story"]["why_waited"]
        printed = await command(fleet, "status")
        assert all(each in printed for each in ("OLDEST WAIT", status["batches"][0]["id"], "0/2", f":{router.port}"))

        first = await fleet.worker("--sim-step-ms", 20, "--max-concurrency", 1)
        await call.events(3)
        await publisher.enqueue(id="second", prompt=SECRET, max_tokens=1)
        why = (await page.request("second"))["story"]["why_waited"]
        assert why == "It waits for a slot, and 1 of 1 are in use. Requests that wait: 1 in its lane."
        await fleet.worker("--sim-step-ms", 20)
        assert "2/2 (100%) lines done, 0 failed" in await batch
        announced = await publisher.nc.subscribe("segue.internal.worker.*.moves")
        first.kill()

        picture = await page.picture(lambda each: each["waves"] and each["points"][-1][1] and each["points"][-1][4])
        found = await page.request(MARKUP)
        story, [wave] = found["story"], picture["waves"]
        assert [wave["source"], wave["target"]] == [each["worker"] for each in story["attempts"]]
        assert wave["target"] in (await announced.next_msg()).subject
        assert (wave["cause"], wave["ids"]) == ("crash", [story["id"]])
        assert wave["longest_pause_s"] > 0 and "until a new one had loaded" in story["why_waited"]
        assert (MARKUP, 1) in [(each["own_id"], each["moves"]) for each in picture["requests"]]
        assert list(picture["status"]["models"][1]["revisions"]) == [story["revision"]]
        assert f"request {story['id']} (X-Request-Id" in await command(fleet, "explain", MARKUP)

        refused = await (await publisher.enqueue(id="bad", prompt=[10**8], max_tokens=1)).end()
        failed = await page.request("bad")
        assert refused.last["error"]["message"] and failed["story"]["error"] == {"code": refused.error, "message": ""}
        assert SECRET.strip() not in json.dumps([picture, found, failed])
        assert "no request has the id" in (await page.request("other"))["error"]


async def test_the_buttons_signal_only_the_workers_that_were_handed_over(fleet):
    _, own = await asyncio.gather(fleet.router(), fleet.worker("--sim-step-ms", 50))
    async with serving(fleet, lambda broker: Playground(broker, fleet.url, [own])) as page:
        await page.picture()
        async with aiohttp.request("POST", f"{page.address}api/ask", json={"prompt": "Hi"}) as answer:
            stop = json.loads(await answer.content.readline()) | {"how": "kill"}
            assert "text" in json.loads(await answer.content.readline())
            other = await fleet.worker("--sim-step-ms", 50)
            assert (await page.call("api/stop", "POST", data=json.dumps(stop)))[0] == 415
            assert (await page.call("api/stop", "POST", json=stop, headers={"Origin": "http://other.example"}))[
                0
            ] == 403
            assert (await page.call("api/stop", "POST", json=stop | {"how": "freeze"}))[0] == 400
            assert own.exit_status is None

            assert (await page.call("api/stop", "POST", json=stop))[0] == 200
            assert await own.exited() == -signal.SIGKILL
            await page.picture(lambda each: each["waves"])
            status, _, text = await page.call("api/stop", "POST", json=stop)
            assert (status, "not one of the workers" in text, other.exit_status) == (400, True, None)

        async def cancelled():
            return (await page.request(stop["id"]))["story"]["finish_reason"] == "cancelled"

        await until(cancelled)


async def test_200_workers_and_100000_waiting_requests_take_few_reads(fleet, publisher):
    async def messages_to_nats():
        return json.loads((await fleet.servers[0].get("/varz"))[1])["in_msgs"]

    async with large_fleet(fleet, publisher), serving(fleet) as page:
        first = await page.picture()
        before = await messages_to_nats()
        picture = await page.picture(
            lambda each: each["state"] == "live" and len(each["points"]) > len(first["points"])
        )
        rounds = len(picture["points"]) - len(first["points"]) + 2
        assert await messages_to_nats() - before < rounds * (2 * 200 + 50)
        [model] = picture["status"]["models"]
        assert (model["workers"], model["queued"]["low"], model["oldest_wait_s"] > 0) == (200, 100_000, True)
        assert len(json.dumps(picture)) < 150_000
        assert "100,000 in its lane" in (await page.request("w99990"))["story"]["why_waited"]
