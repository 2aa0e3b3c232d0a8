"""A worker while it owns a request.

A signal only notes what is wanted. `_attend` then does one such thing at a time, so that the owner's writes follow one
another. The last frame goes out only after the claim is finished, and the message is acknowledged only then, or once a
hand-off is stored in its place.
"""

from msgspec.structs import replace

from segue_fleet.ownership import rules
from segue_fleet.ownership.effects import (
    Abort,
    Announce,
    Begin,
    Checkpointed,
    Closed,
    CountEnding,
    Effect,
    Enqueue,
    Listen,
    Mute,
    NoteAttempt,
    NoteMessage,
    ReadClaim,
    Seal,
    Snapshot,
    Warn,
    WriteClaim,
)
from segue_fleet.ownership.events import Event, Found, Offered, Progress, Queued, Sealed, Serve, Stop, Written
from segue_fleet.ownership.settling import ack, keep_pages, nak, retire
from segue_fleet.ownership.state import Phase, Result, State, done, go
from segue_schemas.records import Claim, Ending, Versioned
from segue_schemas.subjects import Lane, lane_for


def begin(state: State, now: float) -> Result:
    claim = state.claim
    why = "revoked" if state.revoked else state.exit or rules.verdict(claim, now)
    start = Begin(claim, rules.prefix_of(state.aim(Serve).work, claim), generate=why is None)
    state = replace(state, exit=why, leaving=state.draining and state.movable and why is None)
    return _attend(state, start, Mute()) if state.revoked else _attend(state, start)


def _attend(state: State, *first: Effect) -> Result:
    if state.exit is not None and state.sealed is None:
        return go(state, Phase.STOPPING, *first, Seal(state.exit))
    if state.lost:
        return _conclude(state, *first)
    if state.stale:
        return go(replace(state, stale=False), Phase.REFRESHING, *first, ReadClaim(state.id, state.stored))
    if state.sealed:
        return go(state, Phase.CLOSING, *first, Snapshot())
    if state.leaving and not state.hand_off:
        return go(state, Phase.HANDING_OFF, *first, Snapshot())
    if state.offer and state.offer.message > state.message:
        return go(state, Phase.ADOPTING, *first, Snapshot())
    if state.checkpoint_due:
        return go(state, Phase.CHECKPOINTING, *first, Snapshot(checkpoint=True))
    return go(state, Phase.RUNNING, *first)


def _noted(state: State, *effects: Effect) -> Result:
    return _attend(state, *effects) if state.phase is Phase.RUNNING else (state, effects)


def stop(state: State, event: Stop, now: float) -> Result:
    """The first reason counts."""
    return (state, ()) if state.exit is not None else _noted(replace(state, exit=event.why), Abort())


def revoked(state: State, _: Event, now: float) -> Result:
    return _noted(replace(state, revoked=True, exit=state.exit or "revoked"), Mute(), Abort())


def revoked_early(state: State, _: Event, now: float) -> Result:
    """Rule 8."""
    return replace(state, revoked=True), ()


def drain(state: State, _: Event, now: float) -> Result:
    """It goes on generating until a successor asks for the request."""
    return _noted(replace(state, leaving=True)) if state.movable and state.exit is None else (state, ())


def changed(state: State, _: Event, now: float) -> Result:
    return _noted(replace(state, stale=True))


def checkpoint_due(state: State, _: Event, now: float) -> Result:
    return _noted(replace(state, checkpoint_due=True))


def offered(state: State, event: Offered, now: float) -> Result:
    later = event.offer.message > state.message and not state.leaving
    return _noted(replace(state, offer=event.offer)) if later else (state, ())


def refresh(state: State, _: Event, now: float) -> Result:
    """Rule 7: after a failure, nothing is written before the claim has been read."""
    return _attend(replace(state, stale=True))


def refreshed(state: State, event: Found, now: float) -> Result:
    found, (mine, revision) = event.stored, state.versioned
    if found and found.revision < revision and rules.is_forerunner(found.claim, mine):
        # Either a deposed leader has answered, and the real one refuses this write. Or a cluster has lost writes.
        mine = replace(mine, listeners=found.claim.listeners, cancelled=mine.cancelled or found.claim.cancelled)
        return go(state, Phase.RESTORING, WriteClaim(mine, found.revision))
    return _go_by(state, found, now)


def restored(state: State, event: Written, now: float) -> Result:
    warning = Warn(f"NATS had lost acknowledged writes of request {state.id}; its claim is restored")
    return _go_by(state, event.stored, now, warning)


def lose(state: State, _: Event, now: float) -> Result:
    """A later release has rewritten the claim. Its workers take the request when they are delivered its message."""
    return _go_by(state, None, now)


def _go_by(state: State, found: Versioned | None, now: float, *first: Effect) -> Result:
    state = replace(state, stored=found or state.stored)
    if found is None or not rules.still_owns(found.claim, state.aim(Serve).worker.id, state.epoch):
        return _attend(replace(state, lost=True, revoked=True, exit=state.exit or "revoked"), *first, Mute(), Abort())
    if state.exit is None and (ending := rules.verdict(found.claim, now)):
        state, first = replace(state, exit=ending), (*first, Abort())
    return _carry_on(state, *first)


