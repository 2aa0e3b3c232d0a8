"""Takes the README's picture: a real model answers two callers while one worker is drained and one is killed."""

import asyncio
import re
import sys
import tempfile
from pathlib import Path

from playwright.async_api import expect

from segue import Client
from tests.console.browser import open_tab, stop_the_worker
from tests.console.rig import segue_up

_TOPICS = ("the tides",)


async def keep_asking(client, topic):
    while True:
        await client.generate(messages=[{"role": "user", "content": f"Explain {topic} at length."}], max_tokens=24)


async def main(file):
    with tempfile.TemporaryDirectory() as folder:
        async with segue_up(Path(folder), "--workers", 3, "--hang-timeout", 5) as up, Client(up.url) as client:
            callers = [asyncio.create_task(keep_asking(client, topic)) for topic in _TOPICS]
            async with open_tab(up.page.address, scale=1.5) as tab:
                await asyncio.sleep(20)  # The plots need something to show.
                await tab.get_by_role("button", name="Send").click()
                for button, cause in (("Drain", "drain"), ("Kill", "crash"), (None, None)):
                    await expect(tab.locator("#answer .part").last).to_contain_text(re.compile(".{170}", re.DOTALL))
                    if button:
                        await stop_the_worker(tab, button, cause)
                await tab.mouse.move(0, 0)
                plot = await tab.locator("section:has(#tokens)").bounding_box()
                await tab.screenshot(
                    path=file,
                    clip={"x": 0, "y": 0, "width": 1280, "height": plot["y"] + plot["height"] + 12},
                    full_page=True,
                )
            for each in callers:
                each.cancel()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
