"""Context-only and generation-only requests, and every way that a transfer can go wrong."""

import asyncio
import math
import sys
from dataclasses import dataclass
from typing import Any

import pytest

from segue_worker.engines.base import Job, Sampling, TransferError
from segue_worker.engines.sim import follows_formula
from segue_worker.engines.tensorrt import runner
from segue_worker.model import Model
from tests.engines.conftest import STANDIN
from tests.engines.harness import LocalKv, greedy
from tests.engines.tensorrt.rig import PROMPT, Rig, StartRig

SAMPLING = greedy(12)


@dataclass
class HandOff:
    prefix: list[int]
    kv: LocalKv

    def submit(self, decoder: Rig, sampling: Sampling = SAMPLING) -> Job:
        return decoder.driver.submit(PROMPT, sampling, prefix=self.prefix, kv=self.kv)

    async def finish(self, decoder: Rig) -> None:
        tokens = self.prefix + await decoder.driver.collect(self.submit(decoder))
        assert len(tokens) == SAMPLING.max_tokens and follows_formula(PROMPT, tokens, greedy=True)


async def prefill(prefiller: Rig, made: int = 0) -> HandOff:
    prefix = await prefiller.driver.generate(PROMPT, greedy(made)) if made else []
    job = prefiller.driver.submit(PROMPT, SAMPLING, prefix=prefix, prefill_only=True)
    prefix = prefix + await prefiller.driver.collect(job)
    return HandOff(prefix, LocalKv(prefiller.engine, job.ticket))


def kinds(rig: Rig) -> list[str | None]:
    return [request.kind for request in rig.executor.received]


async def transferring(decoder: Rig) -> Any:
    await decoder.driver.until(lambda: decoder.executor.active and decoder.executor.active[0].transfer_started)
    return decoder.executor.active[0]


@pytest.mark.parametrize("made", [0, 4])
async def test_the_repeated_first_token_is_removed(start: StartRig, made: int) -> None:
    prefiller, decoder = await start(role="prefill"), await start(role="decode")
    hand_off = await prefill(prefiller, made)
    await hand_off.finish(decoder)
    assert (kinds(decoder), hand_off.kv.closes) == (["generation_only"], [True])
    assert decoder.executor.received[0].prompt == prefiller.executor.received[-1].prompt


@pytest.mark.parametrize("made", [0, 4])
async def test_a_seed_gives_the_same_tokens_across_roles(start: StartRig, rig: Rig, made: int) -> None:
    prefiller, decoder = await start(role="prefill"), await start(role="decode")
    sampling = Sampling(30, seed=3)
    whole = await rig.driver.generate(PROMPT, sampling)
    job = prefiller.driver.submit(PROMPT, sampling, prefix=whole[:made], prefill_only=True)
    assert (await prefiller.driver.collect(job), job.ticket) == ([whole[made]], None)
    assert await decoder.driver.generate(PROMPT, sampling, prefix=whole[: made + 1]) == whole[made + 1 :]


async def test_a_replay_passes_up_a_cache_that_is_offered(start: StartRig) -> None:
    hand_off, decoder = await prefill(await start(role="prefill")), await start(role="decode")
    await decoder.driver.collect(hand_off.submit(decoder, Sampling(12, seed=3)))
    assert (kinds(decoder), hand_off.kv.closes) == ([None], [False])


async def test_a_cache_crosses_processes(start: StartRig, weightless_model: Model) -> None:
    script = f"""
import asyncio, sys
sys.path.insert(0, {str(STANDIN)!r})
from segue_worker.engines import EngineOptions, create_engine
from segue_worker.model import load_model
from tests.engines.harness import greedy, running
async def main():
    model = load_model({str(weightless_model.path)!r}, weights=False)
    async with running(create_engine("tensorrt-llm", model, EngineOptions(role="prefill"))) as driver:
        job = driver.submit({PROMPT}, greedy(12), prefill_only=True)
        print(*await driver.collect(job), job.ticket.hex(), flush=True)
        sys.stdin.read()
asyncio.run(main())
"""
    decoder = await start(role="decode")
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, stdin=pipe, stdout=pipe, cwd=STANDIN.parents[1]
    )
    try:
        token, ticket = (await child.stdout.readline()).decode().split()
        kv = LocalKv(decoder.engine, bytes.fromhex(ticket))
        kv.read = lambda offset: asyncio.sleep(0, b"")
        await HandOff([int(token)], kv).finish(decoder)
    finally:
        await child.communicate(b"")
    assert kinds(decoder) == ["generation_only"]


@pytest.mark.parametrize(("role", "yaml"), [("both", None), ("prefill", "cache_transceiver_config: {backend: null}")])
async def test_without_a_transceiver_nothing_is_disaggregated(start: StartRig, role: str, yaml: str | None) -> None:
    hand_off = await prefill(await start(role="prefill"))
    rig = await start(yaml, role=role)
    job = rig.driver.submit(PROMPT, SAMPLING, prefill_only=True)
    assert (await rig.driver.collect(job), job.ticket) == (hand_off.prefix, None)
    await hand_off.finish(rig)
    assert (kinds(rig), hand_off.kv.closes) == ([None, None], [False])


async def test_a_first_token_that_ends_the_request_leaves_no_ticket(start: StartRig) -> None:
    rig = await start(role="prefill")
    assert (await rig.sent(greedy(1), prefill_only=True)).kind is None
    (first,) = await rig.driver.generate(PROMPT, greedy(1))
    for stops in ({first}, {2, first}):
        job = rig.driver.submit(PROMPT, greedy(12, stop_token_ids=frozenset(stops)), prefill_only=True)
        assert (await rig.driver.collect(job), job.ticket) == ([first], None)


