"""A very long answer moves and replays like a short one."""

import asyncio
import signal
from functools import partial

import pytest

from benchmarks.workload import copy_model
from segue_fleet.replay import FRAMES_A_TURN
from segue_worker.engines.sim import follows_formula
from tests.fleet.load import Streams
from tests.harness import metric, until, until_metric

STOPS = [f"\x07 never {number}" for number in range(64)]


@pytest.fixture
def roomy(fleet, model_folder):
    """The fleet's model, with a context of four million tokens, so that no answer ends before its test wants it to."""
    copy_model(model_folder, folder := fleet.folder / "model", 1 << 22)
    fleet.env["SEGUE_MODEL"] = str(folder)


async def ends_at_a_cancel(publisher, heard, prompt):
    await publisher.cancel(heard.frames[0]["id"])
    last = (await heard.end()).last
    assert (last["finish_reason"], last["usage"]["completion_tokens"]) == ("cancelled", len(heard.tokens))
    assert (follows_formula(prompt, heard.tokens), heard.gaps) == (True, 0)
    return last


async def test_an_answer_of_110000_tokens_with_64_stop_strings_survives_a_kill(fleet, roomy, publisher):
    first = await fleet.worker("--sim-step-ms", 0)
    successors = await asyncio.gather(*(fleet.worker("--role", "decode") for _ in range(2)))
    heard = await (await publisher.enqueue(id="r", prompt=[300], stop=STOPS)).reach(110_000)
    first.kill()

    async def resumed():
        return sum([await metric(each, "segue_generation_tokens_total") for each in successors]) > 100

    await until(resumed)
    assert (await ends_at_a_cancel(publisher, heard, [300]))["migrations"] == 1
    assert [await metric(each, "segue_stale_appends_total") for each in successors] == [0, 0]
    assert (await (await publisher.attach("r")).end()).tokens == heard.tokens


async def test_64_streams_of_4500_tokens_with_stop_strings_cross_a_drain(fleet, roomy, publisher):
    second = await fleet.worker("--max-concurrency", 64, "--sim-step-ms", 50, "--role", "decode")
    # All are queued first, and the drain does not wait for the listener, which cannot keep up with this engine.
    streams = await Streams(64, 500_000).start(partial(publisher.enqueue, stop=STOPS[:4]), tokens=0)
    first = await fleet.worker("--max-concurrency", 64, "--sim-step-ms", 0, "--drain-timeout", 100)

    async def long_enough():
        return await metric(first, "segue_generation_tokens_total") >= 64 * 4500

    await until(long_enough)
    first.signal(signal.SIGTERM)
    assert await first.exited() == 0
    await until_metric(second, "segue_handoffs_total", 64, cause="drain")
    for prompt, heard in zip(streams.prompts, streams.heard, strict=True):
        await ends_at_a_cancel(publisher, heard, prompt)
    assert (streams.migrations, streams.repeats) == ({1}, 0)


async def test_a_listener_that_comes_late_gets_a_long_replay_in_order(fleet, roomy, publisher):
    await fleet.worker("--sim-step-ms", 1)
    first = await publisher.enqueue(id="r", prompt=[300])
    await until(lambda: len(first.frames) > 2 * FRAMES_A_TURN)
    late = await (await publisher.attach("r")).reach(len(first.tokens) + 50)
    await ends_at_a_cancel(publisher, late, [300])
    assert (late.tokens, late.repeats) == ((await first.end()).tokens, 0)
