"""The three machines, told stories with no I/O."""

import pytest
from msgspec.structs import replace

from segue_fleet.ownership import acquire, own, rules, steer
from segue_fleet.ownership import effects as fx
from segue_fleet.ownership import events as e
from segue_fleet.ownership.acquire import Acquire, Ready, Valid
from segue_fleet.ownership.goals import Attach, Cancel, Refuse, Review
from segue_fleet.ownership.own import Closed, Halt, Own, Seal, Sealed
from segue_fleet.ownership.steer import Steer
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
PROGRESS = own.Progress(Output([7], ["a"], [0]), 1, NOW, (LISTENER,), 0, False)


class Story:
    def __init__(self, machine, *events):
        self.machine, self.effects = machine, ()
        self.kinds = self.tell(*events)

    def tell(self, *events, now=NOW):
        """Gives the kinds of the last step's effects."""
        for event in events:
            self.effects = self.machine.step(event, now)
        return [type(each) for each in self.effects]

    def written(self, revision):
        return e.Written(Versioned(self.effects[-1].claim, revision))


def acquiring(*events, work=WORK, worker=ME):
    return Story(Acquire(work.delivery, worker, 100.0), Valid(work), *events)


def steering(goal, *events):
    return Story(Steer("r", goal, 100.0), steer.Start(), *events)


def claiming():
    earlier = Versioned(replace(WORK.first_claim(), state="released", owner="other", epoch=1), 80)
    story = acquiring(e.Found(earlier), Ready(1, 1, 10))
    assert story.kinds == [fx.WriteClaim]
    return story


def owner(*early):
    story = claiming()
    assert story.tell(*early, story.written(90)) == [acquire.Begin]
    return Story(Own(WORK, story.effects[0].stored, movable=True), own.Start(story.effects[0].early))


def older(state, owner, epoch):
    return e.Found(Versioned(Claim(v=FORMAT, id="r", state=state, owner=owner, epoch=epoch), 40))


@pytest.mark.parametrize(("kind", "phases"), [(Acquire, acquire.Phase), (Own, own.Phase), (Steer, steer.Phase)])
def test_every_phase_is_reached_and_each_but_the_last_has_its_rows(kind, phases):
    reached = {phase for row in kind.table.values() for phase in (row.to, *row.choices.values())}
    assert set(phases) - reached <= {next(iter(phases))}
    assert set(phases) - {phase for phase, _ in kind.table} <= {"owning", "done"}


def test_a_result_out_of_turn_is_a_bug():
    with pytest.raises(ValueError, match="Queued in the phase RUNNING"):
        owner().tell(e.Queued(1))


def test_the_ending_and_the_acknowledgement_wait_for_the_finished_claim():
    story, ending = owner(), Ending("length")
    assert story.kinds == [own.Generate]
    assert story.tell(e.Stop(ending)) == [Halt, Seal]
    assert story.tell(Sealed(ending), PROGRESS) == [fx.WriteClaim]
    stored = story.written(91).stored
    assert story.tell(e.Failed(conflict=False)) == [fx.ReadClaim]
    assert story.tell(e.Found(stored))[-3:] == [fx.Announce, fx.Report, fx.Ack]


@pytest.mark.parametrize("goal", [Cancel(), Review(register=False), Attach(Listener("replies.b", True))])
def test_a_waiting_requests_ending_goes_out_although_the_answer_to_its_write_is_lost(goal):
    story = steering(goal, e.Found(Versioned(replace(WORK.first_claim(), state="released", deadline=NOW), 80)))
    assert story.kinds == [fx.WriteClaim]
    write, stored = story.effects, story.written(81).stored

    assert story.tell(e.Failed(conflict=False), now=NOW + 2) == [fx.WriteClaim] and story.effects == write
    assert fx.Announce in story.tell(e.Failed(conflict=True), e.Found(stored), now=NOW + 3)
    assert story.tell(story.written(82)) == [steer.Remove]


def test_an_ending_is_sent_again_until_nats_is_known_to_be_reached_and_its_message_then_goes():
    story = steering(Cancel(), e.Found(Versioned(replace(WORK.first_claim(), state="released"), 80)))
    assert fx.Announce in story.tell(story.written(81))
    assert story.tell(e.Failed(conflict=False)) == [fx.Announce, fx.WriteClaim]
    assert story.tell(e.Failed(conflict=True)) == [steer.Remove]


def test_a_forged_hand_off_that_one_worker_has_refused_is_not_adopted_through_another():
    forged = replace(WORK, delivery=replace(DELIVERY, sequence=6), envelope=WORK.handed_off(0, [7], (LISTENER,)))
    refusing = acquiring(e.Found(None), work=forged)
    assert refusing.kinds == [fx.SendError, fx.Delegate]
    settling = steering(refusing.effects[1].goal)
    refused = settling.written(80)
    assert settling.tell(refused) == []
    assert refusing.tell(e.Steered(settling.machine.outcome)) == [fx.Ack]
    serving = acquiring(e.Found(refused.stored), Ready(1, 1, 10))
    assert serving.kinds == [fx.WriteClaim]

    late = acquiring(e.Found(serving.written(81).stored), work=forged, worker=replace(ME, id="other"))
    assert late.kinds == [fx.Ack]


