"""What anyone may do to a request without owning it: attach to it, cancel it, tend it while it waits, rescue it."""

from msgspec.structs import replace

from segue_fleet.ownership import rules
from segue_fleet.ownership.effects import Enqueue, FindMessage, Poke, Remove, SendError, WriteClaim
from segue_fleet.ownership.events import Attach, Cancel, Event, Goal, Peeked, Promote, Queued, Rescue, Tend
from segue_fleet.ownership.settling import end, free_cache, join, let_go, mark, settle
from segue_fleet.ownership.state import Outcome, Phase, Result, State, done, go, read
from segue_fleet.work import Work
from segue_schemas.errors import RequestError
from segue_schemas.records import Claim, Ending, Versioned

GONE = RequestError("unavailable", "the request is no longer in the queue, and never ran: send it again")


def begin(state: State, goal: Goal, now: float) -> Result:
    return read(replace(state, goal=goal))


def begin_rescue(state: State, goal: Rescue, now: float) -> Result:
    return rescue(replace(state, goal=goal, stored=goal.stored), goal, now)


def give_up(state: State, _: Event, now: float) -> Result:
    return done(state)


def attach(state: State, goal: Attach, now: float) -> Result:
    claim = _claim(state)
    if claim is None:
        if goal.search and not state.looked_twice:
            return go(state, Phase.FINDING, FindMessage(state.id))
        return done(replace(state, outcome=Outcome.UNKNOWN))
    if claim.state == "queued" and not state.looked_twice:
        return go(state, Phase.FINDING, FindMessage(state.id, claim.message))
    if goal.digest and goal.digest != claim.digest:
        return done(replace(state, outcome=Outcome.DIFFERENT))
    return join(state, goal.listener, now) if goal.listener else done(state)


def cancel(state: State, _: Cancel, now: float) -> Result:
    claim = _claim(state)
    if claim is None:
        if not state.looked_twice:
            return go(state, Phase.FINDING, FindMessage(state.id))
        blank = state.claim if state.stored else rules.empty_claim(state.id)
        return settle(state, replace(blank, cancelled=True))
    if claim.state == "finished":
        return done(state)
    if claim.state != "running":
        return settle(state, rules.finished(replace(claim, cancelled=True), Ending("cancelled"), now))
    return go(state, Phase.POKING, Poke(claim)) if claim.cancelled else mark(state, replace(claim, cancelled=True))


def tend(state: State, goal: Tend, now: float) -> Result:
    claim = _claim(state)
    if claim is None:
        if state.looked_twice or (goal.care == "check" and state.stored is None):
            return done(state)
        if goal.work:
            return _from_message(state, goal.work, now)
        return go(state, Phase.FINDING, FindMessage(state.id))
    if claim.state in ("queued", "released") and (ending := rules.verdict(claim, now)):
        return end(state, ending, now)
    if claim.state == "finished":  # Written as it is, so that its ending does not go out again.
        return done(state, *((WriteClaim(*state.versioned),) if goal.care == "renew" else ()))
    if claim.state != "running" and (goal.care == "renew" or state.unwritten):
        return settle(state, claim)
    return done(state)


def rescue(state: State, goal: Rescue, now: float) -> Result:
    revoked = goal.stored.claim if goal.stored else None
    if not (goal.journal and revoked and state.stored and rules.runs_on(state.claim, goal.suspect, revoked.epoch)):
        return let_go(state)
    if whole := rules.recovered(state.claim, goal.journal):
        claim = rules.released(whole, goal.cause, now)
    else:
        gone = rules.not_resumable("the journal of the request's last worker is gone")
        claim = rules.finished(state.claim, gone, now)
    return settle(state, claim, *free_cache(state.claim))  # The owner may have died while it was fetching the cache.


def promote(state: State, goal: Promote, now: float) -> Result:
    claim = _claim(state)
    if claim and (claim.state, claim.epoch) == ("released", goal.epoch) and claim.failures < rules.PROBATION_CRASHES:
        return go(state, Phase.FINDING, FindMessage(state.id, claim.message))
    return done(state)


def promoted(state: State, _: Queued, now: float) -> Result:
    return done(state, Remove(state.claim.message, state.id))


def pursue(state: State, now: float) -> Result:
    """Goes on with the goal, from the claim as it has just been read."""
    match state.goal:
        case Attach() as goal:
            return attach(state, goal, now)
        case Cancel() as goal:
            return cancel(state, goal, now)
        case Tend() as goal:
            return tend(state, goal, now)
        case Rescue() as goal:
            return rescue(state, goal, now)
        case Promote() as goal:
            return promote(state, goal, now)
    raise ValueError(f"no transition for {type(state.goal).__name__}")


def peeked(state: State, event: Peeked, now: float) -> Result:
    claim, work = _claim(state), event.work
    if claim is None:
        if work:
            return _from_message(state, work, now)
        return read(replace(state, looked_twice=True))  # It may have passed from the queue to a claim just now.
    if isinstance(state.goal, Promote):
        if work is None or work.delivery.lane == "resume":
            return done(state)
        envelope = work.handed_off(claim.epoch, claim.output.tokens, claim.listeners)
        return go(state, Phase.PROMOTING, Enqueue(work.delivery.pool, "resume", envelope, work.delivery.tenant))
    if event.present:
        return pursue(replace(state, looked_twice=True), now)
    # The write shows that no worker has taken it meanwhile, and leaves the id free for another try.
    blank = WriteClaim(rules.blank(claim), state.versioned.revision)
    return go(state, Phase.WITHDRAWING, blank)


def not_peeked(state: State, _: Event, now: float) -> Result:
    """A cancel is recorded all the same, and applies when the message is met."""
    return read(replace(state, looked_twice=isinstance(state.goal, Cancel)))


def withdrawn(state: State, _: Event, now: float) -> Result:
    return done(replace(state, outcome=Outcome.GONE), SendError(state.id, state.claim.listeners, GONE))


def _from_message(state: State, work: Work, now: float) -> Result:
    state = replace(state, looked_twice=True)
    if not rules.may_begin(work, now, state.retention_s):
        return read(state)  # Only a worker may decide what becomes of a request whose claim has expired.
    known, revision = state.stored or (None, 0)
    return pursue(replace(state, stored=Versioned(rules.claim_for(work, known), revision), unwritten=True), now)


def _claim(state: State) -> Claim | None:
    """None also while only a cancel for the id has arrived."""
    return state.stored.claim if state.stored and state.stored.claim.digest else None
