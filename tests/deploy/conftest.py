import pytest

pytest.register_assert_rewrite("tests.deploy.node", "tests.deploy.prometheus")

from segue import Client  # noqa: E402
from segue_fleet.nats.bus import NatsOptions  # noqa: E402
from tests.deploy.node import Node  # noqa: E402
from tests.deploy.programs import find  # noqa: E402
from tests.deploy.prometheus import Prometheus  # noqa: E402


@pytest.fixture
def node(bare_fleet, model_folder):
    return Node(bare_fleet, model_folder)


@pytest.fixture
def connect(node):
    """Makes a client of the built-in NATS, with the routers' own settings."""

    def connect():
        env = node.running("segue-router")[0].env
        return Client(NatsOptions(env["SEGUE_NATS"], env["SEGUE_NATS_USER"], env["SEGUE_NATS_PASSWORD"]))

    return connect


@pytest.fixture
def scrape(node, bare_fleet):
    """Starts a Prometheus for the pods that exist by then."""
    find("prometheus")

    async def scrape():
        prometheus = Prometheus(node, bare_fleet.folder)
        bare_fleet.processes.append(prometheus)
        await prometheus.scraping()
        return prometheus

    return scrape