def _carry_on(state: State, *first: Effect) -> Result:
    """From a claim that is known to be this owner's."""
    claim, offer = state.claim, state.offer
    if offer and offer.message == claim.message != state.message:
        first = (*first, *ack(state), NoteMessage())
        state = replace(state, message=offer.message, ack=offer.ack, offer=None)
    return _attend(state, *first, Listen(claim.listeners))


def checkpoint(state: State, event: Progress, now: float) -> Result:
    return _write(state, replace(_cleared(_with_progress(state, event), event), position=event.position))


def checkpointed(state: State, event: Written, now: float) -> Result:
    return _carry_on(replace(state, stored=event.stored, checkpoint_due=False), Checkpointed(event.stored.claim))


def adopt(state: State, event: Progress, now: float) -> Result:
    """Rule 4: whoever stored a later hand-off may have acknowledged the present message."""
    message = state.offer.message if state.offer else state.message
    return _write(state, replace(_with_progress(state, event), message=message))


def adopted(state: State, event: Written, now: float) -> Result:
    return _carry_on(replace(state, stored=event.stored))


def hand_off(state: State, event: Progress, now: float) -> Result:
    return state, (_enqueue(state, "resume", event.output.tokens[:]),)


def handed_off(state: State, event: Queued, now: float) -> Result:
    return _attend(replace(state, hand_off=event.sequence, ack=""), *ack(state))


def not_handed_off(state: State, _: Event, now: float) -> Result:
    return _attend(replace(state, leaving=False))


def sealed(state: State, event: Sealed, now: float) -> Result:
    return _attend(replace(state, sealed=event))


def close(state: State, event: Progress, now: float) -> Result:
    seal, why, state = state.sealed or Sealed(None), state.exit or "revoked", replace(state, closed_at=now)
    claim = replace(
        _with_progress(state, event), message=max(state.claim.message, state.hand_off), transfer=seal.transfer
    )
    if seal.ending:
        return _write(state, rules.finished(claim, seal.ending, now))
    if isinstance(why, Ending):
        return _write(state, rules.finished(claim, why, now))
    return _write(state, rules.released(_cleared(claim, event), why, now))


def closed(state: State, event: Written, now: float) -> Result:
    return _conclude(replace(state, stored=event.stored))


def _conclude(state: State, *first: Effect) -> Result:
    """Also after a write that seemed to fail: it may have been stored, with only its answer lost."""
    claim = state.claim
    if claim.state == "running" or (claim.owner, claim.epoch) != (state.aim(Serve).worker.id, state.epoch):
        return done(state, *first, Closed(None))
    noted = () if state.lost and claim.ended_at != state.closed_at else (NoteAttempt(claim),)
    if claim.ending is None:
        return _pass_on(state, *first, Closed(claim), *noted)
    told = () if claim.announced else (Announce(claim), CountEnding(claim.ending), *noted)
    if state.hand_off:
        return retire(replace(state, ack=""), *first, Closed(claim), *told, *ack(state))
    return done(state, *first, Closed(claim), *told, *ack(state), *keep_pages(claim))


def _pass_on(state: State, *first: Effect) -> Result:
    claim, work = state.claim, state.aim(Serve).work
    if state.hand_off:
        return done(state, *first, *keep_pages(claim))
    lane = lane_for(work.priority) if claim.cause == "preempted" else "resume"
    if claim.cause in ("revoked", "crash") or (claim.cause == "preempted" and lane == work.delivery.lane):
        return done(state, *first, *nak(state), *keep_pages(claim))  # That puts it back at the head of its lane.
    return go(state, Phase.REQUEUEING, *first, _enqueue(state, lane, claim.output.tokens))


def requeued(state: State, event: Queued, now: float) -> Result:
    claim, revision = state.versioned
    # It may wait long now, and this lets a cancel take it out of the queue. A taker may be quicker.
    naming = () if claim.cause == "prefilled" else (WriteClaim(replace(claim, message=event.sequence), revision),)
    return done(state, *ack(state), *naming, *keep_pages(claim))


def not_requeued(state: State, _: Event, now: float) -> Result:
    """A NAK is what is left if the store is full."""
    return done(state, *nak(state), *keep_pages(state.claim))


def _enqueue(state: State, lane: Lane, prefix: list[int]) -> Enqueue:
    work = state.aim(Serve).work
    envelope = work.handed_off(state.epoch, prefix, state.claim.listeners)
    return Enqueue(work.delivery.pool, lane, envelope, work.delivery.tenant)


def _with_progress(state: State, event: Progress) -> Claim:
    claim = state.claim
    return replace(
        claim,
        output=event.output,
        sent=event.sent,
        spoke_at=event.spoke_at or claim.spoke_at,
        listeners=event.listeners,
        cached_tokens=event.cached_tokens or claim.cached_tokens,
        first_token_at=event.first_token_at,
    )


def _cleared(claim: Claim, event: Progress) -> Claim:
    return replace(claim, crashes=0, silences=()) if event.progressed else claim


def _write(state: State, claim: Claim) -> Result:
    return state, (WriteClaim(claim, state.versioned.revision),)
