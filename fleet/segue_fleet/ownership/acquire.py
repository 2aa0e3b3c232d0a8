"""The acquire machine: a worker with a queue message, until it owns the request or has dealt with the message.

A message proves nothing, as it may be a duplicate, a redelivery or a forgery. So the machine reads the claim, and
`rules.decide` says what the message is for. After any failure it starts again from a fresh read.

If nobody runs the request, the worker prepares it and writes itself into the claim. If its owner has handed it off, the
worker first warms its cache and asks that owner to release it. If its owner has not, the message is offered to that
owner, which also shows whether it lives. Whatever changes a request without running it is delegated to the steer
machine, and the message is acknowledged only when that has succeeded.

The write that takes a request is repeated until its answer is certain, since a write that was given up on could still
make this worker the owner. From the moment of that write, signals are kept for the own machine.
"""

from enum import StrEnum, auto
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from segue_fleet.ownership import effects as fx
from segue_fleet.ownership import events as e
from segue_fleet.ownership import rules
from segue_fleet.ownership.goals import Attach, Refile, Refuse, Settle
from segue_fleet.ownership.machine import Choices, Machine, row
from segue_fleet.ownership.rules import Step
from segue_fleet.work import Work
from segue_schemas.calls import Offer, Release
from segue_schemas.envelope import Delivery
from segue_schemas.errors import ContextOverflow, RequestError
from segue_schemas.records import Cause, Claim, Ending, Silence, Versioned, WorkerInfo

_WARM_UP_ROUNDS = 3
_LOOK_AGAIN_S = 0.25
_LEAVE_FOR_OTHERS_S = 0.5
_NOT_HANDED_OFF = RequestError("not_resumable", "no worker has handed off a request with this id")


class Phase(StrEnum):
    ARRIVING = auto()
    READING = auto()
    SCREENING = auto()
    PREPARING = auto()
    WARMING = auto()
    ASKING = auto()
    PASSING = auto()
    STEERING = auto()
    CLAIMING = auto()
    OWNING = auto()
    DONE = auto()


class Screen(fx.Slow, frozen=True):
    """Asks after the claim's silent workers, and waits its turn if it may still be poison. Gives `Screened`."""

    claim: Claim


class Prepare(fx.Effect, frozen=True):
    """Has the request tokenized and placed. The worker answers `Ready`, `Rejected`, `Passed` or `Crowded`."""

    claim: Claim
    prefix: list[int]
    """The output so far, as far as it is known."""


class WarmUp(fx.Slow, frozen=True):
    """Gives `Warm`, or fails if the request ends meanwhile."""

    prefix: list[int]


class Ask(fx.Slow, frozen=True):
    """Gives `Answered`."""

    owner: str
    call: Offer | Release


class PassOn(fx.Slow, frozen=True):
    """Offers the message to a worker that has what this one lacks. Gives `Passed`, `Crowded` or `Alone`."""

    claim: Claim
    lack: Literal["revision", "context"]
    overflow: RequestError | None = None


class Begin(fx.Effect, frozen=True):
    """The worker owns the request, and goes on with the own machine."""

    stored: Versioned
    early: tuple[e.Signal, ...]


class Interrupt(fx.Effect, frozen=True):
    """Gives up whatever is under way."""


Effect = fx.Shared | Screen | Prepare | WarmUp | Ask | PassOn | Begin | Interrupt


class Valid(e.Event, frozen=True):
    work: Work


class Invalid(e.Event, frozen=True):
    refusal: Refuse


class Screened(e.Event, frozen=True):
    silences: tuple[Silence, ...]
    """Those that still count."""


class Ready(e.Event, frozen=True):
    """The prompt is tokenized, and signals for the request reach this machine."""

    prompt_tokens: int
    slot: int
    position: int
    limited_by_context: bool = False
    """Only this worker's context limits the answer, so one with a longer context might give more."""
    trace: str = ""
    prompt: bytes = b""
    sampling_defaults: dict[str, int | float] = field(default_factory=dict)
    format: int = 0
    """The oldest whose workers can read the answer's thoughts and calls. Older ones must leave the claim alone."""


class Rejected(e.Event, frozen=True):
    error: RequestError


class Passed(e.Event, frozen=True):
    """Another worker has taken the message, and keeps it alive."""


class Crowded(e.Event, frozen=True):
    """The worker that should run the request cannot take it now."""


class Postponed(e.Event, frozen=True):
    """This worker cannot have the request's adapter just now."""


class Alone(e.Event, frozen=True):
    """No ready worker has what this one lacks."""

    search: PassOn


class Warm(e.Event, frozen=True):
    prefix: list[int]


class Answered(e.Event, frozen=True):
    call: Offer | Release
    held: bool
    tokens: list[int] = field(default_factory=list)
    dead: bool = False


