"""How work that must not be refused waits for memory."""

import asyncio
from contextlib import ExitStack

import pytest

from segue_fleet.budget import Budget, current_lease, reserve
from segue_fleet.loans import Lender, Loan
from segue_schemas.errors import RequestError

MIB = 1 << 20


async def turns():
    for _ in range(10):
        await asyncio.sleep(0)


async def test_loans_that_grow_into_each_others_way_all_end_within_the_budget():
    lender, peaks = Lender(budget := Budget(800 * MIB)), []

    async def attempt():
        for _ in range(4):
            await reserve(100 * MIB)
            await asyncio.sleep(0)
        with current_lease().another() as lease:
            await lease.reserve(100 * MIB)
            peaks.append(budget.taken)

    async with asyncio.timeout(5):
        await asyncio.gather(*(Loan(lender, str(number % 5), MIB).run(attempt) for number in range(40)))
    assert (len(peaks), budget.taken) == (40, 0) and 500 * MIB <= min(peaks) <= max(peaks) <= budget.limit


async def test_loans_leave_room_for_their_callers_calls_and_give_way_to_those_that_wait():
    lender, started = Lender(budget := Budget(800 * MIB)), []

    async def attempt():
        started.append(asyncio.Event())
        await started[-1].wait()

    tasks = [asyncio.create_task(Loan(lender, "a", 10 * MIB).run(attempt)) for _ in range(100)]
    await turns()
    assert (len(started), budget.taken) == (11, 110 * MIB)
    with ExitStack() as calls:
        await calls.enter_context(budget.lease("a")).reserve(400 * MIB)
        waiting = asyncio.create_task(calls.enter_context(budget.lease("a")).reserve(40 * MIB))
        await turns()
        started[0].set()
        started[1].set()
        await turns()
        assert waiting.done() and len(started) == 11
    await turns()
    assert len(started) == 13
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert budget.taken == 0


async def test_a_loan_holds_nothing_while_it_waits_and_only_what_can_never_fit_is_refused():
    lender = Lender(budget := Budget(800 * MIB))

    async def attempt(more):
        await reserve(10 * MIB)
        await current_lease().another().reserve(more)

    await (call := budget.lease("b")).reserve(500 * MIB)
    waiting = asyncio.create_task(Loan(lender, "a", MIB).run(lambda: attempt(490 * MIB)))
    await turns()
    assert (waiting.done(), budget.taken) == (False, 500 * MIB)
    with pytest.raises(RequestError, match="too_large"):
        await Loan(lender, "c", MIB).run(lambda: attempt(491 * MIB))
    call.close()
    await asyncio.wait_for(waiting, 5)


async def test_a_full_share_leaves_room_for_work_that_is_under_way():
    lender, answered, attempts = Lender(Budget(800 * MIB)), asyncio.Event(), []

    async def attempt():
        attempts.append(None)
        await answered.wait()
        await reserve(15 * MIB)
        await asyncio.sleep(0)

    tasks = [asyncio.create_task(Loan(lender, "a", 10 * MIB).run(attempt)) for _ in range(30)]
    await turns()
    answered.set()
    await asyncio.wait_for(asyncio.gather(*tasks), 5)
    assert len(attempts) == 30


async def test_a_loan_opens_when_the_call_that_it_gave_way_to_gives_up():
    lender = Lender(budget := Budget(800 * MIB))
    await budget.lease("b").reserve(500 * MIB)
    call = asyncio.create_task(budget.lease("a").reserve(400 * MIB))
    waiting = asyncio.create_task(Loan(lender, "a", MIB).run(lambda: reserve(MIB)))
    await turns()
    assert not waiting.done()
    call.cancel()
    await turns()
    assert waiting.done()


async def test_work_that_starts_afresh_is_not_refused_for_what_did_not_fit_before():
    async def attempt():
        assert not current_lease().grow(600 * MIB)
        loan.settle()
        await reserve(10 * MIB)

    await (loan := Loan(Lender(Budget(800 * MIB)), "a", MIB)).run(attempt)
