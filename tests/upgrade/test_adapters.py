"""An old worker knows no adapters, and must never answer for one with the base weights."""

from tests.adapters import write_adapter
from tests.fleet.test_adapters import tokens_with
from tests.harness import command, metric, until
from tests.http.callers import greedy


async def test_an_old_worker_leaves_an_adapters_requests_alone(fleet, old, new, publisher):
    async def deliveries(above=0):
        consumers = await publisher.nc.jetstream().consumers_info("segue_queue")
        return (count := sum(each.delivered.consumer_seq for each in consumers)) > above and count

    fleet.env["SEGUE_ACK_WAIT"] = "2"
    fleet.env["XDG_CACHE_HOME"] = str(fleet.folder / "cache")
    folder = write_adapter(fleet.folder / "a", 1)
    first, _ = await new.worker("--lora-modules", f"sql={folder}", "--sim-step-ms", 100), await new.router()
    sends = publisher.generate, publisher.enqueue
    streams = [await (await send(**greedy(2000, model="sql"))).reach(2) for send in sends]
    older = await old.worker()
    assert "finish the upgrade" in await command(fleet, "adapter", "add", "other", folder, "--model=smol", status=1)
    assert (await (await publisher.generate(**greedy(3, model="sql"))).end()).error == "unavailable"
    delivered = await deliveries()
    first.kill()
    await until(lambda: deliveries(above=delivered + 4))
    await new.worker("--sim-step-ms", 0)
    for heard in streams:
        assert (await heard.end()).tokens == tokens_with(1, 2000)
    assert await metric(older, "segue_generation_tokens_total") == 0
