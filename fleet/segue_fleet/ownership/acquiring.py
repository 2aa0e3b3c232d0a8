"""A worker with a queue message, until it owns the request or has dealt with the message.

After any failure it starts again from a fresh read of the claim.
"""

from msgspec.structs import replace

from segue_fleet.ownership import owning, rules, yielding
from segue_fleet.ownership.effects import (
    Announce,
    Ask,
    Evict,
    Interrupt,
    Pause,
    Prepare,
    Screen,
    SendError,
    Unregister,
    WarmUp,
    WriteClaim,
)
from segue_fleet.ownership.events import Answered, Drain, Failed, Ready, Rejected, Screened, Serve, Stop, Warm, Written
from segue_fleet.ownership.rules import Step
from segue_fleet.ownership.settling import LEAVE_FOR_OTHERS_S, ack, end, free_cache, join, let_go, nak, settle
from segue_fleet.ownership.state import Phase, Result, State, done, go, read
from segue_schemas.calls import Offer, Release
from segue_schemas.errors import ContextOverflow, RequestError
from segue_schemas.records import Ending, Versioned

_WARM_UP_ROUNDS = 3
_LOOK_AGAIN_S = 0.25
_NOT_HANDED_OFF = RequestError("not_resumable", "no worker has handed off a request with this id")


def serve(state: State, goal: Serve, now: float) -> Result:
    state = replace(state, id=goal.work.id, goal=goal)
    unclaimed = goal.work.envelope.fresh and goal.work.delivery.count == 1
    return judge(state, goal, now) if unclaimed else read(state)


def judge(state: State, goal: Serve, now: float) -> Result:
    known, revision = state.stored or (None, 0)
    claim = rules.claim_for(goal.work, known)
    state = replace(state, overflow=None, stored=Versioned(claim, revision), unwritten=claim is not known)
    if state.epoch and rules.runs_on(state.claim, goal.worker.id, state.epoch):
        return owning.begin(state, now)  # The last write was stored, though its answer said otherwise or never came.
    if state.draining:
        return done(state, *nak(state))
    step = rules.decide(goal.work, known, now, state.retention_s)
    if step is Step.START:
        return _start(state, goal, now)
    registered, state = state.epoch, replace(state, epoch=0, revoked=False, exit=None)
    contested = step in (Step.TAKE_OVER, Step.ASK_OWNER)
    state, effects = _contest(state, goal, step) if contested else _dispose(state, goal, step, now)
    return state, (Unregister(), *effects) if registered else effects


def drain(state: State, event: Drain | Stop, now: float) -> Result:
    """The message goes back, unless a write of the claim may have made this worker the owner."""
    if not state.epoch:
        return done(state, Interrupt(), *nak(state))
    return replace(state, draining=True, exit="drain" if isinstance(event, Stop) else state.exit), ()


def _dispose(state: State, goal: Serve, step: Step, now: float) -> Result:
    claim, senders = state.claim, goal.work.envelope.listeners
    if step is Step.ABANDON:
        return end(state, rules.not_resumable("the request's saved state has expired"), now)
    if step is Step.END and (ending := rules.verdict(claim, now)):
        return end(state, ending, now)
    if step is Step.DISOWN:  # Rule 3: another worker may have the message too, and must not stake the request on it.
        blank = replace(rules.blank(claim), disowned=max(claim.disowned, state.message))
        return settle(state, blank, SendError(state.id, senders, _NOT_HANDED_OFF))
    if step is Step.CONFLICT:
        taken = RequestError("id_conflict", f"a different request has the id {state.id!r}")
        return done(state, SendError(state.id, senders, taken), *ack(state))
    if step is Step.JOIN and senders:
        present = {(each.subject, each.stream) for each in claim.listeners if claim.state != "finished"}
        if (senders[0].subject, senders[0].stream) not in present:
            return join(state, senders[0], now)
    if step is Step.REPEAT_ENDING:
        if goal.passed_by:  # Most likely the pass came late, and its sender has served the request.
            return done(state, *nak(state))
        if not state.looked_twice:  # Whoever finished it may be about to note that the ending is out.
            return read(replace(state, looked_twice=True), Pause(_LOOK_AGAIN_S))
        return done(state, Announce(claim), *ack(state))
    return let_go(state)


def _start(state: State, goal: Serve, now: float) -> Result:
    claim = state.claim
    if goal.work.misfiled and claim.state == "queued" and "lane" not in state.stays:
        return yielding.refile(state)
    if state.screened and state.screened[0] == claim.epoch:
        claim = replace(claim, silences=state.screened[1])
        state = replace(state, stored=Versioned(claim, state.versioned.revision))
        if claim.failures >= rules.MAX_CRASHES:
            return end(state, rules.TOO_MANY_CRASHES, now)
    if _is_foreign(state, goal):
        return yielding.seek(state, "revision")
    if claim.failures >= rules.PROBATION_CRASHES and not (state.screened and state.screened[0] == claim.epoch):
        return go(state, Phase.SCREENING, Screen(claim))
    return go(state, Phase.PREPARING, Prepare(claim))


