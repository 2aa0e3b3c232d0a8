"""The promises hold in every schedule, and the schedules notice when a rule is taken away."""

import inspect
import logging
import sys
import textwrap

import pytest

from segue_fleet.operations import Ledger
from segue_worker.requests import acquire as take
from segue_worker.requests.acquire import _Take
from segue_worker.requests.checkpoints import Upkeep
from segue_worker.requests.owner import Run
from segue_worker.tokens.journal import JournalWriter
from tests.simulation.promises import Violation
from tests.simulation.world import World

SCHEDULES = 3000
A_SHARE = 250

# Each names a function, a piece of its source, and what replaces that piece.
MUTANTS = {
    "frames go out before the commit": (
        (JournalWriter, "run"),
        "await self._commit()\n            self._publish()",
        "staged = dict(self._staged); self._publish(); self._staged = staged\n"
        "            await self._commit(); staged.clear()",
    ),
    "appends have no fence": ((JournalWriter, "_append"), "self._record, self.position)", "self._record, None)"),
    "1: the ending goes out before the claim is finished": (
        (Run, "_close"),
        "if await self._write(conclusion):",
        "self._context.ledger.replayer.announce(conclusion(self._stored.claim)) if ending else None\n"
        "    if await self._write(conclusion):",
    ),
    "1: an owner is evicted without a revoke": (
        (Ledger, "evict"),
        "revokes=revokes[index : index + _REVOKES_A_RECORD]",
        "revokes=[]",
    ),
    "2: a finished claim's ending is not sent again": ((_Take, "_dispose"), "ledger.replayer.announce(claim)", "pass"),
    "3: a revoked owner acknowledges": ((Run, "_pass_on"), "queue.nak(", "queue.ack("),
    "3: the old message goes before the hand-off is stored": (
        (Run, "_requeue"),
        "stream = self.stream",
        "stream = self.stream; self._acknowledge()",
    ),
    "4: a duplicate does not join": ((_Take, "_dispose"), "await ledger.join(stored, listener)", "pass"),
    "4: a later hand-off is dropped, not adopted": (
        (take, "decide"),
        "if delivery.sequence < claim.message:",
        "if delivery.sequence != claim.message and claim.state == 'running':",
    ),
    "5: a message whose claim has expired starts afresh": (
        (take, "decide"),
        "delivery.count > 1 and age_s >= retention_s",
        "False",
    ),
    "6: a hand-off's prefix is taken for output": (
        (_Take, "_run"),
        "prepared.sampling, claim.output.tokens,",
        "prepared.sampling, getattr(self._work.envelope.hand_off, 'prefix', claim.output.tokens),",
    ),
    "7: a failed claim write is retried whoever owns the claim": (
        (Run, "_refresh"),
        '(claim.state, claim.owner, claim.epoch) == ("running", self._context.info.id, self.stream.epoch)',
        "True",
    ),
    "7: a failed append is retried without reading the journal": (
        (JournalWriter, "_catch_up"),
        "self._obey(revokes)",
        "pass",
    ),
    "8: a request is registered after its claim is written": (
        (_Take, "_start"),
        "return self._run(stored, prepared)",
        "slot.revoked = False; return self._run(stored, prepared)",
    ),
    "9: the journal is not read up to the revoke": (
        (Ledger, "evict"),
        "revokes, fence = [",
        "known = known or await journals.read(owner, running[0].claim.position, await journals.end(owner))\n"
        "    journals = __import__('copy').copy(journals); journals.read = lambda *_: asyncio.sleep(0, known)\n"
        "    revokes, fence = [",
    ),
    "10: a worker goes on when its last record is gone": ((JournalWriter, "_start_over"), "_revoke(slot)", "pass"),
    "11: a claim resumes from a position that is gone": (
        (Ledger, "_release"),
        "with_journal(claim, records) if 0 < start <= claim.position else None",
        "with_journal(claim, records) or claim",
    ),
    "11: trimming ignores the claims' positions": (
        (Upkeep, "tend_slots"),
        "if slot.id)",
        "if False)",
    ),
}
# By rule, a seed that catches a mutant which few do. It only saves time: the search goes on through all the others.
SEARCH_FROM = {"2": 428, "5": 166, "8": 264, "10": 1197}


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


def test_a_seed_replays():
    first, second = [], []
    for seed in range(20):
        World(seed, first.append).run()
    for seed in range(20):
        World(seed, second.append).run()
    assert first == second
    assert sum("FAULT" in line for line in first) > 20


def mutate(monkeypatch, target, old, new):
    function = getattr(*target)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1
    defined = {}
    exec(source.replace(old, new), vars(sys.modules[function.__module__]), defined)
    monkeypatch.setattr(*target, defined[function.__name__])


@pytest.mark.parametrize("mutant", MUTANTS)
def test_the_schedules_catch(mutant, monkeypatch):
    mutate(monkeypatch, *MUTANTS[mutant])
    first = SEARCH_FROM.get(mutant.partition(":")[0], 0)
    with pytest.raises(Violation) as caught:
        for seed in [*range(first, SCHEDULES), *range(first)]:
            World(seed).run()
    print(seed, caught.value)
    assert "failed" not in str(caught.value), "the mutant must break a promise, not the code"
