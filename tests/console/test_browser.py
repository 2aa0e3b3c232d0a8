"""The page in a real browser. Run it with `.ci/console`, and then look at the screenshots."""

import os
import re
import sys
from pathlib import Path

from playwright.async_api import expect

from segue import Client
from tests.console.browser import open_tab, stop_the_worker
from tests.console.rig import MARKUP, large_fleet, segue_up, serving
from tests.harness import command
from tests.http.batches import jsonl, line


async def photograph(tab, name, whole=True):
    for scheme in ("dark", "light"):
        await tab.emulate_media(color_scheme=scheme)
        await tab.evaluate("dispatchEvent(new Event('resize'))")
        await tab.screenshot(path=Path(os.environ["SEGUE_TEST_SCREENSHOTS"], f"{name}-{scheme}.png"), full_page=whole)


async def test_a_newcomer_drains_and_kills_the_worker_that_answers(model_folder, tmp_path):
    flags = "--engine", "sim", "--model", model_folder, "--served-model-name", "smol", "--hang-timeout", 5
    async with segue_up(tmp_path, *flags, "--workers", 3, "--sim-step-ms", 40) as up, open_tab(up.page.address) as tab:
        await expect(tab.locator("#workers tbody tr")).to_have_count(3)
        await expect(tab.get_by_role("button", name="Kill")).to_be_disabled()
        await photograph(tab, "idle")

        await tab.get_by_role("button", name="Send").click()
        await expect(tab.locator("#answer .part")).to_contain_text(re.compile(".{40}"))
        await stop_the_worker(tab, "Drain", "drain")
        await stop_the_worker(tab, "Kill", "crash")
        await expect(tab.locator("#waves .pill")).to_have_text(["crash", "drain"])
        await expect(tab.locator("#tracks .move")).to_have_count(2)
        await photograph(tab, "moves")

        await tab.get_by_role("link", name="see its timeline").click()
        await expect(tab.locator("#story .bars .pill")).to_have_text(["drain", "crash", "length"])
        await photograph(tab, "request", whole=False)
        async with Client(up.url) as client:
            frames = [each async for each in client.attach(await tab.locator("#story h2 .name").text_content())]
        assert "".join(await tab.locator("#answer .part").all_text_contents()) == "".join(each.text for each in frames)

        await tab.keyboard.press("Escape")
        await tab.set_viewport_size({"width": 390, "height": 800})
        await photograph(tab, "narrow")
        assert await tab.evaluate("document.documentElement.scrollWidth") <= 390


async def test_it_goes_from_empty_to_large_to_disconnected_and_names_stay_text(fleet, publisher, callers, tmp_path):
    async with serving(fleet) as page, open_tab(page.address) as tab:
        await expect(tab.get_by_role("alert")).to_contain_text("There is no fleet here yet")
        await photograph(tab, "empty")

        async with large_fleet(fleet, publisher):
            await expect(tab.locator("#totals")).to_contain_text("100,000")
            await expect(tab.locator("#workers tbody tr")).to_have_count(200)
            await expect(tab.locator("#pools strong")).to_have_text(MARKUP)
            await expect(tab.locator("#adapters strong")).to_have_text("sql")
            await expect(tab.locator("#playground")).to_be_hidden()
            await tab.get_by_label("Filter workers").fill("gpu-19")
            await expect(tab.locator("#workers tbody tr")).to_have_count(10)
            await tab.get_by_label("Filter workers").fill("")
            await photograph(tab, "large")
            await publisher.nc.jetstream().purge_stream("segue_queue")

            router = await fleet.router("--declare-model", "v1,v2")
            await expect(tab.locator("#routers")).to_contain_text(f":{router.port}")
            await command(fleet, "route", "chat", "v1=90", "v2=10")
            (source := tmp_path / "in.jsonl").write_bytes(jsonl([line(0, body={"model": "v1", "prompt": "Hi"})]))
            batch = [sys.executable, "-m", "segue", "batch", str(source), "-o", f"{source}.out", "--nats", fleet.url]
            fleet.processes.append(fleet.start_segue("batch", batch, 0, tmp_path / "batch.log"))
            await callers.post(router, {"model": "chat", "prompt": "Hi"}, {"X-Request-Id": MARKUP})
            await expect(tab.locator("#routes")).to_contain_text("90%v1")
            await expect(tab.locator("#batches")).to_contain_text("0 / 1")
            await expect(tab.locator("#queues")).to_contain_text("normal")
            await photograph(tab, "waiting")
            await tab.get_by_label("Find a request").fill(MARKUP)
            await tab.keyboard.press("Enter")
            await expect(tab.locator("#story .why")).to_contain_text("its pool has no worker")
            await expect(tab.locator("#story .facts")).to_contain_text(MARKUP)
            await expect(tab.locator("main img, dialog img")).to_have_count(0)
            await tab.get_by_role("button", name="Close").click()

        fleet.servers[0].kill()
        await expect(tab.get_by_role("alert")).to_contain_text("cannot read the fleet")
        await photograph(tab, "disconnected", whole=False)
        fleet.servers[0].start()
        await expect(tab.locator("#link")).to_have_text("Live")
        await tab.context.set_offline(True)
        await expect(tab.get_by_role("alert")).to_contain_text("has stopped answering")
