"""Who hears of an ending, and when."""

from types import SimpleNamespace

from segue_fleet.replay import Replayer
from segue_schemas.records import FORMAT, Claim, Ending, Listener
from segue_schemas.subjects import Subjects


async def test_a_batch_keeps_an_answer_before_any_router_can_end_that_batch():
    subjects, told = Subjects(), []
    first, kept, later = subjects.router("a" * 16), subjects.batch_result("batch_0.r"), subjects.router("b" * 16)
    bus = SimpleNamespace(max_payload=1 << 20, publish=lambda subject, _: told.append(subject))
    listeners = tuple(map(Listener, (first, kept, later)))
    await Replayer(bus, subjects).announce(
        Claim(v=FORMAT, id="r", state="finished", listeners=listeners, ending=Ending("stop"))
    )
    assert told == [kept, first, later]
