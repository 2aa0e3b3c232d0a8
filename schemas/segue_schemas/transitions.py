"""How a claim may change, as functions without I/O. Workers and routers both go by these."""

from collections.abc import Mapping

from msgspec.structs import replace

from segue_schemas.envelope import Work
from segue_schemas.errors import RequestError
from segue_schemas.records import Cause, Claim, Ending, JournalRecord, Listener

MAX_CRASHES = 3
MAX_LISTENERS = 64
_RESENT_FRAMES = 2


def verdict(claim: Claim, now: float) -> Ending | None:
    """The ending that a request has earned without generating any more."""
    if claim.cancelled:
        return Ending("cancelled")
    if claim.deadline is not None and now >= claim.deadline:
        return Ending.of(RequestError("deadline_exceeded", "the request did not finish within `timeout_s`"))
    if claim.crashes >= MAX_CRASHES:
        return Ending.of(RequestError("too_many_crashes", f"{MAX_CRASHES} workers failed while running this request"))
    return None


def finished(claim: Claim, ending: Ending) -> Claim:
    return replace(claim, state="finished", ending=ending)


def released(claim: Claim, cause: Cause, now: float) -> Claim:
    """The claim once its owner is gone: finished if nobody should run it again."""
    crashes = claim.crashes + (cause in ("crash", "fatal"))
    transfer = claim.transfer if cause == "prefilled" else None
    claim = replace(claim, state="released", cause=cause, crashes=crashes, transfer=transfer)
    ending = verdict(claim, now)
    return finished(claim, ending) if ending else claim


def not_resumable(why: str) -> Ending:
    return Ending.of(RequestError("not_resumable", why))


def claim_for(work: Work, stored: Claim | None) -> Claim:
    """The claim that governs a message: the stored one, or its first, with a cancel that came ahead of it."""
    if stored is not None and stored.digest:
        return stored
    return replace(work.first_claim(), cancelled=stored is not None and stored.cancelled)


def with_listener(claim: Claim, listener: Listener) -> Claim:
    """Adds or renews a listener. At the limit the oldest gives way, apart from the request's first."""
    listeners = {(each.subject, each.stream): each for each in (*claim.listeners, listener)}
    first, *others = listeners.values()
    return replace(claim, listeners=(first, *others[1 - MAX_LISTENERS :]))


def with_journal(claim: Claim, records: Mapping[int, JournalRecord]) -> Claim | None:
    """A running claim with the frames that its owner has journalled since. None if some are missing."""
    output, spoke_at, offsets = claim.output.copy(), claim.spoke_at, []
    for sequence, record in records.items():
        if sequence <= claim.position:
            continue
        for entry in record.entries:
            if entry.slot != claim.slot:
                continue
            if entry.offset > len(output.tokens):
                return None
            if entry.offset == len(output.tokens):
                output.add_frame(entry.tokens, entry.pieces)
            offsets.append(entry.offset)
            spoke_at = record.at
    # An owner publishes each record's frames before it appends the next, so only the last can have stayed behind.
    sent = max([claim.sent, *offsets[-_RESENT_FRAMES:][:1]])
    return replace(claim, output=output, sent=sent, spoke_at=spoke_at)
