"""What moving a cache saves and costs: whole workers in simulated time, where a prefill takes 1 s for 1,000 tokens."""

import asyncio
import dataclasses
import inspect
import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from segue_schemas.calls import ExportKv
from segue_schemas.records import FORMAT, WorkerInfo
from segue_schemas.tenants import salted
from segue_worker.caches.context import Context
from segue_worker.engines import EngineOptions
from segue_worker.engines.base import Inputs
from segue_worker.engines.sim import SimEngine
from segue_worker.metrics import WorkerMetrics
from segue_worker.model import Model
from segue_worker.model.prompts import Prompt, sampling_for
from segue_worker.settings import Settings
from segue_worker.worker import Worker
from tests.engines.harness import prompt_of
from tests.harness import until
from tests.simulation import world
from tests.simulation.promises import Story

PROMPT = prompt_of(2000)
CONTEXT = 8192
SLOW_LINK = {"sim_transfer_ms_per_1k": 1e6}


class Prompts(world.Prompts):
    async def prepare(self, request, *_, **__):
        return Prompt(request.prompt, sampling_for(request, CONTEXT, frozenset()))


class Node:
    def __init__(self, fleet, revision, slots, settings, options):
        self.id = f"w{len(fleet.workers)}"
        broker, self.exited_at = fleet._connect(self.id), None
        options = EngineOptions(slots, **{"sim_prefill_ms_per_1k": 1000, "sim_prefill_blocks": True} | options)
        self.engine = SimEngine(Model(Path(), 50000, CONTEXT, frozenset(), ""), options)
        self.metrics, self.link, self.process = WorkerMetrics(broker.bus, "m", "both"), broker.bus, broker.bus.process
        info = WorkerInfo(FORMAT, self.id, "m", revision, "sim", "both", slots, resumes_across_revisions=True)
        self.worker = Worker(info, world.MODEL, settings, broker, self.engine, Prompts(), self.metrics)
        self.link._latency = lambda: 0.001
        fleet.workers.append((self.worker, self.link))
        self.process.spawn(self._live(fleet))

    @property
    def computed(self):
        return self.engine.stats().prefilled_tokens

    @property
    def fetched(self):
        return self.metrics.fetched_tokens

    async def drain(self):
        """Gives the time that it took."""
        began = self.link.loop.now
        self.process.call(self.worker.drain)
        return await until(lambda: self.exited_at, 200) - began

    def kill(self):
        self.process.dead = True
        self.link.cut()

    async def _live(self, fleet):
        await self.worker.run()
        assert not self.worker.failed
        await asyncio.sleep(0.01)
        self.exited_at = fleet.loop.now
        self.kill()


class Fleet(world.World):
    def __init__(self, script):
        super().__init__(0)
        self._script = script

    async def _play(self):
        await self._set_up()
        await self._script(self)

    async def node(self, revision="r", slots=8, settings=None, **options):
        node = Node(self, revision, slots, Settings(**settings or {}), options)
        await until(lambda: node.worker.ready)
        await asyncio.sleep(0.1)
        return node

    async def ask(self, prompt=PROMPT, max_tokens=1, lane="normal", **fields):
        """Returns at the first token."""
        story = Story(f"r{len(self.stories)}", prompt, max_tokens, self)
        self.stories.append(story)
        body = {"id": story.id, "prompt": prompt, "max_tokens": max_tokens, "reply_to": (subject := story.listen(0))}
        hear, story.times = self.network.taps[subject], [self.loop.now]
        self.network.taps[subject] = lambda data: (story.times.append(self.loop.now), hear(data))
        self.network.jetstream.handle(
            f"segue.v1.queue.m.{lane}", json.dumps(body | {"stream": True} | fields).encode(), "", None
        )
        await until(lambda: story.tokens)
        return story

    async def end(self, story):
        """Gives its claim, and its longest pause."""
        await until(lambda: story.endings, 200)
        story.check(set(), complete=True)
        return self.claim(story.id), max(b - a for a, b in zip(story.times[1:], story.times[2:], strict=False))


def scripted(test):
    def run(**parameters):
        Fleet(lambda fleet: test(fleet, **parameters)).run()

    run.__signature__ = (signature := inspect.signature(test)).replace(parameters=[*signature.parameters.values()][1:])
    return run


@pytest.mark.parametrize("placement", ["cache", "any"])
@scripted
async def test_a_drained_request_takes_its_cache_along_even_to_a_late_successor(fleet, placement):
    first = await fleet.node(settings={"placement": placement})
    story = await fleet.ask(max_tokens=600)
    first.process.call(first.worker.drain)
    await asyncio.sleep(6)
    second = await fleet.node(settings={"placement": placement})
    claim, pause_s = await fleet.end(story)
    assert first.computed + second.computed < 1.05 * len(PROMPT)
    assert (claim.migrations, pause_s < 0.15) == (1, True)
    assert claim.fetched_tokens == second.fetched > len(PROMPT) + 200
    assert 0 < claim.recomputed_tokens == second.metrics.recomputed_tokens <= second.computed


