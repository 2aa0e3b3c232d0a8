"""Replicated streams are refused on a release of nats-server that is known to harm them, and nothing else is."""

import re
from functools import partial

import pytest

from segue.local.nats_binary import debian_nats_server, find_nats_server
from segue.local.nats_cluster import streams_on
from segue.local.process import Process, free_port
from tests.fleet.proxy import Proxy

WARNING = "can lose acknowledged writes"


@pytest.fixture(scope="module")
def old():
    """The program of nats-server 2.10."""
    return debian_nats_server("trixie") or pytest.skip("needs Debian 13's nats-server")


async def refusal(fleet, command, *flags):
    process = fleet.launch(command, *flags)
    assert await process.exited(60) == 1
    assert "Traceback" not in process.log.read_text()
    return process.log.read_text()


async def behind_a_leaf(fleet, nodes, hub, leaf):
    """Starts a hub and a leaf node of these programs, and gives the flags that connect through the leaf."""
    await fleet.start_nats(nodes, program=hub, jetstream="domain: hub")
    first, (link, port, monitor) = fleet.servers[0], (free_port() for _ in range(3))
    with (fleet.folder / f"{first.name}.conf").open("a") as config:
        config.write(f'leafnodes {{ listen: "127.0.0.1:{link}" }}')
    first.kill()
    first.start()
    await first.ready("/healthz")
    (file := fleet.folder / "leaf.conf").write_text(
        f'server_name: leaf\nlisten: "127.0.0.1:{port}"\nhttp: "127.0.0.1:{monitor}"\n'
        f'leafnodes {{ remotes: [{{url: "nats://127.0.0.1:{link}"}}] }}'
    )
    fleet.processes.append(Process("leaf", [leaf, "-c", file], monitor, fleet.folder / "leaf.log"))
    return "--nats", f"nats://127.0.0.1:{port}", "--nats-js-domain", "hub"


async def test_a_cluster_of_2_10_is_refused_unless_its_risk_is_accepted(bare_fleet, old):
    fleet = bare_fleet
    await fleet.start_nats(3, program=old)
    assert re.search(rf"nats-server 2\.10\.\d+ {WARNING}.*--allow-unsafe-nats", await refusal(fleet, "router"))
    assert await streams_on(fleet.servers[0]) == []

    assert (await fleet.router("--allow-unsafe-nats")).log.read_text().count(WARNING) == 1
    assert WARNING in await refusal(fleet, "worker", "--replicas", 1)  # The streams that exist are replicated.
    assert WARNING not in (await fleet.router("--replicas", 1, "--namespace", "single")).log.read_text()
    fleet.env["SEGUE_ALLOW_UNSAFE_NATS"] = "true"
    await fleet.worker()

    async with Proxy(fleet.urls[0], partial(re.sub, rb'"version":"[^"]*"', b'"version":"2.10.25"')) as older:
        assert re.search(
            r"nats-server 2\.10\.25.*2\.10\.26 or later", await refusal(fleet, "worker", "--nats", older.url)
        )


async def test_a_hub_of_2_10_is_refused_through_a_newer_leaf_node(bare_fleet, old):
    flags = await behind_a_leaf(bare_fleet, 3, old, find_nats_server(cluster=True))
    assert WARNING in await refusal(bare_fleet, "router", *flags)


@pytest.mark.parametrize("nodes", [1, 3], ids=["one old server", "a new cluster"])
async def test_a_sound_hub_is_accepted_through_a_leaf_node_of_2_10(bare_fleet, old, nodes):
    flags = await behind_a_leaf(bare_fleet, nodes, old if nodes == 1 else find_nats_server(cluster=True), old)
    assert WARNING not in (await bare_fleet.router(*flags)).log.read_text()
