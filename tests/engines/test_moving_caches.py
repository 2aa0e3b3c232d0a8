"""Every engine lends a cache that it has, takes one that is lent, and computes neither."""

import pytest

from segue_schemas.errors import RequestError
from segue_worker.caches.context import Context
from segue_worker.engines.base import Inputs, Job
from tests.engines.conftest import Start
from tests.engines.harness import Driver, LocalKv, greedy, prompt_of

PROMPT = prompt_of(320)


async def run(driver: Driver, job: Job) -> list[int]:
    driver.engine.submit(job)
    return await driver.collect(job)


async def export(holder: Driver, context: Context) -> tuple[int, LocalKv]:
    (made,) = await run(holder, job := context.export_job())
    return made, LocalKv(holder.engine, job.ticket, 1 << 20)


@pytest.mark.parametrize("finished", [False, True], ids=["running", "finished"])
async def test_an_answer_goes_on_from_a_cache_that_was_lent(start_engine: Start, finished: bool) -> None:
    holder, asker = await start_engine(role="prefill"), await start_engine(role="decode")
    assert holder.engine.stats().kv_transport == asker.engine.stats().kv_transport != ""
    job = holder.submit(PROMPT, greedy(48 if finished else 4000), "salt")
    await holder.until(lambda: len(holder.output[job]) >= 48)
    context = Context(Inputs(PROMPT + holder.output[job][:32], "salt"), [])
    made, kv = await export(holder, context)
    assert job.done == finished
    holder.engine.abort(job)
    await run(asker, context.import_job(made, kv))
    rest = await asker.generate(PROMPT, greedy(48), cache_salt="salt", prefix=holder.output[job][:40])
    assert (rest, kv.closes) == (holder.output[job][40:48], [True])
    assert holder.engine.stats().prefilled_tokens + asker.engine.stats().prefilled_tokens <= len(PROMPT) + 48
    assert (holder.engine.stats().context_tokens, asker.engine.stats().context_tokens) == (320, 360)
    assert asker.engine.stats().cached_tokens == 352
    await holder.idle()


@pytest.mark.parametrize("inputs", [Inputs(prompt_of(320, 1), "salt"), Inputs(PROMPT, "other")], ids=["gone", "salt"])
async def test_a_context_that_is_not_cached_is_not_computed_to_be_lent(start_engine: Start, inputs: Inputs) -> None:
    holder = await start_engine(role="prefill")
    await holder.generate(PROMPT, greedy(1), cache_salt="salt")
    with pytest.raises(RequestError):
        await export(holder, Context(inputs, []))
    assert holder.engine.stats().prefilled_tokens == len(PROMPT)
    await holder.idle()


async def test_a_loan_that_is_withdrawn_is_not_computed_either(start_engine: Start) -> None:
    holder, asker = await start_engine(role="prefill"), await start_engine(role="decode")
    await holder.generate(PROMPT, greedy(1))
    made, kv = await export(holder, context := Context(Inputs(PROMPT), []))
    holder.engine.free_kv(kv.ticket)
    with pytest.raises(RequestError):
        await run(asker, context.import_job(made, kv))
    assert (asker.engine.stats().prefilled_tokens, kv.closes) == (0, [False])
    await asker.idle()
