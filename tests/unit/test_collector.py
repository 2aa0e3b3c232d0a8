"""The pace of the blob store's sweep."""

import asyncio
from types import SimpleNamespace

import pytest

from segue_fleet.collector import Collector


async def test_the_sweep_rests_long_under_a_backlog_but_not_after_one_wait_for_nats(monkeypatch):
    lengths, rests, time = [0, 8, 0, 2, 2], [], SimpleNamespace(now=0)

    async def chore():
        time.now += lengths.pop(0)

    async def sleep(seconds):
        rests.append(seconds)

    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(asyncio, "sleep", sleep)
        await Collector(SimpleNamespace(clock=lambda: time.now), None)._in_rounds(chore)
    assert rests == [5, 5, 5, 5, 40]