class Acquire(Machine[Effect]):
    rests = frozenset({Phase.PREPARING, Phase.OWNING, Phase.DONE})
    work: Work
    """Set once the message is known to be valid."""
    stored = Versioned(rules.empty_claim(""), 0)
    """The claim as last read, or the request's first claim if there is none."""

    def __init__(self, delivery: Delivery, worker: WorkerInfo, retention_s: float, passed_by: str = "") -> None:
        self._worker, self._retention_s, self._passed_by = worker, retention_s, passed_by
        self.id, self.message, self.ack = "", delivery.sequence, delivery.ack
        self.phase = Phase.ARRIVING
        self._stake: fx.WriteClaim | None = None
        """The write that may have made this worker the owner."""
        self._early: dict[type, e.Signal] = {}
        self._tried: set[str] = set()
        self._screened: tuple[int, tuple[Silence, ...]] | None = None
        """An epoch, and those of its silences that count."""
        self._absent: tuple[str, int, Cause] | None = None
        """An owner and epoch that turned out not to run the request, and why."""
        self._warm: list[int] = []
        self._rounds_left = 0

    @property
    def epoch(self) -> int:
        """0 unless this worker may be the owner."""
        return self._stake.claim.epoch if self._stake else 0

    def valid(self, event: Valid) -> list[Effect]:
        work = self.work = event.work
        self.id = work.id
        if work.envelope.fresh and work.delivery.count == 1:
            return self.found(e.Found(None))
        return [fx.ReadClaim(self.id, None)]

    def invalid(self, event: Invalid) -> list[Effect]:
        refusal = event.refusal
        return [fx.Delegate(refusal.address.id or refusal.delivery.default_id, refusal)]

    def found(self, event: e.Found) -> list[Effect]:
        known, revision = event.stored or (None, 0)
        claim = rules.claim_for(self.work, known)
        self.stored = Versioned(claim, revision)
        if self._stake and rules.runs_on(claim, self._worker.id, self.epoch):
            return self.claimed(e.Written(self.stored))  # The write was stored, though its answer said otherwise.
        if e.Drain in self._early:
            return [fx.Nak(self.ack)]
        if (step := rules.decide(self.work, known, self.now, self._retention_s)) is Step.START:
            return self._start(claim)
        self._stake, self._early = None, {}
        return self._contest(claim, step) if step in (Step.TAKE_OVER, Step.ASK_OWNER) else self._dispose(claim, step)

    def read_again(self, _: e.Event | None = None) -> list[Effect]:
        return [fx.ReadClaim(self.id, self.stored)]

    def signalled(self, signal: e.Signal) -> list[Effect]:
        """A worker that leaves gives the message back at once, unless it may be the owner."""
        leaving = isinstance(signal, e.Drain | e.Stop)
        if self._stake is None:
            return [Interrupt(), fx.Nak(self.ack)] if leaving else []
        if leaving:
            self._early[e.Drain] = e.Drain()
        if isinstance(signal, e.Stop | e.Revoked | e.ClaimChanged):
            self._early[type(signal)] = e.Stop("drain") if leaving else signal
        return []

    def screened(self, event: Screened) -> list[Effect]:
        self._screened = self.stored.claim.epoch, event.silences
        return self.read_again()

    def ready(self, event: Ready) -> list[Effect]:
        (claim, revision), worker = self.stored, self._worker
        if claim.state == "running":
            self._rounds_left = _WARM_UP_ROUNDS
            return [WarmUp(self._warm)]
        had_more = event.limited_by_context and claim.context_length > worker.context_length
        if had_more and not ("context" in self._tried or self._stake):
            return self._pass_on(PassOn(claim, "context"))
        running = replace(
            rules.taken_by(worker, self.work.traced(claim, event.trace), self.now),
            v=max(claim.v, event.format),
            slot=event.slot,
            position=event.position,
            message=self.message,
            passed_by=claim.passed_by if claim.epoch else self._passed_by,
            sampling_defaults=event.sampling_defaults,
            prompt=event.prompt,
            prompt_tokens=claim.prompt_tokens if claim.output.tokens else event.prompt_tokens,
        )
        if running.epoch != self.epoch:
            self._early.pop(e.Revoked, None)
        self._stake = fx.WriteClaim(running, revision)
        return [*([] if running.transfer else fx.free_cache(claim)), self._stake]

    def rejected(self, event: Rejected) -> list[Effect]:
        claim, overflow = self.stored.claim, isinstance(event.error, ContextOverflow)
        if claim.state == "running":
            return self._offer(keep=overflow)
        return self._pass_on(PassOn(claim, "context", event.error)) if overflow else self._end(Ending.of(event.error))

    def claimed(self, event: e.Written) -> list[Effect]:
        return [Begin(event.stored, tuple(self._early.values()))]

    def not_claimed(self, event: e.Failed) -> list[Effect]:
        return [self._stake] if self._stake and not event.conflict else self.read_again()

    def warmed(self, event: Warm) -> list[Effect]:
        claim, self._warm, self._rounds_left = self.stored.claim, event.prefix, self._rounds_left - 1
        return [Ask(claim.owner, Release(claim.id, claim.epoch, len(event.prefix) if self._rounds_left else None))]

    def answered(self, event: Answered) -> list[Effect]:
        claim = self.stored.claim
        if not event.held:
            self._absent = claim.owner, claim.epoch, "crash" if event.dead else "revoked"
            return self.read_again()
        if isinstance(event.call, Offer):
            return [] if event.call.ack else self.leave_for_others(event)
        return [WarmUp(self._warm + event.tokens)] if event.tokens and self._rounds_left else self._offer()

    def registered(self, event: e.Written) -> list[Effect]:
        self.stored = event.stored
        return []

    def alone(self, event: Alone) -> list[Effect]:
        claim, worker, overflow = self.stored.claim, self._worker, event.search.overflow
        if rules.has_begun(claim) and not rules.may_continue(worker, claim):
            wait_s = rules.SAME_TOKENIZER_S * worker.resumes_across_revisions
            lack = "no worker serves the model revision that began the answer"
        elif overflow is None:
            self._tried.add(event.search.lack)
            return self.read_again()
        elif not claim.output.tokens:
            return self._end(Ending.of(overflow))
        else:
            wait_s, lack = rules.LONGER_CONTEXT_S, "no worker has a context that holds the answer so far"
        if wait_s and self.now - max(claim.spoke_at, claim.ended_at) < wait_s:
            return self.leave_for_others(event)
        return self._end(rules.not_resumable(lack))

    def steered(self, event: e.Steered) -> list[Effect]:
        if event.outcome is e.Outcome.KNOWN:
            self.stored = event.stored or self.stored
            return [fx.Ack(self.ack)]
        return self.read_again() if self.id and event.outcome is not e.Outcome.UNREADABLE else self.leave_for_others()

    def passed(self, _: Passed) -> list[Effect]:
        """Rule 16: it is not acknowledged. If the other worker never runs it, it comes again."""
        return []

    def give_back(self, _: Crowded) -> list[Effect]:
        return [fx.Nak(self.ack)]

    def leave_for_others(self, _: e.Event | None = None) -> list[Effect]:
        return [fx.Nak(self.ack, _LEAVE_FOR_OTHERS_S)]

    def _start(self, claim: Claim) -> list[Effect]:
        if claim.state == "queued" and self.work.misfiled and self._first_time("lane"):
            return [fx.Delegate(self.id, Refile(self.work))]
        screened = False
        if self._screened and self._screened[0] == claim.epoch:
            claim, screened = replace(claim, silences=self._screened[1]), True
            self.stored = Versioned(claim, self.stored.revision)
            if claim.failures >= rules.MAX_CRASHES:
                return self._end(rules.TOO_MANY_CRASHES)
        if self._is_foreign(claim):
            return self._pass_on(PassOn(claim, "revision"))
        suspect = claim.failures >= rules.PROBATION_CRASHES and not screened
        return [Screen(claim)] if suspect else [Prepare(claim, claim.output.tokens)]

    def _contest(self, claim: Claim, step: Step) -> list[Effect]:
        if self._absent and self._absent[:2] == (claim.owner, claim.epoch):
            return [fx.Evict(self.stored, self._absent[2]), *self.read_again()]
        if step is Step.ASK_OWNER or claim.owner == self._worker.id:
            return self._offer()
        if not rules.may_continue(self._worker, claim):
            return self._offer(keep=True)
        if self._is_foreign(claim):
            return self._pass_on(PassOn(claim, "revision"))
        hand_off = self.work.envelope.hand_off
        self._warm = max(claim.output.tokens, hand_off.prefix if hand_off else [], key=len)
        return [Prepare(claim, self._warm)]

    def _dispose(self, claim: Claim, step: Step) -> list[Effect]:
        senders = self.work.envelope.listeners
        if step is Step.ABANDON:
            return self._end(rules.not_resumable("the request's saved state has expired"))
        if step is Step.END and (ending := rules.verdict(claim, self.now)):
            return self._end(ending)
        if step is Step.DISOWN:  # Rule 3: another worker may have the message too, and must not take the request by it.
            blank = replace(rules.blank(claim), disowned=max(claim.disowned, self.message))
            return [fx.SendError(self.id, senders, _NOT_HANDED_OFF), fx.Delegate(self.id, Settle(self.stored, blank))]
        if step is Step.CONFLICT:
            taken = RequestError("id_conflict", f"a different request has the id {self.id!r}")
            return [fx.SendError(self.id, senders, taken), fx.Ack(self.ack)]
        if step is Step.JOIN and senders:
            present = {(each.subject, each.stream) for each in claim.listeners if claim.state != "finished"}
            if (senders[0].subject, senders[0].stream) not in present:
                return [fx.Delegate(self.id, Attach(senders[0], claim.digest, search=False))]
        if step is not Step.REPEAT_ENDING:
            return [fx.Ack(self.ack)]
        if self._passed_by:  # Most likely the pass came late, and its sender has served the request.
            return [fx.Nak(self.ack)]
        if self._first_time("second look"):  # Whoever finished it may be about to note that the ending is out.
            return [fx.ReadClaim(self.id, self.stored, _LOOK_AGAIN_S)]
        return [fx.Announce(claim), fx.Ack(self.ack)]

    def _is_foreign(self, claim: Claim) -> bool:
        """Whether other weights began the answer, and a worker that has them is yet to be sought."""
        tolerated = "revision" in self._tried and rules.may_continue(self._worker, claim)
        return rules.has_begun(claim) and not (tolerated or rules.same_revision(self._worker, claim))

    def _first_time(self, what: str) -> bool:
        first = what not in self._tried
        self._tried.add(what)
        return first

    def _offer(self, *, keep: bool = False) -> list[Effect]:
        """An owner that is not leaving takes the message. With `keep`, the call only shows that the owner lives."""
        claim, (message, ack) = self.stored.claim, (0, "") if keep else (self.message, self.ack)
        return [Ask(claim.owner, Offer(claim.id, claim.epoch, message, ack))]

    def _pass_on(self, search: PassOn) -> list[Effect]:
        """With a claim, rule 5 has nothing against any number of deliveries."""
        return [search] if self.stored.revision else [fx.WriteClaim(search.claim, 0), search]

    def _end(self, ending: Ending) -> list[Effect]:
        finished = rules.finished(self.stored.claim, ending, self.now)
        return [fx.Delegate(self.id, Settle(self.stored, finished, self.message))]


