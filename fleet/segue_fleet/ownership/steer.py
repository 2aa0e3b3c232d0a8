"""The steer machine: any process changes a request that it does not own.

It reads the claim, makes a plan for its goal, and writes the claim back with a compare-and-set. If another write came
first, it reads and plans again, so any number of processes may steer one request at once. A request that waits may have
no claim yet. The machine then finds its message in the queue and makes the first claim from that.

What follows a write depends on the claim alone. If it is running, its owner is poked to read it. If it has ended, the
ending goes out, a second write notes that, and only then does the message leave the queue. A process that dies half-way
thus leaves a message, and the worker that takes it repeats the ending.

A write that ends a request is repeated until its answer is certain. If it were stored unnoticed, nobody would announce
the ending until the message's turn came.
"""

from enum import StrEnum, auto

from msgspec.structs import replace

from segue_fleet.ownership import effects as fx
from segue_fleet.ownership import rules
from segue_fleet.ownership.events import Event, Failed, Found, Outcome, Queued, Unreadable, Written
from segue_fleet.ownership.goals import Attach, Cancel, Goal, Promote, Refile, Refuse, Rescue, Review, Settle
from segue_fleet.ownership.machine import Choices, Machine, row
from segue_fleet.work import Work
from segue_schemas.errors import RequestError
from segue_schemas.records import Claim, Ending, Listener, Versioned
from segue_schemas.subjects import lane_for

GONE = RequestError("unavailable", "the request is no longer in the queue, and never ran: send it again")


class Phase(StrEnum):
    READING = auto()
    FINDING = auto()
    WRITING = auto()
    POKING = auto()
    MOVING = auto()
    DONE = auto()


class FindMessage(fx.Slow, frozen=True):
    """Gives `Peeked`."""

    sequence: int = 0
    """Where the message is, if that is known."""


class Remove(fx.Slow, frozen=True):
    """As good as `Ack`, for one who was not delivered the message."""

    sequence: int


class Poke(fx.Slow, frozen=True):
    """Tells the owner that its claim has changed. Gives `Poked`."""

    owner: str


class SendFrames(fx.Slow, frozen=True):
    """Sends a listener what it lacks of the output. If the claim is running, that includes its owner's journal."""

    claim: Claim
    listener: Listener


class CountCancel(fx.Effect, frozen=True):
    state: str


class CountRefusal(fx.Effect, frozen=True):
    goal: Refuse


Effect = fx.Shared | FindMessage | Remove | Poke | SendFrames | CountCancel | CountRefusal


class Start(Event, frozen=True):
    pass


class Peeked(Event, frozen=True):
    present: bool
    work: Work | None = None
    """None also for a message that this release cannot read."""


class Poked(Event, frozen=True):
    held: bool
    """False also if the owner does not answer."""


