"""What a worker keeps of the requests that have left it."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

from segue_worker.caches import lender as module
from segue_worker.caches.context import Context
from segue_worker.caches.lender import Lender
from segue_worker.engines.base import Image, Inputs


async def test_the_pictures_of_moved_requests_are_kept_within_a_size_and_a_time(monkeypatch):
    monkeypatch.setattr(module, "_FORMER_BYTES", 2500)
    monkeypatch.setattr(module, "_FORMER_S", 0)
    lender, contexts = Lender("kind", 4, Mock(), Mock()), []

    def lent():
        calls = [Mock(tokens=each.packed(), salt=each.salt, request=each.request) for each in contexts]
        return "".join(call.request for call in calls if lender._context_of(call))

    for name, size in zip("abcd", (1000, 1000, 1000, 3000), strict=True):
        contexts.append(Context(Inputs([1], images=(Image(SimpleNamespace(data=bytes(size)), 0, 1),)), [], name))
        lender.began(contexts[-1])
        lender.ended(name, moves=True)
    lender.began(contexts[2])
    assert lent() == "bc"
    await asyncio.sleep(0.001)  # Timers run in order.
    assert lent() == "c"
