"""A stream's limit follows from the store's size, on a cluster as on one server."""

import pytest

from tests.harness import Publisher

MIB = 1 << 20


@pytest.fixture
async def jetstream_of():
    admin = Publisher()

    async def connect(fleet):
        await admin.connect(fleet.url)
        return admin.nc.jetstream()

    yield connect
    await admin.nc.close()


async def limits(jetstream):
    return [(await jetstream.stream_info(f"segue_{name}")).config.max_bytes // MIB for name in ("queue", "bodies")]


async def test_a_small_cluster_has_room_for_large_requests(bare_fleet, jetstream_of):
    await bare_fleet.start_nats(3, jetstream="max_file_store: 512MB")
    router = await bare_fleet.router()
    assert await limits(await jetstream_of(bare_fleet)) == [128, 64]
    assert "WARNING" not in router.log.read_text()


async def test_a_trial_that_was_cut_short_is_finished_and_room_that_others_took_is_noticed(bare_fleet, jetstream_of):
    await bare_fleet.start_nats(jetstream="max_file_store: 512MB")
    (await bare_fleet.router()).kill()
    jetstream = await jetstream_of(bare_fleet)
    await jetstream.delete_stream("segue_bodies")
    queue = (await jetstream.stream_info("segue_queue")).config
    await jetstream.update_stream(queue.evolve(max_bytes=512 * MIB))

    (await bare_fleet.router()).kill()
    assert await limits(jetstream) == [128, 64]

    await jetstream.delete_stream("segue_bodies")
    await jetstream.add_stream(name="ballast", subjects=["ballast"], max_bytes=352 * MIB)
    await bare_fleet.router()
    assert await limits(jetstream) == [128, 8]