class Steer(Machine[Effect]):
    def __init__(self, request_id: str, goal: Goal, retention_s: float) -> None:
        self.id, self.goal, self._retention_s = request_id, goal, retention_s
        self.phase = Phase.READING
        self.outcome = Outcome.KNOWN
        self.stored: Versioned | None = None
        self._searched = False
        self._last_write: fx.WriteClaim | None = None

    def start(self, _: Start) -> list[Effect]:
        if isinstance(self.goal, Rescue | Settle):
            self.stored = self.goal.stored
        elif not isinstance(self.goal, Refuse) or self.goal.too_new:
            return self._read()
        return self._plan()

    def found(self, event: Found) -> list[Effect]:
        if event.stored and self._last_write and rules.has_ending_of(event.stored.claim, self._last_write.claim):
            return self.written(Written(event.stored))
        self.stored = event.stored
        return self._plan()

    def read_again(self, _: Failed) -> list[Effect]:
        """A cancel is recorded even if the queue cannot be searched, and applies when the message is met."""
        self._searched = self.phase is Phase.FINDING and isinstance(self.goal, Cancel)
        return self._read()

    def give_up(self, event: Failed | Unreadable) -> list[Effect]:
        """Rule 4 deals with a hand-off that was stored after all."""
        return self._end_with(Outcome.UNREADABLE if isinstance(event, Unreadable) else Outcome.UNCHANGED)

    def peeked(self, event: Peeked) -> list[Effect]:
        claim, work, self._searched = self._claim, event.work, True
        if claim is None:  # Unless it is found, it may have passed from the queue to a claim just now.
            return self._plan_with(work) if work else self._read()
        if not isinstance(self.goal, Promote):
            # The write shows that no worker has taken it meanwhile, and leaves the id free for another try.
            return self._plan() if event.present else self._write(rules.blank(claim))
        if work is None or work.delivery.lane == "resume":
            return []
        envelope = work.handed_off(claim.epoch, claim.output.tokens, claim.listeners)
        return [fx.Enqueue(work.delivery.pool, "resume", envelope, work.delivery.tenant)]

    def written(self, event: Written) -> list[Effect]:
        before, claim, goal = self.stored.claim if self.stored else None, event.stored.claim, self.goal
        self.stored = event.stored
        if claim.announced:
            return self._tidy_up(claim)
        if isinstance(goal, Refile):
            moved = claim.message != goal.work.delivery.sequence
            return self._finish() if moved else self._copy_to_lane(goal.work, claim)
        if before and isinstance(goal, Attach) and not claim.digest:
            return self._end_with(Outcome.GONE, fx.SendError(self.id, before.listeners, GONE))
        effects: list[Effect] = []
        if isinstance(goal, Cancel) and not (before and before.cancelled):
            effects.append(CountCancel(before.state if before and before.digest else "unknown"))
        if claim.state == "running":
            return [*effects, Poke(claim.owner)]
        if (ran := bool(before and before.state == "running")) or claim.ending:
            effects.append(fx.Report(claim, ran))
        if claim.ending is None:
            return self._finish(*effects)
        return self._write(replace(claim, announced=True), *effects, fx.Announce(claim), *fx.free_cache(claim))

    def not_written(self, event: Failed) -> list[Effect]:
        write = self._last_write
        if write and write.claim.announced:  # If NATS was not reached, the ending may not have got through either.
            return self._tidy_up(write.claim) if event.conflict else [fx.Announce(write.claim), write]
        return [write] if write and write.claim.ending and not event.conflict else self.read_again(event)

    def poked(self, event: Poked) -> list[Effect]:
        """An owner that does not answer is done without."""
        if event.held or self.stored is None:
            return []
        if isinstance(self.goal, Attach) and (listener := self.goal.listener):
            from_offset = replace(listener, owed_from=listener.owed_from or 0)
            return [SendFrames(self.stored.claim, from_offset)] if listener.stream else []
        return [fx.Evict(self.stored, "revoked"), *self._read()]

    def moved(self, event: Queued) -> list[Effect]:
        if (claim := self._claim) is None:
            return []
        refiled = isinstance(self.goal, Refile)
        return self._write(replace(claim, message=event.sequence)) if refiled else [Remove(claim.message)]

    @property
    def _claim(self) -> Claim | None:
        """None also while only a cancel for the id has arrived."""
        return self.stored.claim if self.stored and self.stored.claim.digest else None

    def _plan(self, *, unwritten: bool = False) -> list[Effect]:
        """`unwritten` says that the claim was made from the request's message, and is not in the store yet."""
        claim = self._claim
        match self.goal:
            case Attach() as goal:
                return self._attach(goal, claim)
            case Cancel():
                return self._cancel(claim)
            case Review() as goal:
                return self._review(goal, claim, unwritten)
            case Rescue() as goal:
                return self._rescue(goal, claim)
            case Promote(epoch):
                return [FindMessage(claim.message)] if claim and rules.may_promote(claim, epoch) else []
            case Refile() as goal:
                return self._refile(goal, claim)
            case Refuse() as goal:
                return self._refuse(goal, claim)
            case Settle() as goal:
                return self._end_with(Outcome.UNCHANGED) if self._last_write else self._write(goal.claim)

    def _plan_with(self, work: Work) -> list[Effect]:
        self._searched = True
        if not rules.may_begin(work, self.now, self._retention_s):
            return self._read()  # Only a worker may decide what becomes of a request whose claim has expired.
        known, revision = self.stored or (None, 0)
        self.stored = Versioned(rules.claim_for(work, known), revision)
        return self._plan(unwritten=True)

    def _attach(self, goal: Attach, claim: Claim | None) -> list[Effect]:
        if claim is None:
            return [FindMessage()] if goal.search and not self._searched else self._end_with(Outcome.UNKNOWN)
        if claim.state == "queued" and not self._searched:
            return [FindMessage(claim.message)]
        if goal.digest and goal.digest != claim.digest:
            return self._end_with(Outcome.DIFFERENT)
        return self._join(claim, goal.listener) if goal.listener else []

    def _join(self, claim: Claim, listener: Listener) -> list[Effect]:
        start = listener.owed_from or 0
        listener = replace(listener, owed_from=start, asked_at=self._revision)
        joined, listens = rules.with_listener(claim, listener), rules.already_listens(claim, listener)
        if claim.state == "finished":
            return [SendFrames(claim, listener)]
        if claim.state == "running":
            return [] if listens and not listener.stream else self._write(joined)
        if ending := rules.verdict(claim, self.now):
            return self._write(rules.finished(joined, ending, self.now))
        if listens and not claim.output.tokens:
            return []
        if not listener.stream:
            return self._write(joined)
        # Frames first: once the claim names the listener, a new owner may send it what comes after them.
        caught_up = replace(listener, owed_from=max(start, len(claim.output.tokens)))
        return self._write(rules.with_listener(claim, caught_up), SendFrames(claim, listener))

    def _cancel(self, claim: Claim | None) -> list[Effect]:
        if claim is None:
            blank = self.stored.claim if self.stored else rules.empty_claim(self.id)
            return self._write(replace(blank, cancelled=True)) if self._searched else [FindMessage()]
        if claim.state == "running":
            return [Poke(claim.owner)] if claim.cancelled else self._write(replace(claim, cancelled=True))
        ended = rules.finished(replace(claim, cancelled=True), Ending("cancelled"), self.now)
        return [] if claim.state == "finished" else self._write(ended)

    def _review(self, goal: Review, claim: Claim | None, unwritten: bool) -> list[Effect]:
        if claim is None:
            if self._searched or not (goal.register or self.stored):
                return []
            return self._plan_with(goal.work) if goal.work else [FindMessage()]
        if claim.state in ("queued", "released") and (ending := rules.verdict(claim, self.now)):
            return self._write(rules.finished(claim, ending, self.now))
        return self._write(claim) if unwritten else []

    def _rescue(self, goal: Rescue, claim: Claim | None) -> list[Effect]:
        if not (goal.journal and goal.stored and claim and rules.runs_on(claim, goal.suspect, goal.stored.claim.epoch)):
            return self._finish()
        if whole := rules.recovered(claim, goal.journal):
            freed = rules.released(whole, goal.cause, self.now)
        else:
            gone = rules.not_resumable("the journal of the request's last worker is gone")
            freed = rules.finished(claim, gone, self.now)
        return self._write(freed, *fx.free_cache(claim))  # The owner may have died while it was fetching the cache.

    def _refile(self, goal: Refile, claim: Claim | None) -> list[Effect]:
        """It takes three writes: the claim, which a hand-off needs; the hand-off; and its sequence into the claim."""
        work, known = goal.work, self.stored.claim if self.stored else None
        starts = rules.decide(work, known, self.now, self._retention_s) is rules.Step.START
        if not starts or (claim and claim.state != "queued" and not goal.released):
            return self._end_with(Outcome.UNCHANGED)
        return self._copy_to_lane(work, claim) if claim else self._write(rules.claim_for(work, known))

    def _copy_to_lane(self, work: Work, claim: Claim) -> list[Effect]:
        delivery, envelope = work.delivery, work.handed_off(claim.epoch, [], claim.listeners)
        lane = delivery.lane if work.envelope.priority is None else lane_for(work.priority)
        return [fx.Enqueue(work.pool_token, lane, envelope, work.tenant, delivery.default_id)]

    def _refuse(self, goal: Refuse, claim: Claim | None) -> list[Effect]:
        ending = Ending.of(goal.error)
        if claim and claim.state == "running":
            return self._end_with(Outcome.UNCHANGED)
        if claim and claim.state != "finished":
            return self._write(rules.finished(claim, ending, self.now))
        if goal.address.listeners or not goal.address.id or self.stored:
            return self._finish(CountRefusal(goal), fx.SendError(self.id, goal.address.listeners, goal.error))
        invalid = replace(rules.empty_claim(self.id), state="finished", digest="invalid", ending=ending, announced=True)
        return self._write(invalid)

    def _tidy_up(self, claim: Claim) -> list[Effect]:
        if isinstance(self.goal, Refuse) and claim.digest == "invalid":
            return self._finish(CountRefusal(self.goal))
        held = self.goal.held if isinstance(self.goal, Settle) else 0
        return self._finish(*([Remove(claim.message)] if claim.message not in (0, held) else []), *fx.keep_pages(claim))

    def _finish(self, *then: Effect) -> list[Effect]:
        """Lets go of the goal's message. A worker that was delivered it does that itself."""
        match self.goal:
            case Rescue(suspect=suspect, hold=hold) if hold and hold.ack:
                if not rules.kept_by_another(self._claim, hold.message, suspect):
                    return [fx.Nak(hold.ack), *then]
            case Refuse(delivery) | Refile(Work(delivery)) if not delivery.ack:
                return [*then, Remove(delivery.sequence)]
        return [*then]

    def _end_with(self, outcome: Outcome, *effects: Effect) -> list[Effect]:
        self.outcome = outcome
        return [*effects]

    @property
    def _revision(self) -> int:
        return self.stored.revision if self.stored else 0

    def _read(self) -> list[Effect]:
        return [fx.ReadClaim(self.id, self.stored)]

    def _write(self, claim: Claim, *first: Effect) -> list[Effect]:
        self._last_write = fx.WriteClaim(claim, self._revision)
        return [*first, self._last_write]


