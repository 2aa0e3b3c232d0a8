"""Transitions that several goals share: writing a claim that has no owner, and adding a listener to any claim."""

from msgspec.structs import replace

from segue_fleet.ownership import rules
from segue_fleet.ownership.effects import (
    Ack,
    Announce,
    CountCancel,
    CountEnding,
    Effect,
    Evict,
    FreeCache,
    KeepPages,
    Nak,
    NoteAttempt,
    Poke,
    Remove,
    SendFrames,
    SendJournal,
    WriteClaim,
)
from segue_fleet.ownership.events import Answered, Cancel, Event, Failed, Rescue, Unreadable, Written
from segue_fleet.ownership.state import Outcome, Phase, Result, State, done, go, read
from segue_schemas.records import Claim, Ending, Listener

LEAVE_FOR_OTHERS_S = 0.5


def read_again(state: State, _: Event, now: float) -> Result:
    return read(replace(state, looked_twice=False))


def leave_alone(state: State, _: Unreadable, now: float) -> Result:
    """A claim from a later release is for that release's processes."""
    return done(replace(state, outcome=Outcome.UNREADABLE), *nak(state, LEAVE_FOR_OTHERS_S))


def ack(state: State) -> tuple[Effect, ...]:
    return (Ack(state.ack),) if state.ack else ()


def nak(state: State, delay_s: float = 0.0) -> tuple[Effect, ...]:
    return (Nak(state.ack, delay_s),) if state.ack else ()


def keep_pages(claim: Claim) -> tuple[Effect, ...]:
    return (KeepPages(claim),) if claim.pages else ()


def free_cache(claim: Claim) -> tuple[Effect, ...]:
    return (FreeCache(claim.id, claim.transfer),) if claim.transfer else ()


def let_go(state: State, *then: Effect) -> Result:
    """Rule 3: for when the claim is finished, or names another message than the one in hand."""
    goal = state.goal
    if isinstance(goal, Rescue) and goal.hold and goal.hold.ack:
        kept = rules.kept_by_another(state.stored.claim if state.stored else None, goal.hold.message, goal.suspect)
        return done(state, *(() if kept else (Nak(goal.hold.ack),)), *then)
    return done(state, *ack(state), *then)


def settle(state: State, claim: Claim, *first: Effect) -> Result:
    write = WriteClaim(claim, state.stored.revision if state.stored else 0)
    return go(replace(state, in_doubt=write if claim.ending else None), Phase.SETTLING, *first, write)


def not_settled(state: State, event: Failed, now: float) -> Result:
    """An ending is written until the answer is certain. If it was stored unnoticed, nobody would send it out."""
    return (state, (state.in_doubt,)) if state.in_doubt and not event.conflict else read_again(state, event, now)


def is_own_ending(state: State, found: Claim) -> bool:
    if state.in_doubt is None or not found.ending or found.announced:
        return False
    mine = state.in_doubt.claim
    return (found.ending, found.ended_at, found.listeners) == (mine.ending, mine.ended_at, mine.listeners)


def end(state: State, ending: Ending, now: float) -> Result:
    return settle(state, rules.finished(state.claim, ending, now))


def settled(state: State, event: Written, now: float) -> Result:
    claim, counted = event.stored.claim, _count_cancel(state)
    ran = bool(state.stored and state.claim.state == "running")
    counted += (NoteAttempt(claim, ran),) if ran or claim.ending else ()
    state = replace(state, stored=event.stored)
    if claim.ending is None:
        return let_go(state, *counted, *keep_pages(claim))
    return retire(state, *counted, Announce(claim), CountEnding(claim.ending), *free_cache(claim))


def retire(state: State, *first: Effect) -> Result:
    """Tidies up after an ending. If it is given up, whoever takes the message repeats the ending."""
    claim, revision = state.versioned
    return go(state, Phase.RETIRING, *first, WriteClaim(replace(claim, announced=True), revision))


def retired(state: State, event: Written | Failed, now: float) -> Result:
    if isinstance(event, Failed) and not event.conflict:  # The ending may not have got through either.
        return retire(state, Announce(state.claim))
    message = state.hand_off or state.claim.message
    anothers = message and not (state.ack and message == state.message)
    return let_go(state, *((Remove(message, state.id),) if anothers else ()), *keep_pages(state.claim))


def join(state: State, listener: Listener, now: float) -> Result:
    """Sends the listener its frames from `owed_from` on, now and as they come."""
    claim, revision = state.versioned
    start = listener.owed_from or 0
    listener = replace(listener, owed_from=start, asked_at=revision)
    if claim.state == "finished":
        return done(state, SendFrames(claim, listener), *ack(state))
    if claim.state == "running":
        if not listener.stream and _already_listening(claim, listener):
            return let_go(state)
        return mark(replace(state, joining=listener), rules.with_listener(claim, listener))
    if ending := rules.verdict(claim, now):
        return settle(state, rules.finished(rules.with_listener(claim, listener), ending, now))
    if not claim.output.tokens and _already_listening(claim, listener):
        return let_go(state)
    if not listener.stream:
        return settle(state, rules.with_listener(claim, listener))
    # Frames first: once the claim names the listener, a new owner may send it what comes after them.
    caught_up = replace(listener, owed_from=max(start, len(claim.output.tokens)))
    return settle(state, rules.with_listener(claim, caught_up), SendFrames(claim, listener))


def mark(state: State, claim: Claim) -> Result:
    return go(state, Phase.MARKING, WriteClaim(claim, state.versioned.revision))


def marked(state: State, event: Written, now: float) -> Result:
    return go(replace(state, stored=event.stored), Phase.POKING, *_count_cancel(state), Poke(event.stored.claim))


def poked(state: State, event: Answered, now: float) -> Result:
    """An owner that does not answer is done without."""
    if event.held:
        return let_go(state)
    if state.joining:
        return let_go(state, *((SendJournal(state.claim, state.joining),) if state.joining.stream else ()))
    return read(state, Evict(state.versioned, "revoked"))


def _count_cancel(state: State) -> tuple[Effect, ...]:
    before = state.stored.claim if state.stored else None
    if not isinstance(state.goal, Cancel) or (before and before.cancelled):
        return ()
    return (CountCancel(before.state if before and before.digest else "unknown"),)


def _already_listening(claim: Claim, listener: Listener) -> bool:
    wanted = listener.subject, listener.stream, listener.owed_from
    return any((each.subject, each.stream, each.owed_from or 0) == wanted for each in claim.listeners)
