"""Streams that keep a fleet busy for as long as a test needs."""

import asyncio
from contextlib import asynccontextmanager

from segue.local.witness import Witness, random_prompt
from tests.harness import PATIENCE_S, metric, until


@asynccontextmanager
async def load(client, tokenizer, streams):
    """Keeps so many streams open, then lets them finish and checks every one. Gives the growing list of them."""
    witnesses, over = [], asyncio.Event()

    async def keep_asking(tokens):
        while not over.is_set():
            witnesses.append(Witness(random_prompt(32), tokens))
            await witnesses[-1].follow(client)

    # Of different lengths, so that there is no moment at which all are about to end.
    tasks = [asyncio.create_task(keep_asking(100 + 7 * index)) for index in range(streams)]
    try:
        yield witnesses
        over.set()
        await asyncio.wait_for(asyncio.gather(*tasks), PATIENCE_S)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    assert [harm for witness in witnesses if (harm := witness.harm(tokenizer))] == []


async def until_busy(worker):
    await until(lambda: metric(worker, "segue_num_requests_running"))
