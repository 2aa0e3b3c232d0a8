"""KV transfer between two transformers engines. Whatever goes wrong, the decoder gives the same tokens."""

from collections.abc import Callable
from dataclasses import replace

import pytest

from segue_schemas.errors import RequestError
from segue_worker.engines.base import TransferError
from segue_worker.model import Model
from tests.engines.conftest import Start
from tests.engines.harness import Driver, LocalKv, greedy, prompt_of

PROMPT = prompt_of(40)
SAMPLING = greedy(8)


@pytest.fixture
def engine_name() -> str:
    return "transformers"


async def offer(holder: Driver, prompt: list[int] = PROMPT, chunk_bytes: int = 4096) -> LocalKv:
    job = holder.submit(prompt, SAMPLING, prefill_only=True)
    await holder.collect(job)
    return LocalKv(holder.engine, job.ticket, chunk_bytes)


async def assert_decodes(decoder: Driver, reference: Driver, kv: LocalKv, *, used: bool) -> None:
    whole = await reference.generate(PROMPT, SAMPLING)
    assert await decoder.generate(PROMPT, SAMPLING, prefix=whole[:1], kv=kv) == whole[1:]
    assert decoder.engine.stats().prefilled_tokens == (0 if used else len(PROMPT) + 1)
    assert kv.closes == [used]


@pytest.mark.parametrize(("chunk_bytes", "dtype"), [(7, "float32"), (1 << 20, "float32"), (4096, "bfloat16")])
async def test_a_cache_arrives_in_chunks_of_any_size(start_engine: Start, chunk_bytes: int, dtype: str) -> None:
    holder, decoder = await start_engine(dtype=dtype), await start_engine(dtype=dtype)
    reference = await start_engine(dtype=dtype)
    await assert_decodes(decoder, reference, await offer(holder, chunk_bytes=chunk_bytes), used=True)


@pytest.mark.parametrize("prompt", [prompt_of(40, 1), PROMPT[:-1]], ids=["other tokens", "shorter"])
async def test_a_cache_of_another_context_is_not_used(driver: Driver, start_engine: Start, prompt: list[int]) -> None:
    await assert_decodes(await start_engine(), driver, await offer(driver, prompt), used=False)


async def test_a_cache_of_another_revision_is_not_used(driver: Driver, launch: Start, tiny_model: Model) -> None:
    decoder = await launch("transformers", replace(tiny_model, revision="other"))
    await assert_decodes(decoder, driver, await offer(driver), used=False)


async def test_a_cache_of_another_dtype_is_not_used(start_engine: Start) -> None:
    holder = await start_engine(dtype="float16")
    decoder, reference = await start_engine(dtype="bfloat16"), await start_engine(dtype="bfloat16")
    kv = await offer(holder)
    first = await reference.generate(PROMPT, greedy(1))
    await decoder.generate(PROMPT, SAMPLING, prefix=first, kv=kv)
    assert kv.closes == [False]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:20], lambda data: data[:-1], lambda data: data + b"\0", lambda data: b"x" + data[1:]],
    ids=["cut header", "cut body", "too long", "other format"],
)
async def test_a_damaged_cache_is_not_used(
    driver: Driver, start_engine: Start, monkeypatch: pytest.MonkeyPatch, damage: Callable[[bytes], bytes]
) -> None:
    kv = await offer(driver)
    data = damage(await driver.engine.read_kv(kv.ticket, 0, 1 << 20))

    async def read(offset: int) -> bytes:
        return data[offset : offset + 4096]

    monkeypatch.setattr(kv, "read", read)
    await assert_decodes(await start_engine(), driver, kv, used=False)


async def test_a_transfer_that_breaks_off_is_recomputed(driver: Driver, start_engine: Start) -> None:
    kv = await offer(driver)
    kv.fail_from_byte = 5000
    await assert_decodes(await start_engine(), driver, kv, used=False)


async def test_a_transfer_that_hangs_is_recomputed(driver: Driver, start_engine: Start) -> None:
    kv = await offer(driver)
    kv.flowing.clear()
    await assert_decodes(await start_engine(transfer_timeout_s=0.01), driver, kv, used=False)


@pytest.mark.parametrize(("prefix", "schema"), [([400], '{"type": "colour"}'), ([-1], None)])
async def test_a_refused_job_closes_its_source(driver: Driver, prefix: list[int], schema: str | None) -> None:
    kv = await offer(driver)
    with pytest.raises(RequestError, match="invalid_request"):
        await driver.generate(PROMPT, greedy(8, json_schema=schema), prefix=prefix, kv=kv)
    assert kv.closes == [False]


async def test_a_read_outside_the_cache_gives_nothing(driver: Driver) -> None:
    kv = await offer(driver)
    assert await driver.engine.read_kv(kv.ticket, 1 << 40, 100) == b""
    with pytest.raises(TransferError):
        await driver.engine.read_kv(kv.ticket, -1, 100)


async def test_a_job_that_ends_with_its_first_token_holds_no_cache(driver: Driver) -> None:
    job = driver.submit(PROMPT, greedy(1), prefill_only=True)
    await driver.collect(job)
    assert job.ticket is None
