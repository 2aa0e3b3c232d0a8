"""What the machines and the journal go by. The numbers are those in docs/design.md."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto

from msgspec.structs import replace

from segue_fleet.ownership.goals import Journal
from segue_fleet.work import Work, address_of
from segue_schemas.envelope import Delivery
from segue_schemas.errors import RequestError
from segue_schemas.records import FORMAT, Cause, Claim, Ending, JournalRecord, Listener, Revoke, Silence, WorkerInfo
from segue_schemas.subjects import ROLE_LANES, subject_token

MAX_CRASHES = 3
PROBATION_CRASHES = 2
MAX_LISTENERS = 64
MAX_ATTEMPTS = 32
LONGER_CONTEXT_S = 600.0
"""How long an answer that has outgrown every live worker's context waits for one like its last."""
SAME_TOKENIZER_S = 30.0
"""How long an answer waits for a worker with its tokenizer. That is short, as its caller could start again at once."""
TOO_MANY_CRASHES = Ending.of(
    RequestError("too_many_crashes", f"{MAX_CRASHES} workers failed while running this request")
)
NEWER_FORMAT_S = 600.0
"""How long a message from a later release waits for a worker of that release."""
TOO_NEW = RequestError("unavailable", "the request comes from a later release than any worker runs: send it again")
_RESENT_FRAMES = 2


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
    """Rules 2 and 4: what a worker does with a message, on any lane and at any delivery."""
    delivery, hand_off = work.delivery, work.envelope.hand_off
    if (stored is None or not stored.digest) and not may_begin(work, now, retention_s):
        return Step.DISOWN if now - delivery.stored_at < retention_s / 2 else Step.ABANDON
    if stored is None and work.request.timeout_s is None:
        return Step.START
    claim = claim_for(work, stored)
    if claim.digest != work.digest:
        return Step.DISCARD if hand_off else Step.CONFLICT
    if hand_off is None and delivery.sequence != claim.message:
        return Step.JOIN
    if claim.state == "finished":
        return Step.DISCARD if claim.announced else Step.REPEAT_ENDING
    if delivery.sequence < claim.message or (hand_off and delivery.sequence <= claim.disowned):
        return Step.DISCARD
    if claim.state == "running":
        return Step.TAKE_OVER if hand_off and hand_off.epoch == claim.epoch else Step.ASK_OWNER
    return Step.END if verdict(claim, now) else Step.START


def may_begin(work: Work, now: float, retention_s: float) -> bool:
    """Rule 5: whether a message with no claim is sure never to have had one with output."""
    return work.envelope.hand_off is None and (work.delivery.count <= 1 or now - work.delivery.stored_at < retention_s)


def as_passed(delivery: Delivery) -> Delivery:
    """Rule 16: it counts as delivered twice, as its sender may have given up on the answer, and served it."""
    return replace(delivery, count=max(2, delivery.count))


def may_pass(work: Work, now: float, retention_s: float) -> bool:
    """Rule 16: a message that rule 5 might then refuse stays where it is."""
    return work.envelope.hand_off is not None or now - work.delivery.stored_at < retention_s / 2


def same_revision(worker: WorkerInfo, claim: Claim) -> bool:
    """A claim that was stored in format 1 has only the hash of the files."""
    if worker.output_revision and claim.output_revision:
        return claim.output_revision in (worker.output_revision, worker.revision_with_defaults)
    return worker.model_revision == claim.model_revision


def may_continue(worker: WorkerInfo, claim: Claim) -> bool:
    across = worker.resumes_across_revisions and worker.tokenizer_revision == claim.tokenizer_revision
    return across or same_revision(worker, claim)


def has_begun(claim: Claim) -> bool:
    """A running claim lacks the tokens that its owner has only journalled."""
    return bool(claim.output.tokens) or claim.state == "running"


def better_workers(
    workers: Iterable[WorkerInfo], me: WorkerInfo, work: Work, claim: Claim, *, needs_room: bool
) -> list[WorkerInfo]:
    """Those that could be delivered the message and suit the request better than `me`, the best first."""

    def fitness(worker: WorkerInfo) -> tuple[bool, bool, bool, int]:
        room = worker.context_length * needs_room
        if not has_begun(claim):
            return True, True, True, room
        holds = not worker.context_length or worker.context_length > claim.prompt_tokens + len(claim.generated)
        return may_continue(worker, claim), holds, same_revision(worker, claim), room

    pulling = (each for each in workers if each.pool == me.pool and work.delivery.lane in ROLE_LANES[each.role])
    able = (each for each in pulling if not has_begun(claim) or may_continue(each, claim))
    return sorted((each for each in able if fitness(each) > fitness(me)), key=fitness, reverse=True)


