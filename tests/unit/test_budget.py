"""How a budget shares its room, and what a JSON text is counted as."""

import asyncio
import json
import threading
import tracemalloc

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segue_fleet import budget as budgets
from segue_fleet.budget import Budget, LeasedThreads, current_lease, reserve, weigh
from segue_router.apis.bodies import Ignored
from segue_router.apis.messages.body import parse_body
from segue_schemas import census
from segue_schemas.bodies import encode_body
from segue_schemas.checks import check
from segue_schemas.decoding import decode
from segue_schemas.errors import RequestError
from segue_schemas.request import Request, digest

MIB = 1 << 20


def fill(budget, caller, step=16 << 10):
    """Gives how much the caller got before it was refused."""
    before = budget.taken
    with pytest.raises(RequestError, match="overloaded"):
        while True:
            budget.lease(caller).take(step)
    return budget.taken - before


def test_idle_room_is_lent_and_some_is_kept_however_many_callers_take_all_they_can():
    budget = Budget(800 * MIB)
    assert fill(budget, "first") == 640 * MIB
    for caller in range(40):
        assert fill(budget, str(caller)) > 0
    budget.lease("modest").take(128 << 10)
    assert budget.taken < budget.limit


async def test_large_leases_leave_room_for_their_callers_small_ones_and_those_for_its_answers():
    budget = Budget(900 * MIB)
    await budget.lease("a").reserve(600 * MIB)
    running = budget.lease("a")
    waiting = asyncio.create_task(budget.lease("a").reserve(10 * MIB))
    await asyncio.sleep(0)
    assert not waiting.done()
    assert fill(budget, "a") == 120 * MIB
    assert (running.grow(80 * MIB), running.grow(1)) == (True, False)
    waiting.cancel()


async def test_a_lease_that_needs_more_is_not_overtaken_and_does_not_deadlock():
    budget, order = Budget(900 * MIB), []

    async def call(name):
        with budget.lease("a") as lease:
            await lease.reserve(200 * MIB)
            await asyncio.sleep(0)
            await lease.reserve(300 * MIB, spare=160 * MIB)
            order.append(name)

    async with asyncio.timeout(budgets.WAIT_S / 2):
        await asyncio.gather(*map(call, range(20)))
    assert (order, budget.taken) == (list(range(20)), 0)


async def test_a_wait_ends_and_what_can_never_fit_does_not_wait(monkeypatch):
    monkeypatch.setattr(budgets, "WAIT_S", 0.01)
    budget = Budget(900 * MIB)
    await budget.lease("a").reserve(600 * MIB)
    for size, code in ((600 * MIB, "overloaded"), (601 * MIB, "too_large")):
        with pytest.raises(RequestError, match=code):
            await budget.lease("a").reserve(size)
    assert budget.taken == 600 * MIB


async def test_a_cancelled_call_keeps_its_room_until_its_thread_has_ended():
    budget, started, done = Budget(900 * MIB), threading.Event(), threading.Event()

    async def call(threads):
        with budget.lease("a"):
            await reserve(MIB)
            await asyncio.wrap_future(threads.submit(lambda: (started.set(), done.wait())))

    with LeasedThreads(1) as threads:
        task = asyncio.create_task(call(threads))
        await asyncio.to_thread(started.wait)
        task.cancel()
        await asyncio.wait([task])
        held = budget.taken
        done.set()
    await asyncio.sleep(0)
    assert (held, budget.taken) == (MIB, 0)


async def test_a_task_that_outlives_its_call_leaks_nothing():
    budget = Budget(900 * MIB)
    with budget.lease("a") as lease:
        late = asyncio.create_task(reserve(100 * MIB))
    await late
    assert (budget.taken, current_lease() is lease) == (0, False)


_TEXTS = st.text('"\\,[{a1é', max_size=12)
_DOCUMENTS = st.recursive(_TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(_TEXTS, inner))


def _counted(value):
    """Its containers, its strings and its commas."""
    if not isinstance(value, list | dict):
        return 0, isinstance(value, str), 0
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    return tuple(map(sum, zip((1, 0, max(0, len(value) - 1)), *map(_counted, inner), strict=True)))


@given(_DOCUMENTS, st.integers(1, 9))
def test_what_stands_in_strings_is_not_counted_wherever_the_text_is_cut(document, slice_bytes):
    containers, strings, commas = _counted(document)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(census, "SLICE_BYTES", slice_bytes)
        assert census.count(json.dumps(document).encode(), 10**9) == (containers, strings, containers + commas, False)


def test_a_text_may_hold_any_number_of_brackets_and_digits():
    prompt = '[{"a", ' * 300_000 + "1" * 5000
    assert decode(json.dumps({"prompt": prompt}).encode(), Request).prompt == prompt


@pytest.mark.parametrize(
    ("item", "times", "cause"),
    [
        (b"1", 5 << 20, "values"),
        (b'""', 510_000, "strings"),
        (b"[]", 260_000, "brackets"),
        (b"9" * 999, 999, "digits"),
    ],
    ids=["values", "strings", "brackets", "digits"],
)
def test_json_that_would_take_long_to_build_is_refused_unparsed(item, times, cause):
    with pytest.raises(RequestError, match=cause):
        decode(b"[" + (item + b",") * times + b"not JSON", list)


_CALL = {"type": "tool_use", "id": "a", "name": "f"}
_CONTENTS = {
    "text": "a\n" * 500_000,
    "wide text": [{"type": "text", "text": "a\n" * 250_000 + "🎉"}] * 2,
    "blocks": [{"type": "text", "text": "ab"}] * 10_000,
    "calls": [_CALL | {"input": {}}] * 10_000,
    "numbers": [_CALL | {"input": {"a": [1000] * 100_000}}],
    "keys": [_CALL | {"input": dict.fromkeys(map(str, range(50_000)), 0.5)}],
}


@pytest.mark.parametrize("content", _CONTENTS)
def test_a_request_takes_no_more_memory_than_its_weight(content):
    data = msgspec.json.encode({"messages": [{"role": "assistant", "content": _CONTENTS[content]}]})
    tracemalloc.start()
    try:
        check(request := parse_body(data, Ignored()))
        stored = encode_body(request), digest(request, "smol")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(stored[0]) < len(data) + peak <= weigh(data)