_READ: Choices = {fx.ReadClaim: Phase.READING}
_STEER: Choices = {fx.Delegate: Phase.STEERING}
_START: Choices = _STEER | {Prepare: Phase.PREPARING}
_AS_DECIDED: Choices = _READ | _START | {Screen: Phase.SCREENING, Ask: Phase.ASKING, PassOn: Phase.PASSING}

Acquire.table = dict(
    [
        row(Phase.ARRIVING, Valid, Acquire.valid, Phase.DONE, _READ | _START),
        row(Phase.ARRIVING, Invalid, Acquire.invalid, Phase.STEERING),
        row(Phase.READING, e.Found, Acquire.found, Phase.DONE, _AS_DECIDED | {Begin: Phase.OWNING}),
        row(Phase.SCREENING, Screened, Acquire.screened, Phase.READING),
        row(Phase.PREPARING, Ready, Acquire.ready, Phase.CLAIMING, {WarmUp: Phase.WARMING, PassOn: Phase.PASSING}),
        row(Phase.PREPARING, Rejected, Acquire.rejected, Phase.STEERING, {Ask: Phase.ASKING, PassOn: Phase.PASSING}),
        row(Phase.PREPARING, Crowded, Acquire.give_back, Phase.DONE),
        row(Phase.PREPARING, Postponed, Acquire.leave_for_others, Phase.DONE),
        row(Phase.WARMING, Warm, Acquire.warmed, Phase.ASKING),
        row(Phase.ASKING, Answered, Acquire.answered, Phase.DONE, _READ | {WarmUp: Phase.WARMING, Ask: Phase.ASKING}),
        row(Phase.PASSING, e.Written, Acquire.registered, Phase.PASSING),
        row(Phase.PASSING, Alone, Acquire.alone, Phase.DONE, _READ | _STEER),
        row(Phase.STEERING, e.Steered, Acquire.steered, Phase.DONE, _READ),
        row(Phase.CLAIMING, e.Written, Acquire.claimed, Phase.OWNING),
        row(Phase.CLAIMING, e.Failed, Acquire.not_claimed, Phase.CLAIMING, _READ),
        row(None, Passed, Acquire.passed, Phase.DONE),
        row(None, Crowded, Acquire.leave_for_others, Phase.DONE),
        row(None, e.Unreadable, Acquire.leave_for_others, Phase.DONE),
        row(None, e.Failed, Acquire.read_again, Phase.READING),
        row(None, e.Signal, Acquire.signalled, None, {Interrupt: Phase.DONE}),
    ]
)
