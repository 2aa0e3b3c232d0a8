"""The ownership machine, told stories with no I/O."""

import pytest
from msgspec.structs import replace

from segue_fleet.ownership import effects as fx
from segue_fleet.ownership import events as e
from segue_fleet.ownership.machine import TRANSITIONS, step
from segue_fleet.ownership.state import Outcome, Phase, State
from segue_fleet.work import Address, Work
from segue_schemas.calls import Offer
from segue_schemas.envelope import Delivery, Envelope
from segue_schemas.output import Output
from segue_schemas.records import FORMAT, Claim, Ending, Listener, Versioned, WorkerInfo
from segue_schemas.request import Request

NOW = 1000.0
ME = WorkerInfo(FORMAT, "me", "m", "weights", "sim", "both", 1)
LISTENER = Listener("replies.a", True)
DELIVERY = Delivery("m", "normal", 5, int(NOW * 1e9), b"", ack="ack-5", count=1)
WORK = Work(DELIVERY, "r", "digest", Envelope(Request(prompt="x"), (LISTENER,)))
PROGRESS = e.Progress(Output([7], ["a"], [0]), 1, NOW, (LISTENER,), 0, False)


class Machine:
    def __init__(self, ack="", message=5):
        self.state, self.effects = State("r", 100.0, message=message, ack=ack), ()

    def tell(self, *events, now=NOW):
        """Gives the kinds of the last step's effects."""
        for event in events:
            self.state, self.effects = step(self.state, event, now)
        return [type(each) for each in self.effects]

    def written(self, revision):
        return e.Written(Versioned(self.effects[-1].claim, revision))


def claiming():
    machine = Machine("ack-5")
    earlier = Versioned(replace(WORK.first_claim(), state="released", owner="other", epoch=1), 80)
    assert machine.tell(e.Serve(WORK, ME), e.Found(earlier), e.Ready(1, 1, 10, True)) == [fx.WriteClaim]
    return machine


def owner():
    machine = claiming()
    assert machine.tell(machine.written(90)) == [fx.Begin]
    return machine


def older(state, owner, epoch):
    return e.Found(Versioned(Claim(v=FORMAT, id="r", state=state, owner=owner, epoch=epoch), 40))


def test_every_phase_has_its_rows_and_a_result_out_of_turn_is_a_bug():
    assert TRANSITIONS.keys() == set(Phase)
    with pytest.raises(ValueError, match="Queued in the phase RUNNING"):
        owner().tell(e.Queued(1))


def test_the_ending_and_the_acknowledgement_wait_for_the_finished_claim():
    machine, ending = owner(), Ending("length")
    assert machine.tell(e.Stop(ending)) == [fx.Abort, fx.Seal]
    assert machine.tell(e.Sealed(ending), PROGRESS) == [fx.WriteClaim]
    stored = machine.written(91).stored
    assert machine.tell(e.Failed(conflict=False)) == [fx.ReadClaim]
    assert machine.tell(e.Found(stored))[-4:] == [fx.Announce, fx.CountEnding, fx.NoteAttempt, fx.Ack]


@pytest.mark.parametrize("goal", [e.Cancel(), e.Tend("check"), e.Attach(Listener("replies.b", True))])
def test_a_waiting_requests_ending_goes_out_although_the_answer_to_its_write_is_lost(goal):
    machine, late = Machine(), replace(WORK.first_claim(), state="released", deadline=NOW)
    assert machine.tell(goal, e.Found(Versioned(late, 80))) == [fx.WriteClaim]
    write, stored = machine.effects, machine.written(81).stored

    assert machine.tell(e.Failed(conflict=False), now=NOW + 2) == [fx.WriteClaim] and machine.effects == write
    assert fx.Announce in machine.tell(e.Failed(conflict=True), e.Found(stored), now=NOW + 3)
    assert machine.tell(machine.written(82)) == [fx.Remove]


def test_an_ending_is_sent_again_until_nats_is_known_to_be_reached_and_its_message_then_goes():
    machine = Machine()
    machine.tell(e.Cancel(), e.Found(Versioned(replace(WORK.first_claim(), state="released"), 80)))
    assert fx.Announce in machine.tell(machine.written(81))
    assert machine.tell(e.Failed(conflict=False)) == [fx.Announce, fx.WriteClaim]
    assert machine.tell(e.Failed(conflict=True)) == [fx.Remove]


def test_a_forged_hand_off_that_one_worker_has_refused_is_not_adopted_through_another():
    forged = replace(WORK, delivery=replace(DELIVERY, sequence=6), envelope=WORK.handed_off(0, [7], (LISTENER,)))
    refusing, serving, late = Machine("ack-6", 6), Machine("ack-5"), Machine("ack-6", 6)
    assert refusing.tell(e.Serve(forged, ME), e.Found(None)) == [fx.SendError, fx.WriteClaim]
    assert refusing.tell(refused := refusing.written(80)) == [fx.Ack]
    assert serving.tell(e.Serve(WORK, ME), e.Found(refused.stored), e.Ready(1, 1, 10, True)) == [fx.WriteClaim]

    assert late.tell(e.Serve(forged, replace(ME, id="other")), e.Found(serving.written(81).stored)) == [fx.Ack]


