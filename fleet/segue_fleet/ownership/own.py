"""The own machine: a worker while its name stands in a request's claim.

Most of the time it is `RUNNING`, and tokens flow without it. A signal only notes what is wanted. `_attend` then does
one such thing at a time, the most urgent first, so that the owner's writes follow one another. Every write saves the
stream as it stands: a checkpoint while the request runs, and the closing write once its stream is sealed.

Three orders keep a stream from being lost. The last frame goes out only after the claim is finished. The message is
acknowledged only then, or once a hand-off is stored in its place. And after any failure nothing is written before the
claim has been read, as someone may have taken the request away, or the write may have been stored after all.

A draining owner stores a hand-off and goes on generating. It stops only when a successor is ready and asks it to.
"""

from enum import StrEnum, auto

from msgspec.structs import replace

from segue_fleet.ownership import effects as fx
from segue_fleet.ownership import events as e
from segue_fleet.ownership import rules
from segue_fleet.ownership.goals import Settle
from segue_fleet.ownership.machine import Choices, Machine, row
from segue_fleet.work import Work
from segue_schemas.calls import Offer
from segue_schemas.output import Output
from segue_schemas.records import Cause, Claim, Ending, Listener, Transfer, Versioned
from segue_schemas.subjects import Lane, lane_for


class Phase(StrEnum):
    RUNNING = auto()
    READING = auto()
    WRITING = auto()
    HANDING_OFF = auto()
    SEALING = auto()
    REQUEUEING = auto()
    DONE = auto()


class Generate(fx.Effect, frozen=True):
    """From then on the stream signals `Stop` when the answer is complete or the deadline has come."""

    start: bool
    """False if the request must stop before the engine has seen it."""


class Halt(fx.Effect, frozen=True):
    """Stops the engine."""

    mute: bool = False
    """Also stops frames from being journalled and published."""


class Follow(fx.Effect, frozen=True):
    """Brings the stream in line with its stored claim: its listeners, and how much of the journal it needs."""

    claim: Claim
    new_message: bool = False
    restored: bool = False


class Snapshot(fx.Effect, frozen=True):
    """Gives `Progress`."""

    checkpoint: bool = False
    """Also finds a later position in the journal."""


class Seal(fx.Slow, frozen=True):
    """Takes the stream off the token path. Gives `Sealed`."""

    why: Ending | Cause


class Closed(fx.Effect, frozen=True):
    """The owner has made its last write."""

    claim: Claim | None
    """None if the claim went to another."""


Effect = fx.Shared | Generate | Halt | Follow | Snapshot | Seal | Closed


class Start(e.Event, frozen=True):
    early: tuple[e.Signal, ...] = ()
    """Rule 8: the signals that came while the claim was being written."""


class Progress(e.Event, frozen=True):
    """The stream as it stands."""

    output: Output
    sent: int
    spoke_at: float
    listeners: tuple[Listener, ...]
    position: int
    progressed: bool
    """It has made enough tokens under this owner to clear its crashes."""
    cached_tokens: int = 0
    """Of the prompt, if this owner began the answer."""
    first_token_at: float = 0.0
    fetched_tokens: int = 0
    recomputed_tokens: int = 0
    """These two include those of earlier owners."""


class Sealed(e.Event, frozen=True):
    ending: Ending | None
    """Set if the answer has ended, with all that its stream had held back."""
    transfer: Transfer | None = None


