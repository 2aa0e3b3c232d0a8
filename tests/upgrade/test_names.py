"""An old worker would refuse a request under any name but its own, so it must not be given one."""

import signal

from tests.harness import metric, until


async def test_an_alias_is_served_once_its_pool_has_no_old_worker(old, new, publisher):
    names = ("--served-model-name", "smol", "--served-model-name", "gpt")
    leaving, _, _ = await old.worker(), await new.worker(*names), await new.router()

    async def ask(model):
        return await (await publisher.generate(model=model, prompt=[300], max_tokens=3)).end()

    async def served():
        return (await ask("gpt")).last.get("pool") == "smol"

    assert (await ask("gpt")).error == "unavailable"
    for _ in range(4):
        (await ask("smol")).check([300], 3)
    leaving.signal(signal.SIGTERM)
    await until(served)


async def test_an_old_worker_ends_no_stream_that_was_published_under_an_alias(fleet, old, new, publisher):
    async def deliveries(above=0):
        consumers = await publisher.nc.jetstream().consumers_info("segue_queue")
        return (count := sum(each.delivered.consumer_seq for each in consumers)) > above and count

    fleet.env["SEGUE_ACK_WAIT"] = "2"
    names = ("--served-model-name", "smol", "--served-model-name", "gpt")
    first = await new.worker(*names, "--sim-step-ms", 100)
    heard = await (await publisher.enqueue(model="gpt", prompt=[300], max_tokens=500)).reach(2)
    older, delivered = await old.worker(), await deliveries()
    first.kill()
    await until(lambda: deliveries(above=delivered + 1))
    await new.worker(*names, "--sim-step-ms", 0)
    (await heard.end()).check([300], 500)
    assert await metric(older, "segue_generation_tokens_total") == 0
