"""An old worker would refuse a request under any name but its own, so it must not be given one."""

import signal

from tests.harness import until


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