def _is_foreign(state: State, goal: Serve) -> bool:
    claim, worker = state.claim, goal.worker
    tolerated = "revision" in state.stays and rules.may_continue(worker, claim)
    return rules.has_begun(claim) and not (tolerated or rules.same_revision(worker, claim))


def screened(state: State, event: Screened, now: float) -> Result:
    return read(replace(state, screened=(state.claim.epoch, event.silences)))


def rejected(state: State, event: Rejected, now: float) -> Result:
    if isinstance(event.error, ContextOverflow):
        return yielding.seek(replace(state, overflow=event.error), "context")
    return end(state, Ending.of(event.error), now)


def ready(state: State, event: Ready, now: float) -> Result:
    goal, (claim, revision) = state.aim(Serve), state.versioned
    worker = goal.worker
    if event.cramped and claim.context_length > worker.context_length and not ("context" in state.stays or state.epoch):
        return yielding.seek(state, "context", Unregister())
    same = rules.same_revision(worker, claim)
    running = replace(
        goal.work.traced(rules.with_attempt_filed(claim), event.trace),
        state="running",
        owner=worker.id,
        epoch=claim.epoch + 1,
        slot=event.slot,
        position=event.position,
        message=state.message,
        model_revision=worker.model_revision,
        output_revision=worker.output_revision,
        tokenizer_revision=worker.tokenizer_revision,
        revision_changed=claim.revision_changed or bool(claim.output.tokens and not same),
        transfer=claim.transfer if same else None,
        sampling_defaults=event.sampling_defaults,
        context_length=max(claim.context_length, worker.context_length),
        passed_by=claim.passed_by if claim.epoch else goal.passed_by,
        started_at=now,
        prompt=event.prompt,
        migrations=claim.migrations + (claim.cause not in (None, "prefilled")),
        prompt_tokens=claim.prompt_tokens if claim.output.tokens else event.prompt_tokens,
    )
    write, revoked = WriteClaim(running, revision), state.revoked and state.epoch == running.epoch
    state = replace(state, epoch=running.epoch, revoked=revoked, movable=event.movable, in_doubt=write)
    return go(state, Phase.CLAIMING, *(() if same else free_cache(claim)), write)


def claimed(state: State, event: Written, now: float) -> Result:
    return owning.begin(replace(state, stored=event.stored, in_doubt=None), now)


def not_claimed(state: State, event: Failed, now: float) -> Result:
    """Until the answer is certain: a write that was given up on could still make this worker the owner."""
    return (state, (state.in_doubt,)) if state.in_doubt and not event.conflict else read(state)


def _contest(state: State, goal: Serve, step: Step) -> Result:
    claim = state.claim
    if state.absent and state.absent[:2] == (claim.owner, claim.epoch):
        return read(state, Evict(state.versioned, state.absent[2]))
    if step is Step.ASK_OWNER or claim.owner == goal.worker.id:
        return offer(state)
    if not rules.may_continue(goal.worker, claim):
        return _decline(state)
    if _is_foreign(state, goal):
        return yielding.seek(state, "revision")
    hand_off = goal.work.envelope.hand_off
    prefix = max(claim.output.tokens, hand_off.prefix if hand_off else [], key=len)
    return go(replace(state, rounds_left=_WARM_UP_ROUNDS), Phase.WARMING, WarmUp(claim, prefix))


def _decline(state: State) -> Result:
    claim = state.claim
    return go(state, Phase.DECLINING, Ask(claim.owner, Offer(claim.id, claim.epoch, 0, "")))


def not_warmed(state: State, event: Rejected, now: float) -> Result:
    return _decline(state) if isinstance(event.error, ContextOverflow) else offer(state)


def offer(state: State) -> Result:
    """An owner that is not leaving keeps the message, which it may have to adopt."""
    claim = state.claim
    return go(state, Phase.OFFERING, Ask(claim.owner, Offer(claim.id, claim.epoch, state.message, state.ack)))


def warmed(state: State, event: Warm, now: float) -> Result:
    claim, state = state.claim, replace(state, warm=event.prefix, rounds_left=state.rounds_left - 1)
    release = Release(claim.id, claim.epoch, len(event.prefix) if state.rounds_left else None)
    return go(state, Phase.TAKING_OVER, Ask(claim.owner, release))


def asked_to_release(state: State, event: Answered, now: float) -> Result:
    if not event.held:
        return _note_absence(state, event)
    if event.tokens and state.rounds_left:
        return go(state, Phase.WARMING, WarmUp(state.claim, (state.warm or []) + event.tokens))
    return offer(state)


def offered(state: State, event: Answered, now: float) -> Result:
    return done(state) if event.held else _note_absence(state, event)


def declined(state: State, event: Answered, now: float) -> Result:
    return done(state, *nak(state, LEAVE_FOR_OTHERS_S)) if event.held else _note_absence(state, event)


def _note_absence(state: State, event: Answered) -> Result:
    claim = state.claim
    return read(replace(state, warm=None, absent=(claim.owner, claim.epoch, "crash" if event.dead else "revoked")))