class Own(Machine[Effect]):
    def __init__(self, work: Work, stored: Versioned, *, movable: bool) -> None:
        self._work, self._owner, self.movable = work, stored.claim.owner, movable
        self.id, self.epoch = work.id, stored.claim.epoch
        self.phase = Phase.RUNNING
        self.stored = stored
        self.message, self.ack = work.delivery.sequence, work.delivery.ack
        """The message that it keeps alive. `ack` is empty once a hand-off has taken its place."""
        self.exit: Ending | Cause | None = None
        """Why it must stop. The first reason counts."""
        self.leaving = self.revoked = self.lost = self._stale = self._checkpoint_due = False
        self._offer: Offer | None = None
        self._hand_off = 0
        """The sequence of the hand-off, once that is stored."""
        self._sealed: Sealed | None = None
        self._last_write = fx.WriteClaim(*stored)

    def start(self, event: Start) -> list[Effect]:
        halts = [effect for signal in event.early for effect in self.note(signal)]
        self.exit = self.exit or rules.verdict(self.stored.claim, self.now)
        return self._attend(Generate(self.exit is None), *halts)

    def note(self, signal: e.Signal) -> list[Effect]:
        match signal:
            case e.Stop(why) if self.exit is None:
                self.exit = why
                return [Halt()]
            case e.Revoked():
                self.revoked, self.exit = True, self.exit or "revoked"
                return [Halt(mute=True)]
            case e.Drain() if self.movable and self.exit is None:
                self.leaving = True
            case e.ClaimChanged():
                self._stale = True
            case e.CheckpointDue():
                self._checkpoint_due = True
            case e.Offered(offer) if offer.message > self.message and not self.leaving:
                self._offer = offer
        return []

    def signalled(self, signal: e.Signal) -> list[Effect]:
        return self._attend(*self.note(signal))

    def failed(self, _: e.Failed) -> list[Effect]:
        """Rule 7."""
        self._stale = True
        return self._attend()

    def found(self, event: e.Found) -> list[Effect]:
        found, (mine, revision) = event.stored, self.stored
        if found and found.revision < revision and rules.is_forerunner(found.claim, mine):
            # Either a deposed leader has answered, and the real one refuses this write. Or a cluster has lost writes.
            mine = replace(mine, listeners=found.claim.listeners, cancelled=mine.cancelled or found.claim.cancelled)
            return self._write(mine, found.revision)
        self.stored = found or self.stored
        return self._go_on() if found and rules.still_owns(found.claim, self._owner, self.epoch) else self.lose(event)

    def lose(self, _: e.Event) -> list[Effect]:
        """The claim no longer names this owner, or a later release has rewritten it."""
        self.lost = True
        return self.signalled(e.Revoked())

    def save(self, event: Progress) -> list[Effect]:
        if self._sealed is None and self._must_hand_off:
            return [self._enqueue("resume", event.output.tokens[:])]
        claim, why = self.stored.claim, self.exit or "revoked"
        claim = replace(
            claim,
            output=event.output,
            sent=event.sent,
            spoke_at=event.spoke_at or claim.spoke_at,
            listeners=event.listeners,
            cached_tokens=event.cached_tokens or claim.cached_tokens,
            first_token_at=event.first_token_at,
            fetched_tokens=event.fetched_tokens,
            recomputed_tokens=event.recomputed_tokens,
            crashes=0 if event.progressed else claim.crashes,
            silences=() if event.progressed else claim.silences,
        )
        if self._sealed is None:  # Rule 4: whoever stored a later hand-off may have acknowledged the present message.
            message = self._offer.message if self._offer else claim.message
            return self._write(replace(claim, position=event.position, message=message), self.stored.revision)
        claim = replace(claim, message=max(claim.message, self._hand_off), transfer=self._sealed.transfer)
        why = self._sealed.ending or why
        last = rules.finished(claim, why, self.now) if isinstance(why, Ending) else rules.released(claim, why, self.now)
        return self._write(last, self.stored.revision)

    def written(self, event: e.Written) -> list[Effect]:
        restored = self._last_write.revision < self.stored.revision
        self.stored, self._checkpoint_due = event.stored, False
        return self._go_on(restored=restored) if event.stored.claim.state == "running" else self._conclude()

    def handed_off(self, event: e.Queued) -> list[Effect]:
        acks, self._hand_off, self.ack = self._ack(), event.sequence, ""
        return self._attend(*acks)

    def not_handed_off(self, _: e.Failed) -> list[Effect]:
        """The worker signals `Drain` again in a while."""
        self.leaving = False
        return self._attend()

    def sealed(self, event: Sealed) -> list[Effect]:
        self._sealed = event
        return self._attend()

    def requeued(self, event: e.Queued) -> list[Effect]:
        claim, revision = self.stored
        # It may wait long now, and this write lets a cancel take it out of the queue. A taker may be quicker.
        naming = [] if claim.cause == "prefilled" else self._write(replace(claim, message=event.sequence), revision)
        return [*self._ack(), *naming]

    def not_requeued(self, _: e.Failed) -> list[Effect]:
        """A NAK is what is left if the store is full."""
        return self._nak()

    @property
    def _must_hand_off(self) -> bool:
        return self.leaving and not self._hand_off

    def _attend(self, *first: Effect) -> list[Effect]:
        if self.exit is not None and self._sealed is None:
            return [*first, Seal(self.exit)]
        if self.lost:
            return [*first, *self._conclude()]
        if self._stale:
            self._stale = False
            return [*first, fx.ReadClaim(self.id, self.stored)]
        if self._sealed or self._must_hand_off:
            return [*first, Snapshot()]
        return [*first, Snapshot(checkpoint=True)] if self._offer or self._checkpoint_due else [*first]

    def _go_on(self, *, restored: bool = False) -> list[Effect]:
        """From a stored claim that is known to be this owner's."""
        claim, offer, effects = self.stored.claim, self._offer, list[Effect]()
        if ending := rules.verdict(claim, self.now):
            effects += self.note(e.Stop(ending))
        if offer and offer.message == claim.message:
            effects += self._ack()
            self.message, self.ack, self._offer = offer.message, offer.ack, None
        return self._attend(*effects, Follow(claim, self._offer is not offer, restored))

    def _conclude(self) -> list[Effect]:
        """Also after a write that seemed to fail: it may have been stored, with only its answer lost."""
        claim = self.stored.claim
        if claim.state == "running" or (claim.owner, claim.epoch) != (self._owner, self.epoch):
            return [Closed(None)]
        report = [fx.Report(claim)] if claim.ended_at == self._last_write.claim.ended_at else []
        if claim.ending is None:
            return [Closed(claim), *report, *self._send_back(claim)]
        told: list[Effect] = [Closed(claim), *([] if claim.announced else [fx.Announce(claim)]), *report, *self._ack()]
        if not self._hand_off:
            return [*told, *fx.keep_pages(claim)]
        announced = replace(claim, announced=True, message=max(claim.message, self._hand_off))
        return [*told, fx.Delegate(self.id, Settle(self.stored, announced))]

    def _send_back(self, claim: Claim) -> list[Effect]:
        if self._hand_off:
            return []
        lane = lane_for(self._work.priority) if claim.cause == "preempted" else "resume"
        if claim.cause in ("revoked", "crash") or (claim.cause == "preempted" and lane == self._work.delivery.lane):
            return self._nak()  # That puts it back at the head of its lane.
        return [self._enqueue(lane, claim.output.tokens)]

    def _enqueue(self, lane: Lane, prefix: list[int]) -> fx.Enqueue:
        delivery, envelope = self._work.delivery, self._work.handed_off(self.epoch, prefix, self.stored.claim.listeners)
        return fx.Enqueue(delivery.pool, lane, envelope, delivery.tenant)

    def _write(self, claim: Claim, revision: int) -> list[Effect]:
        self._last_write = fx.WriteClaim(claim, revision)
        return [self._last_write]

    def _ack(self) -> list[Effect]:
        return [fx.Ack(self.ack)] if self.ack else []

    def _nak(self) -> list[Effect]:
        return [fx.Nak(self.ack)] if self.ack else []


