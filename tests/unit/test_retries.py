"""The retry policy, in simulated time."""

import asyncio
import gc
import weakref
from itertools import pairwise

import pytest

from segue_fleet.tasks import persist
from segue_schemas.errors import Unavailable
from tests.simulation.loop import SimLoop


def attempts_at(times, failures, **limits):
    async def attempt():
        times.append(asyncio.get_running_loop().time())
        if len(times) <= failures:
            raise Unavailable(f"failure {len(times)}")
        return "done"

    with asyncio.Runner(loop_factory=SimLoop) as runner:
        return runner.run(persist(attempt, **limits))


def test_the_first_retry_comes_at_once_and_pauses_grow_to_half_a_second():
    times = []
    assert attempts_at(times, 1500) == "done"
    pauses = [later - earlier for earlier, later in pairwise(times)]
    assert pauses[0] < 0.001
    assert pauses[1] < 0.006
    assert 0.45 < max(pauses) < 0.501


def test_it_gives_up_with_the_last_cause_after_so_many_attempts_or_seconds():
    with pytest.raises(Unavailable, match=r"failure 2$"):
        attempts_at([], 100, attempts=2)
    with pytest.raises(Unavailable, match="failure"):
        attempts_at(times := [], 1000, within_s=3)
    assert 2.5 <= times[-1] - times[0] <= 3


def test_failed_attempts_leave_their_data_to_no_collector():
    alive = weakref.WeakSet()

    async def attempt():
        alive.add(data := asyncio.Event())
        raise Unavailable(f"{data} was refused")

    async def give_up():
        with pytest.raises(Unavailable):
            await persist(attempt, attempts=3)

    gc.disable()
    try:
        asyncio.run(give_up())
        assert not alive
    finally:
        gc.enable()
