"""Workers of one name with other files, other weights or another context length."""

import asyncio
import json
import signal

import pytest

from segue.local.witness import random_prompt
from tests.fleet.load import MOVES, Streams
from tests.harness import greedy_tokens, metric, until, until_metric
from tests.http.callers import greedy


@pytest.fixture
def changed(fleet, model_folder):
    def copy(name, change):
        folder = fleet.folder / "changed"
        folder.mkdir()
        for file in model_folder.glob("*.json"):
            (folder / file.name).write_bytes(file.read_bytes())
        change(settings := json.loads((folder / name).read_text()))
        (folder / name).write_text(json.dumps(settings, indent=3))
        return "--model", folder, "--sim-step-ms", 1

    return copy


@pytest.mark.parametrize("move", ["drain", "kill"])
@pytest.mark.parametrize(
    ("change", "says"),
    [({"transformers_version": "9.9.9"}, None), ({"rope_theta": 7}, True)],
    ids=["cosmetic", "new weights"],
)
async def test_streams_move_to_a_changed_folder(fleet, publisher, tokenizer, changed, move, change, says):
    first = await fleet.worker("--sim-step-ms", 30)
    streams = await Streams(4, 600).start(publisher.enqueue)
    await fleet.worker(*changed("config.json", lambda settings: settings.update(change)))

    first.signal(MOVES[move])

    await streams.end_whole(tokenizer)
    assert (streams.migrations, {each.last.get("revision_changed") for each in streams.heard}) == ({1}, {says})


def new_weights(settings):
    settings["rope_theta"] = 7


async def turned_back(publisher, times):
    """Waits until the queue has made so many more deliveries."""

    async def deliveries():
        lanes = [await publisher.nc.jetstream().consumer_info("segue_queue", f"smol_{n}") for n in ("resume", "normal")]
        return sum(lane.delivered.consumer_seq for lane in lanes)

    async def reached():
        return await deliveries() >= before + times

    before = await deliveries()
    await until(reached)


@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_other_weights_take_over_when_all_of_the_answers_own_leave_together(
    fleet, publisher, tokenizer, changed, move
):
    leaving = await asyncio.gather(*(fleet.worker("--sim-step-ms", 50, "--max-concurrency", 2) for _ in range(2)))
    streams = await Streams(4, 2000).start(publisher.enqueue)
    await fleet.worker(*changed("config.json", new_weights), "--sim-step-ms", 0)

    for worker in leaving:
        worker.signal(MOVES[move])

    await streams.end_whole(tokenizer)
    assert {each.last.get("revision_changed") for each in streams.heard} == {True}


@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_an_answer_waits_for_a_full_worker_of_its_own_revision(fleet, publisher, changed, move):
    await fleet.worker("--max-concurrency", 1)
    await (await publisher.enqueue(id="blocker", prompt=[301], max_tokens=8000)).reach(1)
    first = await fleet.worker("--sim-step-ms", 50, "--max-concurrency", 1)
    heard = await (await publisher.enqueue(prompt=[300], max_tokens=300)).reach(2)
    await fleet.worker(*changed("config.json", new_weights))

    first.signal(MOVES[move])
    await turned_back(publisher, 3)
    await publisher.cancel("blocker")

    (await heard.end()).check([300], 300)
    assert (heard.last["migrations"], heard.last.get("revision_changed")) == (1, None)


async def test_revisions_are_not_mixed_where_that_is_turned_off(fleet, publisher, changed):
    first = await fleet.worker("--sim-step-ms", 30)
    heard = await (await publisher.enqueue(prompt=[300], max_tokens=8000)).reach(2)
    await fleet.worker(*changed("config.json", new_weights), "--no-resume-across-revisions")
    first.kill()
    assert (await heard.end()).error == "not_resumable"


async def test_an_answer_waits_for_its_tokenizer_and_does_not_go_on_under_another(fleet, publisher, changed):
    first = await fleet.worker("--sim-step-ms", 30)
    heard = await (await publisher.enqueue(prompt=[300], max_tokens=600)).reach(2)
    await fleet.worker(*changed("tokenizer.json", lambda each: each["model"]["merges"].pop()))
    first.kill()
    await turned_back(publisher, 3)
    await fleet.worker("--sim-step-ms", 0)
    (await heard.end()).check([300], 600)
    assert (heard.last["migrations"], heard.last.get("revision_changed")) == (1, None)


