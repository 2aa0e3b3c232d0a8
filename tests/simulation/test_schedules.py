"""The promises hold in every schedule, and the schedules notice when a rule is taken away."""

import logging

import pytest

from tests.simulation.mutants import MUTANTS, WAITING_MUTANTS
from tests.simulation.promises import Violation
from tests.simulation.waiting import WaitingWorld
from tests.simulation.world import World

SCHEDULES = 3000
A_SHARE = 250
WAITING_SCHEDULES = 200

# By rule, a seed that catches a mutant which few do. It only saves time: the search goes on through all the others.
SEARCH_FROM = {"2": 428, "5": 284, "8": 264, "10": 1197, "11": 538}


@pytest.fixture(autouse=True)
def no_logs():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("first", range(0, SCHEDULES, A_SHARE))
def test_every_request_ends_once_and_no_token_is_lost_or_rewritten(first):
    for seed in range(first, first + A_SHARE):
        try:
            World(seed).run()
        except Violation as violation:
            pytest.fail(f"{violation}. Replay it with: python -m tests.simulation.world {seed}")


def test_the_same_holds_when_a_step_takes_several_records(monkeypatch):
    monkeypatch.setattr("segue_worker.tokens.journal.MAX_ENTRIES", 1)
    for seed in range(A_SHARE):
        World(seed).run()


def test_a_request_that_waits_can_be_reached_and_is_served():
    for seed in range(WAITING_SCHEDULES):
        try:
            WaitingWorld(seed).run()
        except Violation as violation:
            pytest.fail(f"{violation}. Replay it with: python -m tests.simulation.waiting {seed}")


def test_a_seed_replays():
    first, second = [], []
    for seed in range(20):
        World(seed, first.append).run()
    for seed in range(20):
        World(seed, second.append).run()
    assert first == second
    assert sum("FAULT" in line for line in first) > 20


@pytest.mark.parametrize("mutant", MUTANTS)
def test_the_schedules_catch(mutant, monkeypatch):
    MUTANTS[mutant](monkeypatch)
    first = SEARCH_FROM.get(mutant.partition(":")[0], 0)
    with pytest.raises(Violation) as caught:
        for seed in [*range(first, SCHEDULES), *range(first)]:
            World(seed).run()
    print(seed, caught.value)
    assert "failed" not in str(caught.value), "the mutant must break a promise, not the code"


@pytest.mark.parametrize("mutant", WAITING_MUTANTS)
def test_the_schedules_for_waiting_catch(mutant, monkeypatch):
    WAITING_MUTANTS[mutant](monkeypatch)
    with pytest.raises(Violation) as caught:
        for seed in range(WAITING_SCHEDULES):
            WaitingWorld(seed).run()
    print(seed, caught.value)
    assert "failed" not in str(caught.value), "the mutant must break a promise, not the code"
