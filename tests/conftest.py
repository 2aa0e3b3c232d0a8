"""A real nats-server for each test, and real processes on the sim engine unless a test says otherwise."""

import gc
import os
import warnings
from contextlib import AsyncExitStack

import pytest
from tokenizers import Tokenizer

from benchmarks.model import MODEL
from segue import Client
from segue.local import process
from segue_fleet.process.garbage import collect_rarely
from segue_worker.model import download

collect_rarely()
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests share the cores, and idle threads of torch spin.
pytest.register_assert_rewrite("tests.harness", "tests.http.batches", "tests.fleet.load", "tests.http.callers")

from tests.forking import ForkingFleet  # noqa: E402
from tests.harness import Publisher  # noqa: E402
from tests.http.callers import Callers  # noqa: E402


def pytest_collection_modifyitems(items):
    """The longest go first, or the other processes would end up waiting for them."""
    items.sort(key=lambda item: "test_real_model.py" not in item.nodeid and "drill" not in item.name)


def pytest_collection_finish():
    gc.freeze()  # Every full collection would go through torch, transformers and the SDKs.


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings report what is left at exit as a leak.


@pytest.fixture(scope="session", autouse=True)
def own_ports():
    """A port looks free until its server has started, so no two test processes may choose from the same."""
    number = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    process.PORTS = range(10000 + number, process.PORTS.start, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


@pytest.fixture(scope="session")
def model_folder():
    return download(MODEL, weights=True)


@pytest.fixture(scope="session")
def tokenizer(model_folder):
    return Tokenizer.from_file(str(model_folder / "tokenizer.json"))


@pytest.fixture
def bare_fleet(model_folder):
    """A fleet whose NATS the test starts. Its model is named `smol`. Logs are shown if the test fails."""
    env = {"SEGUE_MODEL": str(model_folder), "SEGUE_SERVED_MODEL_NAME": "smol", "SEGUE_ENGINE": "sim"}
    env["SEGUE_HANG_TIMEOUT"] = "2"  # Tests crowd the cores, and many count a stream's moves.
    env["SEGUE_DRAIN_LINGER"] = "0.2"
    with ForkingFleet(env | {"SEGUE_SIM_STEP_MS": "5", "SEGUE_THREADS": "1"}) as fleet:
        yield fleet
        for each in fleet.processes:
            print(f"--- {each.name}\n{each.log.read_text(errors='replace')[-4000:]}")


@pytest.fixture
async def fleet(bare_fleet):
    await bare_fleet.start_nats()
    return bare_fleet


@pytest.fixture
async def publisher(fleet):
    publisher = Publisher()
    await publisher.connect(fleet.url)
    yield publisher
    await publisher.nc.close()


@pytest.fixture
async def client(fleet):
    async with Client(fleet.url) as client:
        yield client


@pytest.fixture
async def callers():
    # The SDK marks its method for /v1/completions as deprecated. Other clients live on that route.
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning, r"tests\.")
    async with AsyncExitStack() as stack:
        yield Callers(stack)
