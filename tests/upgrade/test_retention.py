"""The release leaves expiry to NATS, and this build sees to it. Each works on streams that the other has set up."""

import signal

from tests.fleet.expiry import holds_only, outlast_retention
from tests.harness import until


async def max_ages(publisher):
    streams = [await publisher.nc.jetstream().stream_info(f"segue_{name}") for name in ("claims", "journal")]
    return [each.config.max_age for each in streams]


async def test_an_upgrade_keeps_the_retention_and_what_waits(old, new, publisher):
    first = await old.worker("--retention", 3, "--sim-step-ms", 1)
    heard = await (await publisher.enqueue(prompt=[300], max_tokens=8000)).reach(2100)
    assert await max_ages(publisher) == [3, 6]
    await new.router()
    assert await max_ages(publisher) == [0, 0]
    first.kill()
    for _ in range(3):
        await outlast_retention(publisher)
    await new.worker("--sim-step-ms", 0)
    (await heard.end()).check([300], 8000)
    await holds_only(publisher, "claims", 0)


async def test_the_pages_of_a_released_worker_stay_although_it_never_writes_them_again(old, new, publisher):
    await new.router("--retention", 2)
    first = await old.worker("--sim-step-ms", 2)
    heard = await (await publisher.enqueue(prompt=[300], max_tokens=8000)).reach(2400)
    await outlast_retention(publisher)
    first.kill()
    await old.worker("--sim-step-ms", 0)
    (await heard.end()).check([300], 8000)
    await holds_only(publisher, "claims", 0)


async def test_a_rollback_serves_what_waits_and_expires_it_once_the_max_age_is_back(old, new, publisher):
    first = await new.worker("--retention", 2, "--drain-timeout", 0)
    heard = await (await publisher.enqueue(id="r", prompt=[300], max_tokens=2000)).reach(5)
    first.signal(signal.SIGTERM)
    await first.exited()
    await old.router(), await old.worker("--sim-step-ms", 0)
    (await heard.end()).check([300], 2000)
    (await (await publisher.attach("r")).end()).check([300], 2000)
    jetstream = publisher.nc.jetstream()
    config = (await jetstream.stream_info("segue_claims")).config
    await jetstream.update_stream(config.evolve(max_age=2, duplicate_window=2))

    async def expired():
        return (await (await publisher.attach("r")).end()).error == "not_found"

    await until(expired)