async def test_a_decoder_does_not_use_a_cache_that_other_weights_made(fleet, publisher, changed):
    flags = changed("config.json", new_weights)
    _, decoder = await asyncio.gather(fleet.worker("--role", "prefill"), fleet.worker("--role", "decode", *flags))
    heard = await (await publisher.enqueue(prompt=[300] * 50, max_tokens=5)).end()
    heard.check([300] * 50, 5)
    assert await metric(decoder, "segue_recomputed_tokens_total") == 51


@pytest.mark.parametrize("move", ["drain", "kill"])
@pytest.mark.parametrize("modes", [("auto", "none"), ("none", "auto")], ids=" to ".join)
async def test_a_moved_answer_keeps_the_sampling_defaults_that_it_began_with(fleet, publisher, changed, move, modes):
    flags = changed("generation_config.json", lambda each: each.update(do_sample=False, max_new_tokens=500))
    first = await fleet.worker(*flags, "--generation-config", modes[0], "--sim-step-ms", 30, "--max-model-len", 801)
    heard = await (await publisher.enqueue(prompt=[300])).reach(2)
    await fleet.worker(*flags, "--generation-config", modes[1], "--max-model-len", 801)

    first.signal(MOVES[move])

    (await heard.end()).check([300], 500 if modes[0] == "auto" else 800)
    assert (heard.last["migrations"], heard.last.get("revision_changed")) == (1, None)
    last_are_greedy = heard.tokens[-50:] == greedy_tokens([300, *heard.tokens[:-50]], 50)
    assert last_are_greedy == (modes[0] == "auto")


async def test_a_prompt_is_served_if_any_worker_can_and_the_listed_length_follows_them(fleet, publisher, callers):
    router, long = await asyncio.gather(fleet.router(), fleet.worker())
    short = [await fleet.worker("--max-model-len", 1024, "--placement", placement) for placement in ("cache", "any")]
    sdk = callers.sdk(router)

    async def listed(length):
        return (await sdk.models.list()).data[0].max_model_len == length

    assert await listed(8192)
    heard = [
        await send(prompt=random_prompt(2000), max_tokens=2) for send in [publisher.enqueue, publisher.generate] * 6
    ]
    assert [(await each.end()).error for each in heard] == [None] * 12
    assert await (await callers.post(router, greedy(2, " a" * 9000))).error() == (400, "context_length_exceeded")

    long.signal(signal.SIGTERM)
    await until(lambda: listed(1024))
    assert await (await callers.post(router, greedy(2, " a" * 2000))).error() == (400, "context_length_exceeded")
    await fleet.worker("--max-model-len", 4096)
    for each in short:
        each.signal(signal.SIGTERM)
    await until(lambda: listed(4096))


@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_a_moved_answer_keeps_the_room_that_it_began_with(fleet, publisher, move):
    first = await fleet.worker("--max-model-len", 1024, "--sim-step-ms", 30)
    prompts = [random_prompt(length) for length in (8, 8, 8, 600, 600, 600)]
    heard = [await (await publisher.enqueue(prompt=prompt, ignore_eos=True)).reach(1) for prompt in prompts]
    await asyncio.gather(*(fleet.worker("--max-model-len", n, "--sim-step-ms", 1) for n in (512, 512, 1024)))

    first.signal(MOVES[move])

    for prompt, each in zip(prompts, heard, strict=True):
        (await each.end()).check(prompt, 1024 - len(prompt))


async def test_an_answer_waits_for_a_worker_whose_context_holds_it(fleet, publisher):
    first, prompt = await fleet.worker("--sim-step-ms", 30), random_prompt(600)
    heard = await (await publisher.enqueue(prompt=prompt, max_tokens=400)).reach(1)
    short = await fleet.worker("--max-model-len", 512)
    first.kill()
    await until_metric(short, "segue_rescues_total", 1)
    await (await publisher.enqueue(prompt=[300], max_tokens=100)).end()
    await fleet.worker("--sim-step-ms", 0)
    (await heard.end()).check(prompt, 400)