@scripted
async def test_a_prefill_that_is_under_way_in_a_drain_is_not_done_twice(fleet):
    first = await fleet.node()
    asking = asyncio.create_task(fleet.ask(max_tokens=400))
    await asyncio.sleep(0.1)
    second = await fleet.node()
    await first.drain()
    assert (await fleet.end(await asking))[0].migrations == 1
    assert first.computed + second.computed < 1.05 * len(PROMPT)


@scripted
async def test_a_displaced_request_takes_its_cache_along(fleet):
    first = await fleet.node(slots=1)
    story = await fleet.ask(max_tokens=400, lane="low", priority=-1)
    await asyncio.sleep(4)
    await fleet.ask([300], 2000, lane="high", priority=1)
    second = await fleet.node()
    claim, _ = await fleet.end(story)
    assert (claim.owner, claim.cause) == (second.id, "preempted")
    assert first.computed + second.computed < 1.05 * len(PROMPT)


@scripted
async def test_a_leaver_hands_on_its_latest_prefixes_until_its_deadline_and_they_outlive_the_heir_too(fleet):
    first = await fleet.node(settings={"drain_timeout_s": 4})
    prompts = [prompt_of(1000, seed) for seed in range(40)]
    for prompt in prompts:
        await fleet.ask(prompt)
    second = await fleet.node()
    assert 3 < await first.drain() < 4
    assert (second.computed, 8000 < second.fetched < 16000) == (0, True)
    third = await fleet.node()
    assert await second.drain() < 6
    for prompt, cached in ((prompts[-1], 992), (prompts[0], 0)):
        assert fleet.claim((await fleet.ask([*prompt, 300])).id).cached_tokens == cached
    assert third.computed < 1100


@scripted
async def test_a_leaver_does_not_send_what_a_peer_has_or_a_later_turn_includes(fleet):
    first = await fleet.node()
    for turns in range(1, 5):
        await fleet.ask(PROMPT[: 480 * turns])
    second = await fleet.node()
    assert await first.drain() < 1.5
    assert (second.fetched, second.metrics.kv_transfers.labels("ok")._value.get()) == (1920, 1)


@pytest.mark.parametrize("fault", ["slow link", "frozen"])
@scripted
async def test_an_heir_that_takes_nothing_does_not_hold_a_drain_until_its_deadline(fleet, fault):
    first = await fleet.node(settings={"drain_timeout_s": 100}, sim_prefill_ms_per_1k=50)
    for seed in range(40):
        await fleet.ask(prompt_of(500, seed))
    second = await fleet.node(sim_prefill_ms_per_1k=50, **SLOW_LINK)
    second.process.frozen = fault == "frozen"
    assert await first.drain() < 8
    assert second.computed == 0


@pytest.mark.parametrize("link", [{}, SLOW_LINK], ids=["quick link", "slow link"])
@scripted
async def test_a_prefix_of_a_full_worker_is_fetched_unless_that_has_proved_slower(fleet, link):
    await fleet.node(slots=1)
    prompts = [prompt_of(2000, seed) for seed in range(3)]
    for prompt in prompts:
        await fleet.ask(prompt, 100)
    await fleet.ask([300], 5000)
    second = await fleet.node(**link)
    waits = [(story := await fleet.ask([*prompt, 300])).times[1] - story.times[0] for prompt in prompts]
    if link:
        assert (second.fetched, waits[0] < 5, max(waits[1:]) < 2.2) == (0, True, True)
    else:
        assert (second.computed < 100, max(waits) < 0.8) == (True, True)


@pytest.mark.parametrize("differs", ["salt", "revision"])
@scripted
async def test_a_cache_crosses_no_salt_and_no_revision(fleet, differs):
    first = await fleet.node()
    await fleet.ask(cache_salt="a")
    second = await fleet.node("other" if differs == "revision" else "r")
    await first.drain()
    assert (second.fetched > 0) == (differs == "salt")
    story = await fleet.ask([*PROMPT, 300], cache_salt="b" if differs == "salt" else "a")
    assert fleet.claim(story.id).cached_tokens == 0


