"""The rules of ownership, without I/O."""

import pytest
from msgspec.structs import replace

from segue_fleet.ownership.rules import (
    MAX_LISTENERS,
    Step,
    decide,
    kept_by_another,
    released,
    with_journal,
    with_listener,
)
from segue_fleet.work import Work
from segue_schemas.envelope import Delivery, Envelope, HandOff
from segue_schemas.output import Entry, Output
from segue_schemas.records import FORMAT, JournalRecord, Listener
from segue_schemas.request import Request

NOW, RETENTION_S = 1000.0, 100.0


def work(sequence=5, hand_off=None, count=1, age_s=0):
    delivery = Delivery("m", "normal", sequence, int((NOW - age_s) * 1e9), b"", count=count)
    return Work(delivery, "r", "digest", Envelope(Request(prompt="x"), hand_off=hand_off and HandOff(hand_off)))


def claim(state, **fields):
    return replace(work().first_claim(), state=state, owner="w", epoch=1, **fields)


@pytest.mark.parametrize(
    ("message", "stored", "step"),
    [
        (work(), None, Step.START),
        (work(age_s=500), None, Step.START),
        (work(count=2, age_s=50), None, Step.START),
        (work(count=2, age_s=500), None, Step.ABANDON),
        (work(hand_off=1, age_s=500), None, Step.ABANDON),
        (work(hand_off=1), None, Step.DISOWN),
        (work(), claim("queued", digest="", cancelled=True), Step.END),
        (work(), claim("released", deadline=NOW), Step.END),
        (work(), claim("released", crashes=3), Step.END),
        (work(), claim("released", crashes=2), Step.START),
        (work(6), claim("running", digest="other"), Step.CONFLICT),
        (work(6), claim("running"), Step.JOIN),
        (work(6), claim("finished"), Step.JOIN),
        (work(), claim("finished"), Step.REPEAT_ENDING),
        (work(6, hand_off=1), claim("finished", announced=True), Step.DISCARD),
        (work(4, hand_off=1), claim("released"), Step.DISCARD),
        (work(6, hand_off=1), claim("running"), Step.TAKE_OVER),
        (work(6, hand_off=9), claim("running"), Step.ASK_OWNER),
        (work(count=2), claim("running"), Step.ASK_OWNER),
    ],
)
def test_a_message_is_decided_by_its_claim(message, stored, step):
    assert decide(message, stored, NOW, RETENTION_S) is step


def test_a_watcher_leaves_a_message_that_has_found_a_new_owner():
    assert kept_by_another(claim("running"), 5, "suspect")
    assert not kept_by_another(claim("running"), 5, "w")
    assert not kept_by_another(claim("running"), 6, "suspect")
    assert not kept_by_another(claim("released"), 5, "suspect")


def test_only_faults_count_as_crashes():
    causes = ("drain", "preempted", "prefilled", "revoked", "crash", "fatal")
    assert [released(claim("running"), cause, NOW).failures for cause in causes] == [0, 0, 0, 0, 1, 1]
    assert released(claim("running", crashes=2), "fatal", NOW).ending.error.code == "too_many_crashes"
    assert released(claim("running", crashes=2), "crash", NOW).ending is None, "its worker may only have been paused"


def test_a_journal_extends_a_claim_only_without_a_gap():
    def record(offset, slot=1):
        return JournalRecord(FORMAT, entries=[Entry(slot, offset, [offset], "x")])

    running = claim("running", slot=1, position=10, output=Output([0], ["x"], [0]), sent=1)
    records = {9: record(7), 11: record(0), 12: record(1), 13: record(4, slot=2), 14: record(2), 15: record(3)}
    whole = with_journal(running, records)
    assert (whole.output.tokens, whole.sent, running.output.tokens) == ([0, 1, 2, 3], 2, [0])
    assert with_journal(running, {11: record(2)}) is None


def test_listeners_are_bounded_and_the_first_stays():
    crowded = claim("running")
    for index in range(100):
        crowded = with_listener(with_listener(crowded, Listener(f"s{index}")), Listener("s0"))
    subjects = [listener.subject for listener in crowded.listeners]
    assert (len(subjects), subjects[0], subjects[-1]) == (MAX_LISTENERS, "s0", "s99")