def test_a_message_is_acknowledged_once_its_hand_off_is_stored_and_not_before():
    machine = owner()
    assert machine.tell(e.Drain(), PROGRESS) == [fx.Enqueue]
    assert machine.tell(e.Failed(conflict=False)) == []
    assert machine.tell(e.Drain(), PROGRESS, e.Queued(6)) == [fx.Ack]
    machine.tell(e.Stop("drain"), e.Sealed(None), PROGRESS)
    assert (machine.effects[0].claim.state, machine.effects[0].claim.message) == ("released", 6)
    assert machine.tell(machine.written(91)) == [fx.Closed, fx.NoteAttempt]


def test_an_adoption_whose_answer_is_lost_still_changes_messages():
    machine = owner()
    machine.tell(e.Offered(Offer("r", 2, 8, "ack-8")), PROGRESS)
    machine.tell(e.Failed(conflict=False), e.Found(machine.written(91).stored))
    assert (machine.effects[0], machine.state.ack) == (fx.Ack("ack-5"), "ack-8")


def test_a_revoke_that_overtakes_the_claims_answer_keeps_the_engine_from_starting():
    machine = claiming()
    assert machine.tell(e.Revoked(), machine.written(90)) == [fx.Begin, fx.Mute, fx.Seal]
    assert not machine.effects[0].generate


def test_a_deposed_leaders_answer_is_not_believed():
    machine = owner()
    assert machine.tell(e.ClaimChanged(), older("released", "other", 1)) == [fx.WriteClaim]
    assert machine.effects[0].revision == 40
    assert machine.tell(e.Failed(conflict=True)) == [fx.ReadClaim]
    assert (machine.state.stored.revision, machine.state.lost) == (90, False)


@pytest.mark.parametrize("found", [older("running", "other", 2), older("finished", "", 0)])
def test_what_others_have_done_since_a_loss_is_not_overwritten(found):
    machine = owner()
    assert machine.tell(e.ClaimChanged(), found) == [fx.Mute, fx.Abort, fx.Seal]
    assert machine.tell(e.Sealed(None)) == [fx.Closed]


def test_a_claim_from_a_later_release_is_left_alone():
    taker, running = Machine("ack-5"), owner()
    assert taker.tell(e.Serve(WORK, ME), e.Unreadable()) == [fx.Nak]
    assert running.tell(e.ClaimChanged(), e.Unreadable(), e.Sealed(None)) == [fx.Closed]


def test_a_message_from_a_later_release_waits_for_a_worker_and_never_vanishes():
    defer = e.Defer(replace(DELIVERY, format="99"), Address("r", (LISTENER,)))
    assert Machine("ack-5").tell(defer) == [fx.Nak]
    assert Machine("ack-5").tell(defer, e.Listed([replace(ME, reads=99)]), now=NOW + 601) == [fx.Nak]
    machine = Machine("ack-5")
    effects = machine.tell(defer, e.Listed([ME]), e.Found(None), now=NOW + 601)
    assert effects == [fx.Warn, fx.SendError, fx.CountEnding, fx.Ack]
    assert (machine.effects[1].listeners, machine.effects[1].error.code) == ((LISTENER,), "unavailable")


def test_a_waiting_request_whose_message_is_gone_is_told_and_its_id_is_freed():
    machine = Machine()
    assert machine.tell(e.Attach(LISTENER), e.Found(Versioned(WORK.first_claim(), 3))) == [fx.FindMessage]
    assert machine.tell(e.Peeked(False)) == [fx.WriteClaim]
    assert (machine.effects[0].claim.digest, machine.effects[0].revision) == ("", 3)
    assert machine.tell(machine.written(4)) == [fx.SendError]
    assert (machine.state.outcome, machine.effects[0].error.code) == (Outcome.GONE, "unavailable")


@pytest.mark.parametrize(("deliveries", "effects"), [(0, [fx.WriteClaim]), (2, [fx.ReadClaim])])
def test_an_old_message_is_given_a_claim_only_if_it_cannot_have_run(deliveries, effects):
    work = replace(WORK, delivery=replace(DELIVERY, count=deliveries))
    assert Machine().tell(e.Tend("renew"), e.Found(None), e.Peeked(True, work), now=NOW + 500) == effects


def test_a_cancel_is_recorded_although_the_queue_cannot_be_searched():
    machine = Machine()
    assert machine.tell(e.Cancel(), e.Found(None), e.Failed(conflict=False), e.Found(None)) == [fx.WriteClaim]
    assert machine.effects[0].claim.cancelled
