"""A worker with a message that belongs elsewhere: with a worker that suits it better, or in another lane."""

from msgspec.structs import replace

from segue_fleet.ownership import rules
from segue_fleet.ownership.effects import Effect, Enqueue, ListWorkers, PassOn, Remove, WriteClaim
from segue_fleet.ownership.events import Event, Failed, Listed, Queued, Refile, Serve, Written
from segue_fleet.ownership.settling import LEAVE_FOR_OTHERS_S, ack, end, nak
from segue_fleet.ownership.state import Phase, Result, State, done, go, read
from segue_schemas.records import Ending, Versioned
from segue_schemas.subjects import lane_for


def passed(state: State, _: Event, now: float) -> Result:
    """Rule 3: it is not acknowledged. If the other worker never runs it, it comes again."""
    return done(state)


def give_back(state: State, _: Event, now: float) -> Result:
    return done(state, *nak(state))


def leave_for_others(state: State, _: Event, now: float) -> Result:
    return done(state, *nak(state, LEAVE_FOR_OTHERS_S))


def seek(state: State, sought: str, *first: Effect) -> Result:
    return go(replace(state, sought=sought), Phase.MEASURING, *first, ListWorkers())


def measured(state: State, event: Listed, now: float) -> Result:
    goal, claim = state.aim(Serve), state.claim
    needs_room = state.sought == "context"
    if better := rules.better_workers(event.workers, goal.worker, goal.work, claim, needs_room=needs_room):
        # With a claim, rule 5 has nothing against any number of deliveries.
        claiming = () if state.versioned.revision else (WriteClaim(claim, 0),)
        return go(state, Phase.PASSING, *claiming, PassOn(better))
    return alone(state, event, now)


def alone(state: State, event: Event, now: float) -> Result:
    worker, claim = state.aim(Serve).worker, state.claim
    if rules.has_begun(claim) and not rules.may_continue(worker, claim):
        wait_s = rules.SAME_TOKENIZER_S * worker.resumes_across_revisions
        lack = "no worker serves the model revision that began the answer"
    elif state.overflow is None:
        return read(replace(state, stays=state.stays | {state.sought}))
    elif not claim.output.tokens:
        return end(state, Ending.of(state.overflow), now)
    else:
        wait_s, lack = rules.LONGER_CONTEXT_S, "no worker has a context that holds the answer so far"
    if wait_s and now - max(claim.spoke_at, claim.ended_at) < wait_s:
        return leave_for_others(state, event, now)
    return end(state, rules.not_resumable(lack), now)


def claim_stored(state: State, event: Written, now: float) -> Result:
    return replace(state, stored=event.stored), ()


def refile_waiting(state: State, goal: Refile, now: float) -> Result:
    known, revision = state.stored or (None, 0)
    if "lane" in state.stays or rules.decide(goal.work, known, now, state.retention_s) is not rules.Step.START:
        return done(state)
    claim = rules.claim_for(goal.work, known)
    state = replace(state, stored=Versioned(claim, revision), unwritten=claim is not known)
    state = replace(state, message=goal.work.delivery.sequence)
    return refile(state) if claim.state == "queued" else done(state)


def refile(state: State) -> Result:
    """Three writes: the claim, which a hand-off needs; the hand-off; and its sequence into the claim."""
    if state.unwritten:
        return go(state, Phase.REFILING, WriteClaim(*state.versioned))
    work, claim = state.goal.work if isinstance(state.goal, Refile) else state.aim(Serve).work, state.claim
    envelope = work.handed_off(claim.epoch, [], claim.listeners)
    lane = work.delivery.lane if work.envelope.priority is None else lane_for(work.priority)
    return go(state, Phase.REFILING, Enqueue(work.delivery.pool, lane, envelope, work.tenant, work.delivery.default_id))


def refiled(state: State, event: Written, now: float) -> Result:
    state = replace(state, stored=event.stored, unwritten=False)
    if state.claim.message == state.message:
        return refile(state)
    return done(state, *(ack(state) or (Remove(state.message, state.id),)))


def name_message(state: State, event: Queued, now: float) -> Result:
    claim, revision = state.versioned
    return state, (WriteClaim(replace(claim, message=event.sequence), revision),)


def not_refiled(state: State, event: Failed, now: float) -> Result:
    """Unless another was quicker, it runs from where it is. Rule 4 deals with a hand-off that was stored after all."""
    return read(state if event.conflict else replace(state, stays=state.stays | {"lane"}))