_AS_PLANNED: Choices = {
    fx.ReadClaim: Phase.READING,
    FindMessage: Phase.FINDING,
    fx.WriteClaim: Phase.WRITING,
    Poke: Phase.POKING,
    fx.Enqueue: Phase.MOVING,
}
_AFTER_A_WRITE: Choices = {fx.WriteClaim: Phase.WRITING, Poke: Phase.POKING, fx.Enqueue: Phase.MOVING}
_AGAIN: Choices = {fx.WriteClaim: Phase.WRITING, fx.ReadClaim: Phase.READING}

Steer.table = dict(
    [
        row(Phase.READING, Start, Steer.start, Phase.DONE, _AGAIN),
        row(Phase.READING, Found, Steer.found, Phase.DONE, _AS_PLANNED),
        row(Phase.FINDING, Peeked, Steer.peeked, Phase.DONE, _AGAIN | {fx.Enqueue: Phase.MOVING}),
        row(Phase.WRITING, Written, Steer.written, Phase.DONE, _AFTER_A_WRITE),
        row(Phase.WRITING, Failed, Steer.not_written, Phase.DONE, _AGAIN),
        row(Phase.POKING, Poked, Steer.poked, Phase.DONE, {fx.ReadClaim: Phase.READING}),
        row(Phase.MOVING, Queued, Steer.moved, Phase.DONE, {fx.WriteClaim: Phase.WRITING}),
        row(Phase.MOVING, Failed, Steer.give_up, Phase.DONE),
        row(None, Failed, Steer.read_again, Phase.READING),
        row(None, Unreadable, Steer.give_up, Phase.DONE),
    ]
)
