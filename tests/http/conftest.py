import asyncio
from dataclasses import dataclass

import pytest

from segue.local.fleet import LocalFleet
from segue.local.process import Process
from tests.http.callers import KEY, OTHER_KEY
from tests.http.inspected import launch_inspected


@dataclass
class Shared:
    fleet: LocalFleet
    router: Process
    worker: Process


@pytest.fixture(scope="package")
def running_fleet(model_folder):
    async def start(fleet):
        await fleet.start_nats()
        router = launch_inspected(fleet, "--api-key", KEY, "--api-key", OTHER_KEY)
        worker = await fleet.worker("--sim-step-ms", 2, "--sim-faults", "--max-concurrency", 128)
        await router.ready()
        return Shared(fleet, router, worker)

    env = {"SEGUE_MODEL": str(model_folder), "SEGUE_SERVED_MODEL_NAME": "smol", "SEGUE_ENGINE": "sim"}
    with LocalFleet(env) as fleet:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            shared = runner.run(start(fleet))
        yield shared


@pytest.fixture
def shared(running_fleet):
    """One fleet for all the tests that break nothing. None of them may make its router log a traceback."""
    start = running_fleet.router.log.stat().st_size
    yield running_fleet
    assert "Traceback" not in running_fleet.router.log.read_bytes()[start:].decode(errors="replace")


@pytest.fixture
def sdk(shared, callers):
    return callers.sdk(shared.router)