def test_a_message_stays_if_the_claim_changes_before_its_request_is_ended():
    story = acquiring(e.Found(Versioned(replace(WORK.first_claim(), deadline=NOW), 80)))
    settling = steering(story.effects[0].goal, e.Failed(conflict=True), older("running", "other", 1))
    assert (settling.kinds, settling.machine.done) == ([], True)
    assert story.tell(e.Steered(settling.machine.outcome)) == [fx.ReadClaim]


def test_a_message_is_acknowledged_once_its_hand_off_is_stored_and_not_before():
    story = owner()
    assert story.tell(e.Drain(), PROGRESS) == [fx.Enqueue]
    assert story.tell(e.Failed(conflict=False)) == []
    assert story.tell(e.Drain(), PROGRESS, e.Queued(6)) == [fx.Ack]
    story.tell(e.Stop("drain"), Sealed(None), PROGRESS)
    assert (story.effects[0].claim.state, story.effects[0].claim.message) == ("released", 6)
    assert story.tell(story.written(91)) == [Closed, fx.Report]


def test_an_adoption_whose_answer_is_lost_still_changes_messages():
    story = owner()
    story.tell(e.Offered(Offer("r", 2, 8, "ack-8")), PROGRESS)
    story.tell(e.Failed(conflict=False), e.Found(story.written(91).stored))
    assert (story.effects[0], story.machine.ack) == (fx.Ack("ack-5"), "ack-8")


def test_a_revoke_that_overtakes_the_claims_answer_keeps_the_engine_from_starting():
    assert owner(e.Revoked()).effects == [own.Generate(start=False), Halt(mute=True), Seal("revoked")]


def test_a_deposed_leaders_answer_is_not_believed():
    story = owner()
    assert story.tell(e.ClaimChanged(), older("released", "other", 1)) == [fx.WriteClaim]
    assert story.effects[0].revision == 40
    assert story.tell(e.Failed(conflict=True)) == [fx.ReadClaim]
    assert (story.machine.stored.revision, story.machine.lost) == (90, False)


@pytest.mark.parametrize("found", [older("running", "other", 2), older("finished", "", 0)])
def test_what_others_have_done_since_a_loss_is_not_overwritten(found):
    story = owner()
    story.tell(e.ClaimChanged(), found)
    assert story.effects == [Halt(mute=True), Seal("revoked")]
    assert story.tell(Sealed(None)) == [Closed]


def test_a_claim_from_a_later_release_is_left_alone():
    assert acquiring(e.Unreadable()).kinds == [fx.Nak]
    assert owner().tell(e.ClaimChanged(), e.Unreadable(), Sealed(None)) == [Closed]


def test_a_message_from_a_later_release_waits_for_a_worker_and_never_vanishes():
    delivery = replace(DELIVERY, format="99")
    assert [rules.reads_message(each, delivery) for each in (ME, replace(ME, reads=99))] == [False, True]
    assert Story(Acquire(delivery, ME, 100.0), acquire.Crowded()).kinds == [fx.Nak]

    refusal = Refuse(delivery, Address("r", (LISTENER,)), rules.TOO_NEW, too_new=True)
    told, running = steering(refusal, e.Found(None)), replace(WORK.first_claim(), state="running")
    assert told.kinds == [steer.CountRefusal, fx.SendError]
    assert (told.effects[1].listeners, told.effects[1].error.code) == ((LISTENER,), "unavailable")
    for story, last in [(told, fx.Ack), (steering(refusal, e.Found(Versioned(running, 3))), fx.Nak)]:
        holder = Story(Acquire(delivery, ME, 100.0), acquire.Invalid(refusal), e.Steered(story.machine.outcome))
        assert holder.kinds == [last]


def test_a_waiting_request_whose_message_is_gone_is_told_and_its_id_is_freed():
    story = steering(Attach(LISTENER), e.Found(Versioned(WORK.first_claim(), 3)))
    assert story.kinds == [steer.FindMessage]
    assert story.tell(steer.Peeked(False)) == [fx.WriteClaim]
    assert (story.effects[0].claim.digest, story.effects[0].revision) == ("", 3)
    assert story.tell(story.written(4)) == [fx.SendError]
    assert (story.machine.outcome, story.effects[0].error.code) == (e.Outcome.GONE, "unavailable")


@pytest.mark.parametrize(("deliveries", "effects"), [(0, [fx.WriteClaim]), (2, [fx.ReadClaim])])
def test_an_old_message_is_given_a_claim_only_if_it_cannot_have_run(deliveries, effects):
    work = replace(WORK, delivery=replace(DELIVERY, count=deliveries))
    assert steering(Review(register=True), e.Found(None)).tell(steer.Peeked(True, work), now=NOW + 500) == effects


def test_a_cancel_is_recorded_although_the_queue_cannot_be_searched():
    story = steering(Cancel(), e.Found(None), e.Failed(conflict=False), e.Found(None))
    assert story.kinds == [fx.WriteClaim]
    assert story.effects[0].claim.cancelled
