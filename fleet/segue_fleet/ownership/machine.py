"""Every legal transition. An event with no row is a bug, unless it is a signal."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from segue_fleet.ownership import acquiring, owning, refusing, settling, steering, yielding
from segue_fleet.ownership import events as e
from segue_fleet.ownership.state import Phase, Result, State

Transition = Callable[[State, Any, float], Result]


def _found(state: State, event: e.Found, now: float) -> Result:
    if event.stored and settling.is_own_ending(state, event.stored.claim):
        return settling.settled(state, e.Written(event.stored), now)
    state = replace(state, stored=event.stored, unwritten=False)
    match state.goal:
        case e.Serve() as goal:
            return acquiring.judge(state, goal, now)
        case e.Refile() as goal:
            return yielding.refile_waiting(state, goal, now)
        case e.Defer() as goal:
            return refusing.turn_away(state, goal, now)
    return steering.pursue(state, now)


_ELSEWHERE: dict[type[e.Event], Transition] = {e.Passed: yielding.passed, e.Crowded: yielding.give_back}

_UNOWNED: dict[Phase, dict[type[e.Event], Transition]] = {
    Phase.NEW: {
        e.Serve: acquiring.serve,
        e.Refuse: refusing.refuse,
        e.Defer: refusing.defer,
        e.Attach: steering.begin,
        e.Cancel: steering.begin,
        e.Tend: steering.begin,
        e.Promote: steering.begin,
        e.Refile: steering.begin,
        e.Rescue: steering.begin_rescue,
    },
    Phase.READING: {e.Found: _found},
    Phase.FINDING: {e.Peeked: steering.peeked, e.Failed: steering.not_peeked},
    Phase.SETTLING: {e.Written: settling.settled, e.Failed: settling.not_settled},
    Phase.RETIRING: {e.Written: settling.retired, e.Failed: settling.retired},
    Phase.MARKING: {e.Written: settling.marked},
    Phase.POKING: {e.Answered: settling.poked},
    Phase.WITHDRAWING: {e.Written: steering.withdrawn},
    Phase.REFUSING: {e.Written: refusing.refused, e.Failed: refusing.refused},
    Phase.PROMOTING: {e.Queued: steering.promoted, e.Failed: steering.give_up},
    Phase.DEFERRING: {e.Listed: refusing.listed},
    Phase.DECLINING: {e.Answered: acquiring.declined},
    Phase.MEASURING: {e.Listed: yielding.measured},
    Phase.SCREENING: {e.Screened: acquiring.screened},
    Phase.PASSING: {
        e.Alone: yielding.alone,
        e.Written: yielding.claim_stored,
        e.Passed: yielding.passed,
        e.Crowded: yielding.leave_for_others,
    },
    Phase.REFILING: {e.Written: yielding.refiled, e.Queued: yielding.name_message, e.Failed: yielding.not_refiled},
    Phase.WARMING: {e.Warm: acquiring.warmed, e.Rejected: acquiring.not_warmed, e.Found: _found, **_ELSEWHERE},
    Phase.TAKING_OVER: {e.Answered: acquiring.asked_to_release},
    Phase.OFFERING: {e.Answered: acquiring.offered},
    Phase.PREPARING: {e.Ready: acquiring.ready, e.Rejected: acquiring.rejected, **_ELSEWHERE},
    Phase.CLAIMING: {e.Written: acquiring.claimed, e.Failed: acquiring.not_claimed},
}
_WHILE_UNOWNED: dict[type[e.Event], Transition] = {
    e.Failed: settling.read_again,
    e.Unreadable: settling.leave_alone,
    e.Drain: acquiring.drain,
    e.Stop: acquiring.drain,
    e.Revoked: owning.revoked_early,
    e.ClaimChanged: owning.changed,
}

_OWNED: dict[Phase, dict[type[e.Event], Transition]] = {
    Phase.RUNNING: {},
    Phase.REFRESHING: {e.Found: owning.refreshed, e.Unreadable: owning.lose},
    Phase.RESTORING: {e.Written: owning.restored},
    Phase.CHECKPOINTING: {e.Progress: owning.checkpoint, e.Written: owning.checkpointed},
    Phase.ADOPTING: {e.Progress: owning.adopt, e.Written: owning.adopted},
    Phase.HANDING_OFF: {e.Progress: owning.hand_off, e.Queued: owning.handed_off, e.Failed: owning.not_handed_off},
    Phase.STOPPING: {e.Sealed: owning.sealed},
    Phase.CLOSING: {e.Progress: owning.close, e.Written: owning.closed},
    Phase.REQUEUEING: {e.Queued: owning.requeued, e.Failed: owning.not_requeued},
}
_WHILE_OWNED: dict[type[e.Event], Transition] = {
    e.Failed: owning.refresh,
    e.Drain: owning.drain,
    e.Stop: owning.stop,
    e.Revoked: owning.revoked,
    e.ClaimChanged: owning.changed,
    e.CheckpointDue: owning.checkpoint_due,
    e.Offered: owning.offered,
}

TRANSITIONS = {
    **{phase: _WHILE_UNOWNED | rows for phase, rows in _UNOWNED.items()},
    **{phase: _WHILE_OWNED | rows for phase, rows in _OWNED.items()},
    Phase.DONE: {},
}


def step(state: State, event: e.Event, now: float) -> Result:
    """`now` is the time of day, as it is compared with times that other processes have stored."""
    if transition := TRANSITIONS[state.phase].get(type(event)):
        return transition(state, event, now)
    if state.phase is Phase.DONE or isinstance(event, e.Signal):
        return state, ()
    raise ValueError(f"no transition for {type(event).__name__} in the phase {state.phase.name}")
