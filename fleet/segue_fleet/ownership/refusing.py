"""Messages that this process cannot serve. None leaves the queue before its sender can learn why."""

from msgspec.structs import replace

from segue_fleet.ownership.effects import CountEnding, Effect, ListWorkers, Remove, SendError, Warn, WriteClaim
from segue_fleet.ownership.events import Defer, Failed, Listed, Refuse, Written
from segue_fleet.ownership.settling import LEAVE_FOR_OTHERS_S, ack, end, nak
from segue_fleet.ownership.state import Phase, Result, State, done, go, read
from segue_schemas.errors import RequestError
from segue_schemas.records import FORMAT, Claim, Ending
from segue_schemas.subjects import ROLE_LANES, subject_token

NEWER_FORMAT_S = 600.0
"""How long a message from a later release waits for a worker of that release."""
_TOO_NEW = RequestError("unavailable", "the request comes from a later release than any worker runs: send it again")


def refuse(state: State, goal: Refuse, now: float) -> Result:
    """With no reply subject, the error is kept for an attach, unless the id is in use."""
    state = _aimed(state, goal)
    if goal.address.listeners or not goal.address.id:
        return _discard(state, goal, SendError(state.id, goal.address.listeners, goal.error))
    write = WriteClaim(
        Claim(v=FORMAT, id=state.id, state="finished", digest="invalid", ending=Ending.of(goal.error)), 0
    )
    return go(replace(state, in_doubt=write), Phase.REFUSING, write)


def refused(state: State, event: Written | Failed, now: float) -> Result:
    if isinstance(event, Failed) and not event.conflict and state.in_doubt:
        return state, (state.in_doubt,)
    return _discard(state, state.aim(Refuse))


def defer(state: State, goal: Defer, now: float) -> Result:
    if now - goal.delivery.stored_at < NEWER_FORMAT_S:
        return done(state, *nak(state, LEAVE_FOR_OTHERS_S))
    return go(_aimed(state, goal), Phase.DEFERRING, ListWorkers())


def listed(state: State, event: Listed, now: float) -> Result:
    delivery = state.aim(Defer).delivery
    takers = (each for each in event.workers if delivery.lane in ROLE_LANES[each.role])
    if any(subject_token(each.pool) == delivery.pool and str(each.reads) == delivery.format for each in takers):
        return done(state, *nak(state, LEAVE_FOR_OTHERS_S))
    return read(state)


def turn_away(state: State, goal: Defer, now: float) -> Result:
    claim = state.stored.claim if state.stored and state.stored.claim.digest else None
    if claim is None or claim.state == "finished":
        return refuse(state, Refuse(goal.delivery, goal.address, _TOO_NEW), now)
    if claim.state == "running":
        return done(state, *nak(state, LEAVE_FOR_OTHERS_S))
    return end(state, Ending.of(_TOO_NEW), now)


def _aimed(state: State, goal: Refuse | Defer) -> State:
    return replace(state, id=goal.address.id or goal.delivery.default_id, goal=goal, message=goal.delivery.sequence)


def _discard(state: State, goal: Refuse, *first: Effect) -> Result:
    warning = Warn(f"refused queue message {state.message}: {str(goal.error)!r}")
    gone = ack(state) or (Remove(state.message, state.id),)
    return done(state, warning, *first, CountEnding(Ending.of(goal.error)), *gone)