@scripted
async def test_a_holder_lends_only_what_it_has_to_its_own_kind_and_not_for_long(fleet):
    node = await fleet.node(sim_cache_tokens=2500)
    evicted, kept = prompt_of(2000, 1), PROMPT
    for prompt in (evicted, kept):
        await fleet.ask(prompt, cache_salt="a")
    call = ExportKv("x", "r/sim", Context(Inputs(kept), []).packed(), salted("", "a"), 1.0)
    changes = (
        {"tokens": Context(Inputs(evicted), []).packed()},
        {"salt": salted("", "b")},
        {"kind": "s/sim"},
        {"request": "r1/"},
    )
    for change in changes:
        assert not (await fleet.broker.workers.ask(node.id, replace(call, **change))).held
    assert (await fleet.broker.workers.ask(node.id, call)).held
    assert node.computed == 4001 and node.engine.stats().kv_usage
    await asyncio.sleep(1.1)
    assert not node.engine.stats().kv_usage


@scripted
async def test_a_slow_link_costs_a_drain_one_prefill_and_no_pause(fleet):
    first = await fleet.node()
    story = await fleet.ask(max_tokens=800)
    second = await fleet.node(**SLOW_LINK)
    assert await first.drain() < 12
    claim, pause_s = await fleet.end(story)
    assert (claim.migrations, second.fetched, pause_s < 0.25) == (1, 0, True)
    assert len(PROMPT) < claim.recomputed_tokens < 1.3 * len(PROMPT)


@scripted
async def test_a_leaver_that_freezes_in_mid_transfer_does_not_have_its_successor_prefill_twice(fleet):
    first = await fleet.node()
    story = await fleet.ask(prompt_of(6000), 200)
    second = await fleet.node(**SLOW_LINK)
    first.process.call(first.worker.drain)
    await until(lambda: second.engine._fetches)
    first.process.frozen = True
    assert (await fleet.end(story))[1] < 9


@scripted
async def test_a_holder_that_freezes_in_mid_transfer_is_not_waited_for(fleet):
    first = await fleet.node(slots=1)
    await fleet.ask(max_tokens=100)
    await fleet.ask([300], 5000)
    second = await fleet.node(**SLOW_LINK)
    asking = asyncio.create_task(fleet.ask([*PROMPT, 300]))
    await until(lambda: second.engine._fetches)
    first.process.frozen = True
    story = await asking
    assert story.times[1] - story.times[0] < 2.9


@scripted
async def test_where_no_cache_moves_a_dear_stream_stays_as_long_as_is_safe_and_a_cheap_one_goes(fleet):
    first = await fleet.node(sim_cache_tokens=0, sim_prefill_blocks=False)
    endless = await fleet.ask(PROMPT[:1000], 800)
    short, cheap = await fleet.ask(PROMPT[:1000], 150), await fleet.ask([300], 300)
    await fleet.node(sim_prefill_blocks=False)
    began = fleet.loop.now
    assert await first.drain() < 10
    (short, _), (cheap, _), (endless, pause_s) = [await fleet.end(each) for each in (short, cheap, endless)]
    assert (short.migrations, cheap.migrations, endless.migrations, pause_s < 0.15) == (0, 1, 1, True)
    assert (cheap.started_at - began < 0.2, endless.started_at - began > 4) == (True, True)


@pytest.mark.parametrize("standby_tokens", [1000, 5000])
@scripted
async def test_with_a_standby_a_crash_costs_only_the_tail(fleet, standby_tokens):
    first = await fleet.node(settings={"standby_tokens": standby_tokens})
    story = await fleet.ask(max_tokens=700)
    others = [await fleet.node() for _ in range(3)]
    await until(lambda: len(story.tokens) > 600)
    first.kill()
    claim, pause_s = await fleet.end(story)
    if standby_tokens < len(PROMPT):
        assert (claim.recomputed_tokens < 320, pause_s < 0.6) == (True, True)
        assert sum(each.fetched for each in others) < len(PROMPT) + 600
    else:
        assert claim.recomputed_tokens > len(PROMPT) + 600


@scripted
async def test_a_standby_that_freezes_is_replaced(fleet):
    await fleet.node(settings={"standby_tokens": 1000})
    await fleet.ask(max_tokens=700)
    frozen = await fleet.node()
    await until(lambda: frozen.engine._fetches)
    frozen.process.frozen = True
    other = await fleet.node()
    await until(lambda: other.fetched > len(PROMPT), 5)


def test_every_input_beside_tokens_and_a_salt_keeps_a_context_from_moving_as_plain_tokens():
    more = [each.name for each in dataclasses.fields(Inputs) if each.name not in ("tokens", "cache_salt")]
    assert Context(Inputs(PROMPT, "a"), [300]).plain
    for name in more:
        context = Context(Inputs(PROMPT, **{name: object()}), [300])
        assert not context.plain
        assert context.front(len(PROMPT) - 1, CONTEXT) is None
