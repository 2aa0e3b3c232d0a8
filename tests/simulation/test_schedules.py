"""The promises hold in every schedule, and the schedules notice when a rule is taken away."""

import logging
import os

import pytest

from tests.simulation.caching import CachingWorld
from tests.simulation.mutants import CACHING_MUTANTS, MUTANTS, PLACING_MUTANTS, WAITING_MUTANTS
from tests.simulation.placing import PlacingWorld
from tests.simulation.promises import Violation
from tests.simulation.waiting import WaitingWorld
from tests.simulation.world import World

TIMES = int(os.environ.get("SEGUE_TEST_SCHEDULES_TIMES", 1))
SCHEDULES = {World: 800 * TIMES, WaitingWorld: 100 * TIMES, PlacingWorld: 300 * TIMES, CachingWorld: 100 * TIMES}
MUTANTS_OF = {
    World: MUTANTS,
    WaitingWorld: WAITING_MUTANTS,
    PlacingWorld: PLACING_MUTANTS,
    CachingWorld: CACHING_MUTANTS,
}
A_SHARE = 100
MOST_FOR_A_MUTANT = 3000

# By rule, a seed that catches a mutant which few do. It only saves time: the search goes on through all the others.
SEARCH_FROM = {"8": 890, "10": 1280, "11": 459}


@pytest.fixture(autouse=True)
def no_logs():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize(
    ("world", "first"), [(world, first) for world, count in SCHEDULES.items() for first in range(0, count, A_SHARE)]
)
def test_every_request_ends_once_and_no_token_is_lost_or_rewritten(world, first):
    for seed in range(first, first + A_SHARE):
        try:
            world(seed).run()
        except Violation as violation:
            pytest.fail(f"{violation}. Replay it with: python -m {world.__module__} {seed}")


def test_the_same_holds_when_a_step_takes_several_records(monkeypatch):
    monkeypatch.setattr("segue_worker.tokens.journal.MAX_ENTRIES", 1)
    for seed in range(A_SHARE):
        World(seed).run()


def test_a_seed_replays():
    first, second = [], []
    for said in (first, second):
        for seed in range(10):
            World(seed, said.append).run()
            PlacingWorld(seed, said.append).run()
    assert first == second
    assert sum("FAULT" in line for line in first) > 20


@pytest.mark.parametrize(
    ("world", "name", "mutant"),
    [
        pytest.param(world, name, mutant, id=name)
        for world, mutants in MUTANTS_OF.items()
        for name, mutant in mutants.items()
    ],
)
def test_the_schedules_catch(world, name, mutant, monkeypatch):
    mutant(monkeypatch)
    first = SEARCH_FROM.get(name.partition(":")[0], 0)
    with pytest.raises(Violation) as caught:
        for seed in [*range(first, MOST_FOR_A_MUTANT), *range(first)]:
            world(seed).run()
    print(seed, caught.value)
    assert "failed" not in str(caught.value), "the mutant must break a promise, not the code"