_ATTEND: Choices = {Seal: Phase.SEALING, fx.ReadClaim: Phase.READING, Snapshot: Phase.WRITING}
_ATTEND_OR_CLOSE: Choices = _ATTEND | {Closed: Phase.DONE, fx.Enqueue: Phase.REQUEUEING}

Own.table = dict(
    [
        row(Phase.RUNNING, Start, Own.start, Phase.RUNNING, _ATTEND),
        row(Phase.RUNNING, e.Signal, Own.signalled, Phase.RUNNING, _ATTEND),
        row(Phase.READING, e.Found, Own.found, Phase.RUNNING, _ATTEND_OR_CLOSE | {fx.WriteClaim: Phase.WRITING}),
        row(Phase.READING, e.Unreadable, Own.lose, Phase.SEALING, {Closed: Phase.DONE}),
        row(Phase.WRITING, Progress, Own.save, Phase.WRITING, {fx.Enqueue: Phase.HANDING_OFF}),
        row(Phase.WRITING, e.Written, Own.written, Phase.RUNNING, _ATTEND_OR_CLOSE),
        row(Phase.HANDING_OFF, e.Queued, Own.handed_off, Phase.RUNNING, _ATTEND),
        row(Phase.HANDING_OFF, e.Failed, Own.not_handed_off, Phase.RUNNING, _ATTEND),
        row(Phase.SEALING, Sealed, Own.sealed, Phase.WRITING, _ATTEND_OR_CLOSE),
        row(Phase.REQUEUEING, e.Queued, Own.requeued, Phase.DONE),
        row(Phase.REQUEUEING, e.Failed, Own.not_requeued, Phase.DONE),
        row(None, e.Failed, Own.failed, Phase.READING, {Seal: Phase.SEALING}),
        row(None, e.Signal, Own.note, None),
    ]
)