def sampling_defaults(worker: WorkerInfo, own: dict[str, int | float], claim: Claim) -> dict[str, int | float]:
    """An answer keeps the values that it began with."""
    implied = worker.revision_with_defaults and claim.output_revision == worker.revision_with_defaults
    return claim.sampling_defaults if has_begun(claim) and not implied else own


def with_attempt_filed(claim: Claim) -> Claim:
    if not claim.owner:
        return claim
    first, *later = (*claim.attempts, claim.attempt)
    return replace(claim, attempts=(first, *later[1 - MAX_ATTEMPTS :]), first_token_at=0.0, ended_at=0.0)


def taken_by(worker: WorkerInfo, claim: Claim, now: float) -> Claim:
    """The claim under its next owner. A KV cache that other weights have made is of no use to that one."""
    same = same_revision(worker, claim)
    awaited = not claim.epoch and worker.loaded_at > claim.queued_at
    return replace(
        with_attempt_filed(claim),
        state="running",
        pool=worker.pool,
        owner=worker.id,
        epoch=claim.epoch + 1,
        model_revision=worker.model_revision,
        output_revision=worker.output_revision,
        tokenizer_revision=worker.tokenizer_revision,
        revision_changed=claim.revision_changed or bool(claim.output.tokens and not same),
        transfer=claim.transfer if same else None,
        context_length=max(claim.context_length, worker.context_length),
        started_at=now,
        worker_came_at=worker.loaded_at if awaited else claim.worker_came_at,
        migrations=claim.migrations + (claim.cause not in (None, "prefilled")),
    )


def prefix_of(work: Work, claim: Claim) -> list[int]:
    """Rule 6: the output to go on from. Anyone can forge the prefix in a message."""
    return claim.generated


def runs_on(claim: Claim, owner: str, epoch: int) -> bool:
    return claim.state == "running" and claim.owner == owner and claim.epoch == epoch


def still_owns(claim: Claim, owner: str, epoch: int) -> bool:
    """Rule 7: whether an owner that has read its claim again may go on."""
    return runs_on(claim, owner, epoch)


def is_forerunner(found: Claim, mine: Claim) -> bool:
    """Whether `mine` came from `found`. If not, someone has taken the request since NATS lost the writes between."""
    return runs_on(found, mine.owner, mine.epoch) or (found.state != "finished" and found.epoch < mine.epoch)


def kept_by_another(claim: Claim | None, message: int, suspect: str) -> bool:
    """Rule 12: whether a suspect's message has found a new owner already, whom a NAK would only disturb."""
    return claim is not None and claim.state == "running" and claim.owner != suspect and claim.message == message


def may_be_stray(claim: Claim | None, suspect: str) -> bool:
    """Whether a message that someone was delivered may be with the suspect. A NAK of another's only repeats it."""
    return claim is None or claim.state in ("queued", "released") or claim.owner == suspect


def is_message_of(delivery: Delivery, request_id: str) -> bool:
    """Rule 13: a sequence alone names no message, as sequences start again when a store is wiped."""
    return request_id in (delivery.default_id, address_of(delivery).id)


def may_promote(claim: Claim, epoch: int) -> bool:
    """A request that may be poison is not put ahead of others."""
    return (claim.state, claim.epoch) == ("released", epoch) and claim.failures < PROBATION_CRASHES


def has_ending_of(found: Claim, written: Claim) -> bool:
    """Whether a write that ends a request was stored after all, and its ending has yet to go out."""
    same = (found.ending, found.ended_at, found.listeners) == (written.ending, written.ended_at, written.listeners)
    return same and found.ending is not None and not found.announced


def reads_message(worker: WorkerInfo, delivery: Delivery) -> bool:
    """Whether a worker runs the later release that a message comes from, and could be delivered it."""
    pulls = subject_token(worker.pool) == delivery.pool and delivery.lane in ROLE_LANES[worker.role]
    return pulls and str(worker.reads) == delivery.format


def verdict(claim: Claim, now: float) -> Ending | None:
    """The ending that a request has earned without generating any more."""
    if claim.cancelled:
        return Ending("cancelled")
    if claim.deadline is not None and now >= claim.deadline:
        return Ending.of(RequestError("deadline_exceeded", "the request did not finish within `timeout_s`"))
    return TOO_MANY_CRASHES if claim.crashes >= MAX_CRASHES else None


def finished(claim: Claim, ending: Ending, now: float) -> Claim:
    if claim.state == "released":
        claim = replace(with_attempt_filed(claim), started_at=0.0)
    return replace(claim, state="finished", ending=ending, ended_at=now, prompt=b"")


