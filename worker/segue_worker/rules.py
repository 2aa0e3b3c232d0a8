"""What to do with a queue message. One function serves every lane and delivery count, from the claim alone."""

from enum import Enum, auto

from segue_schemas.envelope import Work
from segue_schemas.records import Claim
from segue_schemas.transitions import claim_for, verdict

PROBATION_CRASHES = 2


class Step(Enum):
    START = auto()
    END = auto()
    """Nobody runs it, and it is cancelled, late or poison."""
    ABANDON = auto()
    """Its claim has expired, and a client may hold output that cannot be continued."""
    DISOWN = auto()
    """A hand-off too young for its claim to have expired: no worker sent it, and it must not settle the id."""
    CONFLICT = auto()
    """Another request has this id."""
    JOIN = auto()
    """A duplicate: its sender becomes a listener."""
    REPEAT_ENDING = auto()
    DISCARD = auto()
    """A later hand-off stands for the request, or its ending is known to be out."""
    TAKE_OVER = auto()
    """Its owner has handed it off, and generates until a successor is ready."""
    ASK_OWNER = auto()
    """The claim names an owner who has not handed it off: a redelivery, with or without a crash."""


def decide(work: Work, stored: Claim | None, now: float, retention_s: float) -> Step:
    delivery, hand_off = work.delivery, work.envelope.hand_off
    if stored is None or not stored.digest:
        age_s = now - delivery.stored_at
        if hand_off:
            return Step.DISOWN if age_s < retention_s / 2 else Step.ABANDON
        if delivery.count > 1 and age_s >= retention_s:
            return Step.ABANDON
    claim = claim_for(work, stored)
    if claim.digest != work.digest:
        return Step.DISCARD if hand_off else Step.CONFLICT
    if hand_off is None and delivery.sequence != claim.message:
        return Step.JOIN
    if claim.state == "finished":
        return Step.DISCARD if claim.announced else Step.REPEAT_ENDING
    if delivery.sequence < claim.message:
        return Step.DISCARD
    if claim.state == "running":
        return Step.TAKE_OVER if hand_off and hand_off.epoch == claim.epoch else Step.ASK_OWNER
    return Step.END if verdict(claim, now) else Step.START


def kept_by_another(claim: Claim | None, message: int, suspect: str) -> bool:
    """Whether a suspect's message has found a new owner already, whom a NAK would only disturb."""
    return claim is not None and claim.state == "running" and claim.owner != suspect and claim.message == message