@pytest.mark.parametrize("flaw", ["garbage", "other context", "other token", "other release", "holder gone"])
async def test_an_unusable_ticket_never_reaches_the_engine(
    start: StartRig, monkeypatch: pytest.MonkeyPatch, flaw: str
) -> None:
    hand_off = await prefill(await start(role="prefill"))
    if flaw == "other release":
        monkeypatch.setenv("STANDIN_VERSION", "1.3.0")
    elif flaw == "garbage":
        hand_off.kv.ticket = b"\xc1"
    elif flaw == "holder gone":
        hand_off.kv.fail_from_byte = 0
    else:
        hand_off.prefix = [300, *hand_off.prefix] if flaw == "other context" else [300]
    decoder = await start(role="decode")
    await decoder.driver.collect(hand_off.submit(decoder))
    assert (kinds(decoder), hand_off.kv.closes) == ([None], [False])


async def test_a_refused_job_closes_its_cache(start: StartRig) -> None:
    hand_off = await prefill(await start(role="prefill"))
    decoder = await start("max_seq_len: 75", role="decode")
    await decoder.error_of(SAMPLING, prefix=hand_off.prefix, kv=hand_off.kv)
    assert hand_off.kv.closes == [False]


async def test_an_offer_lapses_with_the_engines_own_timeout(start: StartRig) -> None:
    prefiller = await start("cache_transceiver_config: {kv_transfer_timeout_ms: 1}", role="prefill")
    hand_off = await prefill(prefiller)
    with pytest.raises(TransferError):
        async with asyncio.timeout(10):
            while True:
                await asyncio.create_task(hand_off.kv.read(0))


async def test_a_failed_transfer_is_recomputed_unseen(start: StartRig) -> None:
    hand_off, decoder = await prefill(await start(role="prefill")), await start(role="decode")
    decoder.executor.transfer_s, decoder.executor.kv.timeout_s = math.inf, 0
    await hand_off.finish(decoder)
    assert (kinds(decoder), hand_off.kv.closes) == (["generation_only", None], [False])
    stats = decoder.engine.stats()
    assert stats.context_tokens == stats.prefilled_tokens == len(PROMPT) + 1


async def test_a_stream_that_does_not_repeat_the_first_token_is_recomputed(
    start: StartRig, monkeypatch: pytest.MonkeyPatch
) -> None:
    hand_off, decoder = await prefill(await start(role="prefill")), await start(role="decode")
    emit = decoder.executor._emit
    monkeypatch.setattr(decoder.executor, "_emit", lambda request, token: emit(request, token + bool(request.kind)))
    await hand_off.finish(decoder)
    assert hand_off.kv.closes == [False]


async def test_a_wedged_transfer_is_recomputed_and_its_abort_retried_a_few_times(start: StartRig) -> None:
    hand_off = await prefill(await start(role="prefill"))
    decoder = await start(role="decode", transfer_timeout_s=0.1)
    decoder.executor.transfer_s = decoder.executor.kv.timeout_s = math.inf
    await hand_off.finish(decoder)
    await decoder.driver.until(lambda: not decoder.engine._runner._streams)
    wedged = decoder.executor.received[0]
    assert (wedged.aborts, hand_off.kv.closes) == (runner.ABORT_TRIES, [False])


async def test_an_abort_in_mid_transfer_waits_for_the_transfer(start: StartRig) -> None:
    hand_off, decoder = await prefill(await start(role="prefill")), await start(role="decode")
    decoder.executor.transfer_s = math.inf
    job = hand_off.submit(decoder, greedy(90_000))
    request = await transferring(decoder)
    decoder.engine.abort(job)
    await decoder.driver.generate(PROMPT, greedy(3))
    assert (request.aborts, hand_off.kv.closes) == (0, [])
    decoder.executor.transfer_s = 0
    await decoder.driver.until(lambda: hand_off.kv.closes and not decoder.executor.active)
    await decoder.driver.until(lambda: not decoder.engine._runner._streams)
    assert (request.aborts, request.aborts_in_transfer, hand_off.kv.closes) == (1, 0, [False])
    assert not (job.done or job.tokens or decoder.driver.output[job] or decoder.engine._transfers)


async def test_an_aborted_job_whose_transfer_fails_is_not_recomputed(start: StartRig) -> None:
    hand_off, decoder = await prefill(await start(role="prefill")), await start(role="decode")
    decoder.executor.transfer_s = math.inf
    job = hand_off.submit(decoder)
    await transferring(decoder)
    decoder.engine.abort(job)
    decoder.executor.kv.timeout_s = 0
    await decoder.driver.until(lambda: hand_off.kv.closes)
    await decoder.driver.generate(PROMPT, greedy(1))
    assert (kinds(decoder), hand_off.kv.closes) == (["generation_only", None], [False])


async def test_an_engine_that_stops_in_mid_transfer_closes_the_cache(start: StartRig) -> None:
    hand_off, decoder = await prefill(await start(role="prefill")), await start(role="decode")
    decoder.executor.transfer_s = math.inf
    hand_off.submit(decoder)
    await transferring(decoder)
    decoder.driver.task.cancel()
    await asyncio.wait([decoder.driver.task])
    assert hand_off.kv.closes == [False]
