import asyncio
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from segue.local.fleet import LocalFleet
from segue.local.process import Process
from tests.answers.samples import SAYING
from tests.forking import ForkingFleet
from tests.http.callers import KEY, OTHER_KEY
from tests.http.inspected import launch_inspected


@dataclass
class Shared:
    fleet: LocalFleet
    router: Process
    worker: Process


@contextmanager
def _running(model_folder, *worker_flags):
    async def start(fleet):
        await fleet.start_nats()
        router = launch_inspected(fleet, "--api-key", KEY, "--api-key", OTHER_KEY)
        worker = await fleet.worker("--sim-step-ms", 2, "--max-concurrency", 128, *worker_flags)
        await router.ready()
        return Shared(fleet, router, worker)

    env = {"SEGUE_MODEL": str(model_folder), "SEGUE_SERVED_MODEL_NAME": "smol", "SEGUE_ENGINE": "sim"}
    with ForkingFleet(env) as fleet:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            shared = runner.run(start(fleet))
        yield shared


def _without_tracebacks(running):
    start = running.router.log.stat().st_size
    yield running
    assert "Traceback" not in (log := running.router.log.read_bytes()[start:].decode(errors="replace")), log


@pytest.fixture(scope="package")
def running_fleet(model_folder):
    with _running(model_folder, "--sim-faults") as running:
        yield running


@pytest.fixture(scope="package")
def running_agent(model_folder):
    with _running(model_folder, *SAYING, "--sim-prefill-ms-per-1k", 1) as running:
        yield running


@pytest.fixture
def shared(running_fleet):
    """One fleet for all the tests that break nothing. None of them may make its router log a traceback."""
    yield from _without_tracebacks(running_fleet)


@pytest.fixture
def agent(running_agent):
    """The same, but every answer has a thought, some content and two calls."""
    yield from _without_tracebacks(running_agent)


@pytest.fixture
def sdk(shared, callers):
    return callers.sdk(shared.router)
