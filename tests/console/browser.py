"""Opens the console in the machine's own Chromium."""

import os
import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.harness import PATIENCE_S

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
expect.set_options(timeout=1000 * PATIENCE_S)


@asynccontextmanager
async def open_tab(address, scale=1):
    """It fails afterwards if the page has thrown, broken its policy, opened a dialog or asked another server."""
    program = os.environ.get("SEGUE_TEST_BROWSER") or next(filter(None, map(shutil.which, _NAMES)), None)
    assert program, "install Chromium, or name it in SEGUE_TEST_BROWSER"
    faults = []

    def logged(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_QUIET)
        tab = await browser.new_page(viewport={"width": 1280, "height": 800}, device_scale_factor=scale)
        tab.set_default_timeout(1000 * PATIENCE_S)
        tab.on("console", logged)
        tab.on("pageerror", lambda error: faults.append(error.stack))
        tab.on("dialog", lambda dialog: faults.append(dialog.message))
        tab.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
        try:
            await tab.goto(address)
            yield tab
        finally:
            print(*faults, sep="\n")
            await browser.close()
    assert not faults


async def stop_the_worker(tab, button, cause):
    """Presses a button of the prompt box, and waits until the answer goes on after the move."""
    await tab.get_by_role("button", name=button).click()
    await expect(tab.locator("#answer .pill").filter(has_text=f"{cause} · ")).to_be_visible()