def released(claim: Claim, cause: Cause, now: float) -> Claim:
    """The claim once its owner is gone: finished if nobody should run it again."""
    crashes = claim.crashes + (cause == "fatal")
    if cause == "crash":
        claim = replace(claim, silences=(*claim.silences, Silence(claim.owner, now)))
    transfer = claim.transfer if cause == "prefilled" else None
    claim = replace(claim, state="released", cause=cause, crashes=crashes, transfer=transfer, ended_at=now)
    ending = verdict(claim, now)
    return finished(claim, ending, now) if ending else claim


def not_resumable(why: str) -> Ending:
    return Ending.of(RequestError("not_resumable", why))


def claim_for(work: Work, stored: Claim | None) -> Claim:
    """The claim that governs a message: the stored one, or its first, with a cancel that came ahead of it."""
    if stored is None:
        return work.first_claim()
    if stored.state == "queued" and stored.digest == work.digest and work.envelope.adapter and not stored.adapter:
        # A process that did not know the name yet has written it.
        return replace(stored, v=max(stored.v, work.format), adapter=work.envelope.adapter)
    if stored.digest:
        return stored
    return replace(work.first_claim(), cancelled=stored.cancelled, disowned=stored.disowned, unknown=stored.unknown)


def empty_claim(request_id: str) -> Claim:
    return Claim(v=FORMAT, id=request_id, state="queued")


def blank(claim: Claim) -> Claim:
    """It leaves the id free, and keeps only what is known of the id itself."""
    return replace(empty_claim(claim.id), cancelled=claim.cancelled, disowned=claim.disowned, unknown=claim.unknown)


def with_listener(claim: Claim, listener: Listener) -> Claim:
    """Adds or renews a listener. At the limit the oldest gives way, apart from the request's first."""
    listeners = {(each.subject, each.stream): each for each in (*claim.listeners, listener)}
    first, *others = listeners.values()
    return replace(claim, listeners=(first, *others[1 - MAX_LISTENERS :]))


def already_listens(claim: Claim, listener: Listener) -> bool:
    wanted = listener.subject, listener.stream, listener.owed_from
    return any((each.subject, each.stream, each.owed_from or 0) == wanted for each in claim.listeners)


def revokes_for(claims: Iterable[Claim]) -> list[Revoke]:
    """Rule 1: what anyone but the owner must append to its journal, before reading that and changing these claims."""
    return [Revoke(claim.id, claim.epoch) for claim in claims]


def revokes_in(records: Mapping[int, JournalRecord], after: int) -> set[Revoke]:
    """Rule 7: what a worker whose append was refused must obey before it appends again."""
    return {revoke for sequence, record in records.items() if sequence > after for revoke in record.revokes}


def still_to_read(known: Mapping[int, JournalRecord], oldest: int, revoke: int) -> tuple[int, int]:
    """Rule 9: the first and last record to add to a journal that was read before the revoke."""
    return max(known, default=oldest - 1) + 1, revoke


def revoked_with_the_chain(owned: Iterable[Revoke]) -> set[Revoke]:
    """Rule 10: with a worker's last record, any revoke that followed it is gone. So all count as revoked."""
    return set(owned)


def needed_from(positions: Iterable[int], end: int) -> int:
    """Rule 11: the first record that trimming must keep."""
    return min(positions, default=end)


def recovered(claim: Claim, journal: Journal) -> Claim | None:
    """Rule 11: a revoked claim with all that a client can have seen. None if the journal no longer shows that."""
    return with_journal(claim, journal.records) if 0 < journal.start <= claim.position else None


def with_journal(claim: Claim, records: Mapping[int, JournalRecord]) -> Claim | None:
    """A running claim with the frames that its owner has journalled since. None if some are missing."""
    output, spoke_at, first_at, offsets = claim.output.copy(), claim.spoke_at, claim.first_token_at, []
    for sequence, record in records.items():
        if sequence <= claim.position:
            continue
        for entry in record.entries:
            if entry.slot != claim.slot:
                continue
            if entry.offset > len(output.tokens):
                return None
            if entry.offset == len(output.tokens):
                output.add_frame(entry.tokens, entry.pieces, record.details.get(entry.slot))
            offsets.append(entry.offset)
            spoke_at, first_at = record.at, first_at or record.at
    # An owner publishes each record's frames before it appends the next, so only the last can have stayed behind.
    sent = max([claim.sent, *offsets[-_RESENT_FRAMES:][:1]])
    return replace(claim, output=output, sent=sent, spoke_at=spoke_at, first_token_at=first_at)
