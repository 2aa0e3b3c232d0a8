"""Other people's clients. `.ci/clients` installs them, and names the Python that has torch in SEGUE_TEST_CLIENTS."""

import asyncio
import os

import pytest

from tests.harness import metric, until

PYTHON = os.environ.get("SEGUE_TEST_CLIENTS")
collect_ignore_glob = [] if PYTHON else ["test_*.py"]

CITY = "Llanfairpwllgwyngyll, on the island of Anglesey, off the coast of Wales"
ANSWER = "It rains there."
_INSIDE_THE_CALL = 40
"""So many tokens of the script are past the function's name, and short of the end of its argument."""


class Agent:
    """A model that thinks and calls a function, is killed inside the call, and answers once it has the result."""

    def __init__(self, fleet, router):
        self.url = f"http://127.0.0.1:{router.port}/v1"
        self._fleet = fleet
        self._worker = self._killing = None

    async def will_call(self, name="get_weather"):
        script = (
            f'<think>I ask.</think><tool_call>\n{{"name": "{name}", "arguments": {{"city": "{CITY}"}}}}\n</tool_call>'
        )
        await self._replace(script, 50)
        self._killing = asyncio.create_task(self._kill_inside(script))

    async def get_weather(self, city: str) -> str:
        """The weather in a city."""
        assert city == CITY
        await self.has_moved()
        await self._replace(ANSWER, 1)
        return "Rain"

    async def has_moved(self):
        await self._killing
        assert await metric(self._worker, "segue_handoffs_total", cause="crash") == 1

    async def _kill_inside(self, script):
        async def inside():
            return await metric(self._worker, "segue_generation_tokens_total") >= _INSIDE_THE_CALL

        await until(inside)
        await self._replace(script, 1)

    async def _replace(self, script, step_ms):
        if self._worker:
            self._worker.kill()
        self._worker = await self._fleet.worker(
            "--reasoning-parser", "qwen3", "--sim-say", script, "--sim-step-ms", step_ms
        )


@pytest.fixture
async def agent(fleet):
    return Agent(fleet, await fleet.router())


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        for name, share in report.user_properties:
            terminalreporter.write_line(f"{name} {share:.1%} {report.head_line}")
