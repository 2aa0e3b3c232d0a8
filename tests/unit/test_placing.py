"""The choice of a worker, and what it is told of caches and backlogs."""

import random
from array import array
from collections import OrderedDict

import pytest

from segue_schemas.calls import Load
from segue_worker.scheduling.choice import Here, choose
from segue_worker.scheduling.directory import Directory
from segue_worker.scheduling.own_cache import OwnCache
from segue_worker.scheduling.pace import Pace
from segue_worker.scheduling.prefixes import landmarks, prefix_hashes

PROMPT_TOKENS = 1024


def hashes_of(number):
    return prefix_hashes([number] * PROMPT_TOKENS, None)


def report(worker="peer", held=0, hashes=(), **fields):
    return Load(worker, "both", "r", 32, held, prefixes=array("Q", hashes).tobytes(), **fields)


def run(cache, prompts, room, engine):
    """Through an engine with `room` for so many prompts. Gives the share of hits and misses that were foreseen."""
    foreseen = 0
    for number in prompts:
        hashes, asked_at = hashes_of(number), cache.clock
        (expected, match), found = cache.match(hashes), engine.pop(number, 0)
        cache.note(landmarks(hashes), PROMPT_TOKENS - expected)
        cache.learn(match, asked_at, found)
        engine[number] = PROMPT_TOKENS
        while len(engine) > room:
            engine.popitem(last=False)
        foreseen += expected == found
    return foreseen / len(prompts)


@pytest.mark.parametrize(("held", "passed"), [(8, True), (14, True), (18, False)])
def test_a_worker_with_the_prefix_is_passed_no_more_than_its_share(held, passed):
    directory = Directory()
    directory.hear(report(held=held), 0)
    directory.hear(report("other", held=(30 - held) // 2), 0)
    here = Here(32, (30 - held) // 2, 0, 0)

    choice = choose(PROMPT_TOKENS, here, directory.peers.values(), {"peer": PROMPT_TOKENS})

    assert (choice is not None) == passed


@pytest.mark.parametrize("room", [0, 20, 60, 1000])
def test_a_worker_learns_what_its_engine_evicts(room):
    cache, engine, draw = OwnCache(), OrderedDict(), random.Random(room)
    run(cache, draw.choices(range(100), k=300), room, engine)

    assert run(cache, draw.choices(range(100), k=300), room, engine) >= 0.9


def test_misses_from_another_cause_are_forgotten():
    cache, engine, draw = OwnCache(), OrderedDict(), random.Random(0)
    run(cache, draw.choices(range(100), k=200), 0, engine)
    run(cache, draw.choices(range(100), k=300), 1000, engine)

    assert run(cache, draw.choices(range(100), k=300), 1000, engine) >= 0.9


def test_a_prefix_that_its_worker_has_evicted_attracts_no_request():
    directory, old, used_again = Directory(), hashes_of(1), hashes_of(2)
    directory.hear(report(hashes=landmarks(old) + landmarks(used_again), cache_clock=2000), 0)
    assert directory.longer(old, 0) == {"peer": PROMPT_TOKENS}

    directory.hear(report(hashes=landmarks(used_again), cache_clock=9000, evicted_until=2000), 1)

    assert (directory.longer(old, 0), directory.longer(used_again, 0)) == ({}, {"peer": PROMPT_TOKENS})


def test_a_backlog_shrinks_at_the_quickest_pace_seen():
    pace = Pace()
    assert pace.left(4000, 1) == 4000

    pace.prefilled(1024, 2)
    pace.prefilled(1024, 1)

    assert [pace.left(4000, seconds) for seconds in (0, 1, 10)] == [4000, 2976, 0]
